"""Says why a step takes longer than its floor. The rates are measured; a cause is inferred from the code."""

from collections.abc import Iterator

from ingot.ir.plan import Launch, Topic
from ingot.ir.values import Load
from ingot.machines import Gpu, Machine
from ingot.tools.report.profile import floor
from ingot.tools.report.steps import StepInfo

NEAR = 0.8  # of the floor's speed: what the report calls near


def cause(step: StepInfo, machine: Machine) -> tuple[str, str]:
    """A label, and the sentences behind it."""
    assert step.seconds is not None
    moving, multiplying = floor(step)
    share = max(moving, multiplying) / step.seconds
    rate = (
        f"It multiplies at {share:.0%} of the best rate that a matmul reaches here."
        if multiplying > moving
        else f"It moves its data at {share:.0%} of the rate of a plain copy."
    )
    if share >= NEAR:
        return "near its floor", f"{rate} Only less work could make it much faster."
    least_seconds = machine.rates.launch_us / 1e6
    if max(moving, multiplying) < least_seconds and step.seconds < 10 * least_seconds:  # of the same order
        return "too small", "It has so little to do that starting it takes most of its time."
    unknown = "no single cause", "Nothing in its code stands out. A hardware profiler finds it under this name."
    label, text = next(_suspects(step, machine), unknown)
    return label, f"{rate} {text}"


def _suspects(step: StepInfo, machine: Machine) -> Iterator[tuple[str, str]]:
    """The likeliest first."""
    if not isinstance(step.planned, Launch) or step.compiled is None:
        why = next(reason.text for reason in step.reasons if reason.topic is Topic.LIBRARY)
        if any(reason.stays_unaligned for reason in step.reasons):
            text = "Its rows are not whole vectors, which rules out the library's fast kernels."
            yield "unaligned library call", text
        yield "library call", f"The time is spent in PyTorch's own kernel: {why}."
        return
    kernels = step.compiled.kernels
    work = step.work
    blocks = max(kernel.block.extent.constant or machine.processors for kernel in kernels)
    if blocks < machine.processors * NEAR and all(kernel.batch == 1 for kernel in kernels):
        units = "SMs" if isinstance(machine, Gpu) else "cores"
        yield "too few blocks", f"Its {blocks} blocks leave most of the {machine.processors} {units} idle."
    costs = machine.frontend.report
    ratio = work.operations / max(work.bytes, 1)
    if not work.flops and ratio >= costs.busy_ops_per_byte:
        text = f"It does about {ratio:.0f} scalar operations for each byte, and the floor counts none."
        yield "heavy arithmetic", text
    if work.flops and work.operations * costs.least_flops_per_op > work.flops:
        yield "heavy epilogue", "The ops that are fused around the product keep the matrix units waiting."
    if work.flops:
        yield "matmul tiles", "Filling and finishing its tiles leaves the matrix units idle for part of the time."
    if any(isinstance(value, Load) and value.loaded for value in step.planned.fusion.values):
        yield "scattered reads", "Its addresses come from data, so each read waits for another and may waste a line."
    if len(kernels) > 1:
        yield "split reduction", f"It takes {len(kernels)} launches, which pass partial results through memory."
