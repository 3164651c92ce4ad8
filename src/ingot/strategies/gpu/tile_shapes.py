"""The tiles that are worth trying for a fusion. Each gives every large tensor runs of some length along its memory."""

import math
from collections.abc import Iterator, Sequence

from ingot.index import Var
from ingot.ir.memory import ALIGNED
from ingot.machines import RESERVED_BYTES, Gpu
from ingot.machines.costs.gpu import TileCosts
from ingot.strategies.gpu.tiles import Tile, tiled
from ingot.strategies.orders import disagree, fastest_axis, strides_of
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, divide_up, most, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_STAGED = 8  # tensors. Each has its own tile in shared memory, and its own copy in the code


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """There are none unless the tensors disagree on layout, or rows that lie across memory are needed twice."""
    costs = gpu.kernels.tiles
    is_across = bool(problem.crossing) and not problem.along_rows
    if count(problem.axes) < costs.least_elements or not (is_across or disagree(a.address for a in problem.accesses)):
        return []
    found = []
    for side in _sides(problem, costs):
        for tile in _tiles(problem, costs, side):
            if (tile.staged or is_across) and _fits(tile, gpu):
                found += _recipes_for(tile, gpu)
    return list(dict.fromkeys(found))


def _sides(problem: Problem, costs: TileCosts) -> list[int]:
    """In elements, the best first."""
    heavy = problem.heavy
    sides = [side for side in costs.sides if side * max(each.element_bytes for each in heavy) >= 2 * ALIGNED]
    return [costs.wide_side, *sides] if not problem.columns and _suits_wide_tiles(problem, costs) else sides


def _suits_wide_tiles(problem: Problem, costs: TileCosts) -> bool:
    """Their gain is small, so it takes few tensors, all of 16 bits, and many tiles that are nearly whole."""
    side = costs.wide_side
    heavy = problem.heavy
    extents = [axis.extent.constant for axis in {fastest_axis(each.address) for each in heavy} if axis is not None]
    is_light = len(heavy) <= costs.most_wide_tensors and all(each.element_bytes == 2 for each in heavy)
    is_whole = all(n and divide_up(n, side) * side <= costs.most_wide_padding_ratio * n for n in extents)
    return is_light and is_whole and count(problem.axes) >= costs.least_wide_tiles * side**2


def _tiles(problem: Problem, costs: TileCosts, side: int) -> list[Tile]:
    """One box, walked as each of the large tensors lies. That which stages the fewest bytes comes first."""
    whole = problem.columns if problem.revisits or problem.crossing or count(problem.columns) <= side else ()
    if any(axis.extent.constant is None for axis in whole):
        return []
    lengths = box(problem, costs, side, whole)
    stores_first = sorted(problem.heavy, key=lambda access: access.value is not None)
    orders = (_order_like(each, problem, lengths) for each in stores_first if fastest_axis(each.address) is not None)
    return sorted((Tile(problem, lengths, order) for order in dict.fromkeys(orders)), key=_shared_bytes)


def box(problem: Problem, costs: TileCosts, side: int, whole: Sequence[Var]) -> dict[Var, int]:
    """The lengths of a tile along the axes on which it is longer than one element."""
    lengths = {axis: int(axis.extent) for axis in whole}
    along = {fastest_axis(each.address) for each in problem.heavy}
    tables = [each for each in problem.accesses if each.value is not None and not along.isdisjoint(each.value.leaves)]
    for access in (each for each in problem.heavy + tables if fastest_axis(each.address) is not None):
        for axis, length in _run(access, side):
            lengths[axis] = max(lengths.get(axis, 1), length)
    for axis in problem.axes:  # what is the same along a short axis, as a piece of a stack is, is then loaded once
        is_repeated = any(axis not in each.address.leaves for each in problem.heavy)
        if side > 1 and axis.extent.hi <= costs.most_repeats and is_repeated:
            lengths[axis] = _fitted(axis, costs.most_repeats)
    for axis in strides_of(problem.heavy[0].address):  # a small tile grows as the largest tensor lies
        while math.prod(lengths.values()) < costs.least_tile_elements and lengths.get(axis, 1) < most(axis.extent):
            lengths[axis] = _fitted(axis, 2 * lengths.get(axis, 1))
    return {axis: length for axis, length in lengths.items() if length > 1}


