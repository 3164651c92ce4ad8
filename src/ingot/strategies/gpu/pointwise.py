"""Fusions with no reduction."""

import math

from ingot.index import stride_of
from ingot.ir.memory import ALIGNED
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, merged, split
from ingot.strategies.gpu import transposes
from ingot.strategies.gpu.common import LEAST_THREADS
from ingot.strategies.problem import Problem, clamp, count, divide_up, most, power_of_two_above
from ingot.strategies.recipe import Recipe

THREADS = 512
LEAST_REPEATS = 8
BYTES_IN_FLIGHT = 16  # of the largest tensor, for each thread. Less leaves latency unhidden, and more gains nothing
LONG_ROW = 8192  # the part of a block that hangs over the end of such a row costs little


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    lanes = problem.lanes(problem.axes)
    vectors = divide_up(count(problem.axes), lanes)
    moved = problem.heavy[0].bytes / vectors  # of the largest tensor, for each vector
    spare = vectors // (gpu.sms * gpu.max_threads * 2)  # how many times over they fill the machine
    unroll = clamp(min(round(BYTES_IN_FLIGHT / max(moved, 4)), spare), 1, 4 if problem.cost * lanes < 512 else 1)
    threads = clamp(divide_up(vectors, WARP) * WARP, WARP, THREADS if spare else LEAST_THREADS)
    plain = Recipe(flat, lanes=lanes, threads=threads, unroll=unroll)
    if tiled := transposes.recipes(problem):
        return [*tiled, plain]
    if fitted := _long_row_recipes(problem, lanes) or _padded_recipes(problem) or _interleaving_recipes(problem):
        return [*fitted, plain]
    outer = range(len(problem.axes) - 1)
    repeated, at = max(((_repeated_bytes(problem, at, lanes), at) for at in outer), default=(0, 0))
    keeping = _keeping_recipes(problem, at, lanes, spare) if repeated and spare else []
    if keeping and repeated > 2 * moved:
        return [*keeping, plain]
    shapes = (256, 1), (1024, 1), (128, 2), (256, 2), (256, 4), (128, 1)
    return [plain, *(plain.but(threads=threads, unroll=unroll) for threads, unroll in shapes), *keeping[:3]]


