"""Short reductions along different axes of one tensor, such as scales for runs of its rows and of its columns.

A block holds a tile that is whole along all the reduced axes, in shared memory. Each stage then walks it in its own
order, and a thread computes a result of a reduction by itself.
"""

from ingot.index import Var
from ingot.ir.memory import ALIGNED
from ingot.machines import BANK_ROW, WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split, user_of, whole_stages
from ingot.strategies.gpu.tile import Tile
from ingot.strategies.gpu.tile_boxes import box
from ingot.strategies.gpu.tiled import spread_over_banks
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, power_of_two_above
from ingot.strategies.recipe import Recipe


def fits_a_tile(gpu: Gpu, elements: int) -> bool:
    """Given those of the smallest tile that is whole along all the reduced axes."""
    return elements <= gpu.kernels.tiles.most_reduced_elements


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    costs = gpu.kernels.tiles
    reductions = problem.reductions + problem.crossing
    whole = [axis for axis in problem.axes if any(axis in func.reduced for func in reductions)]
    found = []
    for side in (*costs.sides, 1):
        tile = Tile(problem, box(problem, costs, side, whole), ())
        held = tile.size(problem.axes) * sum(each.element_bytes for each in _fetched(problem))
        if held <= gpu.shared_bytes * gpu.kernels.block_shared_share or side == 1:
            results = min(tile.size(func.axes) for func in reductions)
            threads = clamp(power_of_two_above(results), WARP, costs.most_threads // 2)
            recipe = Recipe(reduce_in_tile, lengths=tuple(tile.size([axis]) for axis in problem.axes), threads=threads)
            found += [recipe, recipe.but(threads=2 * threads)]
    return list(dict.fromkeys(found))


def _fetched(problem: Problem) -> list[GlobalAccess]:
    """As many as there is sure to be room for. The others are read again, from the cache."""
    loads = (each for each in problem.heavy if each.value is not None and not each.value.loaded)
    return [each for each in loads if each.address.leaves.issuperset(problem.axes)][:1]


def reduce_in_tile(s: Schedule, problem: Problem, lengths: tuple[int, ...], threads: int) -> None:
    """`lengths` has one for each axis."""
    tile = Tile(problem, dict(zip(problem.axes, lengths, strict=True)), ())
    guides = {s.stage_of(each.func): each for each in reversed(problem.accesses) if each.func is not None}
    fetches = {user_of(each.value, whole_stages(s, problem)).cache(each.value): each for each in _fetched(problem)}  # type: ignore[arg-type]
    for stage in s.stages:
        guide = (guides | fetches).get(stage, problem.heavy[0])
        along = [axis for axis in tile.walk_of(guide) if axis in stage.roots]
        order = [axis for axis in stage.roots if axis not in along] + along
        outer, inner = _cut(stage, tile)
        kept = [axis for axis in order if axis in stage.axes]
        lanes = 1 if stage.combiner else tile.lanes(kept, [guide])
        step, thread, lane = split(stage, merged(stage, [inner[axis] for axis in kept]), threads, lanes)
        loops = outer | {step: "unroll" if stage in fetches else "serial", thread: "thread.x"}
        if stage.combiner is None:
            bind(stage, loops | {lane: "vector"})
        else:
            widest = ALIGNED // guide.element_bytes
            trip, part, run = split(stage, merged(stage, [axis for axis in order if axis not in kept]), 2, widest)
            bind(stage, loops | {lane: "unroll", trip: "serial", part: "unroll", run: "vector"})
        if stage in fetches or stage.combiner:
            stage.store_in("shared")
        if stage in fetches:
            line = min(count(along[-2:]), tile.size(along[-2:]), BANK_ROW // guide.element_bytes)
            spread_over_banks(stage, guide.element_bytes, line * lanes)


def _cut(stage: Stage, tile: Tile) -> tuple[dict[Var, str], dict[Var, Var]]:
    """The loop over the tiles with its binding, and the loop along each axis within one."""
    outer = []
    inner = {axis: axis for axis in stage.roots}
    for axis in (axis for axis in stage.roots if not tile.is_whole(axis)):
        tiles, inner[axis] = split(stage, axis, tile.lengths[axis])
        outer.append(tiles)
    return {merged(stage, outer): "block.x"} if outer else {}, inner
