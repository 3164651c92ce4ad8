"""Products with a thin side, which are bound by reading the other: weights go from memory straight into registers.

A block has a few rows of the wide side, and its warps share K. The order of K is free as long as both operands agree,
so each lane takes one run of it, in whole vectors, and computes its prologue where the instruction wants the result.

    for trip:   each lane loads and computes its runs of every operand;   mma
    the warps add up their accumulators;   epilogue
"""

import math
from dataclasses import dataclass
from typing import Any

from ingot.index import Var
from ingot.ir.contractions import Role
from ingot.ir.instructions import WORD_BYTES
from ingot.ir.memory import ALIGNED
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import arrange, bind, merged, nest, split, user_of, without
from ingot.strategies.gemm.problem import Matmuls, Operand
from ingot.strategies.gemm.tiling import Tiling, finish, spread_over_lanes
from ingot.strategies.problem import Problem, count

MOST_UNROLLED = 16


@dataclass(frozen=True)
class Stream:
    """A block has a tile of `rows` by `columns`. In each trip, each lane of its `warps` takes `runs` of K."""

    rows: int
    columns: int
    warps: int
    runs: int
    run: int  # elements
    turned: bool = False

    @property
    def stretch(self) -> int:
        """Of K, in one trip of a block. Four lanes share a row."""
        return self.warps * self.runs * 4 * self.run


def streamed(s: Schedule, _: Problem, **knobs: Any) -> None:
    form = Stream(**knobs)
    group = Matmuls(s.fusion, form.turned)
    products = s.stages_of(each.func for each in group.products)
    prelude = s.stages_of(group.prelude)
    epilogue = without(s.stages, products + prelude)
    for stage in prelude:
        _go_over_rows(stage, group, form)
    tiling = _tile_results(products[0], group, form)
    bind(products[0], tiling.outer)
    s.transform_like(products[0], products + epilogue)
    finish(epilogue, tiling)
    for summed in dict.fromkeys(each.func.reduced for each in group.products):
        siblings = [each for each in group.products if each.func.reduced == summed]
        stages = s.stages_of(each.func for each in siblings)
        operands = list(dict.fromkeys(operand for each in siblings for operand in group.operands_of(each)))
        held = [user_of(operand.value, stages).cache(operand.value) for operand in operands]
        for stage in stages:
            trip = _multiply(stage, summed, group, form, tiling)
        for stage, operand in zip(held, operands, strict=True):
            _load_operand(stage, operand, group, form)
        for stage in (*stages[:-1], *held):
            nest(stage, stages[-1], trip)


def _tile_results(stage: Stage, group: Matmuls, form: Stream) -> Tiling:
    outer = {merged(stage, group.batch): "block.z"} if group.batch else {}
    m_tiles, m = split(stage, merged(stage, group.m), form.rows)
    n_tiles, n = split(stage, merged(stage, group.n), form.columns)
    row_tiles, rows = split(stage, m, 16)
    passes, columns = split(stage, n, form.columns)
    return Tiling(outer | {m_tiles: "block.y", n_tiles: "block.x"}, {}, row_tiles, rows, passes, columns)


def _cut_sum(stage: Stage, summed: tuple[Var, ...], form: Stream) -> list[Var]:
    """The loops over trips, warps, a lane's runs, the four lanes of a row, and within a run."""
    trip, k = split(stage, merged(stage, summed), form.stretch)
    return [trip, *split(stage, k, form.runs, 4, form.run)]


def _multiply(stage: Stage, summed: tuple[Var, ...], group: Matmuls, form: Stream, tiling: Tiling) -> Var:
    """Returns the loop over trips."""
    trip, warp, runs, x, run = _cut_sum(stage, summed, form)
    steps, halves, word = split(stage, run, 2, WORD_BYTES // group.dtype.size)
    lanes = spread_over_lanes(stage, tiling)
    threads = {warp: "thread.z"} | lanes.threads
    bind(stage, threads)
    k = [runs, steps, halves, x, word]
    arrange(stage, [*tiling.outer, trip, *threads, *k, tiling.row_tiles, tiling.passes, *lanes.registers])
    stage.tensorize(stage.loops.index(runs), "mma")
    return trip


def _load_operand(stage: Stage, operand: Operand, group: Matmuls, form: Stream) -> None:
    tiling = _tile_results(stage, group, form)
    sides = [tiling.row_tiles, tiling.rows], [tiling.passes, tiling.columns]
    (tiles, own), other = sides if operand.role is Role.M else sides[::-1]
    for loop in other:
        stage.drop(stage.loops.index(loop))
    eights, y = split(stage, own, 8)
    trip, warp, runs, x, run = _cut_sum(stage, operand.summed, form)
    threads = {warp: "thread.z", y: "thread.y", x: "thread.x"}
    unrolled = dict.fromkeys((runs, tiles, eights), "unroll")
    bind(stage, tiling.outer | {trip: "serial"} | threads | unrolled | {run: "vector"})


def _go_over_rows(stage: Stage, group: Matmuls, form: Stream) -> None:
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
