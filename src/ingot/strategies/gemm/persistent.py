"""The persistent, warp-specialised kernel, for one product or many.

A block works through tiles of the result, in an order that suits L2, and for each through K, a line at a time:

    for trip:            one tile
        for step of K:   the producer warp group fills a pipeline stage;  the consumers multiply it
        for pass:        epilogue, in the accumulators' layout, into shared memory;  each warp copies its rows out
"""

from dataclasses import replace
from typing import Any

from ingot.index import ONE, ZERO, Var, flatten
from ingot.ir.contractions import Contraction, Role
from ingot.machines import Gpu
from ingot.schedule import Schedule, Stage
from ingot.schedule.transforms import unwind
from ingot.strategies.common import arrange, bind, factored, factored_but, merged, nest, split, user_of, without
from ingot.strategies.gemm.chains import chain_sums
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.copies import fetch_operand, prefetch_input, reduce_staged, store_staged
from ingot.strategies.gemm.cuts import cut_sum, tile_results
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.gemm.promotion import promote
from ingot.strategies.gemm.subtiles import finish_in_subtiles, stage_accumulators
from ingot.strategies.gemm.tiling import Tiling, finish, spread_over_lanes
from ingot.strategies.gpu.common import combine_partials
from ingot.strategies.problem import Problem


def tensor_cores(s: Schedule, _: Problem, **knobs: Any) -> None:
    """The persistent kernel's strategy. `knobs` are the fields of a `GemmConfig`."""
    config = GemmConfig(**knobs)
    gpu = s.machine
    assert isinstance(gpu, Gpu)
    strategy = _split_k if config.split_k > 1 else _deferred_epilogue if config.deferred else _plain_epilogue
    strategy(s, GemmProblem(s.fusion, config.swap_ab), config, gpu)


def _plain_epilogue(s: Schedule, gemm: GemmProblem, config: GemmConfig, gpu: Gpu) -> None:
    """Any epilogue that directly follows its tile's K loops, cooperative or in ping-pong."""
    k_loops = chain_sums(s, gemm)
    lead = k_loops[0][0]
    prefetched = gemm.prefetchable if config.prefetch == "shared" and len(k_loops) == 1 else []
    fetches = {user_of(load, s.stages).cache(load): load for load in prefetched}
    copies = s.stages_of(output.func for output in gemm.outputs if gemm.is_staged(output))
    staged = [copy.cache(copy.func.bodies[0]) if config.carried else copy.cache_write() for copy in copies]

    tiling = tile_results(lead, gemm, config, gpu)
    second_launch = _split_reductions(s, gemm, tiling, lead, config.carried)
    carried = [s.producers(total)[0] for total in s.stages_of(gemm.reductions) if config.carried]
    bind(lead, tiling.outer | tiling.warps)
    s.transform_like(lead, without(s.stages, second_launch))
    sums = [stage for siblings in k_loops for stage in siblings]
    epilogue = without(s.stages, [*sums, *fetches, *copies, *carried, *second_launch])
    last = finish(epilogue, tiling)
    for siblings in k_loops:
        products = [each for each in gemm.products if s.stage_of(each.func) in siblings]
        _multiply(siblings, products, gemm, config, tiling, gpu)
        nest(siblings[-1], last, tiling.trip)

    if config.prefetch == "l2":
        _prefetch_to_l2(gemm, epilogue, lead, tiling)
    for copy, held in zip(copies, staged, strict=True):
        store_staged(copy, held, gemm, tiling, gpu)
        nest(copy, last, tiling.passes)
    for partial in carried:
        reduce_staged(partial, tiling)
        nest(partial, last, tiling.passes)
    for fetch, load in fetches.items():
        prefetch_input(fetch, load, gemm, tiling)
        nest(fetch, last, tiling.trip)


def _deferred_epilogue(s: Schedule, gemm: GemmProblem, config: GemmConfig, gpu: Gpu) -> None:
    """The sums are rounded, which frees half their registers for the next tile's. `subtiles` has the rest."""
    (siblings,) = chain_sums(s, gemm)
    fetches = [user_of(load, s.stages).cache(load) for load in gemm.full_inputs if not load.loaded]
    staged = [user_of(value, s.stages).cache(value) for value in gemm.roundings]
    rounded = [stage.cache_write() for stage in staged]

    tiling = tile_results(siblings[0], gemm, config, gpu)
    in_vectors = replace(tiling, run=gemm.epilogue_lanes)
    second_launch = _split_reductions(s, gemm, in_vectors, siblings[0])
    bind(siblings[0], tiling.outer | tiling.warps)
    s.transform_like(siblings[0], without(s.stages, second_launch))
    epilogue = without(s.stages, [*siblings, *fetches, *staged, *rounded, *second_launch])
    last, subtile = finish_in_subtiles(fetches, epilogue, in_vectors, config.deferred)
    for stage in staged:
        stage_accumulators(stage, tiling)
        nest(stage, last, tiling.passes)
    nest(finish(rounded, tiling), last, tiling.trip)
    _multiply(siblings, gemm.products, gemm, config, tiling, gpu)
    nest(siblings[-1], last, tiling.trip)
    if config.prefetch == "l2":
        _prefetch_to_l2(gemm, fetches, siblings[-1], tiling)
    last.defer(last.loops.index(subtile))


