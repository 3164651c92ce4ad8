"""The transforms for rows that come in groups: tiles from a table, and an order of tiles that has no holes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NoReturn

from ingot.errors import ScheduleError
from ingot.index import ALWAYS, ZERO, Expr, Loaded, Predicate, Var, as_expr, less, maximum, minimum, node
from ingot.ir.dtypes import DType
from ingot.ir.groups import TILE_HEIGHTS, RowGroup, TileField, most_tiles
from ingot.ir.rewrite import index_from
from ingot.ir.values import Load, Value, index_value, load, select, truth
from ingot.schedule.transforms import Transform


@node
class GroupSplit(Transform):
    """`loop == first row of the tile + row`. No tile spans two groups."""

    loop: Var
    group: RowGroup
    height: int

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var, Var]:
        tiles = most_tiles(self.loop.extent, self.group.groups, self.height)
        name = f"grouped({self.loop})"
        return Var(f"{name}/{self.height}", tiles), Var(f"{name}%{self.height}", as_expr(self.height))

    def entry(self, field: TileField, tile: Expr) -> Value:
        table = self.group.table
        assert isinstance(table, Load)
        tile = minimum(tile, self.results[0].extent - 1)  # ragged splits run past it
        place = (tile * len(TILE_HEIGHTS) + TILE_HEIGHTS.index(self.height)) * len(TileField) + int(field)
        return load(table.buffer, table.index + place)

    def tile_count(self, field: TileField) -> Expr:
        return Loaded(self.entry(field, ZERO), self.results[0].extent + 1)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        _refuse_search(self.loop, "split by groups")

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return (self._row(TileField.FIRST, results[0]) + results[1],)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        tile = values[self.results[0]]
        return less(values[self.loop], self._row(TileField.STOP, tile)) & less(tile, self.results[0].extent)

    def _row(self, field: TileField, tile: Expr) -> Expr:
        return Loaded(self.entry(field, tile), self.loop.extent + 1)


@node
class Bands(Transform):
    """One loop over the tiles of groups and a second loop, in bands of `width` tiles. The last band may be narrower.

    The tiles that lie in no group follow, and those that have no rows come last. So in each block, an iteration that
    has nothing to multiply, or nothing to do at all, is followed only by others like it.

        tile 0:   0  2  4
        tile 1:   1  3  5
        tile 2:   6  7  8
    """

    split: GroupSplit
    other: Var
    width: int

    @property
    def sources(self) -> tuple[Var, Var]:
        return self.split.results[0], self.other

    @cached_property
    def results(self) -> tuple[Var]:
        tiles, other = self.sources
        return (Var(f"({tiles}*{other}|{self.width})", tiles.extent * other.extent),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        _refuse_search(self.sources[0], "walked in bands")

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        at = minimum(results[0], self.results[0].extent - 1)  # ragged splits run past it
        tiles, other = (loop.extent for loop in self.sources)
        dtype = DType.I32 if self.results[0].extent.fits_32_bits else DType.I64

        def named(e: Expr, extent: Expr) -> Expr:
            """As a value, it is computed once for each tile, and the algebra need not look inside."""
            return index_from(index_value(e, dtype), extent)

        band, alone = (index_value(at // other // each * each, dtype) for each in (self.width, 1))
        first = index_from(select(truth(self.among(TileField.BUSY, at)), band, alone), tiles)
        width = maximum(minimum(self.split.tile_count(TileField.BUSY) - first, self.width), 1)
        within = named(at - first * other, other * self.width)
        return named(first + within % width, tiles), named(within // width, other)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        return self.among(TileField.PRESENT, values[self.results[0]])

    def among(self, count: TileField, at: Expr) -> Predicate:
        return less(at, self.split.tile_count(count) * self.other.extent)


def in_a_group(history: Sequence[Transform], values: Mapping[Var, Expr]) -> Predicate:
    """Fails only where the rows lie in no group, so that their sums do not matter."""
    bands = next((each for each in history if isinstance(each, Bands)), None)
    return ALWAYS if bands is None else bands.among(TileField.BUSY, values[bands.results[0]])


def _refuse_search(loop: Var, how: str) -> NoReturn:
    reason = "only a stage that takes the same step can find an iteration"
    raise ScheduleError(f"loop {loop} cannot be {how}: {reason}. Take that step in every stage.")
