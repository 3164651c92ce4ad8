"""Classifies the tiles of a mask that depends on data. The tables are ordinary Funcs, so they fuse as any others do.

    kind[row tile, column tile]      1 if any of it is visible, plus 2 unless all of it is
    first[row tile], stop[row tile]  the range of the column tiles that are visible
    order[rank]                      the row tiles, those with the longest range first

Equal tables are one, so the layers that share a mask classify it once.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ingot.index import (
    Expr,
    Loaded,
    Predicate,
    Var,
    as_expr,
    at_most,
    axes_of,
    ceildiv,
    extreme,
    less,
    minimum,
    nonnegative,
    row_major,
    stride_of,
)
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map, Origin, Reduce
from ingot.ir.fusion import TileOrder
from ingot.ir.rewrite import substitute
from ingot.ir.values import TRUE, Apply, Holds, Value, apply, cast, const, index_value, read, select, truth
from ingot.plan.chain.frame import Frame
from ingot.plan.chain.masks import Mask, Term

I32 = DType.I32
_COPY = Origin("aten.clone.default")
_TILES = Origin("ingot.mask_tiles")


class Definitions:
    """New Funcs of the graph, each made once."""

    def __init__(self) -> None:
        self.funcs: dict[object, Func] = {}
        self.epoch: object = None  # those of different epochs are not shared

    def copied(self, value: Value, axes: list[Var], device: str, multiple: int = 1) -> Value:
        """A read of a Func over these axes that holds `value`. Its lines start at a multiple of so many elements."""
        own = axes_of(tuple(axis.extent for axis in axes))
        body = substitute(value, dict(zip(axes, own, strict=True)))
        room = (*(axis.extent for axis in own[:-1]), *(ceildiv(axis.extent, multiple) * multiple for axis in own[-1:]))
        strides = row_major(room) if multiple > 1 else None
        func = Map(name=self._name(), axes=own, body=body, device=device, strides=strides, origin=_COPY)
        return self._shared((body, own, device, multiple), func, axes)

    def combined(
        self, value: Value, axes: list[Var], device: str, op: str, over: tuple[Var, ...], origin: Origin
    ) -> Value:
        """Likewise, combined by `op` over some other axes."""
        own = axes_of(tuple(axis.extent for axis in axes))
        reduced = axes_of(tuple(axis.extent for axis in over), "r")
        body = substitute(value, dict(zip((*axes, *over), (*own, *reduced), strict=True)))
        fold = folding(op, value.dtype)
        func = Reduce(
            name=self._name(), axes=own, reduced=reduced, combiner=fold, elements=(body,), device=device, origin=origin
        )
        return self._shared((body, own, device, op, reduced), func, axes)

    def _shared(self, key: object, func: Func, axes: list[Var]) -> Value:
        return read(self.funcs.setdefault((self.epoch, key), func), tuple(axis * 1 for axis in axes))

    def _name(self) -> str:
        return f"for_attention{len(self.funcs)}"


@dataclass(frozen=True)
class Classes:
    visible: Predicate  # this and the next are the same throughout a tile
    whole: Predicate
    order: TileOrder | None


class TileTable:
    def __init__(self, frame: Frame, rows: int, columns: int, definitions: Definitions, device: str) -> None:
        self.frame = frame
        self.sides = {frame.rows: rows, frame.columns: columns}
        self.tiles = {axis: Var(f"{axis}_tile", ceildiv(axis.extent, side)) for axis, side in self.sides.items()}
        self.definitions = definitions
        self.device = device

    def classify(self, mask: Mask, sorts: bool) -> Classes:
        summaries = [self._summary(term) for term in mask.by_table]
        visible = _all(each for each, _ in summaries)
        whole = _all(each for _, each in summaries)
        if mask.keys is not None:
            sees = self._stored(_all(term.visible for term in mask.by_table), "or", mask.keys)
            sees = _all([sees, *(self._stored(each, "and", mask.keys) for each in mask.provisos)])
            visible = apply("or", visible, apply("not", self._over_tile("and", sees)))
        kind = self._stored(apply("add", cast(visible, I32), select(whole, const(0, I32), const(2, I32))))

        along = self.tiles[self.frame.columns]
        is_shown = apply("eq", apply("and", kind, const(1, I32)), const(1, I32))
        summed = (kind.leaves | mask.by_position.leaves) & self.frame.summed - {self.frame.columns}
        sorts = sorts and not summed and kind.leaves >= set(self.tiles.values())
        if sorts and (corners := self._at_corners(mask.by_position)):  # so that the ranges tell the work
            is_shown = apply("and", is_shown, corners[0])
        first = select(is_shown, index_value(along * 1, I32), index_value(along.extent, I32))
        stop = select(is_shown, index_value(along + 1, I32), const(0, I32))
        first, stop = self._stored(first, "min", along), self._stored(stop, "max", along)
        start, end = (self._index(each, along.extent + 1) for each in (first, stop))
        here = self.frame.columns // self.sides[self.frame.columns]
        code = self._index(kind, as_expr(4))
        visible_here = at_most(start, here) & less(here, end) & at_most(1, code % 2)
        return Classes(visible_here, at_most(code, 1), self._order(apply("sub", stop, first)) if sorts else None)

    def _order(self, length: Value) -> TileOrder:
        """A tile's rank is the number of those that go before it. Ties go by position, so that no two share a rank."""
        tile = self.tiles[self.frame.rows]
        other, rank = (Var(name, tile.extent) for name in ("other", "rank"))
        theirs = substitute(length, {tile: other * 1})
        is_before = select(truth(less(other * 1, tile * 1)), apply("le", length, theirs), apply("lt", length, theirs))
        ranks = self._stored(cast(is_before, I32), "add", other)
        listed = select(apply("eq", ranks, index_value(rank * 1, I32)), index_value(tile * 1, I32), const(0, I32))
        axes = [*(axis for axis in self.frame.outer if axis in listed.leaves), rank]
        entry = self.definitions.combined(listed, axes, self.device, "max", (tile,), _TILES)
        return TileOrder(self.sides[self.frame.rows], rank, entry)

    def _summary(self, term: Term) -> tuple[Value, Value]:
        """Whether some of a tile may be visible, and whether all of it is sure to be neutral."""
        if term.value.dtype is DType.BOOL:
            return self._somewhere_and_everywhere(term.visible)
        return self._over_tile("or", term.visible), self._over_tile("and", term.is_neutral)

    def _somewhere_and_everywhere(self, condition: Value) -> tuple[Value, Value]:
        """Whether it may hold somewhere in a tile, and whether it is sure to hold everywhere. Its parts tell."""
        match condition:
            case Apply("not", (inner,)):
                somewhere, everywhere = self._somewhere_and_everywhere(inner)
                return apply("not", everywhere), apply("not", somewhere)
            case Apply("and" | "or" as op, parts) if condition.leaves >= self.sides.keys():
                somewheres, everywheres = zip(*map(self._somewhere_and_everywhere, parts), strict=True)
                return apply(op, *somewheres), apply(op, *everywheres)
            case Holds(predicate) if corners := self._at_corners(predicate):
                return corners
            case Apply("eq" | "lt" | "le" as op, (a, b)) if self._is_separable(a, b):
                (a_least, a_most), (b_least, b_most) = (self._range(each) for each in (a, b))
                if op != "eq":
                    return apply(op, a_least, b_most), apply(op, a_most, b_least)
                overlap = apply("and", apply("le", a_least, b_most), apply("le", b_least, a_most))
                return overlap, apply("and", apply("le", a_most, b_least), apply("le", b_most, a_least))
        return self._over_tile("or", condition), self._over_tile("and", condition)

    def _at_corners(self, predicate: Predicate) -> tuple[Value, Value] | None:
        """A margin that is linear in the positions is greatest at one corner of a tile, and least at another."""
        inside = {axis: Var(f"{axis}_inside", as_expr(side)) for axis, side in self.sides.items()}
        places = {axis: self.tiles[axis] * each.extent + each for axis, each in inside.items()}
        margins = [margin.substitute(places) for margin in predicate.margins]
        varying = set(inside.values())
        greatest = [each for margin in margins if (each := extreme(margin, varying.__contains__, True)) is not None]
        least = [each for margin in margins if (each := extreme(margin, varying.__contains__, False)) is not None]
        is_linear = all(stride_of(margin, each) is not None for margin in margins for each in varying)
        if not is_linear or min(len(greatest), len(least)) < len(margins):
            return None
        return truth(nonnegative(greatest)), truth(nonnegative(least))

    def _is_separable(self, a: Value, b: Value) -> bool:
        """Then their ranges decide, as those of document ids do, at a cost that is linear in the length."""
        return a.dtype.is_integer and all(not each.leaves >= self.sides.keys() for each in (a, b))

    def _range(self, value: Value) -> tuple[Value, Value]:
        return self._over_tile("min", value), self._over_tile("max", value)

    def _over_tile(self, op: str, value: Value) -> Value:
        """A ragged tile repeats its last element."""
        inside = {
            axis: Var(f"{axis}_inside", as_expr(side)) for axis, side in self.sides.items() if axis in value.leaves
        }
        starts = {axis: self.tiles[axis] * each.extent for axis, each in inside.items()}
        if substitute(value, {axis: starts[axis] + each for axis, each in inside.items()}) is substitute(value, starts):
            return substitute(value, starts)  # as an entry of a BlockMask is
        places = {axis: minimum(starts[axis] + each, axis.extent - 1) for axis, each in inside.items()}
        return self._stored(substitute(value, places), op, *inside.values())

    def _stored(self, value: Value, op: str = "", *over: Var) -> Value:
        known = (*self.frame.axes, *self.tiles.values())
        axes = [axis for axis in known if axis in value.leaves and axis not in over]
        if not op:
            return self.definitions.copied(value, axes, self.device)
        return self.definitions.combined(value, axes, self.device, op, over, _TILES)

    def _index(self, entry: Value, extent: Expr) -> Expr:
        places = {tile: axis // self.sides[axis] for axis, tile in self.tiles.items()}
        return Loaded(substitute(entry, places), extent)


def _all(conditions: Iterable[Value]) -> Value:
    joint: Value = TRUE
    for condition in conditions:
        joint = apply("and", joint, condition)
    return joint
