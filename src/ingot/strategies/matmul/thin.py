"""Products with a thin side, which are bound by reading the other: weights go from memory straight into registers.

A block has a few rows of the wide side, and its warps share K. The order of K is free as long as both operands agree,
so each lane takes one run of it, in whole vectors, and computes its prologue where the instruction wants the result.

    for trip:   each lane loads and computes its runs of every operand;   mma
    the warps add up their accumulators;   epilogue
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ingot.index import Var
from ingot.ir.instructions import WORD_BYTES
from ingot.ir.machine import REGISTER_FILE, WARP, Gpu
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.schedule import Schedule, Stage
from ingot.schedule.roles import Role
from ingot.strategies.common import arrange, bind, merged, split
from ingot.strategies.matmul.group import Matmuls, Operand
from ingot.strategies.matmul.rates import LANE_RATE, LAUNCH, MEMORY_LATENCY, MEMORY_RATE, together
from ingot.strategies.matmul.tiling import Tiling, finish, nest, spread_over_lanes
from ingot.strategies.problem import Problem, clamp, cost_of, count, power_of_two_above

MOST_COLUMNS = 64
MOST_UNROLLED = 16
MOST_REGISTERS = 128
EARLY, LATE_LOAD = 0.25, 0.02  # the assembler delays most loads, so each further one of a trip waits longer
FETCH_RATE = 120e3  # bytes, into one processor's registers
MEMORY_SHARE = 0.8  # of the memory's rate, since a warp reads short pieces of eight rows
SPARE_REGISTERS = 28  # that a thread needs for addresses and for the values that it is working on


@dataclass(frozen=True)
class Stream:
    """A block has a tile of `rows` by `columns`. In each trip, each lane of its `warps` takes `runs` of K."""

    rows: int
    columns: int
    warps: int
    runs: int
    run: int  # elements
    turned: bool = False


def streamed(s: Schedule, _: Problem, **knobs: Any) -> None:
    form = Stream(**knobs)
    group = Matmuls(s.fusion, form.turned)
    products = [s.stage_of(each.func) for each in group.products]
    prelude = [s.stage_of(func) for func in group.prelude]
    finishers = [stage for stage in s.stages if stage not in (*products, *prelude)]
    for stage in prelude:
        go_over_rows(stage, group, form)
    tiling = tile_results(products[0], group, form)
    bind(products[0], tiling.outer)
    s.transform_like(products[0], products + finishers)
    finish(finishers, tiling)
    for summed in dict.fromkeys(each.func.reduced for each in group.products):
        siblings = [each for each in group.products if each.func.reduced == summed]
        stages = [s.stage_of(each.func) for each in siblings]
        operands = list(dict.fromkeys(operand for each in siblings for operand in group.operands_of(each)))
        held = [next(stage for stage in stages if stage.uses(o.value)).cache(o.value) for o in operands]
        trip, *_others = [multiply(stage, summed, group, form, tiling) for stage in stages]
        for stage, operand in zip(held, operands, strict=True):
            load_operand(stage, operand, group, form)
        for stage in (*stages[:-1], *held):
            nest(stage, stages[-1], trip)


def tile_results(stage: Stage, group: Matmuls, form: Stream) -> Tiling:
    outer = {merged(stage, group.batch): "block.z"} if group.batch else {}
    m_tiles, m = split(stage, merged(stage, group.m), form.rows)
    n_tiles, n = split(stage, merged(stage, group.n), form.columns)
    row_tiles, rows = split(stage, m, 16)
    passes, columns = split(stage, n, form.columns)
    return Tiling(outer | {m_tiles: "block.y", n_tiles: "block.x"}, {}, row_tiles, rows, passes, columns)


def cut_sum(stage: Stage, summed: tuple[Var, ...], form: Stream) -> list[Var]:
    """The loops over trips, warps, a lane's runs, the four lanes of a row, and within a run."""
    trip, k = split(stage, merged(stage, summed), form.warps * form.runs * 4 * form.run)
    return [trip, *split(stage, k, form.runs, 4, form.run)]


