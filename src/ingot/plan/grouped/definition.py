"""A grouped matmul as two Funcs: the sum of products, and the result, which rounds it."""

from ingot.index import Expr, Shape, Var, at_most, axes_of, ceildiv
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Map, Reduce, View
from ingot.ir.graph import GroupedMatmul
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.rewrite import index_from, masked
from ingot.ir.values import Value, apply, cast, const, read, select, truth
from ingot.plan.grouped.tables import GroupTables

SUM = "_sum"  # in the name of a sum, between its matmul's and the number of its slice


def is_along_k(matmul: GroupedMatmul) -> bool:
    return len(matmul.args[1].shape) == 2


def grouped_rows(matmul: GroupedMatmul) -> Expr:
    lhs: View = matmul.args[0]
    return lhs.shape[is_along_k(matmul)]


def define(matmul: GroupedMatmul, tables: GroupTables, shape: Shape, number: int = 0) -> tuple[Reduce, Map]:
    """A `shape` that is narrower than the whole result's is that of the slice of its columns with this `number`."""
    axes = axes_of(shape)
    position = (*axes[:-1], axes[-1] + shape[-1] * number)
    lhs, rhs, _ = matmul.args
    k, factors = (_along_k if is_along_k(matmul) else _along_m)(lhs, rhs, tables, position)
    device, origin = lhs.func.device, matmul.origin
    total = Reduce(
        name=f"{matmul.name}{SUM}{number}",
        axes=axes,
        reduced=(k,),
        combiner=folding("add", DType.F32),
        elements=(apply("mul", *(cast(factor, DType.F32) for factor in factors)),),
        is_tiled=True,
        device=device,
        origin=origin,
    )
    body = cast(read(total, axes), lhs.dtype)
    return total, Map(name=f"{matmul.name}_t{number + 1}", axes=axes, body=body, device=device, origin=origin)


def _along_m(lhs: View, rhs: View, tables: GroupTables, position: tuple[Expr, ...]) -> tuple[Var, list[Value]]:
    m, n = position
    (k,) = axes_of(lhs.shape[1:], "r")
    return k, [lhs.at((m, k)), rhs.at((tables.group_of(m), k, n))]


def _along_k(lhs: View, rhs: View, tables: GroupTables, position: tuple[Expr, ...]) -> tuple[Var, list[Value]]:
    """K ends with the group's last row, so only the first step is partial, and TMA's lower edge can cut it.

    Both factors are zero before the group's first row, since zero times a NaN from another group would be NaN.
    """
    group, m, n = position
    step = SWIZZLE_BYTES // lhs.dtype.size
    (k,) = axes_of([ceildiv(tables.rows, step) * step], "r")
    start, end = (index_from(tables.start(each), k.extent + 1) for each in (group, group + 1))
    row = end - k.extent + k
    inside = at_most(start, row)
    factors = lhs.at((m, row)), rhs.at((row, n))
    return k, [select(truth(inside), masked(factor, inside), const(0, factor.dtype)) for factor in factors]
