"""Rows that come in groups of lengths which only the device knows, as the tokens of each expert do.

    sum[m, n]    = sum over k of x[m, k] * w[group of m, k, n]                          grouped along M
    sum[g, m, n] = sum over the rows k of group g of a[k, m] * b[k, n]                  grouped along K

The first is a contraction once no tile of rows spans two groups. A *tile table* lists such tiles, and the step
`split_groups` walks it. With the ends 100, 100 and 170 of 200 rows, and tiles of 64:

    first row     0   64  100  164  170    -
    stop        100  100  170  170  200    -
    group         0    0    2    2    -    -            4 tiles are busy, and 5 present

The rows after the last group have tiles too, since an epilogue may give them a value. Their sums are unspecified.
The second form needs no table: both operands are masked, and the step `skip` bounds the loop over K.
"""

from collections.abc import Iterable
from enum import IntEnum

from ingot.index import Expr, Leaf, Predicate, node
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Map
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Apply, Holds, Load, Reindex, Value, const

TILE_HEIGHTS = (64, 128, 256)  # a table lists the tiles of each, so that the schedule can choose


class TileField(IntEnum):
    """A table's axes are the tile, its height and one of these. The two counts are the same in every tile."""

    FIRST = 0
    STOP = 1
    GROUP = 2
    BUSY = 3  # how many tiles lie in groups
    PRESENT = 4  # and how many have rows at all


class GroupTable(Map):
    """Says where groups or their tiles lie. Two matmuls gain nothing from sharing one."""


def most_tiles(rows: Expr, groups: Expr, height: int) -> Expr:
    """Each group may end in a partial tile, and so may the rows after them."""
    return rows // height + groups + 1


@node
class RowGroup(Value):
    """The number of the group that holds a row. `table` reads the first entry of their tile table."""

    row: Expr
    groups: Expr
    table: Value
    dtype = DType.I32

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.table,)

    @property
    def indexing(self) -> tuple[Expr, Expr]:
        return self.row, self.groups

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return RowGroup(reindex(self.row), reindex(self.groups), operands[0])


def row_groups(values: Iterable[Value]) -> list[RowGroup]:
    return [value for value in walk(values) if isinstance(value, RowGroup)]


def leaves_within_group(value: Value) -> frozenset[Leaf]:
    """What a value depends on while the rows stay in one group."""
    fixed: dict[Value, Value] = {group: const(0, group.dtype) for group in row_groups([value])}
    return rewrite([value], replace=fixed)[0].leaves if fixed else value.leaves


def zeroed_outside(value: Value) -> tuple[Predicate, Value] | None:
    """The predicate and the rest of `rest if predicate else 0`."""
    match value:
        case Apply("select", (Holds(predicate), rest, zero)) if zero is const(0, value.dtype):
            return predicate, rest
    return None


def as_load(value: Value) -> Load | None:
    """The one load that a value comes to. A masked load is zero where its mask fails, with a select or without."""
    if (parts := zeroed_outside(value)) and isinstance(parts[1], Load) and parts[1].mask is parts[0]:
        return parts[1]
    return value if isinstance(value, Load) else None
