"""Fusions with no reduction."""

import math

from ingot.index import Var, product, stride_of
from ingot.ir.machine import WARP, Gpu
from ingot.ir.memory import ALIGNED
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import along, bind, merged, split
from ingot.strategies.problem import Access, Problem, clamp, count, most
from ingot.strategies.recipe import Recipe

THREADS = 512
TILE_THREADS = 256
LEAST_REPEATS = 8
BYTES_IN_FLIGHT = 16  # of the largest tensor, for each thread. Less leaves latency unhidden, and more gains nothing
BANK_ROW = 128  # bytes: one word from each bank of shared memory
LONG_ROW = 8192  # the part of a block that hangs over the end of such a row costs little
LEAST_TILED = 16  # a shorter axis is contiguous enough within one warp's reach


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    lanes = problem.lanes(problem.axes)
    threads = -(-count(problem.axes) // lanes)
    moved = max(access.bytes for access in problem.heavy) / threads
    spare = threads // (gpu.processors * gpu.max_threads * 2)  # how many times over they fill the machine
    unroll = clamp(min(round(BYTES_IN_FLIGHT / max(moved, 4)), spare), 1, 4 if problem.cost * lanes < 512 else 1)
    plain = Recipe(
        flat, lanes=lanes, threads=clamp(-(-threads // 32) * 32, 32, THREADS if spare else 128), unroll=unroll
    )
    others = [plain.but(threads=t, unroll=u) for t, u in ((256, 1), (1024, 1), (128, 2), (256, 2), (256, 4), (128, 1))]
    across = _transposed_axes(problem)
    if not across and _has_long_odd_rows(problem, lanes):
        lanes = problem.aligned_lanes(problem.axes[-1:])
        shapes = (
            ((256, 2), (128, 2), (128, 4), (256, 1), (256, 4), (512, 1), (512, 2))
            if lanes > 2
            else ((256, 8), (256, 4), (128, 16))
        )
        return [*(Recipe(along_rows, lanes=lanes, threads=t, unroll=u) for t, u in shapes), plain]
    if not across and (fitted := _padded_recipes(problem) or _interleaving_recipes(problem)):
        return [*fitted, plain]
    if not across:
        repeated, at = max(
            ((_repeated_bytes(problem, at, lanes), at) for at in range(len(problem.axes) - 1)), default=(0, 0)
        )
        keeping = _keeping_recipes(problem, at, lanes, spare) if repeated and spare else []
        return [*keeping, plain] if keeping and repeated > 2 * moved else [plain, *others, *keeping[:3]]
    turned = [access for access in problem.heavy if access.leading(problem.axes) is across[-1]]
    size = max(access.buffer.dtype.size for access in turned)
    tile = 64 if size * len(turned) <= 8 and min(count(across), most(problem.axes[-1].extent)) > 32 else 32
    tiles = Recipe(transpose, across=tuple(map(problem.axes.index, across)), tile=tile, threads=TILE_THREADS)
    return [tiles, tiles.but(threads=128), tiles.but(tile=32, threads=128), plain] if len(turned) <= 8 else [plain]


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
    lanes = ALIGNED // max(access.buffer.dtype.size for access in problem.heavy)
    if len(problem.axes) < 2 or problem.axes[-1].extent.divisor % lanes == 0 or count(problem.axes[-1:]) < 8 * lanes:
        return []
    stores = [access for access in problem.heavy if access.value is None]
    if not stores or any(a.width(problem.axes[-1:], lanes) < lanes * a.buffer.dtype.size for a in stores):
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
        if short is not None and short.extent.constant and short.extent.constant < LEAST_TILED:
            lanes, at = max(1, ALIGNED // 2 // access.buffer.dtype.size), problem.axes.index(short)
            if stride_of(access.address, problem.axes[-1]) is short.extent and count(problem.axes[-1:]) >= WARP:
                return [Recipe(deinterleave, at=at, lanes=n, threads=256) for n in (lanes, 2 * lanes, -(-lanes // 2))]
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
    return sum(access.buffer.dtype.size * lanes for access in same if not access.address.leaves.isdisjoint(inner))


def _keeping_recipes(problem: Problem, at: int, lanes: int, spare: int) -> list[Recipe]:
    unroll = clamp(spare, 2, 4)
    shapes = [
        (lanes, 256, unroll, 1),
        (lanes, 128, 2, 1),
        (lanes, 256, 2, 1),
        (lanes, 128, 4, 1),
        (lanes, 256, 2, 4),
        (lanes, 128, 4, 4),
    ]
    shapes += [(lanes // 2, 256, 8, 1), (lanes // 2, 256, 4, 2)] * (lanes > 2)
    found = []
    for width, threads, unroll, trips in shapes:
        vectors = count(problem.axes[at + 1 :]) // width
        wide = vectors if vectors <= threads else min(range(threads, 64, -WARP), key=lambda n: -vectors % n)
        whole_warps = WARP // math.gcd(WARP, wide)
        deep = (
            max(1, round(threads / wide / whole_warps)) * whole_warps if wide * whole_warps <= 512 else threads // wide
        )
        deep = clamp(deep, 1, most(problem.axes[at].extent) // (unroll * trips))
        found.append(Recipe(down_columns, at=at, lanes=width, wide=wide, deep=deep, unroll=unroll, trips=trips))
    return found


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


def along_rows(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """Each block stays within one row, so what is constant along the row is computed once for each thread."""
    out = s.stages[-1]
    piece, step, thread, lane = split(out, along(out, problem, problem.axes[-1:], lanes), unroll, threads, lanes)
    block = merged(out, [*problem.axes[:-1], piece])
    bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(out)
    s.inline_most()


def _transposed_axes(problem: Problem) -> list[Var]:
    """The axes that some of the traffic runs along, outermost first, if those are not the innermost."""
    if count(problem.axes) < 1 << 12 or most(problem.axes[-1].extent) < LEAST_TILED:
        return []
    *outer, inner = problem.axes
    for access in problem.heavy:
        if (axis := access.leading(problem.axes)) is not None and axis is not inner and inner in access.address.leaves:
            run = [axis]
            while count(run) < LEAST_TILED:
                length = product(axis.extent for axis in run)
                if not (following := [a for a in outer if a not in run and stride_of(access.address, a) is length]):
                    break
                run.insert(0, following[0])
            if count(run) >= LEAST_TILED:
                return run
    return []


def transpose(s: Schedule, problem: Problem, across: tuple[int, ...], tile: int, threads: int) -> None:
    """Square tiles. Tensors that lie the other way pass through shared memory, so that all traffic is coalesced."""
    inner, run = problem.axes[-1], [problem.axes[at] for at in across]
    turned = [
        access for access in problem.heavy if access.leading(problem.axes) is run[-1] and inner in access.address.leaves
    ]

    def walk_tile(stage: Stage, fast: list[Var], accesses: list[Access]) -> int:
        """Has consecutive threads walk the tile along the `fast` axes. Returns the lanes of a vector."""
        widest = min(
            (
                access.width(fast, ALIGNED // access.buffer.dtype.size) // access.buffer.dtype.size
                for access in accesses
            ),
            default=1,
        )
        lanes = min(widest, tile * tile // threads)
        tiles = {run[-1]: split(stage, merged(stage, run), tile), inner: split(stage, inner, tile)}
        block = merged(
            stage, [tiles[axis][0] if axis in tiles else axis for axis in problem.axes if axis not in run[:-1]]
        )
        inside = [tiles[axis][1] for axis in sorted(tiles, key=lambda axis: axis in fast)]
        step, thread, lane = split(stage, merged(stage, inside), threads, lanes)
        bind(stage, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
        return lanes

    held: list[tuple[Stage, Access]] = []
    copies: list[Stage] = []
    for access in turned:
        if access.value is not None:
            user = next(stage for stage in s.stages if stage.uses(access.value))
            held.append((user.cache(access.value), access))
            copies.append(held[-1][0])
        elif (writer := s.stage_of(access.func)) not in copies:  # type: ignore[arg-type]
            held.append((writer.cache_write(), access))
            copies.append(writer)
    straight = [stage for stage in s.stages if stage not in copies]
    lanes = walk_tile(straight[-1], [inner], [a for a in problem.heavy if a.leading(problem.axes) is inner])
    s.transform_like(straight[-1], straight)
    for copy, (stage, access) in zip(copies, held, strict=True):
        walk_tile(copy, run, [access])
        stage.store_in("shared")
        stage.order_storage(copy)
        # A thread's lanes lie in successive rows of the tile, so threads `lanes` rows apart must differ in bank.
        unit = ALIGNED // access.buffer.dtype.size
        stage.swizzle(unit, min(BANK_ROW // ALIGNED, tile // unit), tile * lanes)
    s.inline_most(straight)
