"""Matmuls of 8-bit operands: `_int_mm`, and `_scaled_mm` in both its versions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ingot.index import ZERO, Expr
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.graph import Matmul, MatmulArg, map_operands
from ingot.ir.values import Value

BLOCK = 128  # elements of K that share a block scale, and that the library sums on tensor cores between promotions


@dataclass(frozen=True)
class Scaling:
    """Which elements of a factor share a scale. A *row* is one index of M in `lhs`, and of N in `rhs`."""

    rows: int | None  # None stands for all
    depth: int | None  # along K
    is_depth_first: bool = False  # the scales are indexed by K, and then by the row

    def element(self, scales: View, row: Expr, k: Expr) -> Value:
        if self.rows is None:
            return scales.at((ZERO,) * len(scales.shape))
        position = row // self.rows, ZERO if self.depth is None else k // self.depth
        return scales.at(position[::-1] if self.is_depth_first else position)


@dataclass(eq=False, kw_only=True)
class EightBitMatmul(Matmul):
    """`(lhs * its scales) @ (rhs * its scales) + bias` of floats, or the int32 product of integers."""

    takes_any_strides: ClassVar[bool] = False

    keywords: dict[str, Any]  # the op's other arguments, as the library gets them
    result_dtype: DType
    scalings: dict[MatmulArg, Scaling]  # integers have none

    def __post_init__(self) -> None:
        self.args = self.lhs, self.rhs
        self.kwargs = self.keywords

    def mapped(self, change: Callable[[Any], Any], kinds: Any) -> Self:
        lhs, rhs, keywords = map_operands((self.lhs, self.rhs, self.keywords), change, kinds)
        return replace(self, lhs=lhs, rhs=rhs, keywords=keywords)

    def scales(self, factor: MatmulArg) -> View:
        given = self.keywords["scale_a" if factor is MatmulArg.LHS else "scale_b"]
        return given[0] if isinstance(given, list) else given  # type: ignore[no-any-return]

    @property
    def bias(self) -> View | None:
        return self.keywords.get("bias")

    @property
    def accumulates_fast(self) -> bool:
        return bool(self.keywords.get("use_fast_accum"))

    @property
    def has_block_scales(self) -> bool:
        return any(scaling.depth for scaling in self.scalings.values())
