"""Reductions across memory: neighbouring threads hold neighbouring results, and walk down the reduced axes together."""

import math

from ingot.index import stride_of
from ingot.machines import REGISTER_BYTES, SECTOR, WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, finish_in_second_launch, merged, reversed_loop, split, whole_stages, without
from ingot.strategies.gpu.common import (
    combine_partials,
    gpu_of,
    is_narrow,
    launch_elements,
    room_for_states,
    through_shared,
    wave_threads,
)
from ingot.strategies.problem import Problem, clamp, count, divide_up, factor_of, likely_count, power_of_two_above
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    first, *others = _recipes(problem, gpu, WARP)
    run = _short_run(problem)
    return [first, *(_recipes(problem, gpu, power_of_two_above(run))[:1] if run else ()), *others]


def _short_run(problem: Problem) -> int | None:
    """How many results lie side by side, if the next ones lie far off, as those of another channels-last image do."""
    largest = problem.heavy[0]
    last = problem.rows[-1:]
    is_short = len(problem.rows) > 1 and count(last) * largest.element_bytes < SECTOR
    return count(last) if is_short and stride_of(largest.address, problem.rows[-2]) is not last[0].extent else None


def _recipes(problem: Problem, gpu: Gpu, most_threads_x: int) -> list[Recipe]:
    costs = gpu.kernels.columns
    results = likely_count(problem.rows)
    length = count(problem.columns)
    can_split = not problem.revisits
    fold = _fold(problem) if can_split and length >= costs.least_folded_lines else 1
    lanes = problem.most_lanes if fold > 1 else problem.lanes(problem.rows)
    vectors = divide_up(results * fold, lanes)
    threads_x = min(most_threads_x, power_of_two_above(vectors))
    wanted_splits = gpu.sms * costs.blocks_per_sm // divide_up(vectors, threads_x)
    most_splits = length // fold // (costs.threads // threads_x * costs.least_split_trips)
    pays_for_a_launch = results * length > costs.least_split_launches * launch_elements(gpu)
    if fold > 1 or (can_split and pays_for_a_launch and min(wanted_splits, most_splits) > 1):
        return _split_recipes(problem, gpu, lanes, threads_x, fold, most_splits)
    return _whole_recipes(problem, gpu, lanes, threads_x)


