"""How a `Form` cuts the loops of a stage. Products and operands take the same cuts, and so come to share loops.

M -> [tiles, blocks of a cluster, warp groups, tiles of 64 rows, 4 warps, 16 rows]
N -> [tiles, passes, columns]
the tiles, in bands -> [trips, turns, blocks]
"""

import math
from collections.abc import Sequence

from ingot.index import Var
from ingot.machines import Gpu
from ingot.schedule import Stage
from ingot.strategies.common import merged, split
from ingot.strategies.gemm.config import Form, band_width
from ingot.strategies.gemm.problem import Matmuls
from ingot.strategies.gemm.tiling import Tiling
from ingot.strategies.problem import most


def cut_tiles(stage: Stage, group: Matmuls, form: Form) -> tuple[list[Var], list[Var], list[Var]]:
    """Merges the axes of each role. Returns the loop of Batch, and for M and N those over tiles and within one."""
    batch = [merged(stage, group.batch)] if group.batch else []
    m = split(stage, merged(stage, group.m), form.rows * form.cluster)
    return batch, m, split(stage, merged(stage, group.n), form.columns)


def _order_tiles(stage: Stage, m_tiles: Var, n_tiles: Var, form: Form) -> list[Var]:
    """Walks the tiles in bands, so that the blocks at work share their operands in the L2 cache."""
    tiles, other = (m_tiles, n_tiles) if form.down else (n_tiles, m_tiles)
    band, within = split(stage, tiles, band_width(tiles.extent, form.span(form.down)))
    return [band, other, within]


def tile_results(stage: Stage, group: Matmuls, form: Form, gpu: Gpu, pieces: Sequence[Var] = ()) -> Tiling:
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
    tiles = merged(stage, [*pieces, *batch, *_order_tiles(stage, m_tiles, n_tiles, form)])
    blocks = min(form.usable_sms(gpu) // form.cluster, most(tiles.extent))
    trip, block = split(stage, tiles, blocks)
    if form.ping_pong:
        trip, turn = split(stage, trip, form.groups)
        outer[turn] = "thread.w"
    outer = {block: "block.x"} | outer | {trip: "serial"}
    return Tiling(outer, warps | {warp: "thread.z"}, row_tiles, rows, passes, columns)


def cut_sum(stage: Stage, summed: tuple[Var, ...], group: Matmuls, form: Form) -> list[Var]:
    """The loop over pieces, if K is split, and the one over what a block sums."""
    k = merged(stage, summed)
    if form.pieces == 1:
        return [k]
    return split(stage, k, math.ceil(int(k.extent) / (form.pieces * group.line)) * group.line)