def flat(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """One run through memory. A thread takes `unroll` vectors, each next to its neighbour's."""
    if problem.axes:
        out = s.stages[-1]
        block, step, thread, lane = split(out, merged(out, problem.axes), unroll, threads, lanes)
        bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
        s.transform_like(out)
    s.inline_most()


def _padded_recipes(problem: Problem) -> list[Recipe]:
    """For results whose rows are aligned, but not whole vectors long."""
    lanes = problem.most_lanes
    if len(problem.axes) < 2 or problem.axes[-1].extent.divisor % lanes == 0 or count(problem.axes[-1:]) < 8 * lanes:
        return []
    stores = [access for access in problem.heavy if access.value is None]
    if not stores or any(a.width(problem.axes[-1:], lanes) < lanes * a.element_bytes for a in stores):
        return []
    shapes = [(lanes, 256, 1), (lanes, 256, 2), (lanes, 128, 4), (max(1, lanes // 2), 256, 4)]
    return [Recipe(padded_rows, lanes=n, threads=t, unroll=u) for n, t, u in dict.fromkeys(shapes)]


def padded_rows(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """Vectors start afresh in each row, so stores fill whole sectors. The cache makes up for narrow loads."""
    out = s.stages[-1]
    lines, vector, lane = split(out, problem.axes[-1], 8, lanes)
    block, step, thread = split(out, merged(out, [*problem.axes[:-1], lines, vector]), unroll, threads)
    bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()


def _interleaving_recipes(problem: Problem) -> list[Recipe]:
    """For an input in which a short outer axis is the contiguous one, as the colours of an image can be."""
    for access in (access for access in problem.heavy if access.value is not None):
        short = access.leading(problem.axes[:-1])
        if short is not None and short.extent.constant and short.extent.constant < transposes.LEAST_TILED:
            lanes, at = max(1, ALIGNED // 2 // access.element_bytes), problem.axes.index(short)
            if stride_of(access.address, problem.axes[-1]) is short.extent and count(problem.axes[-1:]) >= WARP:
                widths = lanes, 2 * lanes, divide_up(lanes, 2)
                return [Recipe(deinterleave, at=at, lanes=width, threads=256) for width in widths]
    return []


def deinterleave(s: Schedule, problem: Problem, at: int, lanes: int, threads: int) -> None:
    """A thread takes all of the short axis `at` for each of its lanes, and so transposes in its registers."""
    out, short = s.stages[-1], problem.axes[at]
    block, thread, lane = split(out, merged(out, [axis for axis in problem.axes if axis is not short]), threads, lanes)
    bind(out, {block: "block.x", thread: "thread.x", merged(out, [lane, short]): "vector"})
    s.transform_like(out)
    s.inline_most()


def _repeated_bytes(problem: Problem, at: int, lanes: int) -> int:
    """What a thread loads for each vector, and would load again one step further along axis `at`."""
    axis, inner = problem.axes[at], problem.axes[at + 1 :]
    if any(a.extent.constant is None for a in inner) or count(inner) % lanes or axis.extent.hi < LEAST_REPEATS:
        return 0
    same = [access for access in problem.accesses if axis not in access.address.leaves]
    return sum(access.element_bytes * lanes for access in same if not access.address.leaves.isdisjoint(inner))


def _keeping_recipes(problem: Problem, at: int, lanes: int, spare: int) -> list[Recipe]:
    shapes = [(256, clamp(spare, 2, 4), 1), (128, 2, 1), (256, 2, 1), (128, 4, 1), (256, 2, 4), (128, 4, 4)]
    found = [_keeping(problem, at, lanes, *shape) for shape in shapes]
    if lanes > 2:
        found += [_keeping(problem, at, lanes // 2, *shape) for shape in ((256, 8, 1), (256, 4, 2))]
    return found


def _keeping(problem: Problem, at: int, lanes: int, threads: int, unroll: int, trips: int) -> Recipe:
    """About so many threads: `wide` across the columns, times `deep` along axis `at`."""
    vectors, rows = count(problem.axes[at + 1 :]) // lanes, most(problem.axes[at].extent)
    wide = vectors if vectors <= threads else min(range(threads, 64, -WARP), key=lambda n: -vectors % n)
    whole_warps = WARP // math.gcd(WARP, wide)
    deep = max(1, round(threads / wide / whole_warps)) * whole_warps if wide * whole_warps <= 512 else threads // wide
    if deep * unroll * trips > rows:  # one block takes all of a short axis, or the next would be nearly idle
        unroll = min(unroll, power_of_two_above((unroll + 1) / 2))
        deep = divide_up(rows, unroll * trips)
    return Recipe(down_columns, at=at, lanes=lanes, wide=wide, deep=max(1, deep), unroll=unroll, trips=trips)


def down_columns(
    s: Schedule, problem: Problem, at: int, lanes: int, wide: int, deep: int, unroll: int, trips: int
) -> None:
    """A thread stays in its columns and steps along axis `at`, so it keeps what does not change, such as a bias."""
    out = s.stages[-1]
    piece, trip, step, y = split(out, problem.axes[at], trips, unroll, deep)
    tile, x, lane = split(out, merged(out, problem.axes[at + 1 :]), wide, lanes)
    block = merged(out, [*problem.axes[:at], piece, tile])
    out.occupy(1)
    bind(out, {block: "block.x", trip: "serial", step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()


def _has_long_odd_rows(problem: Problem, lanes: int) -> bool:
    """Whether vectors would straddle rows, so that each lane had to fetch its own row's values."""
    if len(problem.axes) < 2 or problem.axes[-1].extent.divisor % lanes == 0 or problem.axes[-1].extent.lo < LONG_ROW:
        return False
    per_row = [access for access in problem.accesses if not access.address.leaves.isdisjoint(problem.axes[:-1])]
    return sum(problem.axes[-1] not in access.address.leaves for access in per_row) > 1


def _long_row_recipes(problem: Problem, lanes: int) -> list[Recipe]:
    if not _has_long_odd_rows(problem, lanes):
        return []
    lanes = problem.aligned_lanes(problem.axes[-1:])
    wide = (256, 2), (128, 2), (128, 4), (256, 1), (256, 4), (512, 1), (512, 2)
    shapes = wide if lanes > 2 else ((256, 8), (256, 4), (128, 16))
    return [Recipe(along_rows, lanes=lanes, threads=threads, unroll=unroll) for threads, unroll in shapes]


def along_rows(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """Each block stays within one row, so what is constant along the row is computed once for each thread."""
    out = s.stages[-1]
    piece, step, thread, lane = split(out, along(out, problem, problem.axes[-1:], lanes), unroll, threads, lanes)
    block = merged(out, [*problem.axes[:-1], piece])
    bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()
