"""Lets independent launches of one kernel share a launch, as an optimiser's can, whatever the sizes of their tensors.

Between two steps of the host, launches are put in *levels*, each of which needs only earlier ones. Those of a level
that differ in no more than the length of their one axis become the rows of a `Batch`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ingot.index import Symbol, Var, span
from ingot.ir.funcs import Reduce, Scan
from ingot.ir.fusion import Fusion, domain
from ingot.ir.graph import Bind, Call, Handle, operands_in
from ingot.ir.memory import Buffer
from ingot.ir.plan import Batch, Launch, Plan, RequireStrides, Step, Strided, Tensor, owner
from ingot.ir.specialise import rebuilt
from ingot.machines import Gpu
from ingot.machines.costs.planning import MemoryCosts
from ingot.plan.context import Context

MOST_ROWS = 256  # of one launch, whose arguments hold a pointer for each tensor of each row


def batch_launches(plan: Plan, context: Context) -> Plan:
    kinds = Kinds(context)
    return replace(plan, steps=[step for each in _stretches(plan, context) for step in _batched(each, kinds, context)])


class Kinds:
    """Launches of one kind can be the rows of a batch. A launch that can be no row is a kind of its own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[tuple[str, str], object] = {}

    def of(self, launch: Launch) -> object:
        machine = self._context.machine(launch.device)
        if not isinstance(machine, Gpu) or launch.fusion.symbols:
            return launch
        if (key := (launch.fusion.text, launch.device)) not in self._known:
            self._known[key] = _kind(launch.fusion, machine.planning.memory), launch.device
        return self._known[key]


def memory_of(handle: Handle) -> frozenset[Handle]:
    """The handles whose memory it may lie in."""
    found: set[Handle] = set()
    waiting = [handle]
    while waiting:
        if (handle := owner(waiting.pop())) not in found:
            found.add(handle)
            if isinstance(handle, Call) and (handle.may_alias or not handle.is_library):
                waiting += operands_in((handle.args, handle.kwargs), Handle)
    return frozenset(found)


def _stretches(plan: Plan, context: Context) -> Iterator[list[Step]]:
    """Runs of steps that may be reordered among themselves."""
    returned = set(map(owner, operands_in(plan.outputs, Handle)))
    stretch: list[Step] = []
    held = 0
    for step in plan.steps:
        ends = isinstance(step, Call | Bind)
        if isinstance(step, Tensor) and step not in returned:
            held += context.sizes.of(span(step.shape, step.strides)) * step.dtype.size
            ends = held > context.costs(step.device).memory.most_held_bytes
        if ends:
            yield from (stretch, [step])
            stretch = []
            held = 0
        else:
            stretch.append(step)
    yield stretch


def _batched(stretch: list[Step], kinds: Kinds, context: Context) -> list[Step]:
    def are_enough(rows: list[Launch]) -> bool:
        return bool(rows) and len(rows) >= context.costs(rows[0].device).memory.least_batch_rows

    launches = [step for step in stretch if isinstance(step, Launch)]
    if not are_enough(launches):
        return stretch
    alike: dict[tuple[int, object], list[Launch]] = {}
    for launch, level in _levels(launches):
        alike.setdefault((level, kinds.of(launch)), []).append(launch)
    if not any(map(are_enough, alike.values())):
        return stretch
    unplaced: dict[Handle, Step] = {step: step for step in stretch if isinstance(step, Tensor | Strided)}
    steps: list[Step] = [step for step in stretch if isinstance(step, RequireStrides)]
    for _, rows in sorted(alike.items(), key=lambda entry: entry[0][0]):
        for launch in [_batch(rows)] if are_enough(rows) else rows:
            # A scatter may write to a view, whose base comes first.
            needed = [part for handle in launch.operands for part in (getattr(handle, "base", handle), handle)]
            steps += [unplaced.pop(handle) for handle in needed if handle in unplaced]
            steps.append(launch)
    return [*steps, *unplaced.values()]


def _levels(launches: list[Launch]) -> Iterator[tuple[Launch, int]]:
    """A launch comes after those that write what it touches, and after those that read what it writes."""
    written: dict[Handle, int] = {}
    touched: dict[Handle, int] = {}
    memory = cache(memory_of)
    for launch in launches:
        outputs = {output.buffer for output in launch.fusion.outputs}
        pairs = zip(launch.fusion.parameters, launch.operands, strict=True)
        places = [(place, buffer in outputs) for buffer, handle in pairs for place in memory(handle)]
        level = max((touched if writes else written).get(place, -1) for place, writes in places) + 1
        for place, writes in places:
            touched[place] = max(level, touched.get(place, -1))
            if writes:
                written[place] = level
        yield launch, level


def _only_axis(fusion: Fusion) -> Var | None:
    axes = {axis for func in fusion.funcs for axis in domain(func)}
    return axes.pop() if len(axes) == 1 else None


def _kind(fusion: Fusion, costs: MemoryCosts) -> object:
    """What launches must have in common. A reduction's schedule suits only lengths of one class."""
    if (axis := _only_axis(fusion)) is None:
        return fusion.text
    reduces = any(isinstance(func, Reduce | Scan) for func in fusion.funcs)
    length_class = max(costs.short_length_bits, int(axis.extent).bit_length()) // costs.length_class_bits
    return _of_length(fusion, Symbol("length", 0, 2**62)).text, length_class if reduces else None


def _of_length(fusion: Fusion, length: Symbol) -> Fusion:
    """The fusion with a symbol for the extent of its only axis, and for the size of each buffer that is as long."""
    axis = _only_axis(fusion)
    assert axis is not None
    buffers = {
        b: Buffer(b.name, b.dtype, length * 1 if b.size is axis.extent else b.size, b.memory, b.alignment)
        for b in fusion.parameters
    }
    return rebuilt(fusion, {}, {axis: Var(axis.name, length * 1)}, buffers)


def _batch(rows: list[Launch]) -> Batch:
    fusion = rows[0].fusion
    lengths = tuple(int(axis.extent) if (axis := _only_axis(row.fusion)) is not None else 1 for row in rows)
    if len(set(lengths)) > 1:
        fusion = _of_length(fusion, Symbol("length", min(lengths), max(lengths)))
    fusion = replace(fusion, batch=min(MOST_ROWS, 1 << (len(rows) - 1).bit_length()))
    operands = tuple(handle for row in rows for handle in row.operands)
    origins = tuple(dict.fromkeys(origin for row in rows for origin in row.origins))
    roots = tuple(root for row in rows for root in row.roots)
    return Batch(fusion, operands, rows[0].device, origins, roots=roots, lengths=lengths)
