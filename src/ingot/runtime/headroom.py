"""How far a program's memory is below its own peak at each step, if every launch runs alone."""

from collections.abc import Iterator
from itertools import accumulate

from ingot.index import span
from ingot.ir.graph import Argument, Call, Handle
from ingot.ir.lifetime import Lifetime, bytes_alive
from ingot.ir.plan import Plan, RequireStrides, Tensor, owner


def headroom(plan: Plan, device: str) -> list[int]:
    """In bytes, for each step. There is none if a size is symbolic, since the peak then moves."""
    last_uses = plan.last_uses()
    for at, step in enumerate(plan.steps):
        if isinstance(step, Tensor) and step.recycled:
            last_uses[owner(step.recycled)] = at - 1
    lifetimes = [Lifetime(0, len(plan.steps), 0)]  # so that every step has a figure
    for memory, (first, tensor) in dict(_freeable(plan)).items():
        if (elements := span(tensor.shape, tensor.strides).constant) is None:
            return [0] * len(plan.steps)
        if tensor.device == device:
            lifetimes.append(Lifetime(first, last_uses.get(memory, first), elements * tensor.dtype.size))
    return _below_peak(bytes_alive(lifetimes), plan)


def _freeable(plan: Plan) -> Iterator[tuple[Handle, tuple[int, Tensor | RequireStrides]]]:
    """What only the program holds, with the step from which it does, and its layout."""
    positions = {step: at for at, step in enumerate(plan.steps)}
    for step, at in positions.items():
        match step:
            case Tensor():
                yield step, (at, step)
            case RequireStrides(source=Argument(position=position) as source) if position in plan.donated:
                yield source, (0, step)
            case RequireStrides(source=Call() as source) if not (source.is_library and source.may_alias):
                yield source, (positions.get(source, at), step)


def _below_peak(alive: list[int], plan: Plan) -> list[int]:
    """A backward also frees the gradients that it was given, which are not counted. So a later peak may not be one."""
    peaks = accumulate(alive, max) if plan.phase == "backward" else [max(alive)] * len(alive)
    return [peak - own for peak, own in zip(peaks, alive, strict=True)]
