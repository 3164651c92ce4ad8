"""The pipelined strategy, for one matmul or many. `chains`, `cuts`, `tiling`, `copies` and `pieces` have its moves.

A block works through tiles of the result, and for each through K, a line at a time:

    for trip:                                   the block's tiles, in an order that suits the L2 cache
        for step of K:   operands into the ring (by the producer);  tensor cores
        for pass:        epilogue, in the accumulators' layout, into shared memory;  each warp copies its rows out
"""

from dataclasses import replace
from typing import Any

from ingot.index import ONE, ZERO, Var, flatten
from ingot.ir.contractions import Product
from ingot.machines import Gpu
from ingot.schedule import Schedule, Stage
from ingot.schedule.transforms import unwind
from ingot.strategies.common import arrange, bind, factored, factored_but, merged, nest, split, user_of, without
from ingot.strategies.gemm.chains import chain_sums
from ingot.strategies.gemm.config import Form
from ingot.strategies.gemm.copies import fetch_early, fetch_operand, store_staged
from ingot.strategies.gemm.cuts import cut_sum, tile_results
from ingot.strategies.gemm.problem import Matmuls
from ingot.strategies.gemm.subtiles import finish_in_pieces, hand_over
from ingot.strategies.gemm.tiling import Tiling, finish, spread_over_lanes
from ingot.strategies.gpu.common import combine_partials
from ingot.strategies.problem import Problem


def tensor_cores(s: Schedule, _: Problem, **knobs: Any) -> None:
    form, gpu = Form(**knobs), s.machine
    assert isinstance(gpu, Gpu)
    strategy = _split_sums if form.pieces > 1 else _deferred_epilogue if form.deferred else _whole_sums
    strategy(s, Matmuls(s.fusion, form.turned), form, gpu)


def _whole_sums(s: Schedule, group: Matmuls, form: Form, gpu: Gpu) -> None:
    batches = chain_sums(s, group)
    lead = batches[0][0]
    early = group.prefetchable if form.early == "shared" and len(batches) == 1 else []
    fetches = {user_of(load, s.stages).cache(load): load for load in early}
    copies = s.stages_of(output.func for output in group.outputs if group.is_staged(output))
    staged = [copy.cache_write() for copy in copies]

    tiling = tile_results(lead, group, form, gpu)
    second_launch = _split_reductions(s, group, tiling, lead)
    bind(lead, tiling.outer | tiling.warps)
    s.transform_like(lead, without(s.stages, second_launch))
    sums = [stage for batch in batches for stage in batch]
    epilogue = without(s.stages, [*sums, *fetches, *copies, *second_launch])
    last = finish(epilogue, tiling)
    for batch in batches:
        products = [each for each in group.products if s.stage_of(each.func) in batch]
        _multiply(batch, products, group, form, tiling, gpu)
        nest(batch[-1], last, tiling.trip)

    if form.early == "cache":
        _ask_cache(group, epilogue, lead, tiling)
    for copy, held in zip(copies, staged, strict=True):
        store_staged(copy, held, group, tiling, gpu)
        nest(copy, last, tiling.passes)
    for fetch, load in fetches.items():
        fetch_early(fetch, load, group, tiling)
        nest(fetch, last, tiling.trip)


def _deferred_epilogue(s: Schedule, group: Matmuls, form: Form, gpu: Gpu) -> None:
    """The sums are rounded, which frees half their registers for the next tile's. `pieces` has the rest."""
    (batch,) = chain_sums(s, group)
    fetches = [user_of(load, s.stages).cache(load) for load in group.whole_inputs if not load.loaded]
    staged = [user_of(value, s.stages).cache(value) for value in group.roundings]
    rounded = [stage.cache_write() for stage in staged]

    tiling = tile_results(batch[0], group, form, gpu)
    in_vectors = replace(tiling, run=group.epilogue_lanes)
    second_launch = _split_reductions(s, group, in_vectors, batch[0])
    bind(batch[0], tiling.outer | tiling.warps)
    s.transform_like(batch[0], without(s.stages, second_launch))
    epilogue = without(s.stages, [*batch, *fetches, *staged, *rounded, *second_launch])
    last, piece = finish_in_pieces(fetches, epilogue, in_vectors, form.deferred)
    for stage in staged:
        hand_over(stage, tiling)
        nest(stage, last, tiling.passes)
    nest(finish(rounded, tiling), last, tiling.trip)
    _multiply(batch, group.products, group, form, tiling, gpu)
    nest(batch[-1], last, tiling.trip)
    last.defer(last.loops.index(piece))