def _split_k(s: Schedule, gemm: GemmProblem, config: GemmConfig, gpu: Gpu) -> None:
    """Too few tiles to fill the machine: a split of K counts as a batch, whose sums go to global memory."""
    totals = s.stages_of(each.func for each in gemm.products)
    second_launch = list(s.stages)
    partials = []
    for total in totals:
        splits, k = cut_sum(total, gemm.k, gemm, config)
        partials.append(factored(total, [k]))
        partials[-1].store_in("global")
    siblings = [partial.cache_write() for partial in partials]
    tiling = tile_results(siblings[0], gemm, config, gpu, [splits])
    bind(siblings[0], tiling.outer | tiling.warps)
    s.transform_like(siblings[0], siblings + partials)
    last = finish(partials, tiling)
    _multiply(siblings, gemm.products, gemm, config, tiling, gpu)
    nest(siblings[-1], last, tiling.trip)
    sides = (*gemm.n, *gemm.m) if config.swap_ab else (*gemm.m, *gemm.n)  # as the output lies
    combine_partials(s, second_launch, (*gemm.batch, *sides), [splits])
    _order_partials(partials, totals)
    s.inline_most(second_launch)


def _multiply(
    siblings: list[Stage], products: list[Contraction], gemm: GemmProblem, config: GemmConfig, tiling: Tiling, gpu: Gpu
) -> None:
    """One loop over K, in which the producer fetches a line of every operand and the tensor cores use it."""
    instruction = gpu.features.matrix_instructions[0]
    operands = gemm.operands_of(products)
    held = [user_of(operand.value, siblings).cache(operand.value) for operand in operands]
    for stage in siblings:
        summed = operands[0].k if config.split_k == 1 else tuple(stage.reducing)  # a split is cut off already
        step, k = split(stage, merged(stage, summed), gemm.tile_k)
        lanes = spread_over_lanes(stage, tiling)
        bind(stage, lanes.threads)
        inner = [tiling.row_tiles, k] if gemm.is_promoted else [k, tiling.row_tiles]
        arrange(stage, [*tiling.outer, step, *tiling.warps, *lanes.threads, *inner, tiling.passes, *lanes.registers])
        if not gemm.is_promoted:
            stage.tensorize(stage.loops.index(k), instruction)
    if gemm.is_promoted:
        promote(siblings, tiling.row_tiles, gemm.scales_of(products), instruction)
    else:
        for stage in siblings[:-1]:
            nest(stage, siblings[-1], step)
    for stage, operand in zip(held, operands, strict=True):
        fetch_operand(stage, operand, gemm, config, gpu)
        stays = config.stationary and operand.role is Role.N
        nest(stage, siblings[-1], list(tiling.outer)[-2] if stays else step)
    if gemm.k_mask is not None:
        siblings[-1].skip(siblings[-1].loops.index(step))


def _prefetch_to_l2(gemm: GemmProblem, epilogue: list[Stage], lead: Stage, tiling: Tiling) -> None:
    """The epilogue's full inputs, during the K loop. One that a chained sum starts from has left it."""
    for load in gemm.full_inputs:
        reader = next((stage for stage in epilogue if load in stage.plain_loads(load.buffer.name)), None)
        if reader is not None:
            reader.prefetch(load.buffer.name, lead, lead.loops.index(tiling.trip) + 1)


def _order_partials(partials: list[Stage], totals: list[Stage], by_result: bool = False) -> None:
    """Each split is dense, in the order that the second launch walks the results. Or else each result's splits are."""
    for partial, total in zip(partials, totals, strict=True):
        loops = list(total.loops)
        arrange(total, sorted(loops, key=lambda loop: (loop in total.reducing) == by_result))
        partial.order_storage(total)
        arrange(total, loops)


def _split_reductions(
    s: Schedule, gemm: GemmProblem, tiling: Tiling, lead: Stage, carried: bool = False
) -> list[Stage]:
    """Has each warp reduce its part of a tile, or of all. Returns the stages of a second launch, which adds that up."""
    totals = s.stages_of(gemm.reductions)
    if not totals:
        return []
    s.transform_like(lead, totals)
    partials = []
    for total in totals:
        if carried:
            in_warp = {tiling.trip, tiling.row_tiles, tiling.rows}
        else:
            lanes = spread_over_lanes(total, tiling)
            in_warp = {tiling.row_tiles, *lanes.threads, *lanes.registers}
        partials.append(factored_but(total, total.reducing - in_warp))
        partials[-1].store_in("global")
    stages = totals + [stage for stage in s.stages if not s.ancestors(stage).isdisjoint(totals)]
    splits = [loop for loop in totals[0].loops if loop in totals[0].reducing]
    combine_partials(s, stages, _in_order_of_results(totals[0]), splits, by_result=carried)
    _order_partials(partials, totals, by_result=carried)
    s.inline_most(stages)
    return stages


def _in_order_of_results(total: Stage) -> list[Var]:
    """The loops that do not reduce, from the one that takes the longest step through the results to the shortest."""

    def step(loop: Var) -> float:
        values = unwind(total.history, dict.fromkeys(total.loops, ZERO) | {loop: ONE})
        return flatten([values[axis] for axis in total.axes], [axis.extent for axis in total.axes]).hi

    return sorted((loop for loop in total.loops if loop not in total.reducing), key=step, reverse=True)
