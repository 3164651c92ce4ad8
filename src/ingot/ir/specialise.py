"""A fusion for a narrower case: symbols with tighter ranges or known factors, or buffers with less alignment."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ingot.index import ALWAYS, Expr, Symbol, Var
from ingot.ir.funcs import Bundle, Func, Map, Reduce, Scan, Scattered
from ingot.ir.fusion import ChainTile, Fusion, Output, TileOrder, domain, scattered_address
from ingot.ir.memory import Buffer
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Holds, Load, Read, Value, load, read, truth


def specialise(fusion: Fusion, symbols: Mapping[Symbol, Expr], misaligned: Collection[Buffer]) -> Fusion:
    if not symbols and not misaligned:
        return fusion
    axes = {axis: Var(axis.name, axis.extent.substitute(symbols)) for func in fusion.funcs for axis in domain(func)}

    def narrowed(buffer: Buffer) -> Buffer:
        alignment = buffer.dtype.size if buffer in misaligned else buffer.alignment
        return Buffer(buffer.name, buffer.dtype, buffer.size.substitute(symbols), buffer.memory, alignment)

    return rebuilt(fusion, symbols, axes, {buffer: narrowed(buffer) for buffer in fusion.parameters})


def rebuilt(
    fusion: Fusion,
    symbols: Mapping[Symbol, Expr],
    axes: Mapping[Var, Var],
    buffers: Mapping[Buffer, Buffer],
    known: Mapping[Value, Value] | None = None,
) -> Fusion:
    """The same computation over other axes and buffers, and perhaps with some of its values `known`."""
    leaves: dict[Any, Expr] = {**symbols, **axes}
    funcs: dict[Func, Func] = {}

    def relink(_: Value, value: Value) -> Value:
        if isinstance(value, Load):
            return load(buffers[value.buffer], value.index, value.mask)
        return read(funcs[value.func], value.indices, value.part, value.mask) if isinstance(value, Read) else value

    for func in fusion.funcs:
        bodies = rewrite(func.bodies, relink, leaves, known)
        own = tuple(axes[axis] for axis in func.axes)
        if isinstance(func, Reduce):
            funcs[func] = replace(func, axes=own, reduced=tuple(axes[axis] for axis in func.reduced), elements=bodies)
        elif isinstance(func, Scan):
            funcs[func] = replace(func, axes=own, along=tuple(axes[axis] for axis in func.along), elements=bodies)
        elif isinstance(func, Scattered):
            reduced = tuple(axes[axis] for axis in func.reduced)
            base = funcs[func.base]
            funcs[func] = replace(func, axes=own, base=base, along=axes[func.along], reduced=reduced, parts=bodies)
        elif isinstance(func, Bundle):
            funcs[func] = replace(func, axes=own, parts=bodies)
        else:
            funcs[func] = Map(name=func.name, axes=own, body=bodies[0])

    def moved(output: Output) -> Output:
        func = funcs[output.func]
        buffer = buffers[output.buffer]
        if output.scatter:
            address = scattered_address(func.bodies[output.part + 1], buffer)
        else:
            address = output.address.substitute(leaves)
        return replace(output, func=func, buffer=buffer, address=address)

    def moved_tile(tile: ChainTile) -> ChainTile:
        (mask,) = rewrite([truth(tile.mask)], relink, leaves)
        predicate = mask.predicate if isinstance(mask, Holds) else ALWAYS
        if order := tile.order:
            rank = Var(order.rank.name, order.rank.extent.substitute(symbols))
            order = TileOrder(order.rows, rank, rewrite([order.entry], relink, leaves | {order.rank: rank})[0])
        return ChainTile(axes[tile.rows], axes[tile.columns], predicate, order)

    return replace(
        fusion,
        tile=fusion.tile and moved_tile(fusion.tile),
        parameters=tuple(buffers.values()),
        funcs=tuple(funcs.values()),
        outputs=tuple(map(moved, fusion.outputs)),
        columns=frozenset(own for axis, own in axes.items() if axis in fusion.columns),
        counterpart=lambda value: rewrite([value], relink, leaves)[0],
    )
