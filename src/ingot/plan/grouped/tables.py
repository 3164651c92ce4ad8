"""What the device works out from the ends of the groups, in two small kernels that every product over them shares."""

from functools import cached_property
from typing import Any

from ingot.errors import OutOfRange
from ingot.index import ZERO, Expr, as_expr, at_most, axes_of, equal, less, maximum, minimum
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Origin, Reduce, Scan, View
from ingot.ir.groups import TILE_HEIGHTS, GroupTable, RowGroup, TileField, most_tiles
from ingot.ir.rewrite import index_from
from ingot.ir.values import Fault, Value, apply, cast, checked, const, index_value, read, select, truth
from ingot.plan.editing import GraphEdit

I32 = DType.I32


class GroupTables:
    """Each is added to the graph when it is first asked for. The rows after the last group count as one more."""

    def __init__(self, ends: View, rows: Expr, edit: GraphEdit, origin: Origin) -> None:
        self.ends = ends
        self.rows = rows
        (self.groups,) = ends.shape
        self._edit = edit
        self._origin = origin

    def group_of(self, row: Expr) -> Expr:
        return index_from(RowGroup(row, self.groups, read(self._tiles, (ZERO, ZERO, ZERO))), self.groups)

    def start(self, group: Expr) -> Value:
        return read(self._starts, (group,))

    @cached_property
    def _starts(self) -> Func:
        (group,) = axes = axes_of([self.groups + 1])
        return self._stored(GroupTable(**self._fields("starts"), axes=axes, body=self._start(group * 1)))

    def _start(self, group: Expr) -> Value:
        """Of a group, or of the one or two that would follow the last."""

        def end(of: Expr) -> Value:
            given = self.ends.at((minimum(maximum(of, 0), self.groups - 1),))
            inner = select(truth(less(of, self.groups)), given, index_value(self.rows, I32))
            return select(truth(at_most(0, of)), inner, const(0, I32))

        earlier, start = end(group - 2), end(group - 1)
        ok = apply("le", apply("max", earlier, const(0, I32)), start)
        ok = apply("and", ok, apply("le", start, index_value(self.rows, I32)))
        return checked(
            start, ok, Fault(OutOfRange, "aten._grouped_mm.default: the offsets decrease, or are out of range")
        )

    @cached_property
    def _tiles(self) -> Func:
        kinds = as_expr(len(TILE_HEIGHTS))
        add = folding("add", I32)
        kind, group = axes = axes_of([kinds, self.groups + 2])
        length = apply("sub", self._start(group * 1), self._start(maximum(group - 1, 0)))  # of the group before
        tiles = apply("shr", apply("add", length, apply("sub", _height(kind), const(1, I32))), _shift(kind))
        scan = Scan(**self._fields("tiles_before"), axes=axes, along=(group,), combiner=add, elements=(tiles,))
        before = self._stored(scan)

        tile, kind = axes = axes_of([most_tiles(self.rows, self.groups, min(TILE_HEIGHTS)), kinds])
        (other,) = axes_of([self.groups], "r")
        is_past = cast(apply("le", read(before, (kind, other + 1)), index_value(tile * 1, I32)), I32)
        owner = Reduce(**self._fields("owners"), axes=axes, reduced=(other,), combiner=add, elements=(is_past,))
        self._edit.insert(owner)

        tile, kind, field = axes = axes_of([*owner.shape, as_expr(len(TileField))])
        own = index_from(read(owner, (tile, kind)), self.groups + 1)
        rank = apply("sub", index_value(tile * 1, I32), read(before, (kind, own)))
        stop = self._start(own + 1)
        entries = {
            TileField.FIRST: apply("min", apply("add", self._start(own), apply("mul", rank, _height(kind))), stop),
            TileField.STOP: stop,
            TileField.GROUP: index_value(minimum(own, self.groups - 1), I32),
            TileField.BUSY: read(before, (kind, self.groups)),
        }
        body = read(before, (kind, self.groups + 1))
        for number, entry in entries.items():
            body = select(truth(equal(field, int(number))), entry, body)
        return self._stored(GroupTable(**self._fields("tiles"), axes=axes, body=body))

    def _fields(self, name: str) -> dict[str, Any]:
        return {"name": f"{self._origin.node}_{name}", "device": self.ends.func.device, "origin": self._origin}

    def _stored(self, func: Func) -> Func:
        self._edit.pin(self._edit.insert(func))
        return func


def _shift(kind: Expr) -> Value:
    """Each height is twice the one before."""
    return index_value(kind + (TILE_HEIGHTS[0].bit_length() - 1), I32)


def _height(kind: Expr) -> Value:
    return apply("shl", const(1, I32), _shift(kind))
