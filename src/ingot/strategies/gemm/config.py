"""The knobs of the persistent kernel, and how they cut a result into tiles."""

import math
from dataclasses import dataclass
from typing import Literal

from ingot.index import Expr, ceildiv
from ingot.ir.contractions import Role
from ingot.ir.instructions import WARP_GROUP
from ingot.machines import Gpu
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.problem import count

Prefetch = Literal["l2", "shared"] | None


@dataclass(frozen=True)
class GemmConfig:
    """The consumer warp groups share a tile of `tile_m` by `tile_n`. In ping-pong, each has such a tile to itself."""

    tile_m: int
    tile_n: int
    warp_groups: int = 2
    ping_pong: bool = False
    cluster: int = 1  # blocks, stacked along M, that share the N operand by multicast
    stages: int = 4  # of the operands' pipeline
    passes: int = 1  # of the epilogue, each over so many of the tile's columns as shared memory holds at once
    prefetch: Prefetch = None  # where the epilogue's full inputs go during the K loop
    swap_ab: bool = False  # it computes the transposed product, which puts a short M where tiles can be narrow
    split_k: int = 1  # blocks that share a tile's K; a second launch adds their sums in order, and does the epilogue
    deferred: int = 0  # the epilogue overlaps the next tile's K loop, in subtiles of so many results for each thread
    raster_m: bool = True  # consecutive blocks take consecutive tiles along M, and not along N
    carried: bool = False  # a block keeps its columns, and carries the epilogue's reductions over M from tile to tile
    stationary: bool = False  # a block keeps its columns, and all of their N operand in shared memory

    @property
    def keeps_columns(self) -> bool:
        return self.carried or self.stationary

    @property
    def groups_per_tile(self) -> int:
        return 1 if self.ping_pong else self.warp_groups

    @property
    def results_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (WARP_GROUP * self.groups_per_tile)

    @property
    def cluster_m(self) -> int:
        """The rows of a cluster's tile."""
        return self.tile_m * self.cluster

    @property
    def raster_span(self) -> int:
        """The extent of a cluster's tile in the direction of the raster."""
        return self.cluster_m if self.raster_m else self.tile_n

    def usable_sms(self, gpu: Gpu) -> int:
        """How many are sure to run at once, however this card's are grouped into GPCs."""
        idle = math.ceil(gpu.sms / gpu.gemm.tiles.most_sms_per_gpc) * max(0, self.cluster - 2)
        return max(self.cluster, gpu.sms - idle)

    def tiles(self, gemm: GemmProblem) -> int:
        """Each split of K counts as one."""
        along_m = math.ceil(count(gemm.m) / self.cluster_m) * self.cluster
        along_n = math.ceil(count(gemm.n) / self.tile_n)
        return count(gemm.batch) * along_m * along_n * self.split_k

    def waves(self, gemm: GemmProblem, gpu: Gpu) -> int:
        sms = self.usable_sms(gpu)
        return math.ceil(self.tiles(gemm) / (max(1, sms // self.across(gemm)) * self.across(gemm)))

    def across(self, gemm: GemmProblem) -> int:
        """The number of blocks is a multiple of this."""
        return count(gemm.batch) * math.ceil(count(gemm.n) / self.tile_n) * self.cluster if self.keeps_columns else 1

    def band(self, gemm: GemmProblem, gpu: Gpu) -> int:
        """How many tiles consecutive blocks take in the raster's direction, before a step in the other."""
        tiles = ceildiv(gemm.extent(gemm.m if self.raster_m else gemm.n), self.raster_span)
        return band_width(tiles, self.raster_span, gpu)

    def shared_by_neighbours(self, gemm: GemmProblem, gpu: Gpu) -> Role:
        """The operand of which consecutive blocks fetch the same tile. L2 then serves them together."""
        return Role.N if self.raster_m == (self.band(gemm, gpu) > 1) else Role.M


def band_width(tiles: Expr, span: int, gpu: Gpu) -> int:
    """A band takes a whole number of tiles, and all bands the same. It may be up to twice the best width."""
    best = gpu.gemm.tiles.band_elements
    width = max(n for n in range(1, 2 * best // span + 1) if n == 1 or tiles.divisor % n == 0)
    is_nearer_to_twice = width * span > (best + 2 * best) // 2
    return width // 2 if width % 2 == 0 and is_nearer_to_twice else width
