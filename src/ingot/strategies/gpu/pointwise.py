"""Fusions with no reduction."""

import math

from ingot.index import stride_of
from ingot.ir.values import Holds
from ingot.machines import REGISTER_BYTES, WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, merged, split
from ingot.strategies.gpu.common import aligned_lanes, gpu_of, is_narrow, wave_threads, whole_warps
from ingot.strategies.gpu.slabs import rows_in_slabs
from ingot.strategies.problem import Problem, clamp, count, divide_up, most, power_of_two_above
from ingot.strategies.recipe import FEW_RIVALS, Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    costs = gpu.kernels.pointwise
    lanes = problem.lanes(problem.axes)
    vectors = divide_up(count(problem.axes), lanes)
    moved = problem.heavy[0].bytes / vectors  # of the largest tensor, for each vector
    waves = vectors // wave_threads(gpu)
    wanted_unroll = round(costs.bytes_in_flight / max(moved, REGISTER_BYTES))
    most_unroll = costs.most_unroll if problem.cost * lanes < costs.most_unrolled_ops else 1
    threads = whole_warps(vectors, costs.threads if waves else gpu.kernels.least_threads)
    plain = Recipe(flat, lanes=lanes, threads=threads, unroll=clamp(min(wanted_unroll, waves), 1, most_unroll))

    fitted = (
        _long_row_recipes(problem, gpu, lanes) or _padded_recipes(problem, gpu) or _deinterleaving_recipes(problem, gpu)
    )
    if fitted:
        return [*fitted, plain]
    outer = range(len(problem.axes) - 1)
    repeated, at = max(((_repeated_bytes(problem, gpu, at, lanes), at) for at in outer), default=(0, 0))
    keeping = _broadcast_recipes(problem, gpu, at, lanes, waves) if repeated and waves else []
    if keeping and repeated > gpu.kernels.broadcast.least_traffic_ratio * moved and _fills_a_block(keeping[0]):
        return [*keeping, plain]
    rivals = [plain.but(threads=threads, unroll=unroll) for threads, unroll in costs.rival_shapes]
    return [plain, *rivals, *keeping[:FEW_RIVALS]]


def flat(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int, slab: int = 0) -> None:
    """One run through memory. A thread takes `unroll` vectors, each next to its neighbour's."""
    if problem.axes:
        out = s.stages[-1]
        block, step, thread, lane = split(out, rows_in_slabs(out, problem, slab), unroll, threads, lanes)
        bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
        s.transform_like(out)
    s.inline_most()


