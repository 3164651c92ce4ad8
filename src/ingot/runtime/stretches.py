"""Finds the consecutive launches that one native call can run."""

from collections.abc import Mapping
from functools import cache, partial

from ingot.index import evaluate, span
from ingot.ir.graph import Handle, operands_in
from ingot.ir.plan import Launch, Plan, RequireStrides, Strided, Tensor, owner, uses
from ingot.machines import Cpu
from ingot.runtime.headroom import headroom
from ingot.runtime.variants import Variants
from ingot.targets.cuda import CudaTarget

MOST_HELD = 16 << 20  # bytes. Nothing is freed until the call, so this bounds what a stretch adds to the peak
MOST_HELD_BELOW_PEAK = 128 << 20  # bytes. A GPU takes longer to fill these than the host to start a stretch
MOST_SYMBOLIC = 16  # tensors of symbolic sizes that a stretch holds


def stretches(plan: Plan, variants: Mapping[Launch, Variants]) -> list[range]:
    """The positions of the steps from each stretch's first allocation to its last launch.

    The other steps in it run before any of its kernels, so they must read nothing that those write. A `RequireStrides`
    may copy its source, but a kernel writes only to that step's result, or to an argument whose strides PyTorch guards.
    """
    last_uses = plan.last_uses()
    room = cache(partial(headroom, plan))
    found: list[range] = []
    start = 0  # of the steps since the last launch or call
    device = None  # of the open stretch
    held: dict[Handle, int] = {}
    most_held = MOST_HELD
    for at, step in enumerate(plan.steps):
        if isinstance(step, Launch):
            target = variants[step].target
            is_cpu = isinstance(target.machine, Cpu)
            if step.device == device and sum(held.values()) <= most_held:
                found[-1] = range(found[-1].start, at + 1)
            else:
                device = step.device if is_cpu or isinstance(target, CudaTarget) else None
                found += [range(start, at + 1)] * (device is not None)
                held.clear()
                # Its results and its workspace may each take that much.
                spare = 0 if is_cpu else room(step.device)[at] // 2
                most_held = max(MOST_HELD, min(spare, MOST_HELD_BELOW_PEAK))
            for handle in () if is_cpu else map(owner, step.operands):  # a GPU's stretch lends their memory on
                if last_uses[handle] == at:
                    held.pop(handle, 0)
            start = at + 1
        elif isinstance(step, Tensor) and not step.recycled:
            held[step] = _bytes(step, plan)
        elif not isinstance(step, Strided | RequireStrides):
            device = None
            start = at + 1
    return found


def internal_tensors(plan: Plan, found: list[range]) -> set[Handle]:
    """The allocations, and the views of them, that only the launches of their own stretch see."""
    stretch_at = {at: steps for steps in found for at in steps}
    homes: dict[Handle, range] = {}
    seen_outside = set(map(owner, operands_in(plan.outputs, Handle)))
    for at, step in enumerate(plan.steps):
        if isinstance(step, Tensor) and at in stretch_at:
            homes[step] = stretch_at[at]
        for handle in map(owner, uses(step)):
            if not (isinstance(step, Launch | Strided) and at in homes.get(handle, ())):
                seen_outside.add(handle)
    inside = homes.keys() - seen_outside
    return {step for step in plan.steps if isinstance(step, Tensor | Strided) and owner(step) in inside}


def _bytes(tensor: Tensor, plan: Plan) -> int:
    """A symbolic size may grow after tracing, so it never counts as small."""
    elements = span(tensor.shape, tensor.strides)
    traced = int(evaluate(elements, dict.fromkeys(elements.leaves, 1) | plan.hints)) * tensor.dtype.size
    return traced if elements.constant is not None else max(traced, MOST_HELD // MOST_SYMBOLIC)