def _whole_recipes(problem: Problem, gpu: Gpu, lanes: int, threads_x: int) -> list[Recipe]:
    """Blocks get narrower until each SM has one, and then deeper until they are a wave."""
    costs = gpu.kernels.columns
    results = likely_count(problem.rows)
    length = count(problem.columns)
    wanted_y = min(length / costs.unroll, wave_threads(gpu) / divide_up(results, lanes))
    while (
        length > WARP
        and threads_x * lanes > costs.least_block_results
        and divide_up(results, threads_x * lanes) < gpu.sms
    ):
        if threads_x > gpu.kernels.least_threads_x or lanes == 1:
            threads_x //= 2
        else:
            lanes //= 2
    threads_y = clamp(power_of_two_above(wanted_y), 1, costs.most_threads // threads_x)
    threads_x = max(threads_x, gpu.kernels.least_threads // threads_y)
    threads_x = min(threads_x, power_of_two_above(divide_up(results, lanes)))
    unroll = min(costs.unroll, power_of_two_above(length / threads_y))
    best = Recipe(columns, lanes=lanes, threads_x=threads_x, threads_y=threads_y, unroll=unroll)
    found = best, best.but(unroll=2 * costs.unroll), best.but(threads_y=max(1, threads_y // 2))
    return [_within_shared(recipe, problem, gpu) for recipe in found]


def _split_recipes(problem: Problem, gpu: Gpu, lanes: int, threads_x: int, fold: int, most_splits: int) -> list[Recipe]:
    """There are as many splits as make one wave of blocks."""
    costs = gpu.kernels.columns
    block = Recipe(split_columns, threads_x=threads_x, threads_y=costs.threads // threads_x, fold=fold)

    def recipe(lanes: int, resident: int, unroll: int) -> Recipe:
        tiles = divide_up(likely_count(problem.rows) * fold, lanes * threads_x)
        splits = clamp(gpu.sms * resident // tiles, 1, most_splits)
        return _within_shared(block.but(lanes=lanes, unroll=unroll, splits=splits, resident=resident), problem, gpu)

    found = [recipe(lanes, *shape) for shape in (_fitting_shape(problem, gpu, lanes), *costs.rival_shapes)]
    if not is_narrow(gpu, lanes):
        found += [recipe(lanes // 2, *shape) for shape in costs.half_vector_shapes]
    return list(dict.fromkeys(found))


def _within_shared(recipe: Recipe, problem: Problem, gpu: Gpu) -> Recipe:
    """With fewer lanes, if there is no room for every lane of every thread to hand over its partial results."""
    knobs = dict(recipe.knobs)
    lanes = knobs["lanes"]
    threads = knobs["threads_x"] * knobs["threads_y"]
    while lanes > 1 and knobs["threads_y"] > 1 and lanes * threads > room_for_states(problem.reductions, gpu):
        lanes //= 2
    return recipe.but(lanes=lanes)


def _fitting_shape(problem: Problem, gpu: Gpu, lanes: int) -> tuple[int, int]:
    """How many blocks fit an SM's registers, and how far to unroll. A second wave would be half idle."""
    costs = gpu.kernels.columns
    loads = [access for access in problem.accesses if access.value is not None]
    # In bytes, for each lane:
    state = sum(dtype.size for func in problem.reductions for dtype in func.dtypes + func.dtypes[2:])  # and temporaries
    kept = REGISTER_BYTES * sum(access.address.leaves.isdisjoint(problem.columns) for access in loads)
    streamed = sum(access.element_bytes for access in loads if access in problem.heavy)
    other_registers = gpu.kernels.spare_registers + problem.cost * costs.registers_per_op

    def fits(resident: int, unroll: int) -> bool:
        registers = lanes * (state + kept + unroll * streamed) / REGISTER_BYTES + other_registers
        return registers * costs.threads * resident <= gpu.register_file

    for shape in costs.narrow_shapes if streamed < REGISTER_BYTES else costs.wide_shapes:
        if fits(*shape):
            return shape
    resident, unroll = costs.crowded_shape
    if not fits(resident, unroll):
        resident = 1
    return resident, costs.unroll if streamed <= REGISTER_BYTES else unroll


def _fold(problem: Problem) -> int:
    """How many unaligned lines of a dense matrix to take as one, so that it is whole vectors and fills a warp."""
    in_memory = problem.columns + problem.rows
    if not all(problem.is_dense(access, in_memory) for access in problem.heavy):
        return 1
    return problem.most_lanes // math.gcd(problem.most_lanes, factor_of(problem.rows))


def columns(s: Schedule, problem: Problem, lanes: int, threads_x: int, threads_y: int, unroll: int) -> None:
    """A block has `threads_x` across the results, and `threads_y` along the reduction."""
    total = s.stage_of(problem.reductions[0])
    block, x, lane = split(total, merged(total, problem.rows), threads_x, lanes)
    trip, step, y = split(total, merged(total, problem.columns), unroll, threads_y)
    bind(total, {block: "block.x", x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"})
    s.transform_like(total)
    s.inline_most()


def split_columns(
    s: Schedule,
    problem: Problem,
    lanes: int,
    threads_x: int,
    threads_y: int,
    unroll: int,
    fold: int,
    splits: int,
    resident: int,
) -> None:
    """Too few results to fill the machine: several blocks share each, and a second launch adds up what they leave.

    It goes backwards, to start on what the previous kernel left in the cache, and to end where the next one starts.
    """
    total = s.stage_of(problem.reductions[0])
    trip, part, step, y, line = split(total, merged(total, problem.columns), splits, unroll, threads_y, fold)
    trip = reversed_loop(total, trip)
    s.transform_like(total, whole_stages(s, problem))
    first, second = finish_in_second_launch(s, s.stages_of(problem.reductions), [part, line])
    block, tile = split(first[0], merged(first[0], [line, *problem.rows]), threads_x * lanes)
    s.transform_like(first[0], first)
    shares_the_adding = lanes > 1 and 1 < threads_y <= gpu_of(s).kernels.most_serial_partials
    summing = first[: len(problem.reductions)] if shares_the_adding else []
    first = [through_shared(stage, y) if stage in summing else stage for stage in first]
    x, lane = split(first[0], tile, lanes)
    outer = {part: "block.y", block: "block.x"}
    bind(first[0], outer | {x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"})
    s.transform_like(first[0], first)
    for stage in summing:
        step, across, x = split(stage, tile, threads_y, threads_x)
        bind(stage, outer | {step: "unroll", across: "thread.y", x: "thread.x", y: "unroll"})
    first[0].occupy(resident)
    combine_partials(s, second, problem.rows, [part, line])
    s.inline_most(without(s.stages, summing))