def _run(access: GlobalAccess, side: int) -> Iterator[tuple[Var, int]]:
    """The lengths along its first axes that make about `side` elements in one stretch of memory."""
    strides = strides_of(access.address)
    first = fastest_axis(access.address)
    reach = 0.0
    for axis in sorted(strides, key=lambda axis: axis is not first):
        if side <= 1 or (reach and strides[axis] > 2 * reach):
            return
        yield axis, (length := _fitted(axis, side))
        side = side // length if length == axis.extent.constant else 1
        reach = strides[axis] * length


def _fitted(axis: Var, length: int) -> int:
    """An axis that is not much longer is taken whole, which leaves no ragged tile."""
    extent = axis.extent.constant
    if extent is not None and extent < 2 * length:
        return extent
    return min(power_of_two_above(length), power_of_two_above(most(axis.extent)))


def _order_like(access: GlobalAccess, problem: Problem, lengths: dict[Var, int]) -> tuple[Var, ...]:
    strides = strides_of(access.address)
    first = fastest_axis(access.address)
    axes = (axis for axis in problem.axes if axis in lengths)
    return tuple(sorted(axes, key=lambda axis: (axis is first, -strides.get(axis, math.inf))))


def _shared_bytes(tile: Tile) -> int:
    sizes = ((tile.walk_of(each) if each.value is not None else tile.order, each.element_bytes) for each in tile.staged)
    return sum(tile.size(axes) * size for axes, size in sizes)


def _fits(tile: Tile, gpu: Gpu) -> bool:
    costs = gpu.kernels.tiles
    has_room = _shared_bytes(tile) <= gpu.shared_bytes * gpu.kernels.block_shared_share
    has_registers = tile.size(tile.order) <= costs.most_threads * costs.most_thread_elements
    return has_room and has_registers and len(tile.staged) <= MOST_STAGED


def _recipes_for(tile: Tile, gpu: Gpu) -> list[Recipe]:
    """Without reductions, a thread moves one whole vector of the narrowest type. Several in a row take 1% longer."""
    costs = gpu.kernels.tiles
    problem = tile.problem
    own = costs.reducing_thread_elements if problem.columns else ALIGNED // min(a.element_bytes for a in problem.heavy)
    threads = clamp(power_of_two_above(tile.size(tile.order) / own), costs.least_threads, costs.most_threads)
    recipe = Recipe(
        tiled,
        lengths=tuple(tile.lengths.get(axis, 1) for axis in problem.axes),
        order=tuple(map(problem.axes.index, tile.order)),
    )
    least = max(gpu.kernels.least_threads, tile.size(tile.order) / costs.most_thread_elements)
    fitting = [each for each in (threads, threads // 2, threads * 2) if least <= each <= gpu.max_threads]
    return [recipe.but(threads=each, parts=_parts(tile, gpu, each)) for each in fitting]


def _parts(tile: Tile, gpu: Gpu, threads: int) -> int:
    """As many as make one wave of blocks."""
    if not tile.summed:
        return 1
    by_memory = gpu.shared_bytes // (_shared_bytes(tile) + RESERVED_BYTES)
    by_registers = gpu.kernels.tiles.resident_threads // threads
    resident = clamp(min(by_memory, by_registers), 1, gpu.kernels.columns.blocks_per_sm)
    others = tile.count([axis for axis in tile.problem.axes if axis not in tile.summed])
    return clamp(gpu.sms * resident // others, 1, tile.count(tile.summed))
