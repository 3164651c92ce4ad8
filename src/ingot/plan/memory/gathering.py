"""Moves launches of one kind next to each other, past library calls, so that they can share a launch.

A launch that reads only the program's arguments can run *early*, as the cast of a weight can. One whose results only
the caller sees can run *late*, as the cast of a gradient can.
"""

from collections.abc import Iterator
from dataclasses import replace

from ingot.index import span
from ingot.ir.graph import Argument, Bind, Call, Constant, Handle, Update, operands_in
from ingot.ir.plan import Launch, Plan, RequireStrides, Step, Strided, Tensor, owner, uses
from ingot.plan.context import Context
from ingot.plan.memory.multi_tensor import Kinds, memory_of


def gather_launches(plan: Plan, context: Context) -> Plan:
    gatherer = _Gatherer(plan, context)
    return replace(plan, steps=[step for run in _between_fences(plan.steps) for step in gatherer.gathered(run)])


def _between_fences(steps: list[Step]) -> Iterator[list[Step]]:
    """Nothing passes a call that writes, or one from outside ATen, which may switch streams or wait for a peer."""
    run: list[Step] = []
    for step in steps:
        if isinstance(step, Call) and not _only_computes(step):
            yield run
            yield [step]
            run = []
        else:
            run.append(step)
    yield run


def _only_computes(call: Call) -> bool:
    if call.overwrites or isinstance(call, Update):
        return False
    is_pick = not call.is_library and bool(call.args) and isinstance(call.args[0], Call)
    return _only_computes(call.args[0]) if is_pick else call.origin is not None and call.origin.op.startswith("aten.")


class _Gatherer:
    def __init__(self, plan: Plan, context: Context) -> None:
        self.context = context
        self.kinds = Kinds(context)
        self.mutated = set(plan.mutated)
        self.saved = set(map(owner, operands_in(plan.outputs, Handle))) if plan.phase == "forward" else set()
        self.users: dict[Handle, list[Step]] = {}
        self.writers: dict[Handle, list[Step]] = {}
        for step in (step for step in plan.steps if not isinstance(step, Strided | RequireStrides)):
            for handle in dict.fromkeys(map(owner, uses(step))):
                self.users.setdefault(handle, []).append(step)
            is_writing_call = isinstance(step, Call | Bind) and not (isinstance(step, Bind) or _only_computes(step))
            for handle in step.accesses[1] if isinstance(step, Launch) else uses(step) * is_writing_call:
                for place in memory_of(handle):
                    self.writers.setdefault(place, []).append(step)

    def gathered(self, run: list[Step]) -> list[Step]:
        alike: dict[tuple[bool, object], list[Launch]] = {}
        for launch in (step for step in run if isinstance(step, Launch) and self._only_fills(step)):
            is_early = all(map(self._is_given, launch.accesses[0]))
            if (is_early or self._can_wait(launch)) and (kind := self.kinds.of(launch)) is not launch:
                alike.setdefault((is_early, kind), []).append(launch)
        beside: dict[Step, list[Launch]] = {}
        for (is_early, _), launches in alike.items():
            for rows in self._within_memory(launches, is_early):
                if len(rows) >= self.context.costs(rows[0].device).memory.least_batch_rows:
                    beside.update({launch: [] for launch in rows})
                    beside[rows[0 if is_early else -1]] = rows
        return _reordered(run, beside) if beside else run

    def _only_fills(self, launch: Launch) -> bool:
        """Whether it writes new tensors of known sizes, which nothing else writes."""
        if launch.fusion.updated or launch.fusion.symbols or self.context.is_steered(launch.fusion, launch.device):
            return False
        return all(isinstance(each, Tensor) and self.writers[each] == [launch] for each in launch.accesses[1])

    def _is_given(self, handle: Handle) -> bool:
        """Arguments that overlap a mutated one are set apart before the first step."""
        source = handle.source if isinstance(handle, RequireStrides) else handle
        if isinstance(handle, RequireStrides) and any(e.constant is None for e in (*handle.shape, *handle.strides)):
            return False
        is_kept = isinstance(source, Constant) or (isinstance(source, Argument) and source.position not in self.mutated)
        return is_kept and source not in self.writers

    def _can_wait(self, launch: Launch) -> bool:
        reads, writes = launch.accesses
        places = [place for handle in reads for place in memory_of(handle)]
        if any(len(self.writers.get(place, ())) > isinstance(place, Tensor) for place in places):
            return False
        return all(self.users[each] == [launch] for each in writes)

    def _within_memory(self, launches: list[Launch], is_early: bool) -> Iterator[list[Launch]]:
        most = self.context.costs(launches[0].device).memory.most_held_bytes
        rows: list[Launch] = []
        held = 0
        for launch in launches:
            reads, writes = launch.accesses
            if is_early:  # the peak comes when all that a forward saves is there
                added = sum(self._bytes(each) for each in writes if each not in self.saved)
            else:
                kept = sum(map(self._bytes, {*map(owner, reads), *reads}))
                added = max(0, kept - sum(map(self._bytes, writes)))
            if rows and held + added > most:
                yield rows
                rows, held = [], 0
            rows.append(launch)
            held += added
        yield rows

    def _bytes(self, handle: Handle) -> int:
        if not isinstance(handle, Tensor | RequireStrides):
            return 0
        return self.context.sizes.of(span(handle.shape, handle.strides)) * handle.dtype.size


def _reordered(run: list[Step], beside: dict[Step, list[Launch]]) -> list[Step]:
    """Each key of `beside` gives way to its launches, which take their allocations and checks with them."""
    filled = {each for launches in beside.values() for launch in launches for each in launch.accesses[1]}
    unplaced = set(run)
    steps: list[Step] = []

    def place(step: Step) -> None:
        if step in unplaced:
            unplaced.remove(step)
            steps.append(step)

    views = [step for step in run if isinstance(step, Strided) and owner(step) in filled]
    for step in run:
        if step in beside:
            for each in (*(handle for launch in beside[step] for handle in launch.operands), *beside[step]):
                place(each)  # type: ignore[arg-type]
        elif step not in filled and not (isinstance(step, Strided) and step.base in unplaced):
            place(step)
    for view in views:
        place(view)
    return steps
