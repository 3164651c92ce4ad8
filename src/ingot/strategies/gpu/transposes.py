"""Fusions with no reduction, some of whose tensors are transposed in memory."""

from ingot.index import Var, product, stride_of
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.machines.costs.gpu import TransposeCosts
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split, user_of, without
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, divide_up, most
from ingot.strategies.recipe import Recipe

MOST_TRANSPOSED = 8  # tensors. Each has its own tile in shared memory, and its own copy in the code
BANK_ROW = 128  # bytes: one word from each bank of shared memory


def _transposed_axes(problem: Problem, costs: TransposeCosts) -> list[Var]:
    """The axes that some of the traffic runs along, outermost first, if those are not the innermost."""
    if count(problem.axes) < costs.least_elements or most(problem.axes[-1].extent) < costs.least_side_elements:
        return []
    *outer, inner = problem.axes
    for access in problem.heavy:
        if (axis := access.leading(problem.axes)) is not None and axis is not inner and inner in access.address.leaves:
            run = [axis]
            while count(run) < costs.least_side_elements:
                length = product(axis.extent for axis in run)
                if not (following := [a for a in outer if a not in run and stride_of(access.address, a) is length]):
                    break
                run.insert(0, following[0])
            if count(run) >= costs.least_side_elements:
                return run
    return []


def _transposed_accesses(problem: Problem, across: list[Var]) -> list[GlobalAccess]:
    inner = problem.axes[-1]
    return [a for a in problem.heavy if a.leading(problem.axes) is across[-1] and inner in a.address.leaves]


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """There are none unless some of the traffic is transposed."""
    costs = gpu.kernels.transpose
    across = _transposed_axes(problem, costs)
    if not across or len(_transposed_accesses(problem, across)) > MOST_TRANSPOSED:
        return []
    tile = _tile_side(problem, costs, across)
    # A thread moves one whole vector of the narrowest type. Several, one after another, take 1% longer.
    vectors = tile * tile * min(access.element_bytes for access in problem.heavy) // ALIGNED
    threads = clamp(vectors, costs.least_threads, costs.most_threads)
    best = Recipe(transpose, across=tuple(map(problem.axes.index, across)), tile=tile, threads=threads)
    smaller = best.but(tile=min(tile, costs.tile_elements))
    fewest = smaller.but(threads=gpu.kernels.least_threads)
    rivals = smaller, smaller.but(threads=costs.least_threads), fewest, fewest.but(tile=costs.small_tile_elements)
    return list(dict.fromkeys([best, *rivals]))


def _tile_side(problem: Problem, costs: TransposeCosts, across: list[Var]) -> int:
    sizes = [access.element_bytes for access in _transposed_accesses(problem, across)]
    sides = count(problem.axes[-1:]), count(across)
    if len(sizes) == 1 and _suits_wide_tiles(problem, costs, sides):
        return costs.wide_tile_elements
    if max(sizes) * len(sizes) <= costs.most_point_bytes and min(sides) > costs.small_tile_elements:
        return costs.tile_elements
    return costs.small_tile_elements


def _suits_wide_tiles(problem: Problem, costs: TransposeCosts, sides: tuple[int, int]) -> bool:
    """Their gain is small, so it takes few tensors, all of 16 bits, and many tiles that are nearly whole."""
    tile = costs.wide_tile_elements
    is_light = len(problem.heavy) <= costs.most_wide_tensors and all(a.element_bytes == 2 for a in problem.heavy)
    is_static = all(axis.extent.constant for axis in problem.axes)
    is_whole = all(divide_up(side, tile) * tile <= costs.most_wide_padding_ratio * side for side in sides)
    return is_light and is_static and is_whole and count(problem.axes) >= costs.least_wide_tiles * tile**2


def transpose(s: Schedule, problem: Problem, across: tuple[int, ...], tile: int, threads: int) -> None:
    """Square tiles. Transposed tensors pass through shared memory, so that all traffic is coalesced."""
    inner = problem.axes[-1]
    run = [problem.axes[at] for at in across]

    def walk_tile(stage: Stage, fast: list[Var], accesses: list[GlobalAccess]) -> int:
        """Has consecutive threads walk the tile along the `fast` axes. Returns the lanes of a vector."""
        widest = min((a.width(fast, ALIGNED // a.element_bytes) // a.element_bytes for a in accesses), default=1)
        lanes = min(widest, tile * tile // threads)
        tiles = {run[-1]: split(stage, merged(stage, run), tile), inner: split(stage, inner, tile)}
        outside = [tiles[axis][0] if axis in tiles else axis for axis in problem.axes if axis not in run[:-1]]
        block = merged(stage, outside)
        inside = [tiles[axis][1] for axis in sorted(tiles, key=lambda axis: axis in fast)]
        step, thread, lane = split(stage, merged(stage, inside), threads, lanes)
        bind(stage, {block: "block.x", step: "unroll", thread: "thread.x", lane: "vector"})
        return lanes

    held: list[tuple[Stage, GlobalAccess]] = []
    copies: list[Stage] = []
    for access in _transposed_accesses(problem, run):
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
