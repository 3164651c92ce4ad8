"""One scheduler for one matmul or many, in public steps. Each phase is a function.

A block works through tiles of the result, and for each through K, a line at a time:

    for trip:                                   the block's tiles, in an order that suits the L2 cache
        for step of K:   operands into the ring (by the producer);  tensor cores
        for pass:        epilogue, in the accumulators' layout, into shared memory;  each warp copies its rows out
"""

from dataclasses import dataclass
from typing import Any

from ingot.index import Var, as_expr
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP
from ingot.ir.machine import Gpu
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Read
from ingot.schedule import PRODUCER, Schedule, Stage
from ingot.schedule.roles import Role
from ingot.schedule.sums import absorbable
from ingot.schedule.transforms import Split
from ingot.strategies.common import arrange, bind, merged, split
from ingot.strategies.gpu.columns import combine_partials
from ingot.strategies.matmul.group import Matmuls, Operand
from ingot.strategies.problem import Problem, most

BAND = 2048  # elements: the width of the strip of results that is under way at one time


@dataclass(frozen=True)
class Form:
    """`groups` warp groups share a tile of `rows` by `columns`. In ping-pong, each has such a tile to itself."""

    rows: int
    columns: int
    groups: int = 2
    ping_pong: bool = False
    cluster: int = 1  # blocks, stacked along M, that share the N operand by multicast
    slots: int = 4
    passes: int = 1  # of the epilogue, each over so many of the tile's columns as are staged at once
    prefetch: bool = True  # whole inputs of the epilogue
    turned: bool = False


@dataclass(frozen=True)
class Tiling:
    """The loops that the products and the epilogue have in common."""

    outer: dict[Var, str]  # over tiles, with their bindings; the last is a block's own loop
    warps: dict[Var, str]  # which rows of a tile a warp has
    row_tiles: Var  # of 16 rows, in one warp
    rows: Var  # those 16
    passes: Var
    columns: Var  # of one pass

    @property
    def trip(self) -> Var:
        return list(self.outer)[-1]


@dataclass(frozen=True)
class Lanes:
    """Where an accumulator lies in a warp, as the matrix instructions have it."""

    threads: dict[Var, str]
    registers: tuple[Var, Var, Var]  # the tile of 8 columns, the half of the rows, and the column of a pair


def tensor_cores(s: Schedule, _: Problem, **knobs: Any) -> None:
    form, machine = Form(**knobs), s.machine
    assert isinstance(machine, Gpu)
    group = Matmuls(s.fusion, form.turned)
    batches = chain_sums(s, group)
    lead = batches[0][0]
    wanted = group.prefetchable if form.prefetch and len(batches) == 1 else []
    fetches = [next(stage for stage in s.stages if stage.uses(load)).cache(load) for load in wanted]
    copies = [s.stage_of(output.func) for output in group.outputs if group.is_staged(output)]
    staged = [copy.cache_write() for copy in copies]

    tiling = tile_results(lead, group, form, machine)
    second_launch = split_reductions(s, group, tiling, lead)
    bind(lead, tiling.outer | tiling.warps)
    s.transform_like(lead, [stage for stage in s.stages if stage not in second_launch])
    moves, products = fetches + copies, [stage for batch in batches for stage in batch]
    finishers = [stage for stage in s.stages if stage not in (*moves, *products, *second_launch)]
    last = finish(finishers, tiling)
    for batch in batches:
        multiply(s, batch, group, form, tiling)
        _nest(batch[-1], last, tiling.trip)
    for copy, held in zip(copies, staged, strict=True):
        (output,) = copy.outputs
        in_bulk = machine.is_hopper and group.is_mappable(output.buffer, output.address, group.n, group.m)
        move_by_warp(copy, held, tiling, group.lanes(output.buffer, output.address), in_bulk)
        _nest(copy, last, tiling.passes)
    for fetch, load in zip(fetches, wanted, strict=True):
        move_by_warp(fetch, fetch, tiling, group.lanes(load.buffer, load.index), in_bulk=False)
        _nest(fetch, last, tiling.trip)


