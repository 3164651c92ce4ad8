"""Products with a skinny side, which are bound by reading the other: weights go from memory straight into registers.

Here the wide side is always M and the skinny one N, so a short M arrives with `swap_ab`.

A block has a few rows of the wide side, and its warps share K. The order of K is free as long as both operands agree,
so each lane takes one run of it, in whole vectors, and computes its prologue where the instruction wants the result.

    for trip:   each lane loads and computes its runs of every operand;   mma
    the warps add up their accumulators;   epilogue
"""

import math
from dataclasses import dataclass
from typing import Any

from ingot.index import Var
from ingot.ir.contractions import Contraction, Role
from ingot.ir.instructions import WORD_BYTES
from ingot.ir.memory import ALIGNED
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import arrange, bind, merged, nest, split, user_of, without
from ingot.strategies.gemm.problem import GemmOperand, GemmProblem
from ingot.strategies.gemm.promotion import promote
from ingot.strategies.gemm.tiling import ATOM_M, ATOM_N, QUAD, QUADS, Tiling, finish, spread_over_lanes
from ingot.strategies.problem import Problem, count

MOST_UNROLLED = 16  # steps of a prelude, which bounds the code


@dataclass(frozen=True)
class SkinnyConfig:
    """A block has a tile of `tile_m` by `tile_n`. In each trip, each lane of its `warps` takes `runs` of K."""

    tile_m: int
    tile_n: int
    warps: int
    runs: int
    run: int  # elements
    swap_ab: bool = False

    @property
    def tile_k(self) -> int:
        """What a block takes in one trip."""
        return self.warps * self.runs * QUAD * self.run


def streamed(s: Schedule, _: Problem, **knobs: Any) -> None:
    """The skinny kernel's strategy. `knobs` are the fields of a `SkinnyConfig`."""
    config = SkinnyConfig(**knobs)
    gemm = GemmProblem(s.fusion, config.swap_ab)
    products = s.stages_of(each.func for each in gemm.products)
    prelude = s.stages_of(gemm.prelude)
    epilogue = without(s.stages, products + prelude)
    for stage in prelude:
        _go_over_rows(stage, gemm, config)
    tiling = _tile_results(products[0], gemm, config)
    bind(products[0], tiling.outer)
    s.transform_like(products[0], products + epilogue)
    finish(epilogue, tiling)
    for summed in dict.fromkeys(each.roles.k for each in gemm.products):
        siblings = [each for each in gemm.products if each.roles.k == summed]
        stages = s.stages_of(each.func for each in siblings)
        operands = gemm.operands_of(siblings)
        held = [user_of(operand.value, stages).cache(operand.value) for operand in operands]
        trip = _multiply(stages, siblings, gemm, config, tiling)
        for stage, operand in zip(held, operands, strict=True):
            _load_operand(stage, operand, gemm, config)
        for stage in (*stages[:-1], *held):
            if stage.attach_point is None:
                nest(stage, stages[-1], trip)


def _tile_results(stage: Stage, gemm: GemmProblem, config: SkinnyConfig) -> Tiling:
    outer = {merged(stage, gemm.batch): "block.z"} if gemm.batch else {}
    m_tiles, m = split(stage, merged(stage, gemm.m), config.tile_m)
    n_tiles, n = split(stage, merged(stage, gemm.n), config.tile_n)
    row_tiles, rows = split(stage, m, ATOM_M)
    passes, columns = split(stage, n, config.tile_n)
    return Tiling(outer | {m_tiles: "block.y", n_tiles: "block.x"}, {}, row_tiles, rows, passes, columns)


def _cut_sum(stage: Stage, summed: tuple[Var, ...], config: SkinnyConfig) -> list[Var]:
    """The loops over trips, warps, a lane's runs, the four lanes of a row, and within a run."""
    trip, k = split(stage, merged(stage, summed), config.tile_k)
    return [trip, *split(stage, k, config.runs, QUAD, config.run)]


def _multiply(
    stages: list[Stage], products: list[Contraction], gemm: GemmProblem, config: SkinnyConfig, tiling: Tiling
) -> Var:
    """Returns the loop over trips. A sum that needs promoting is promoted after each run."""
    for stage in stages:
        trip, warp, runs, x, run = _cut_sum(stage, products[0].roles.k, config)
        steps, halves, word = split(stage, run, 2, WORD_BYTES // gemm.dtype.size)
        lanes = spread_over_lanes(stage, tiling)
        threads = {warp: "thread.z"} | lanes.threads
        bind(stage, threads)
        k = [steps, halves, x, word]
        results = [tiling.row_tiles, tiling.passes, *lanes.registers]
        arrange(stage, [*tiling.outer, trip, *threads, runs, *k, *results])
        if not gemm.is_promoted:
            stage.tensorize(stage.loops.index(runs), "mma")
    if gemm.is_promoted:
        promote(stages, runs, gemm.scales_of(products), "mma")
    return trip


def _load_operand(stage: Stage, operand: GemmOperand, gemm: GemmProblem, config: SkinnyConfig) -> None:
    tiling = _tile_results(stage, gemm, config)
    sides = [tiling.row_tiles, tiling.rows], [tiling.passes, tiling.columns]
    (tiles, own), other = sides if operand.role is Role.M else sides[::-1]
    for loop in other:
        stage.drop(stage.loops.index(loop))
    eights, y = split(stage, own, QUADS)
    trip, warp, runs, x, run = _cut_sum(stage, operand.k, config)
    threads = {warp: "thread.z", y: "thread.y", x: "thread.x"}
    unrolled = dict.fromkeys((runs, tiles, eights), "unroll")
    bind(stage, tiling.outer | {trip: "serial"} | threads | unrolled | {run: "vector"})


def _go_over_rows(stage: Stage, gemm: GemmProblem, config: SkinnyConfig) -> None:
    """Each block repeats the prelude, with each row in the lanes that will need it for the skinny operand."""
    outer = {merged(stage, gemm.batch): "block.z"} if gemm.batch else {}
    n_tiles, n = split(stage, merged(stage, gemm.n), config.tile_n)
    passes, columns = split(stage, n, config.tile_n)
    eights, y = split(stage, columns, ATOM_N)
    loops = outer | {n_tiles: "block.x", y: "thread.y", passes: "unroll", eights: "unroll"}
    if summed := tuple(axis for axis in stage.roots if axis not in gemm.results):
        lanes = ALIGNED // gemm.dtype.size
        steps = min(MOST_UNROLLED, math.ceil(count(summed) / (config.warps * QUAD * lanes)))
        trip, step, warp, x, lane = split(stage, merged(stage, summed), steps, config.warps, QUAD, lanes)
        loops |= {warp: "thread.z", x: "thread.x", trip: "serial", step: "unroll", lane: "vector"}
    bind(stage, loops)
