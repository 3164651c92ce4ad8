"""A matmul as two Funcs: the sum of products, and the result, which scales it, adds the addend and rounds."""

from ingot.index import ONE, ZERO, Expr, Shape, axes_of, row_major
from ingot.ir.combiners import folding
from ingot.ir.contractions import Role, sum_in_runs, to_tf32
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Map, Reduce, View
from ingot.ir.graph import Matmul
from ingot.ir.values import Value, apply, cast, const, read

LONGEST_RUN = 128  # terms. The truncations of so few stay below the rounding errors of a float32 sum


def fits_tensor_cores(matmul: Matmul) -> bool:
    """In 16 bits or TF32. `eight_bit` has the rules for narrower operands."""
    has_unit = matmul.dtype.is_half or (matmul.allows_tf32 and matmul.dtype is DType.F32)
    return has_unit and _is_plain(matmul)


def fits_vector_units(matmul: Matmul) -> bool:
    """A CPU's multiply every type of float as it is, but for those of 8 bits."""
    return matmul.dtype.is_float and not matmul.dtype.is_float8 and _is_plain(matmul)


def _is_plain(matmul: Matmul) -> bool:
    alike = all((view.dtype, view.func.device) == (matmul.dtype, matmul.device) for view in matmul.args)
    are_known = isinstance(matmul.alpha, int | float) and isinstance(matmul.beta, int | float)
    return alike and are_known and matmul.alpha != 0


def define(matmul: Matmul, on_tensor_cores: bool, takes_norm: bool) -> tuple[Reduce, Map]:
    wide = DType.F32 if matmul.dtype.is_half else matmul.dtype
    axes = axes_of(matmul.result_shape)
    *batch, m, n = axes
    (k,) = axes_of((matmul.extents[Role.K],), "r")

    def factor(view: View, *position: Expr) -> Value:
        element = broadcast_element(view, (*batch, *position))
        return to_tf32(element) if on_tensor_cores and not view.dtype.is_half else cast(element, wide)

    total = Reduce(
        name=matmul.name,
        axes=axes,
        reduced=(k,),
        combiner=sum_in_runs(LONGEST_RUN) if matmul.in_runs else folding("add", wide),
        elements=(apply("mul", factor(matmul.lhs, m, k), factor(matmul.rhs, k, n)),),
        is_tiled=True,
        takes_norm=takes_norm,
        device=matmul.device,
        origin=matmul.origin,
    )
    body = scaled(matmul, read(total, _broadcast(axes, total.shape)), axes)
    return total, result_of(matmul, cast(body, matmul.dtype) if matmul.is_rounded else body)


def scaled(matmul: Matmul, product: Value, position: tuple[Expr, ...]) -> Value:
    """`alpha * product + beta * addend`, in the product's type."""
    wide = product.dtype
    body = apply("mul", product, const(matmul.alpha, wide))
    if matmul.addend is None or matmul.beta == 0:  # a beta of zero ignores NaN too
        return body
    addend = cast(broadcast_element(matmul.addend, position), wide)
    return apply("add", body, apply("mul", addend, const(matmul.beta, wide)))


def result_of(matmul: Matmul, body: Value) -> Map:
    return Map(
        name=f"{matmul.name}_t1",
        axes=axes_of(matmul.result_shape),
        body=body,
        strides=row_major(matmul.result_shape),
        device=matmul.device,
        origin=matmul.origin,
    )


def broadcast_element(view: View, position: tuple[Expr, ...]) -> Value:
    return view.at(_broadcast(position, view.shape))


def _broadcast(position: tuple[Expr, ...], shape: Shape) -> tuple[Expr, ...]:
    trailing = position[len(position) - len(shape) :]
    return tuple(ZERO if extent is ONE else index for index, extent in zip(trailing, shape, strict=True))
