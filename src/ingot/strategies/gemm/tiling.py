"""Where a tile of results lies in a warp, and an epilogue that works on it there.

Of each 16 rows by 8 columns, the lane at thread.x and thread.y holds four results:

    row = half * 8 + thread.y            column = thread.x * 2 + pair
"""

from dataclasses import dataclass

from ingot.index import Var, as_expr
from ingot.schedule import Stage
from ingot.schedule.transforms import Split
from ingot.strategies.common import arrange, bind, nest, split

# The accumulator's layout is the same for mma and wgmma.
ATOM_M = 16
ATOM_N = 8
QUAD = 4  # lanes that share a row, along thread.x
QUADS = 8  # of a warp, along thread.y
WARP_GROUP_M = 64  # the rows of one wgmma: an atom's for each of four warps


@dataclass(frozen=True)
class Tiling:
    """The loops that the products and the epilogue have in common."""

    outer: dict[Var, str]  # over tiles, with their bindings; the last is a block's own loop
    warps: dict[Var, str]  # which rows of a tile a warp has
    row_tiles: Var  # of 16 rows, in one warp
    rows: Var  # those 16
    passes: Var  # over shares of a tile's columns, each of which goes through shared memory at once
    columns: Var  # of one pass
    run: int = 2  # adjacent columns that a thread holds

    @property
    def trip(self) -> Var:
        """The loop over the tiles of one block, in the persistent kernel."""
        return list(self.outer)[-1]


@dataclass(frozen=True)
class Lanes:
    """Where an accumulator lies in a warp, as the matrix instructions have it."""

    threads: dict[Var, str]
    registers: tuple[Var, Var, Var]  # the tile of 8 columns, the half of the rows, and the column of a pair


def spread_over_lanes(stage: Stage, tiling: Tiling) -> Lanes:
    split(stage, tiling.rows, QUADS)
    split(stage, tiling.columns, QUAD, tiling.run)
    return lanes_of(tiling)


def lanes_of(tiling: Tiling) -> Lanes:
    def halves(loop: Var, factor: int) -> tuple[Var, ...]:
        return Split(loop, loop.extent // factor, as_expr(factor)).results

    half, y = halves(tiling.rows, QUADS)
    pairs, pair = halves(tiling.columns, tiling.run)
    eights, x = halves(pairs, QUAD)
    return Lanes({x: "thread.x", y: "thread.y"}, (eights, half, pair))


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
        nest(stage, stages[-1], pair)
    return stages[-1]
