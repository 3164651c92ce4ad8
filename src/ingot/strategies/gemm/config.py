"""The knobs of the pipelined scheduler, and how they cut a result into tiles."""

import math
from dataclasses import dataclass

from ingot.index import Expr, ceildiv
from ingot.ir.contractions import Role
from ingot.ir.instructions import WARP_GROUP
from ingot.machines import Gpu
from ingot.strategies.gemm.problem import Matmuls
from ingot.strategies.problem import count

BAND = 2048  # elements: the width of the strip of results that is under way at one time
# A cluster lies within one of a card's groups of processors. Each has an even number, so pairs leave none idle.
SMS_PER_GPC = 18  # at most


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
    early: str = ""  # where the epilogue's whole inputs go while the tensor cores work: "shared", "cache" or nowhere
    turned: bool = False
    pieces: int = 1  # of K, each for another block; a second launch adds them up in order, and does the epilogue
    deferred: int = 0  # the epilogue runs under the next tile's steps, in pieces of so many results for each thread
    down: bool = True  # consecutive blocks take consecutive tiles along M, and not along N

    @property
    def results(self) -> int:
        """How many of a tile's each thread holds."""
        return self.rows * self.columns // (WARP_GROUP * (1 if self.ping_pong else self.groups))

    def span(self, down: bool) -> int:
        """Of a cluster's tile."""
        return self.rows * self.cluster if down else self.columns

    def usable_sms(self, gpu: Gpu) -> int:
        """How many are sure to run at once, however this card's are grouped."""
        idle = math.ceil(gpu.sms / SMS_PER_GPC) * max(0, self.cluster - 2)
        return max(self.cluster, gpu.sms - idle)

    def tiles(self, group: Matmuls) -> int:
        down, across = math.ceil(count(group.m) / self.span(True)), math.ceil(count(group.n) / self.columns)
        return count(group.batch) * down * self.cluster * across * self.pieces

    def band(self, group: Matmuls) -> int:
        """How many tiles wide the bands are."""
        span = self.span(self.down)
        return band_width(ceildiv(group.extent(group.m if self.down else group.n), span), span)

    def shared_by_neighbours(self, group: Matmuls) -> Role:
        """The operand of which consecutive blocks fetch the same tile. The cache then serves them together."""
        return Role.N if self.down == (self.band(group) > 1) else Role.M


def band_width(tiles: Expr, span: int) -> int:
    """A band takes a whole number of tiles, and all bands the same."""
    width = max(n for n in range(1, 2 * BAND // span + 1) if n == 1 or tiles.divisor % n == 0)
    return width // 2 if width % 2 == 0 and width * span > BAND * 3 // 2 else width