def multiply(stage: Stage, summed: tuple[Var, ...], group: Matmuls, form: Stream, tiling: Tiling) -> Var:
    """Returns the loop over trips."""
    trip, warp, runs, x, run = cut_sum(stage, summed, form)
    steps, halves, word = split(stage, run, 2, WORD_BYTES // group.dtype.size)
    lanes = spread_over_lanes(stage, tiling)
    threads = {warp: "thread.z"} | lanes.threads
    bind(stage, threads)
    k = [runs, steps, halves, x, word]
    arrange(stage, [*tiling.outer, trip, *threads, *k, tiling.row_tiles, tiling.passes, *lanes.registers])
    stage.tensorize(stage.loops.index(runs), "mma")
    return trip


def load_operand(stage: Stage, operand: Operand, group: Matmuls, form: Stream) -> None:
    tiling = tile_results(stage, group, form)
    sides = [tiling.row_tiles, tiling.rows], [tiling.passes, tiling.columns]
    (tiles, own), other = sides if operand.role is Role.M else sides[::-1]
    for loop in other:
        stage.drop(stage.loops.index(loop))
    eights, y = split(stage, own, 8)
    trip, warp, runs, x, run = cut_sum(stage, operand.summed, form)
    threads = {warp: "thread.z", y: "thread.y", x: "thread.x"}
    bind(
        stage,
        tiling.outer | {trip: "serial"} | threads | dict.fromkeys((runs, tiles, eights), "unroll") | {run: "vector"},
    )


def go_over_rows(stage: Stage, group: Matmuls, form: Stream) -> None:
    """Each block repeats the prelude, with each row in the lanes that will need it for the thin operand."""
    outer = {merged(stage, group.batch): "block.z"} if group.batch else {}
    n_tiles, n = split(stage, merged(stage, group.n), form.columns)
    passes, columns = split(stage, n, form.columns)
    eights, y = split(stage, columns, 8)
    loops = outer | {n_tiles: "block.x", y: "thread.y", passes: "unroll", eights: "unroll"}
    if summed := tuple(axis for axis in stage.roots if axis not in group.results):
        lanes = ALIGNED // group.dtype.size
        steps = min(MOST_UNROLLED, math.ceil(count(summed) / (form.warps * 4 * lanes)))
        trip, step, warp, x, lane = split(stage, merged(stage, summed), steps, form.warps, 4, lanes)
        loops |= {warp: "thread.z", x: "thread.x", trip: "serial", step: "unroll", lane: "vector"}
    bind(stage, loops)


def timed_streams(group: Matmuls, gpu: Gpu) -> Iterator[tuple[float, Stream]]:
    """The forms that suit a group, and how long each would take."""
    wide = [operand for operand in group.operands if operand.role is Role.M]
    if count(group.n) > MOST_COLUMNS or group.reductions or not (group.prelude or all(o.along_k for o in wide)):
        return
    if any(axis in group.m for func in group.prelude for axis in func.axes):
        return
    columns, depth = math.ceil(count(group.n) / 8) * 8, max(count(operand.summed) for operand in wide)
    size = max(operand.bytes / count(operand.value.leaves) for operand in wide)  # in memory, of one element
    shortest = ALIGNED // group.dtype.size
    longest = clamp(power_of_two_above(ALIGNED / max(size, 0.5) * 0.75), shortest, 4 * shortest)
    for rows, warps, runs, run in product(
        (16, 32, 64), (4, 8, 16), (1, 2, 4), sorted({longest, max(shortest, longest // 2), shortest})
    ):
        form = Stream(rows, columns, warps, runs, run, group.turned)
        fits = _registers(form, group, size) <= min(MOST_REGISTERS, REGISTER_FILE / (warps * WARP))
        if (fits and warps * runs * 4 * run < 2 * depth) or (rows, warps, runs, run) == (16, 4, 1, shortest):
            yield _time(form, group, gpu, size), form


def _registers(form: Stream, group: Matmuls, size: float, early: float = 1) -> float:
    """If a share `early` of a trip's loads is issued before any is used."""
    loaded = sum(form.rows * size if o.role is Role.M else form.columns * group.dtype.size for o in group.operands)
    sums = len(group.products) * form.rows * form.columns
    return SPARE_REGISTERS + (early * loaded * form.runs * form.run + sums) / WARP


def _time(form: Stream, group: Matmuls, gpu: Gpu, size: float) -> float:
    turns = math.ceil(count(group.batch) * math.ceil(count(group.m) / form.rows) / gpu.processors)
    resident = clamp(
        int(REGISTER_FILE / (_registers(form, group, size, EARLY) * form.warps * WARP)), 1, 64 // form.warps
    )
    stretch = form.warps * form.runs * 4 * form.run
    trips = {operand.summed: math.ceil(count(operand.summed) / stretch) for operand in group.operands}
    alone = loads = 0.0
    for operand in group.operands:
        elements = (form.rows if operand.role is Role.M else form.columns) * trips[operand.summed] * stretch
        alone += elements * cost_of(walk([operand.value])) / 2 / LANE_RATE
        alone += elements * operand.bytes / count(operand.value.leaves) / FETCH_RATE
        loads += form.runs * form.rows / 8 * max(1, form.run * size / ALIGNED) * (operand.role is Role.M)
    # A warp loads, waits and computes in turn, so only the other warps of its processor can hide its wait.
    waiting = sum(trips.values()) * (MEMORY_LATENCY + LATE_LOAD * loads**2) + MEMORY_LATENCY
    busy = math.hypot(turns * alone, max(1, turns / resident) * (waiting + alone))
    return LAUNCH + together(busy, group.traffic / (MEMORY_SHARE * MEMORY_RATE))
