"""A fusion: Funcs that are compiled together, cut loose from the graph they came from.

Its Funcs read each other with `Read`, and everything outside with `Load` at a flat address. Axes of different Funcs
that are the same `Var` are the same axis. Twelve identical layers give twelve fusions with one `text`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ingot.index import ALWAYS, Expr, Predicate, Symbol, Var
from ingot.ir.funcs import Func, Reduce, Scan, Scattered
from ingot.ir.memory import Buffer
from ingot.ir.printer import buffer_text, values_text
from ingot.ir.rewrite import index_from, walk
from ingot.ir.values import IndexValue, Load, Value


@dataclass(frozen=True)
class Output:
    """One result of `func` goes to `buffer[address]`, cast to its dtype. The address is in terms of the Func's axes.

    In a scatter, addresses come from data and may collide. The Func's next two results are then the address, and
    whether to write at all.
    """

    func: Func
    part: int
    buffer: Buffer
    address: Expr
    scatter: str | None = None  # "set", or the scalar op that combines the result with what is there

    def __str__(self) -> str:
        func = self.func
        part = self.part
        if self.scatter is None:
            return f"{self.buffer}[{self.address}] = {func}.{part}"
        return f"{self.buffer}[{func}.{part + 1}] {self.scatter}= {func}.{part} if {func}.{part + 2}"


def scattered_address(place: Value, buffer: Buffer) -> Expr:
    return place.expr if isinstance(place, IndexValue) else index_from(place, buffer.size)


@dataclass(frozen=True)
class TileOrder:
    """Lists each tile of so many rows once, those with the most work first."""

    rows: int
    rank: Var
    entry: Value  # a load of the tile with that rank. It may depend on the batch too


@dataclass(frozen=True)
class ChainTile:
    """The two axes of the tensor that a chain of products passes on, and never stores."""

    rows: Var
    columns: Var
    mask: Predicate = ALWAYS  # where that tensor may count for something
    order: TileOrder | None = None  # where data decides how much work a tile is


@dataclass(frozen=True, eq=False)
class Fusion:
    name: str
    parameters: tuple[Buffer, ...]
    funcs: tuple[Func, ...]  # producers first
    outputs: tuple[Output, ...]
    columns: frozenset[Var] = frozenset()  # the axes along a row. They tell a reduction along rows from one across
    batch: int = 1  # how many sets of arguments it would like one launch to take: a power of two
    tile: ChainTile | None = None
    counterpart: Callable[[Value], Value] | None = None  # what a value of the fusion that this specialises has become

    def __getstate__(self) -> dict[str, object]:
        """`counterpart` only serves to write a schedule, and a closure would keep a whole plan out of the cache."""
        return vars(self) | {"counterpart": None}

    @cached_property
    def values(self) -> list[Value]:
        return walk(body for func in self.funcs for body in func.bodies)

    @cached_property
    def updated(self) -> set[Buffer]:
        """The buffers that are both loaded and stored. Each element is loaded only at the point that stores it."""
        return {v.buffer for v in self.values if isinstance(v, Load)} & {output.buffer for output in self.outputs}

    @cached_property
    def title(self) -> str:
        """What profilers call its kernel: its name and its extents, with `n` for one that is symbolic."""
        axes = max(map(domain, self.funcs), key=len, default=())
        extents = "x".join("n" if axis.extent.constant is None else str(axis.extent) for axis in axes)
        return f"{self.name}_{extents}" if extents else self.name

    @property
    def scatters(self) -> bool:
        return any(output.scatter for output in self.outputs)

    def addresses(self, name: str) -> list[Expr]:
        """Where the buffer of that name is loaded and stored."""
        loaded = [value.index for value in self.values if isinstance(value, Load) and value.buffer.name == name]
        return loaded + [output.address for output in self.outputs if output.buffer.name == name]

    @cached_property
    def value_names(self) -> dict[Value, str]:
        """What `text` calls each value, which is also how a schedule refers to it."""
        return values_text(self.values)[1]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        parts: list[Expr | Value] = [axis.extent for func in self.funcs for axis in domain(func)]
        parts += [body for func in self.funcs for body in func.bodies]
        parts += [buffer.size for buffer in self.parameters] + [output.address for output in self.outputs]
        return tuple(sorted({leaf for part in parts for leaf in part.leaves if isinstance(leaf, Symbol)}, key=str))

    @cached_property
    def text(self) -> str:
        """Everything that decides the generated code."""
        lines = [f"{symbol} in [{symbol.lo}, {symbol.hi}]" for symbol in self.symbols]
        lines += [f"{buffer_text(buffer)}, aligned to {buffer.alignment}" for buffer in self.parameters]
        lines += values_text(self.values)[0]
        for func in self.funcs:
            body = ", ".join(self.value_names[body] for body in func.bodies)
            if isinstance(func, Reduce):
                body = f"{func.combiner.text}({body} for {_ranges(func.reduced)})"
            elif isinstance(func, Scan):
                body = f"running {func.combiner.name}({body} along {', '.join(map(str, func.along))})"
            elif isinstance(func, Scattered):
                body = f"scatter {func.op}({body} for {_ranges(func.reduced)}) into {func.base} along {func.along}"
            lines.append(f"{func}[{_ranges(func.axes)}] = {body}")
        lines += map(str, self.outputs)
        if order := self.tile and self.tile.order:
            lines.append(f"the tiles of {order.rows} rows are in the order of {values_text([order.entry])[0][0]}")
        batches = f", in batches of {self.batch}" if self.batch > 1 else ""
        return "\n".join([f"fusion {self.name}{batches}", *lines])


def domain(func: Func) -> tuple[Var, ...]:
    """All the axes that a Func's bodies range over."""
    if isinstance(func, Scattered):
        return func.rows + func.reduced
    return func.axes + func.reduced if isinstance(func, Reduce) else func.axes


def _ranges(axes: tuple[Var, ...]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes)
