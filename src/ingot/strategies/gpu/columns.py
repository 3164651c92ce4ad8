"""Reductions across memory: neighbouring threads hold neighbouring results, and walk down the reduced axes together."""

import math

from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, finish_in_second_launch, merged, reversed_loop, split, whole_stages, without
from ingot.strategies.gpu.common import (
    MOST_ADDED_IN_TURN,
    SPARE_REGISTERS,
    combine_partials,
    room_for_states,
    through_shared,
)
from ingot.strategies.problem import Problem, clamp, count, divide_up, factor_of, likely_count, power_of_two_above
from ingot.strategies.recipe import Recipe

THREADS = 256
LEAST_SPLIT = 1 << 17  # elements, below which a second launch costs more than it gains
LEAST_TRIPS = 8  # that a thread of a split reduction makes
BLOCKS_PER_SM = 4


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    results, length = likely_count(problem.rows), count(problem.columns)
    can_split = len(problem.passes) == 1
    fold = _fold(problem) if can_split and length >= 1024 else 1
    lanes = problem.most_lanes if fold > 1 else problem.lanes(problem.rows)
    vectors = divide_up(results * fold, lanes)
    wide = min(WARP, power_of_two_above(vectors))
    wanted = gpu.sms * BLOCKS_PER_SM
    most_pieces = length // fold // (THREADS // wide * LEAST_TRIPS)
    is_underfilled = min(wanted // divide_up(vectors, wide), most_pieces) > 1
    if fold > 1 or (can_split and is_underfilled and results * length > LEAST_SPLIT):
        return _split_recipes(problem, gpu, lanes, wide, fold, most_pieces)

    # Narrower blocks, until each processor has one.
    while wide * lanes > 16 and divide_up(results, wide * lanes) < gpu.sms and length > WARP:
        wide, lanes = (wide // 2, lanes) if wide > 8 else (wide, lanes // 2)
    deep = clamp(power_of_two_above(min(length / 4, wanted * THREADS * 2 / vectors)), 1, 2 * THREADS // wide)
    wide = min(max(wide, THREADS // 2 // deep), power_of_two_above(divide_up(results, lanes)))
    best = Recipe(columns, lanes=lanes, wide=wide, deep=deep, unroll=min(4, power_of_two_above(length / deep)))
    found = best, best.but(unroll=8), best.but(deep=max(1, deep // 2))
    return [_within_shared(recipe, problem, gpu) for recipe in found]


def _split_recipes(problem: Problem, gpu: Gpu, lanes: int, wide: int, fold: int, most_pieces: int) -> list[Recipe]:
    """There are as many pieces as make one wave of blocks."""

    def recipe(width: int, resident: int, unroll: int) -> Recipe:
        tiles = divide_up(likely_count(problem.rows) * fold, width * wide)
        pieces = clamp(gpu.sms * resident // tiles, 1, most_pieces)
        shape = Recipe(split_columns, lanes=width, wide=wide, deep=THREADS // wide, fold=fold)
        return _within_shared(shape.but(unroll=unroll, pieces=pieces, resident=resident), problem, gpu)

    shapes = [_fitting(problem, lanes, gpu), (2, 4), (2, 8), (3, 2), (3, 4), (4, 2), (4, 4)]
    found = [recipe(lanes, resident, unroll) for resident, unroll in shapes]
    if lanes > 2:
        found += [recipe(lanes // 2, resident=4, unroll=unroll) for unroll in (8, 4)]
    return list(dict.fromkeys(found))


def _within_shared(recipe: Recipe, problem: Problem, gpu: Gpu) -> Recipe:
    """With fewer lanes, if there is no room for every lane of every thread to hand over its partial results."""
    lanes, wide, deep = (dict(recipe.knobs)[name] for name in ("lanes", "wide", "deep"))
    while lanes > 1 and deep > 1 and lanes * wide * deep > room_for_states(problem.reductions, gpu):
        lanes //= 2
    return recipe.but(lanes=lanes)


def _fitting(problem: Problem, lanes: int, gpu: Gpu) -> tuple[int, int]:
    """How many blocks fit a processor's registers, and how far to unroll. A second wave would be half idle."""
    state = sum(dtype.size for func in problem.reductions for dtype in func.dtypes + func.dtypes[2:])  # and temporaries
    loads = [access for access in problem.accesses if access.value is not None]
    kept = 4 * sum(access.address.leaves.isdisjoint(problem.columns) for access in loads)
    streamed = sum(access.element_bytes for access in loads if access in problem.heavy)

    def fits(resident: int, unroll: int) -> bool:
        registers = lanes * (state + kept + unroll * streamed) / 4 + SPARE_REGISTERS + problem.cost / 2
        return registers * THREADS * resident <= gpu.register_file

    for resident, unroll in ((4, 4), (3, 4)) if streamed < 4 else ((3, 2),):
        if fits(resident, unroll):
            return resident, unroll
    return 2 if fits(2, 2) else 1, 4 if streamed <= 4 else 2


def _fold(problem: Problem) -> int:
    """How many unaligned lines of a dense matrix to take as one, so that it is whole vectors and fills a warp."""
    in_memory = problem.columns + problem.rows
    if not all(problem.is_dense(access, in_memory) for access in problem.heavy):
        return 1
    return problem.most_lanes // math.gcd(problem.most_lanes, factor_of(problem.rows))


def columns(s: Schedule, problem: Problem, lanes: int, wide: int, deep: int, unroll: int) -> None:
    """A block is `wide` threads across the results, and `deep` along the reduction."""
    total = s.stage_of(problem.reductions[0])
    block, x, lane = split(total, merged(total, problem.rows), wide, lanes)
    trip, step, y = split(total, merged(total, problem.columns), unroll, deep)
    bind(total, {block: "block.x", x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"})
    s.transform_like(total)
    s.inline_most()


def split_columns(
    s: Schedule, problem: Problem, lanes: int, wide: int, deep: int, unroll: int, fold: int, pieces: int, resident: int
) -> None:
    """Too few results to fill the machine: several blocks share each, and a second launch adds up what they leave.

    It goes backwards, to start on what the previous kernel left in the cache, and to end where the next one starts.
    """
    total = s.stage_of(problem.reductions[0])
    trip, piece, step, y, line = split(total, merged(total, problem.columns), pieces, unroll, deep, fold)
    trip = reversed_loop(total, trip)
    s.transform_like(total, whole_stages(s, problem))
    first, second = finish_in_second_launch(s, s.stages_of(problem.reductions), [piece, line])
    block, tile = split(first[0], merged(first[0], [line, *problem.rows]), wide * lanes)
    s.transform_like(first[0], first)
    summing = first[: len(problem.reductions)] if lanes > 1 and 1 < deep <= MOST_ADDED_IN_TURN else []
    first = [through_shared(stage, y) if stage in summing else stage for stage in first]
    x, lane = split(first[0], tile, lanes)
    outer = {piece: "block.y", block: "block.x"}
    bind(first[0], outer | {x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"})
    s.transform_like(first[0], first)
    for stage in summing:
        turn, across, x = split(stage, tile, deep, wide)
        bind(stage, outer | {turn: "unroll", across: "thread.y", x: "thread.x", y: "unroll"})
    first[0].occupy(resident)
    combine_partials(s, second, problem.rows, [piece, line])
    s.inline_most(without(s.stages, summing))
