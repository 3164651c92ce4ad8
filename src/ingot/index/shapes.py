"""Between coordinates and flat positions."""

from collections.abc import Sequence
from itertools import starmap

from ingot.index.division import total
from ingot.index.expr import Expr, Var
from ingot.index.interning import remembered
from ingot.index.polynomials import ONE, ZERO, as_expr, multiply

Shape = tuple[Expr, ...]


def as_shape(sizes: Sequence[Expr | int]) -> Shape:
    return tuple(map(as_expr, sizes))


def axes_of(shape: Sequence[Expr], prefix: str = "i") -> tuple[Var, ...]:
    return _axes_of(prefix, *shape)


@remembered
def _axes_of(prefix: str, *shape: Expr) -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{at}", extent) for at, extent in enumerate(shape))


def row_major(shape: Sequence[Expr]) -> Shape:
    """The strides of a contiguous tensor."""
    strides = [ONE]
    for extent in reversed(shape):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides[:-1]))


def dot(coordinates: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return total(starmap(multiply, zip(coordinates, strides, strict=True)))


def flatten(coordinates: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return dot(coordinates, row_major(shape))


def unflatten(position: Expr, shape: Sequence[Expr]) -> Shape:
    """The inverse of `flatten`, for a position that is in range."""
    coordinates = []
    for extent in reversed(shape[1:]):
        coordinates.append(position % extent)
        position = position // extent
    return (position, *reversed(coordinates)) if shape else ()


def span(shape: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """How many elements lie from a strided tensor's first to its last, inclusive."""
    if any(extent is ZERO for extent in shape):
        return ZERO
    return dot([extent - 1 for extent in shape], strides) + 1