def _split_sums(s: Schedule, group: Matmuls, form: Form, gpu: Gpu) -> None:
    """Too few tiles to fill the machine: a piece of K counts as a batch, whose sums go to global memory."""
    totals = s.stages_of(each.func for each in group.products)
    second_launch, partials = list(s.stages), []
    for total in totals:
        piece, k = cut_sum(total, group.products[0].func.reduced, group, form)
        partials.append(factored(total, [k]))
        partials[-1].store_in("global")
    batch = [partial.cache_write() for partial in partials]
    tiling = tile_results(batch[0], group, form, gpu, [piece])
    bind(batch[0], tiling.outer | tiling.warps)
    s.transform_like(batch[0], batch + partials)
    last = finish(partials, tiling)
    _multiply(batch, group.products, group, form, tiling, gpu)
    nest(batch[-1], last, tiling.trip)
    combine_partials(s, second_launch, (*group.batch, *group.m, *group.n), [piece])
    _store_piece_by_piece(partials, totals)
    s.inline_most(second_launch)


def _multiply(
    batch: list[Stage], products: list[Product], group: Matmuls, form: Form, tiling: Tiling, gpu: Gpu
) -> None:
    """One loop over K, in which the producer fetches a line of every operand and the tensor cores use it."""
    operands = list(dict.fromkeys(operand for each in products for operand in group.operands_of(each)))
    held = [user_of(operand.value, batch).cache(operand.value) for operand in operands]
    for stage in batch:
        summed = operands[0].summed if form.pieces == 1 else tuple(stage.reducing)  # a piece is cut off already
        step, k = split(stage, merged(stage, summed), group.line)
        lanes = spread_over_lanes(stage, tiling)
        bind(stage, lanes.threads)
        inner = [k, tiling.row_tiles, tiling.passes, *lanes.registers]
        arrange(stage, [*tiling.outer, step, *tiling.warps, *lanes.threads, *inner])
        stage.tensorize(stage.loops.index(k), gpu.features.matrix_instructions[0])
    for stage in batch[:-1]:
        nest(stage, batch[-1], step)
    for stage, operand in zip(held, operands, strict=True):
        fetch_operand(stage, operand, group, form, gpu)
        nest(stage, batch[-1], step)


def _ask_cache(group: Matmuls, epilogue: list[Stage], lead: Stage, tiling: Tiling) -> None:
    """For the epilogue's whole inputs, during the steps along K. One that a chained sum starts from has left it."""
    for load in group.whole_inputs:
        reader = next((stage for stage in epilogue if stage.uses(load)), None)
        if reader is not None and reader.plain_loads(load.buffer.name):
            reader.prefetch(load.buffer.name, lead, lead.loops.index(tiling.trip) + 1)


def _store_piece_by_piece(partials: list[Stage], totals: list[Stage]) -> None:
    """Each piece of a reduction is dense, and lies in the order that the second launch walks the results."""
    for partial, total in zip(partials, totals, strict=True):
        loops = list(total.loops)
        arrange(total, sorted(loops, key=lambda loop: loop not in total.reducing))
        partial.order_storage(total)
        arrange(total, loops)


def _split_reductions(s: Schedule, group: Matmuls, tiling: Tiling, lead: Stage) -> list[Stage]:
    """Has each warp reduce what it holds of a tile. Returns the stages of a second launch, which adds that up."""
    totals = s.stages_of(group.reductions)
    if not totals:
        return []
    s.transform_like(lead, totals)
    partials = []
    for total in totals:
        lanes = spread_over_lanes(total, tiling)
        in_warp = {tiling.row_tiles, *lanes.threads, *lanes.registers}
        partials.append(factored_but(total, total.reducing - in_warp))
        partials[-1].store_in("global")
    stages = totals + [stage for stage in s.stages if not s.ancestors(stage).isdisjoint(totals)]
    pieces = [loop for loop in totals[0].loops if loop in totals[0].reducing]
    combine_partials(s, stages, _in_order_of_results(totals[0]), pieces)
    _store_piece_by_piece(partials, totals)
    s.inline_most(stages)
    return stages


def _in_order_of_results(total: Stage) -> list[Var]:
    """The loops that do not reduce, from the one that takes the longest step through the results to the shortest."""

    def step(loop: Var) -> float:
        values = unwind(total.history, dict.fromkeys(total.loops, ZERO) | {loop: ONE})
        return flatten([values[axis] for axis in total.axes], [axis.extent for axis in total.axes]).hi

    return sorted((loop for loop in total.loops if loop not in total.reducing), key=step, reverse=True)
