"""An epilogue in subtiles, which can be deferred. Each is short enough to run between two K steps of the next tile.

for pass:          a warp puts its rounded sums into shared memory, to read them back in whole vectors
    for subtile:   load the subtile's inputs;  (K steps of the next tile);  compute and store
"""

from ingot.index import Var
from ingot.ir.memory import ALIGNED
from ingot.schedule import Stage
from ingot.strategies.common import arrange, bind, merged, nest, split
from ingot.strategies.gemm.problem import LINE_VECTORS
from ingot.strategies.gemm.tiling import QUAD, QUADS, Tiling, finish, lanes_of, spread_over_lanes


def stage_accumulators(stage: Stage, tiling: Tiling) -> None:
    """From the accumulators' layout into rows of shared memory."""
    finish([stage], tiling)
    lanes = lanes_of(tiling)
    x, y = lanes.threads
    eights, half, pair = lanes.registers
    stage.store_in("shared")
    stage.order_storage([stage.loops.index(loop) for loop in (tiling.row_tiles, half, y, eights, x, pair)])
    stage.swizzle(ALIGNED // stage.bodies[0].dtype.size, LINE_VECTORS, int(tiling.columns.extent))


def finish_in_subtiles(fetches: list[Stage], stages: list[Stage], tiling: Tiling, results: int) -> tuple[Stage, Var]:
    """A thread has so many `results` of a subtile. Returns the stage that holds the rest, and the subtile loop."""
    reduces = any(stage.combiner for stage in stages)
    for stage in fetches + stages:
        subtile, inner = _by_columns(stage, tiling) if reduces else _along_rows(stage, tiling, results)
        loops = {tiling.passes: "unroll", subtile: "serial"} | inner
        arrange(stage, [*tiling.outer, *tiling.warps, *loops])
        bind(stage, loops)
    for stage in fetches + stages[:-1]:
        nest(stage, stages[-1], subtile if stage in fetches else stage.loops[-1])
    return stages[-1], subtile


def _along_rows(stage: Stage, tiling: Tiling, results: int) -> tuple[Var, dict[Var, str]]:
    """A warp's access is as contiguous as can be, however narrow the vectors are."""
    own = merged(stage, [tiling.row_tiles, tiling.rows, tiling.columns])
    subtile, vector, y, x, lane = split(stage, own, results // tiling.run, QUADS, QUAD, tiling.run)
    return subtile, {vector: "unroll", y: "thread.y", x: "thread.x", lane: "vector"}


def _by_columns(stage: Stage, tiling: Tiling) -> tuple[Var, dict[Var, str]]:
    """Each loop is of rows or of columns, as a reduction needs. A subtile is four vectors wide."""
    if tiling.rows in stage.loops:  # partial results are spread already
        spread_over_lanes(stage, tiling)
    lanes = lanes_of(tiling)
    subtile, half, lane = lanes.registers
    return subtile, {tiling.row_tiles: "unroll", half: "unroll"} | lanes.threads | {lane: "vector"}