def _padded_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """For results whose rows are aligned, but not whole vectors long."""
    costs = gpu.kernels.pointwise
    lanes = problem.most_lanes
    row = problem.axes[-1:]
    if len(problem.axes) < 2 or row[0].extent.divisor % lanes == 0 or count(row) < costs.padded_row_vectors * lanes:
        return []
    stores = [access for access in problem.heavy if access.value is None]
    if not stores or any(store.width(row, lanes) < lanes * store.element_bytes for store in stores):
        return []
    shapes = [(lanes, *shape) for shape in costs.padded_shapes]
    shapes.append((max(1, lanes // 2), *costs.padded_half_vector_shape))
    return [Recipe(padded_rows, lanes=width, threads=threads, unroll=unroll) for width, threads, unroll in shapes]


def padded_rows(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """Vectors start afresh in each row, so stores fill whole sectors. The cache makes up for narrow loads."""
    out = s.stages[-1]
    lines, vector, lane = split(out, problem.axes[-1], gpu_of(s).kernels.pointwise.padded_row_vectors, lanes)
    block, step, thread = split(out, merged(out, [*problem.axes[:-1], lines, vector]), unroll, threads)
    bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()


def _deinterleaving_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """For an input in which a short outer axis is the contiguous one, as the colours of an image can be."""
    costs = gpu.kernels.pointwise
    for load in (access for access in problem.heavy if access.value is not None):
        short = load.leading(problem.axes[:-1])
        if short is None or not 0 < (short.extent.constant or 0) <= costs.most_deinterleaved:
            continue
        if stride_of(load.address, problem.axes[-1]) is short.extent and count(problem.axes[-1:]) >= WARP:
            lanes = max(1, costs.deinterleave_vector_bytes // load.element_bytes)
            best = Recipe(deinterleave, at=problem.axes.index(short), lanes=lanes, threads=costs.deinterleave_threads)
            return [best, best.but(lanes=2 * lanes), best.but(lanes=divide_up(lanes, 2))]
    return []


def deinterleave(s: Schedule, problem: Problem, at: int, lanes: int, threads: int) -> None:
    """A thread takes all of the short axis `at` for each of its lanes, and so transposes in its registers."""
    out = s.stages[-1]
    short = problem.axes[at]
    block, thread, lane = split(out, merged(out, [axis for axis in problem.axes if axis is not short]), threads, lanes)
    bind(out, {block: "block.x", thread: "thread.x", merged(out, [lane, short]): "vector"})
    s.transform_like(out)
    s.inline_most()


def _repeated_bytes(problem: Problem, gpu: Gpu, at: int, lanes: int) -> int:
    """What a thread loads for each vector, and would load again one step further along axis `at`."""
    axis, *inner = problem.axes[at:]
    is_whole_vectors = all(each.extent.constant is not None for each in inner) and count(inner) % lanes == 0
    if not is_whole_vectors or axis.extent.hi < gpu.kernels.broadcast.least_repeats:
        return 0
    if any(isinstance(value, Holds) and axis in value.leaves for value in problem.fusion.values):
        return 0  # a thread that stays in one piece of a concatenation can skip the others
    same = [access for access in problem.accesses if axis not in access.address.leaves]
    return sum(access.element_bytes * lanes for access in same if not access.address.leaves.isdisjoint(inner))


def _fills_a_block(recipe: Recipe) -> bool:
    """A few short lines do not, and the card cannot start such small blocks fast enough."""
    knobs = dict(recipe.knobs)
    return bool(knobs["threads_x"] * knobs["threads_y"] > WARP)


def _broadcast_recipes(problem: Problem, gpu: Gpu, at: int, lanes: int, waves: int) -> list[Recipe]:
    costs = gpu.kernels.broadcast
    best = costs.threads, clamp(waves, costs.least_unroll, costs.most_unroll), 1
    found = [_broadcast_recipe(problem, gpu, at, lanes, shape) for shape in (best, *costs.rival_shapes)]
    if not is_narrow(gpu, lanes):
        found += [_broadcast_recipe(problem, gpu, at, lanes // 2, shape) for shape in costs.half_vector_shapes]
    return found


def _broadcast_recipe(problem: Problem, gpu: Gpu, at: int, lanes: int, shape: tuple[int, int, int]) -> Recipe:
    """About the shape's threads: `threads_x` across the columns, times `threads_y` along axis `at`."""
    costs = gpu.kernels.broadcast
    threads, unroll, trips = shape
    threads_x = vectors = count(problem.axes[at + 1 :]) // lanes
    if vectors > threads:  # the width that leaves the fewest threads idle
        threads_x = min(range(threads, costs.least_threads_x - 1, -WARP), key=lambda n: -vectors % n, default=threads)
    step = WARP // math.gcd(WARP, threads_x)  # lines that make whole warps
    if threads_x * step <= costs.most_threads:
        threads_y = max(1, round(threads / threads_x / step)) * step
    else:
        threads_y = threads // threads_x
    rows = most(problem.axes[at].extent)
    if threads_y * unroll * trips > rows:  # one block takes all of a short axis, or the next would be nearly idle
        unroll = min(unroll, power_of_two_above((unroll + 1) / 2))
        threads_y = divide_up(rows, unroll * trips)
    return Recipe(
        down_columns, at=at, lanes=lanes, threads_x=threads_x, threads_y=threads_y, unroll=unroll, trips=trips
    )


def down_columns(
    s: Schedule, problem: Problem, at: int, lanes: int, threads_x: int, threads_y: int, unroll: int, trips: int
) -> None:
    """A thread stays in its columns and steps along axis `at`, so it keeps what does not change, such as a bias."""
    out = s.stages[-1]
    chunk, trip, step, y = split(out, problem.axes[at], trips, unroll, threads_y)
    tile, x, lane = split(out, merged(out, problem.axes[at + 1 :]), threads_x, lanes)
    block = merged(out, [*problem.axes[:at], chunk, tile])
    out.occupy(1)
    bind(out, {block: "block.x", trip: "serial", step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()


def _has_long_odd_rows(problem: Problem, gpu: Gpu, lanes: int) -> bool:
    """Whether vectors would straddle rows, so that each lane had to fetch its own row's values."""
    if len(problem.axes) < 2:
        return False
    length = problem.axes[-1].extent
    if length.divisor % lanes == 0 or length.lo < gpu.kernels.pointwise.long_row_elements:
        return False
    per_row = [access for access in problem.accesses if not access.address.leaves.isdisjoint(problem.axes[:-1])]
    return sum(problem.axes[-1] not in access.address.leaves for access in per_row) > 1


def _long_row_recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    if not _has_long_odd_rows(problem, gpu, lanes):
        return []
    costs = gpu.kernels.pointwise
    lanes = aligned_lanes(problem, gpu, problem.axes[-1:])
    shapes = costs.narrow_long_row_shapes if is_narrow(gpu, lanes) else costs.long_row_shapes
    return [Recipe(along_rows, lanes=lanes, threads=threads, unroll=unroll) for threads, unroll in shapes]


def along_rows(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """Each block stays within one row, so what is constant along the row is computed once for each thread."""
    out = s.stages[-1]
    chunk, step, thread, lane = split(out, along(out, problem, problem.axes[-1:], lanes), unroll, threads, lanes)
    block = merged(out, [*problem.axes[:-1], chunk])
    bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()
