"""An epilogue in pieces, which can be deferred. Each is short enough to run between two steps of the next tile.

for pass:        a warp puts its rounded sums into shared memory, to read them back in whole vectors
    for piece:   load the piece's inputs;  (steps of the next tile);  compute and store
"""

from ingot.index import Var
from ingot.ir.memory import ALIGNED
from ingot.schedule import Stage
from ingot.strategies.common import arrange, bind, merged, nest, split
from ingot.strategies.gemm.tiling import Tiling, finish, lanes_of, spread_over_lanes


def hand_over(stage: Stage, tiling: Tiling) -> None:
    """From the accumulators' layout into rows of shared memory."""
    finish([stage], tiling)
    lanes = lanes_of(tiling)
    (x, y), (eights, half, pair) = lanes.threads, lanes.registers
    stage.store_in("shared")
    stage.order_storage([stage.loops.index(loop) for loop in (tiling.row_tiles, half, y, eights, x, pair)])
    stage.swizzle(ALIGNED // stage.bodies[0].dtype.size, 8, int(tiling.columns.extent))


def finish_in_pieces(fetches: list[Stage], stages: list[Stage], tiling: Tiling, results: int) -> tuple[Stage, Var]:
    """A thread has so many `results` of a piece. Returns the stage that holds the others, and the loop over pieces."""
    reduces = any(stage.combiner for stage in stages)
    for stage in fetches + stages:
        piece, inner = _by_columns(stage, tiling) if reduces else _along_rows(stage, tiling, results)
        loops = {tiling.passes: "unroll", piece: "serial"} | inner
        arrange(stage, [*tiling.outer, *tiling.warps, *loops])
        bind(stage, loops)
    for stage in fetches + stages[:-1]:
        nest(stage, stages[-1], piece if stage in fetches else stage.loops[-1])
    return stages[-1], piece


def _along_rows(stage: Stage, tiling: Tiling, results: int) -> tuple[Var, dict[Var, str]]:
    """A warp's access is as contiguous as can be, however narrow the vectors are."""
    own = merged(stage, [tiling.row_tiles, tiling.rows, tiling.columns])
    piece, vector, y, x, lane = split(stage, own, results // tiling.run, 8, 4, tiling.run)
    return piece, {vector: "unroll", y: "thread.y", x: "thread.x", lane: "vector"}


def _by_columns(stage: Stage, tiling: Tiling) -> tuple[Var, dict[Var, str]]:
    """Each loop is of rows or of columns, as a reduction needs. A piece is four vectors wide."""
    if tiling.rows in stage.loops:  # partial results are spread already
        spread_over_lanes(stage, tiling)
    lanes = lanes_of(tiling)
    piece, half, lane = lanes.registers
    return piece, {tiling.row_tiles: "unroll", half: "unroll"} | lanes.threads | {lane: "vector"}
