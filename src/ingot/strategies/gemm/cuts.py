"""How a `GemmConfig` cuts the loops of a stage. Products and operands take the same cuts, and so come to share loops.

M -> [tiles, blocks of a cluster, warp groups, tiles of 64 rows, 4 warps, 16 rows]
N -> [tiles, passes, columns]
the tiles, in bands -> [trips, warp groups in ping-pong, blocks]
"""

import math
from collections.abc import Sequence

from ingot.index import Var
from ingot.machines import Gpu
from ingot.schedule import Stage
from ingot.strategies.common import arrange, merged, split, split_by_groups
from ingot.strategies.gemm.config import GemmConfig, band_width
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.gemm.tiling import ATOM_M, WARP_GROUP_M, Tiling
from ingot.strategies.problem import most


def cut_tiles(stage: Stage, gemm: GemmProblem, config: GemmConfig) -> tuple[list[Var], list[Var], list[Var]]:
    """Merges the axes of each role. Returns the loop of Batch, and for M and N those over tiles and within one."""
    batch = [merged(stage, gemm.batch)] if gemm.batch else []
    rows = merged(stage, gemm.m)
    m = split_by_groups(stage, rows, config.cluster_m) if gemm.row_group else split(stage, rows, config.cluster_m)
    return batch, m, split(stage, merged(stage, gemm.n), config.tile_n)


def _order_tiles(stage: Stage, m_tiles: Var, n_tiles: Var, config: GemmConfig, gpu: Gpu) -> list[Var]:
    """Walks the tiles in bands, so that the blocks at work share their operands in the L2 cache."""
    tiles, other = (m_tiles, n_tiles) if config.raster_m else (n_tiles, m_tiles)
    band, within = split(stage, tiles, band_width(tiles.extent, config.raster_span, gpu))
    return [band, other, within]


def _order_groups(stage: Stage, m_tiles: Var, n_tiles: Var, config: GemmConfig, gpu: Gpu) -> list[Var]:
    """Likewise, where only the device knows how many tiles there are along M."""
    rest = [loop for loop in stage.loops if loop not in (m_tiles, n_tiles)]
    arrange(stage, [m_tiles, n_tiles, *rest])
    stage.band(0, max(1, gpu.gemm.tiles.band_elements // config.cluster_m))
    return stage.loops[:1]


def tile_results(stage: Stage, gemm: GemmProblem, config: GemmConfig, gpu: Gpu, splits: Sequence[Var] = ()) -> Tiling:
    """Shares the tiles among a persistent grid, and a tile among warps."""
    batch, (m_tiles, m), (n_tiles, n) = cut_tiles(stage, gemm, config)
    outer = {}
    warps = {}
    if config.cluster > 1:
        rank, m = split(stage, m, config.tile_m)
        outer[rank] = "cluster"
    if not config.ping_pong:
        share, m = split(stage, m, config.tile_m // config.warp_groups)
        warps[share] = "thread.w"
    row_tiles, warp, rows = split(stage, m, WARP_GROUP_M // ATOM_M, ATOM_M)
    passes, columns = split(stage, n, config.tile_n // config.passes)
    grid, trip = share_tiles(stage, [*splits, *batch], m_tiles, n_tiles, gemm, config, gpu)
    if config.ping_pong:
        trip, warp_group = split(stage, trip, config.warp_groups)
        outer[warp_group] = "thread.w"
    outer = grid | outer | {trip: "serial"}
    return Tiling(outer, warps | {warp: "thread.z"}, row_tiles, rows, passes, columns)


def share_tiles(
    stage: Stage, batch: list[Var], m_tiles: Var, n_tiles: Var, gemm: GemmProblem, config: GemmConfig, gpu: Gpu
) -> tuple[dict[Var, str], Var]:
    """The loops over blocks with their bindings, and a block's own loop. Splits of K count among the `batch`."""
    blocks = config.usable_sms(gpu) // config.cluster
    grid = {}
    if config.keeps_columns:
        tiles = m_tiles
        grid[across := merged(stage, [*batch, n_tiles])] = "block.x"
        blocks = max(1, blocks // most(across.extent))
    else:
        places = (_order_groups if gemm.row_group else _order_tiles)(stage, m_tiles, n_tiles, config, gpu)
        tiles = merged(stage, [*batch[:-1], *places, batch[-1]] if gemm.has_inner_batch else [*batch, *places])
    trip, block = split(stage, tiles, min(blocks, most(tiles.extent)))
    grid[block] = "block.y" if grid else "block.x"
    return grid, trip


def cut_sum(stage: Stage, summed: tuple[Var, ...], gemm: GemmProblem, config: GemmConfig) -> list[Var]:
    """The loop over splits, if K is split, and the one over what a block sums."""
    k = merged(stage, summed)
    if config.split_k == 1:
        return [k]
    return split(stage, k, math.ceil(int(k.extent) / (config.split_k * gemm.tile_k)) * gemm.tile_k)
