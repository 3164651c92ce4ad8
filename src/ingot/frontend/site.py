"""What a lowering rule works with: the op's traced results, and ways to define them.

A rule is called as `rule(site, *args, **kwargs)` with the op's own arguments, in which a tensor is a `View`, a
symbolic int is an `Expr`, and any other number that is known only at run time is a `Scalar`. The arguments that
only describe the result (`dtype`, `device`, `memory_format`, ...) are left out, since the site has the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ingot.frontend.costs import costs_on
from ingot.frontend.scalars import Number, Scalar, scalar
from ingot.index import ONE, ZERO, Expr, Shape, Symbol, axes_of, evaluate
from ingot.ir.combiners import Combiner
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map, Origin, Reduce, View
from ingot.ir.graph import Node
from ingot.ir.values import read
from ingot.machines.costs.frontend import LoweringCosts

Position = tuple[Expr, ...]
Element = Callable[[Position], Scalar]  # a tensor, as the rule for its element at a position
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def lowers(*ops: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    """Registers a rule for ops named like `max.dim`, `prims.iota`, or `add` for all of its overloads."""

    def register(rule: R) -> R:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return register


class NotLowered(Exception):
    """Raised by a rule that does not cover these arguments. The op becomes a library call."""


@dataclass(frozen=True)
class Layout:
    """A traced tensor, without its elements."""

    shape: Shape
    strides: Shape
    dtype: DType  # of its parts, if it is complex
    device: str
    is_complex: bool = False


@dataclass
class Site:
    origin: Origin
    results: Sequence[Layout]
    decomposed: bool = False  # the op is part of another, and not one that the user called
    funcs: list[Node] = field(default_factory=list)
    hints: Mapping[Symbol, int] = field(default_factory=dict)
    is_deterministic: bool = False  # `torch.use_deterministic_algorithms` is on
    mutates: bool = False  # the op must write into its first operand, whose memory nothing else has
    is_returned: bool = False  # the result is an output of the graph, and so needs memory anyway
    unused: frozenset[int] = frozenset()  # the results, of several, that nothing reads

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def on_cpu(self) -> bool:
        return self.results[0].device == "cpu"

    @property
    def costs(self) -> LoweringCosts:
        return costs_on(self.results[0].device).lowering

    def typical(self, size: Expr) -> int:
        """A size as it was traced: a number to weigh choices by."""
        return int(evaluate(size, self.hints))

    def map(self, element: Callable[[Position], Number], result: int = 0) -> View:
        """Defines a result in fresh memory. Its elements are rounded to the traced dtype."""
        layout = self.results[result]
        axes = axes_of(layout.shape)
        body = scalar(0 if is_empty(layout.shape) else element(axes), layout.dtype).value
        return View.of(self.add(Map, axes=axes, body=body, strides=layout.strides))

    def view(self, source: View, locate: Callable[[Position], Sequence[Expr]], result: int = 0) -> View:
        """Defines a result whose element at `position` is `source[locate(position)]`, in the same memory."""
        layout = self.results[result]
        indices = source.indices_at(tuple(locate(axes_of(layout.shape))))
        return View(source.func, layout.shape, indices, layout.strides)

    def stage(self, shape: Shape, element: Element) -> Element:
        """Defines an intermediate of a composite op, which the planner may then compute once for many uses."""
        axes = axes_of(shape)
        return _reader(self.add(Map, axes=axes, body=element(axes).value))

    def reduce(
        self,
        shape: Shape,
        extents: Shape,
        combiner: Combiner,
        elements: Callable[[Position, Position], Sequence[Scalar]],
    ) -> Sequence[Element]:
        """Combines `elements(position, step)` over every step within `extents`. Returns each part of the state."""
        axes = axes_of(shape)
        reduced = axes_of(extents, "r")
        if is_empty(shape + extents):
            state = combiner.identity
        elif not extents:
            state = tuple(part.value for part in elements(axes, ()))
        else:
            values = tuple(part.value for part in elements(axes, reduced))
            func = self.add(Reduce, axes=axes, reduced=reduced, combiner=combiner, elements=values)
            return [_reader(func, part) for part in range(len(values))]
        return [_reader(self.add(Map, axes=axes, body=part)) for part in state]

    def add(self, kind: type[Func], **fields: Any) -> Func:
        name = f"{self.origin.node}_t{len(self.funcs)}" if self.funcs else self.origin.node
        self.funcs.append(func := kind(name=name, device=self.results[0].device, origin=self.origin, **fields))
        return func


def _reader(func: Func, part: int = 0) -> Element:
    return lambda position: Scalar(read(func, _broadcast(position, func.shape), part))


def _broadcast(position: Sequence[Expr], shape: Shape) -> Position:
    trailing = position[len(position) - len(shape) :]
    return tuple(ZERO if extent is ONE else index for index, extent in zip(trailing, shape, strict=True))


def at(x: View, position: Sequence[Expr]) -> Scalar:
    """An element of `x`, which is broadcast to wherever `position` lies."""
    return Scalar(x.at(_broadcast(position, x.shape)))


def is_empty(shape: Shape) -> bool:
    return any(extent is ZERO for extent in shape)


def axis(dim: int | Expr, rank: int) -> int:
    """A dim counted from the front. A 0-d tensor accepts 0 and -1."""
    return int(static(dim)) % max(rank, 1)


def static(number: Any) -> Any:
    """An argument that the rule must know while compiling."""
    if isinstance(number, Expr | Scalar):
        raise NotLowered
    return number


def replaced(position: Sequence[Expr], dim: int, *indices: Expr) -> Position:
    """`position` with any number of indices in place of the one at `dim`."""
    return (*position[:dim], *indices, *position[dim + 1 :])


def inserted(position: Sequence[Expr], dim: int, index: Expr) -> Position:
    return (*position[:dim], index, *position[dim:])
