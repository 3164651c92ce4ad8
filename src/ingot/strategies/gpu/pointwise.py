"""Fusions with no reduction."""

from ingot.index import Var
from ingot.ir.machine import Gpu
from ingot.ir.memory import ALIGNED
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split
from ingot.strategies.problem import Access, Problem, clamp, count, most
from ingot.strategies.recipe import Recipe

THREADS = 512
TILE_THREADS = 256
BYTES_IN_FLIGHT = 16  # of the largest tensor, for each thread. Less leaves latency unhidden, and more gains nothing
BANK_ROW = 128  # bytes: one word from each bank of shared memory
LEAST_TILED = 16  # a shorter axis is contiguous enough within one warp's reach


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    lanes = problem.lanes(problem.axes)
    threads = -(-count(problem.axes) // lanes)
    moved = max(access.bytes for access in problem.heavy) / threads
    spare = threads // (gpu.processors * gpu.max_threads * 2)  # how many times over they fill the machine
    unroll = clamp(min(round(BYTES_IN_FLIGHT / max(moved, 4)), spare), 1, 4 if problem.cost * lanes < 512 else 1)
    plain = Recipe(flat, lanes=lanes, threads=clamp(-(-threads // 32) * 32, 32, THREADS if spare else 128), unroll=unroll)
    others = [plain.but(threads=t, unroll=u) for t in (128, 256, 512) for u in (1, 2, 4)]
    across = _transposed_axis(problem)
    if across is None:
        return [plain, *others]
    turned = [access for access in problem.heavy if access.leading(problem.axes) is across]
    size = max(access.buffer.dtype.size for access in turned)
    tile = 64 if size * len(turned) <= 8 and min(most(across.extent), most(problem.axes[-1].extent)) > 32 else 32
    tiles = Recipe(transpose, across=problem.axes.index(across), tile=tile, threads=TILE_THREADS)
    return [tiles, tiles.but(threads=128), tiles.but(tile=32, threads=128), plain] if len(turned) <= 8 else [plain]


def flat(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int) -> None:
    """One run through memory. A thread takes `unroll` vectors, each next to its neighbour's."""
    if problem.axes:
        out = s.stages[-1]
        block, step, thread, lane = split(out, merged(out, problem.axes), unroll, threads, lanes)
        bind(out, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
        s.transform_like(out)
    s.inline_most()


def _transposed_axis(problem: Problem) -> Var | None:
    """The axis that some of the traffic runs along, if that is not the innermost."""
    if count(problem.axes) < 1 << 12 or most(problem.axes[-1].extent) < LEAST_TILED:
        return None
    for access in problem.heavy:
        axis = access.leading(problem.axes)
        if axis not in (None, problem.axes[-1]) and problem.axes[-1] in access.address.leaves:
            assert axis is not None
            if most(axis.extent) >= LEAST_TILED:
                return axis
    return None


def transpose(s: Schedule, problem: Problem, across: int, tile: int, threads: int) -> None:
    """Square tiles. Tensors that lie the other way pass through shared memory, so that all traffic is coalesced."""
    inner, other = problem.axes[-1], problem.axes[across]
    turned = [
        access for access in problem.heavy if access.leading(problem.axes) is other and inner in access.address.leaves
    ]

    def walk_tile(stage: Stage, slow: Var, fast: Var, accesses: list[Access]) -> int:
        """Has consecutive threads walk the tile along `fast`. Returns the lanes of a vector."""
        widest = min(
            (
                access.width([fast], ALIGNED // access.buffer.dtype.size) // access.buffer.dtype.size
                for access in accesses
            ),
            default=1,
        )
        lanes = min(widest, tile * tile // threads)
        tiles = {axis: split(stage, axis, tile) for axis in (other, inner)}
        block = merged(stage, [tiles[axis][0] if axis in tiles else axis for axis in problem.axes])
        step, thread, lane = split(stage, merged(stage, [tiles[slow][1], tiles[fast][1]]), threads, lanes)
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
    lanes = walk_tile(straight[-1], other, inner, [a for a in problem.heavy if a.leading(problem.axes) is inner])
    s.transform_like(straight[-1], straight)
    for copy, (stage, access) in zip(copies, held, strict=True):
        walk_tile(copy, inner, other, [access])
        stage.store_in("shared")
        stage.order_storage(copy)
        # A thread's lanes lie in successive rows of the tile, so threads that are `lanes` rows apart must differ in bank.
        unit = ALIGNED // access.buffer.dtype.size
        stage.swizzle(unit, min(BANK_ROW // ALIGNED, tile // unit), tile * lanes)
    s.inline_most(straight)