def chain_sums(s: Schedule, group: Matmuls) -> list[list[Stage]]:
    """Has a product that is added to another start from it, and so take over its accumulator.

    Returns the products in batches, each of which has one loop over K. Siblings in a batch load what they share once.
    """
    stages = [s.stage_of(each.func) for each in group.products]
    if len(group.operands) == 2 * len(stages):
        for addition in (value for value in group.epilogue_values if isinstance(value, Apply) and value.op == "add"):
            for stage in reversed(stages):
                found = absorbable(stage, s.resolve(addition))
                if found and any(isinstance(value, Read) for value in walk(found[:1])):
                    stage.absorb(addition)
                    break
        return [[stage] for stage in s.stages if stage in stages]
    summed = {stage: stage.roots[len(stage.axes) :] for stage in stages}
    return [[stage for stage in stages if summed[stage] == axes] for axes in dict.fromkeys(summed.values())]


def cut_tiles(stage: Stage, group: Matmuls, form: Form) -> tuple[list[Var], list[Var], list[Var]]:
    """Merges the axes of each role. Returns the loop of Batch, and for M and N those over tiles and within one."""
    batch = [merged(stage, group.batch)] if group.batch else []
    m = split(stage, merged(stage, group.m), form.rows * form.cluster)
    return batch, m, split(stage, merged(stage, group.n), form.columns)


