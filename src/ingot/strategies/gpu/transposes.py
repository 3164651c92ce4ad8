"""Fusions with no reduction, some of whose tensors lie the other way in memory."""

from ingot.index import Var, product, stride_of
from ingot.ir.memory import ALIGNED
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split, user_of, without
from ingot.strategies.problem import Access, Problem, clamp, count, divide_up, most
from ingot.strategies.recipe import Recipe

LEAST_TILED = 16  # a shorter axis is contiguous enough within one warp's reach
MOST_TURNED = 8  # tensors, each of which has a tile in shared memory
WIDEST, LEAST_WIDEST_TILES, MOST_EXCESS = 128, 1024, 1.05
BANK_ROW = 128  # bytes: one word from each bank of shared memory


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


def _turned(problem: Problem, across: list[Var]) -> list[Access]:
    inner = problem.axes[-1]
    return [a for a in problem.heavy if a.leading(problem.axes) is across[-1] and inner in a.address.leaves]


def recipes(problem: Problem) -> list[Recipe]:
    """There are none unless some of the traffic lies the other way."""
    if not (across := _transposed_axes(problem)) or len(turned := _turned(problem, across)) > MOST_TURNED:
        return []
    sizes = [access.element_bytes for access in turned]
    is_large = max(sizes) * len(turned) <= 8 and min(count(across), most(problem.axes[-1].extent)) > 32
    tile = WIDEST if _suits_widest(problem, across, sizes) else 64 if is_large else 32
    # A thread moves one whole vector of the narrowest type. More of them in turn take 1% longer.
    threads = clamp(tile * tile * min(access.element_bytes for access in problem.heavy) // ALIGNED, 256, 512)
    tiles = Recipe(transpose, across=tuple(map(problem.axes.index, across)), tile=tile, threads=threads)
    smaller = tiles.but(tile=min(tile, 64))
    others = smaller, smaller.but(threads=256), smaller.but(threads=128), tiles.but(tile=32, threads=128)
    return list(dict.fromkeys([tiles, *others]))


def _suits_widest(problem: Problem, across: list[Var], sizes: list[int]) -> bool:
    """Memory is 1% faster in runs of 256 bytes than of 128. That takes many tiles, and nearly whole ones."""
    sides = [problem.axes[-1:], across]
    is_fixed = all(axis.extent.constant for axis in problem.axes)
    is_whole = all(divide_up(count(side), WIDEST) * WIDEST <= MOST_EXCESS * count(side) for side in sides)
    is_light = len(problem.heavy) <= 3 and {access.element_bytes for access in problem.heavy} == {2}
    return sizes == [2] and is_light and is_fixed and is_whole and count(problem.axes) >= LEAST_WIDEST_TILES * WIDEST**2


def transpose(s: Schedule, problem: Problem, across: tuple[int, ...], tile: int, threads: int) -> None:
    """Square tiles. Tensors that lie the other way pass through shared memory, so that all traffic is coalesced."""
    inner, run = problem.axes[-1], [problem.axes[at] for at in across]

    def walk_tile(stage: Stage, fast: list[Var], accesses: list[Access]) -> int:
        """Has consecutive threads walk the tile along the `fast` axes. Returns the lanes of a vector."""
        widest = min((a.width(fast, ALIGNED // a.element_bytes) // a.element_bytes for a in accesses), default=1)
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
    for access in _turned(problem, run):
        if access.value is not None:
            held.append((user_of(access.value, s.stages).cache(access.value), access))
            copies.append(held[-1][0])
        elif (writer := s.stage_of(access.func)) not in copies:  # type: ignore[arg-type]
            held.append((writer.cache_write(), access))
            copies.append(writer)
    straight = without(s.stages, copies)
    lanes = walk_tile(straight[-1], [inner], [a for a in problem.heavy if a.leading(problem.axes) is inner])
    s.transform_like(straight[-1], straight)
    for copy, (stage, access) in zip(copies, held, strict=True):
        walk_tile(copy, run, [access])
        stage.store_in("shared")
        stage.order_storage(copy)
        # A thread's lanes lie in successive rows of the tile, so threads `lanes` rows apart must differ in bank.
        unit = ALIGNED // access.element_bytes
        stage.swizzle(unit, min(BANK_ROW // ALIGNED, tile // unit), tile * lanes)
    s.inline_most(straight)
