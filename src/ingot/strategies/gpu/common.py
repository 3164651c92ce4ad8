"""Sizes and steps that several of a GPU's strategies share."""

from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.funcs import Reduce
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, factored_but, fixed, merged, nest, split
from ingot.strategies.gpu.slabs import rows_in_slabs
from ingot.strategies.problem import Problem, clamp, count, divide_up, power_of_two_above


def gpu_of(s: Schedule) -> Gpu:
    assert isinstance(s.machine, Gpu)
    return s.machine


def launch_elements(gpu: Gpu) -> int:
    """How many elements one block goes over in the time that another launch would take."""
    return power_of_two_above(gpu.rates.launch_us * gpu.kernels.block_elements_per_us)


def wave_threads(gpu: Gpu) -> int:
    return gpu.sms * gpu.kernels.wave_threads_per_sm


def busy_threads(gpu: Gpu) -> int:
    """How many threads keep the memory busy."""
    return gpu.sms * gpu.kernels.busy_threads_per_sm


def busy_sms(gpu: Gpu) -> int:
    """How many SMs keep the memory busy."""
    return int(gpu.sms * gpu.kernels.busy_sm_share)


def is_narrow(gpu: Gpu, lanes: int) -> bool:
    return lanes <= gpu.kernels.most_narrow_lanes


def whole_warps(threads: int, most_threads: int) -> int:
    return clamp(divide_up(threads, WARP) * WARP, WARP, most_threads)


def rows_per_block(problem: Problem, gpu: Gpu, per_row: int) -> int:
    """As many as fill a block and give it enough to move, if each has `per_row` threads."""
    kernels = gpu.kernels
    rows = count(problem.rows)
    wanted = kernels.least_threads // per_row
    if rows * WARP >= wave_threads(gpu):
        enough = power_of_two_above(kernels.least_block_bytes * rows / sum(access.bytes for access in problem.heavy))
        wanted = clamp(enough, wanted, kernels.pointwise.threads // per_row)
    return clamp(wanted, 1, power_of_two_above(rows))


def aligned_lanes(problem: Problem, gpu: Gpu, axes: Sequence[Var]) -> int:
    """The best vector length along `axes`, if each long row may start early, so as to fall on whole vectors."""
    is_long = len(axes) == 1 and axes[0].extent.lo >= gpu.kernels.least_aligned_elements
    return problem.most_lanes if is_long and problem.can_align(axes[0]) else problem.lanes(axes)


def spread_rows(stage: Stage, problem: Problem, per_block: int, slab: int = 0) -> dict[Var, str]:
    """The loops over rows, if there are any, with their bindings."""
    if not problem.rows:
        return {}
    block, row = split(stage, rows_in_slabs(stage, problem, slab), per_block)
    return {block: "block.x", row: "thread.y"}


def block_per_row(stage: Stage, problem: Problem, axis: str = "block.x") -> dict[Var, str]:
    return {merged(stage, problem.rows): axis} if problem.rows else {}


def room_for_states(reductions: Sequence[Reduce], gpu: Gpu) -> int:
    """How many partial results of each of these reductions a block's shared memory holds."""
    return gpu.shared_bytes // sum(dtype.size for func in reductions for dtype in func.dtypes)


def through_shared(stage: Stage, threads: Var) -> Stage:
    """Has each of the `threads` leave its own results in shared memory, so that they can share out the adding."""
    own = factored_but(stage, [threads])
    own.store_in("shared")
    return own


def combine_partials(
    s: Schedule, stages: list[Stage], results: Sequence[Var], splits: Sequence[Var], by_result: bool = False
) -> None:
    """Schedules a second launch. It is bound by latency, so each thread makes few loads, and all at once.

    If the partials lie `by_result`, a warp reads along one result's, and even a few results make many blocks.
    """
    gpu = gpu_of(s)
    kernels = gpu.kernels
    costs = kernels.second_launch
    least_across = 1 if by_result or not results else kernels.least_threads_x
    most_along = costs.most_threads_per_result if least_across > 1 else costs.threads
    if count(splits) > most_along * kernels.most_serial_partials:
        most_along = gpu.max_threads // least_across
    along = min(power_of_two_above(count(splits) / costs.thread_partials), most_along)
    across = min(max(least_across, costs.threads // along), power_of_two_above(count(results)))
    across_axis, along_axis = ("thread.y", "thread.x") if by_result else ("thread.x", "thread.y")
    total = stages[0]
    outer = {}
    if results:
        block, x = split(total, merged(total, results), across)
        outer = {block: "block.x", x: across_axis}
    step, y = split(total, merged(total, splits), along)
    if count([step]) <= kernels.most_serial_partials:
        steps = {fixed(total, step): "unroll"}
    else:
        trip, step = split(total, step, costs.trip_partials)
        steps = {trip: "serial", step: "unroll"}
    bind(total, outer | steps | {y: along_axis})
    s.transform_like(total, stages)
    for stage in stages if results else ():
        if stage.outputs and not s.producers(stage):  # such as a dropout mask, which would run in the first launch
            nest(stage, total, x)
