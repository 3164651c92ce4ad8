"""Spares the sums of an `online` softmax their guards, by padding a ragged block of scores with -inf.

x[j] = s[j]                                        x[j] = s[j] if j < n else -inf
top = max(top, x[j]) if j < n              ->      top = max(top, x[j])
total += exp(x[j] - top) if j < n                  total += exp(x[j] - top)
"""

from ingot.ir.memory import Memory
from ingot.ir.values import Const, Read, Value, const
from ingot.lower.nest.accesses import Accesses, Padding
from ingot.lower.nest.skipping import folded
from ingot.schedule import Stage


def find_padding(stages: list[Stage], accesses: Accesses) -> None:
    if not any(stage.decay for stage in stages):
        return
    for top in (stage for stage in stages if stage.combiner and stage.combiner.name == "max"):
        access = top.bodies[0]
        scores = accesses.schedule.stage_of(access.func) if isinstance(access, Read) else None
        if scores is None or scores.combiner or scores.running or not _reads_padding(top, access, accesses):
            continue
        assert top.combiner is not None
        along = frozenset(scores.axes) - set(top.axes)
        accesses.padded[scores] = Padding(along, top.combiner.identity[0])
        known = {access: top.combiner.identity[0]}
        for stage in (stage for stage in stages if any(each in known for each in stage.reads)):
            usable: dict[Value, Value] = {
                each: known[each] for each in stage.reads if each in known and _reads_padding(stage, each, accesses)
            }
            bodies = folded(stage.bodies, usable)
            if bodies == (stage.combiner.identity if stage.combiner else (const(0, bodies[0].dtype),)):
                accesses.needs_no_guard[stage] = along
            if stage.combiner is None and stage.running is None and isinstance(bodies[0], Const):
                known |= {each: bodies[0] for reader in stages for each in reader.reads if _is_whole(each, stage)}


def _is_whole(access: Read, stage: Stage) -> bool:
    return access.func is stage.func and access.part == 0 and access.indices == tuple(axis * 1 for axis in stage.axes)


def _reads_padding(reader: Stage, access: Value, accesses: Accesses) -> bool:
    """Whether the reader runs out of range where its source does, and then reads what that has computed there."""
    assert isinstance(access, Read)
    source = accesses.schedule.stage_of(access.func)
    is_alike = source.memory is Memory.REGISTERS and reader.history == source.history and _is_whole(access, source)
    return is_alike and accesses.storage[source].is_padded