def order_tiles(stage: Stage, m_tiles: Var, n_tiles: Var, form: Form) -> list[Var]:
    """Walks the tiles in bands, so that the blocks at work share their operands in the L2 cache."""
    bands = []
    for tiles, other, side in ((m_tiles, n_tiles, form.rows * form.cluster), (n_tiles, m_tiles, form.columns)):
        width = max(n for n in range(1, 2 * BAND // side + 1) if n == 1 or tiles.extent.divisor % n == 0)
        width = width // 2 if width % 2 == 0 and width * side > BAND * 3 // 2 else width
        bands.append((min(width * side, BAND), width == most(tiles.extent), tiles, other, width))
    _, _, tiles, other, width = max(bands, key=lambda band: band[:2])
    band, within = split(stage, tiles, width)
    return [band, other, within]


def tile_results(stage: Stage, group: Matmuls, form: Form, machine: Gpu) -> Tiling:
    """Shares the tiles among a persistent grid, and a tile among warps."""
    batch, (m_tiles, m), (n_tiles, n) = cut_tiles(stage, group, form)
    outer, warps = {}, {}
    if form.cluster > 1:
        rank, m = split(stage, m, form.rows)
        outer[rank] = "cluster"
    if not form.ping_pong:
        share, m = split(stage, m, form.rows // form.groups)
        warps[share] = "thread.w"
    row_tiles, warp, rows = split(stage, m, 4, 16)
    passes, columns = split(stage, n, form.columns // form.passes)
    tiles = merged(stage, [*batch, *order_tiles(stage, m_tiles, n_tiles, form)])
    blocks = min(machine.processors // form.cluster, most(tiles.extent))
    trip, block = split(stage, tiles, blocks)
    if form.ping_pong:
        trip, turn = split(stage, trip, form.groups)
        outer[turn] = "thread.w"
    return Tiling(
        {block: "block.x"} | outer | {trip: "serial"}, warps | {warp: "thread.z"}, row_tiles, rows, passes, columns
    )


def spread_over_lanes(stage: Stage, tiling: Tiling) -> Lanes:
    split(stage, tiling.rows, 8)
    split(stage, tiling.columns, 4, 2)
    return lanes_of(tiling)


def lanes_of(tiling: Tiling) -> Lanes:
    def halves(loop: Var, factor: int) -> tuple[Var, ...]:
        return Split(loop, loop.extent // factor, as_expr(factor)).results

    (half, y), (pairs, pair) = halves(tiling.rows, 8), halves(tiling.columns, 2)
    eights, x = halves(pairs, 4)
    return Lanes({x: "thread.x", y: "thread.y"}, (eights, half, pair))


def split_reductions(s: Schedule, group: Matmuls, tiling: Tiling, lead: Stage) -> list[Stage]:
    """Has each warp reduce what it holds of a tile. Returns the stages of a second launch, which adds that up."""
    totals = [s.stage_of(func) for func in group.reductions]
    if not totals:
        return []
    s.transform_like(lead, totals)
    for total in totals:
        lanes = spread_over_lanes(total, tiling)
        own = total.reducing & {tiling.row_tiles, *lanes.threads, *lanes.registers}
        total.rfactor([at for at, loop in enumerate(total.loops) if loop in own]).store_in("global")
    stages = totals + [stage for stage in s.stages if not s.ancestors(stage).isdisjoint(totals)]
    results, pieces = (
        [loop for loop in totals[0].loops if (loop in totals[0].reducing) == summed] for summed in (False, True)
    )
    combine_partials(s, stages, results, pieces)
    s.inline_most(stages)
    return stages


def multiply(s: Schedule, batch: list[Stage], group: Matmuls, form: Form, tiling: Tiling) -> None:
    """One loop over K, in which the producer fetches a line of every operand and the tensor cores use it."""
    products = [each for each in group.products if s.stage_of(each.func) in batch]
    operands = list(dict.fromkeys(operand for each in products for operand in group.operands_of(each)))
    held = [next(stage for stage in batch if stage.uses(operand.value)).cache(operand.value) for operand in operands]
    for stage in batch:
        step, k = split(stage, merged(stage, operands[0].summed), group.line)
        lanes = spread_over_lanes(stage, tiling)
        bind(stage, lanes.threads)
        arrange(
            stage,
            [*tiling.outer, step, *tiling.warps, *lanes.threads, k, tiling.row_tiles, tiling.passes, *lanes.registers],
        )
        stage.tensorize(stage.loops.index(k), "wgmma" if s.machine.name == "sm_90a" else "mma")
    for stage in batch[:-1]:
        _nest(stage, batch[-1], step)
    for stage, operand in zip(held, operands, strict=True):
        fetch_operand(stage, operand, group, form)
        _nest(stage, batch[-1], step)


def fetch_operand(stage: Stage, operand: Operand, group: Matmuls, form: Form) -> None:
    """A tile lies in swizzled lines the way that memory is contiguous, so nothing is transposed on the way in."""
    _, (_, m), (_, n) = cut_tiles(stage, group, form)
    own, other = (m, n) if operand.role is Role.M else (n, m)
    stage.drop(stage.loops.index(other))
    if operand.role is Role.M and form.cluster > 1:
        _, own = split(stage, own, form.rows)
    _, k = split(stage, merged(stage, operand.summed), group.line)
    shares = form.cluster if operand.role is Role.N else 1
    box, within = split(stage, own, int(own.extent) // shares if operand.along_k else group.line)
    inner = [box, within, k] if operand.along_k else [box, k, within]
    arrange(stage, [*(loop for loop in stage.loops if loop not in inner), *inner])
    lanes = ALIGNED // group.dtype.size
    if operand.in_bulk and stage.schedule.machine.name == "sm_90a":
        stage.tensorize(stage.loops.index(box), "tma")
    else:
        step, thread, lane = split(stage, merged(stage, inner), WARP_GROUP, lanes)
        bind(stage, {step: "unroll", thread: PRODUCER, lane: "vector"})
    stage.swizzle(lanes, SWIZZLE_BYTES // ALIGNED, group.line)
    stage.pipeline(form.slots)


def finish(stages: list[Stage], tiling: Tiling) -> Stage:
    """The epilogue works on the accumulators where they lie. Returns the stage that the others are nested in."""
    for stage in stages:
        if tiling.rows in stage.loops:  # partial results are spread already
            spread_over_lanes(stage, tiling)
    lanes = lanes_of(tiling)
    eights, half, pair = lanes.registers
    inner = {tiling.passes: "unroll", tiling.row_tiles: "unroll", eights: "unroll", half: "unroll", pair: "vector"}
    for stage in stages:
        arrange(stage, [*tiling.outer, *tiling.warps, *lanes.threads, *inner])
        bind(stage, lanes.threads | inner)
    for stage in stages[:-1]:
        _nest(stage, stages[-1], pair)
    return stages[-1]


def move_by_warp(copy: Stage, held: Stage, tiling: Tiling, lanes: int, in_bulk: bool) -> None:
    """Each warp moves its own rows between global memory and `held`, so it waits for no other warp."""
    line = SWIZZLE_BYTES // held.bodies[0].dtype.size
    box, within = split(copy, tiling.columns, min(line, int(tiling.columns.extent)))
    boxes = dict.fromkeys((tiling.passes, tiling.row_tiles, box), "unroll")
    arrange(copy, [*tiling.outer, *tiling.warps, *boxes, tiling.rows, within])
    if in_bulk and within.extent.constant == line:
        copy.unroll(copy.loops.index(tiling.passes))
        copy.tensorize(copy.loops.index(tiling.row_tiles), "tma")
    else:
        step, y, x, lane = split(copy, merged(copy, [tiling.rows, within]), 8, 4, lanes)
        bind(copy, boxes | {step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    held.store_in("shared")
    held.order_storage(copy)
    held.swizzle(line // 8, 8, line)


def _nest(stage: Stage, host: Stage, loop: Var) -> None:
    stage.compute_with(host, host.loops.index(loop))
