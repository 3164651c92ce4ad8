"""Finds the consecutive launches on the CPU that one native call can run."""

from collections.abc import Mapping

from ingot.index import evaluate, span
from ingot.ir.plan import Launch, Plan, RequireStrides, Strided, Tensor
from ingot.machines import Cpu
from ingot.runtime.variants import Variants

MOST_HELD = 16 << 20  # bytes. Nothing is freed until the call, so this bounds what a queue adds to the peak
MOST_SYMBOLIC = 16  # tensors of symbolic sizes that a queue holds


def queues(plan: Plan, variants: Mapping[Launch, Variants]) -> list[range]:
    """The positions of the steps from each queue's first launch to its last.

    The steps between them run before any of its kernels, so they must read nothing that those write. A `RequireStrides`
    may copy its source, but a kernel writes only to that step's result, or to an argument whose strides PyTorch guards.
    """
    found = []
    held = 0
    first = None
    for at, step in enumerate(plan.steps):
        if isinstance(step, Launch) and isinstance(variants[step].target.machine, Cpu):
            if first is None:
                first = at
                held = 0
                found.append(range(0))
            found[-1] = range(first, at + 1)
        elif isinstance(step, Tensor) and not step.recycled:
            held += _bytes(step, plan)
            first = first if held <= MOST_HELD else None
        elif not isinstance(step, Strided | RequireStrides):
            first = None
    return found


def _bytes(tensor: Tensor, plan: Plan) -> int:
    """A symbolic size may grow after tracing, so it never counts as small."""
    elements = span(tensor.shape, tensor.strides)
    traced = int(evaluate(elements, dict.fromkeys(elements.leaves, 1) | plan.hints)) * tensor.dtype.size
    return traced if elements.constant is not None else max(traced, MOST_HELD // MOST_SYMBOLIC)
