"""Puts tensors that only kernels see inside a larger one, which kernels then reach at an offset.

The parts of a concatenation that ATen would make are written straight into it. The small tensors that a batch fills,
such as a factor for each parameter of an optimiser, take one allocation between them.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from ingot.index import ONE, Shape, as_expr, row_major, span, total
from ingot.ir.dtypes import DType
from ingot.ir.graph import Bind, Call, Handle, map_operands, operands_in
from ingot.ir.memory import ALIGNED, Memory
from ingot.ir.plan import Batch, Launch, Plan, RequireStrides, Step, Strided, Tensor, uses
from ingot.ir.specialise import specialise
from ingot.plan.context import Context


@dataclass(frozen=True)
class _Place:
    whole: Tensor
    offset: int  # in bytes


def suballocate(plan: Plan, context: Context) -> Plan:
    shown = _shown_to_host(plan)
    last_use = {handle: step for step in plan.steps for handle in uses(step)}
    checks = {step.source: step for step in plan.steps if isinstance(step, RequireStrides)}
    places: dict[Handle, _Place] = {}
    joined: dict[Handle, Handle] = {}
    for call in (step for step in plan.steps if isinstance(step, Call)):
        if (whole := _concatenation(call, context)) is None:
            continue
        # Whoever gets the whole may write to it, which must not show in a part that is still needed.
        if any(shown[part] > 1 or last_use[part] is not call for part in call.args[0]):
            continue
        # The whole stands for the checked result too, so that the runtime can see where its memory goes.
        if (check := checks.get(call)) is None or check.strides == whole.strides:
            joined |= dict.fromkeys((call, check or call), whole)
            places |= _side_by_side(whole, {part: _bytes(part) for part in call.args[0]})
    places |= _pools(plan, shown, context)
    return _moved(plan, places, joined) if places else plan


def _shown_to_host(plan: Plan) -> Counter[Handle]:
    """How often each handle is needed as a tensor, and not as a mere address."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    shown = Counter(operands_in([plan.outputs, *((call.args, call.kwargs) for call in calls)], Handle))
    shown.update(step.base for step in plan.steps if isinstance(step, Strided))
    bound = (each for step in plan.steps if isinstance(step, Launch) for each in step.bound)
    shown.update(handle for buffer, handle, _ in bound if buffer.memory is Memory.ARGUMENT)
    return shown


def _pools(plan: Plan, shown: Counter[Handle], context: Context) -> dict[Handle, _Place]:
    """Places the small tensors that are allocated just before each batch."""
    places: dict[Handle, _Place] = {}
    fresh: list[Tensor] = []
    for step in plan.steps:
        if isinstance(step, Batch):
            own = [tensor for tensor in fresh if tensor not in shown and tensor in step.operands]
            small = context.costs(step.device).memory.small_tensor_bytes
            rooms = {tensor: -(-_bytes(tensor) // ALIGNED) * ALIGNED for tensor in own if 0 < _bytes(tensor) < small}
            pool = Tensor("pool", (as_expr(sum(rooms.values())),), (ONE,), DType.U8, step.device)
            places |= _side_by_side(pool, rooms)
        fresh = [*fresh, step] if isinstance(step, Tensor) else []
    return places


def _bytes(tensor: Tensor) -> int:
    """0 if it is not known yet."""
    return (span(tensor.shape, tensor.strides).constant or 0) * tensor.dtype.size


def _side_by_side(whole: Tensor, rooms: dict[Tensor, int]) -> dict[Handle, _Place]:
    starts = accumulate(rooms.values(), initial=0)
    return {tensor: _Place(whole, start) for tensor, start in zip(rooms, starts, strict=False)}


def _concatenation(call: Call, context: Context) -> Tensor | None:
    """Memory for the result of a `cat` or a `stack`, if that would hold its operands end to end just as they lie."""
    op = call.origin.op if call.origin else ""
    if op not in ("aten.cat.default", "aten.stack.default") or call.kwargs:
        return None
    parts = call.args[0]
    dim = call.args[1] if call.args[1:] else 0
    if not all(isinstance(part, Tensor) and part.strides == row_major(part.shape) for part in parts):
        return None
    first = parts[0]
    sizes = [_bytes(part) for part in parts]
    if len({(part.dtype, part.device) for part in parts}) > 1 or 0 in sizes:
        return None
    are_small = max(sizes) < context.costs(first.device).memory.small_tensor_bytes
    if any(size % ALIGNED for size in sizes) and not are_small:  # their kernels would lose their vectors
        return None
    shape: Shape = first.shape
    if op == "aten.stack.default":
        dim %= len(shape) + 1
        shape = (*shape[:dim], as_expr(len(parts)), *shape[dim:])
    else:
        dim %= len(shape)
        shape = (*shape[:dim], total(part.shape[dim] for part in parts), *shape[dim + 1 :])
    if any(extent is not ONE for extent in shape[:dim]):
        return None
    return Tensor(call.origin.node if call.origin else op, shape, row_major(shape), first.dtype, first.device)


def _moved(plan: Plan, places: dict[Handle, _Place], joined: dict[Handle, Handle]) -> Plan:
    renamed = dict(joined)

    def current(tree: Any) -> Any:
        return map_operands(tree, lambda handle: renamed.get(handle, handle), Handle)

    steps: dict[Step, None] = {}
    for old in (step for step in plan.steps if step not in joined):
        new: Step = old
        match old:
            case Tensor() if old in places:
                new = places[old].whole
            case Launch():
                new = _placed(replace(old, operands=current(old.operands)), places)
            case RequireStrides() | Bind():
                new = replace(old, source=current(old.source))
            case Strided():
                new = replace(old, base=current(old.base))
            case Call():
                new = old.mapped(current, Handle)
        if isinstance(old, RequireStrides | Strided | Call):
            renamed[old] = new  # type: ignore[assignment]
        steps.setdefault(new)
    return replace(plan, steps=list(steps), outputs=current(plan.outputs))


def _placed(launch: Launch, places: dict[Handle, _Place]) -> Launch:
    if places.keys().isdisjoint(launch.operands):
        return launch
    offsets = tuple(places[handle].offset if handle in places else 0 for handle in launch.operands)
    operands = tuple(places[handle].whole if handle in places else handle for handle in launch.operands)
    launch = replace(launch, operands=operands, offsets=offsets)
    misaligned = {buffer for buffer, _, offset in launch.bound if offset % ALIGNED}
    return replace(launch, fusion=specialise(launch.fusion, {}, misaligned))
