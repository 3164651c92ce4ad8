"""Decides which matmuls leave the library for kernels of our own, and puts their Funcs in place of the calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ingot.index import ALWAYS, ZERO
from ingot.ir.funcs import Func, Input, Map, Reduce, View
from ingot.ir.graph import Bind, Call, Graph, Handle, Node, map_operands, operands_in
from ingot.ir.machine import Gpu, Machine
from ingot.ir.plan import Launch, Plan
from ingot.ir.rewrite import rewrite
from ingot.ir.specialise import specialise
from ingot.ir.values import Read, Value, read
from ingot.plan.layouts import aligned_copy, is_aligned, padded_strides
from ingot.plan.roots import reads_in
from ingot.plan.sizes import Sizes
from ingot.strategies.matmul import beats_library

MOST_CHUNKS = 4
THIN = 64  # an operand that meets no more rows than this is used once, so computing it on the way in costs nothing


def candidates(graph: Graph, machine_of: Callable[[str], Machine], matmul: str) -> set[Call]:
    """The calls worth a try. With nothing to fuse and nothing awkward, the library is as fast as we are."""
    was_read = {access.func for node in graph.nodes if isinstance(node, Func) for access in reads_in(node.bodies)}
    sizes, found = Sizes(graph.hints), set()
    for result in graph.nodes if matmul != "library" else ():
        call = result.handle if isinstance(result, Input) else None
        if not isinstance(result, Input) or not isinstance(call, Call) or call.define is None:
            continue
        machine = machine_of(result.device)
        if isinstance(machine, Gpu) and ZERO not in result.shape and call.define(*call.args, **call.kwargs):
            awkward = not all(map(is_aligned, (*call.args[-2:], View.of(result))))
            computed = any(_is_prologue(call, at, "auto", sizes) for at in (-2, -1))
            if matmul == "ingot" or (machine.is_hopper and (result in was_read or awkward or computed)):
                found.add(call)
    return found


def unprofitable(
    plan: Plan, ours: set[Call], machine_of: Callable[[str], Machine], verdicts: dict[str, bool]
) -> set[Call]:
    """`verdicts` remembers each fusion's, since layers repeat and so do plans."""
    calls, losers = {call.origin: call for call in ours}, set()
    for launch in (step for step in plan.steps if isinstance(step, Launch)):
        inside = {calls[origin] for origin in launch.origins if origin in calls}
        machine = machine_of(launch.device)
        if inside and isinstance(machine, Gpu):
            if (key := launch.fusion.text) not in verdicts:
                traced = {symbol: ZERO + Sizes(plan.hints).of(symbol) for symbol in launch.fusion.symbols}
                aligned = all(is_aligned(view) for call in inside for view in call.args[-2:])
                computed = any(_is_prologue(call, at, "auto", Sizes(plan.hints)) for call in inside for at in (-2, -1))
                verdicts[key] = beats_library(specialise(launch.fusion, traced, ()), machine, computed, aligned)
            losers |= set() if verdicts[key] else inside
    return losers


def _reuse(call: Call, position: int, sizes: Sizes) -> int:
    """How many rows or columns of the other operand each element meets."""
    return sizes.of(call.args[-1].shape[-1] if position == -2 else call.args[-2].shape[-2])


def _is_prologue(call: Call, position: int, matmul: str, sizes: Sizes) -> bool:
    """Whether an operand is better computed inside the matmul's kernel, once for each tile that it meets."""
    is_thin = _reuse(call, position, sizes) <= THIN < sizes.of(call.args[position].shape[position]) // 16
    return isinstance(call.args[position].func, Map) and (matmul == "ingot" or is_thin)


def adopt(graph: Graph, ours: set[Call], matmul: str) -> tuple[Graph, set[Func]]:
    """A copy of the graph in which `ours` are Funcs, and the Funcs in it that must not be inlined."""
    if not ours:
        return graph, set()
    sizes = Sizes(graph.hints)
    twins: dict[Any, Any] = {}
    pinned: set[Func] = set()
    nodes: list[Node] = []
    strides, chunked = padded_strides(graph, ours), _chunked(graph, ours, sizes)
    definitions: dict[Func, list[Func]] = {}

    def moved(tree: Any) -> Any:
        def move(operand: View | Handle) -> Any:
            return (
                replace(operand, func=twins[operand.func]) if isinstance(operand, View) else twins.get(operand, operand)
            )

        return map_operands(tree, move, View | Handle)

    def relinked(func: Func) -> tuple[Value, ...]:
        def relink(_: Value, value: Value) -> Value:
            if isinstance(value, Read) and value.func in definitions:
                nodes.extend(piece := _chunk(definitions[value.func], value, func))
                pinned.add(piece[-1])
                return read(piece[-1], func.axes)
            return read(twins[value.func], value.indices, value.part, value.mask) if isinstance(value, Read) else value

        return rewrite(func.bodies, relink)

    for node in graph.nodes:
        if isinstance(node, Input) and (call := node.handle) in ours:
            assert isinstance(call, Call) and call.define is not None
            args = list(moved(call.args))
            for at in (at for at in (-2, -1) if not _is_prologue(call, at, matmul, sizes)):
                if matmul == "auto" and not is_aligned(args[at]) and _reuse(call, at, sizes) > THIN:
                    nodes.append(copy := aligned_copy(args[at], f"{node.name}_operand{at + 2}"))
                    args[at] = View.of(copy)
                pinned.add(args[at].func)
            funcs = call.define(*args, **call.kwargs)
            if node in chunked and isinstance(funcs[0], Reduce):
                definitions[node] = funcs
                continue
            funcs[-1].strides, twins[node] = strides.get(node, node.strides), funcs[-1]
            pinned.add(funcs[-1])
            nodes += funcs
            continue
        if isinstance(node, Input):
            twins[node] = replace(node, handle=moved(node.handle))
        elif isinstance(node, Map):
            twins[node] = replace(node, body=relinked(node)[0], strides=strides.get(node, node.strides))
        elif isinstance(node, Reduce):
            twins[node] = replace(node, elements=relinked(node))
        elif isinstance(node, Bind):
            twins[node] = replace(node, source=moved(node.source))
        elif isinstance(node, Call) and node not in ours:
            twins[node] = replace(node, args=moved(node.args), kwargs=moved(node.kwargs))
        nodes += [twins[node]] if node in twins else []
    mutations = [replace(m, destination=twins[m.destination], value=moved(m.value)) for m in graph.mutations]
    return replace(graph, nodes=nodes, mutations=mutations, outputs=moved(graph.outputs)), pinned


def _chunked(graph: Graph, ours: set[Call], sizes: Sizes) -> set[Func]:
    """The results that are only ever read in a few equal pieces, as a gate and its value from one wide weight are."""
    seen = [(node.args, node.kwargs) for node in graph.nodes if isinstance(node, Call)]
    on_host = {view.func for view in operands_in((seen, graph.outputs, [m.value for m in graph.mutations]), View)}
    pieces: dict[Func, dict[Read, Func]] = {}
    for node in (node for node in graph.nodes if isinstance(node, Func)):
        for access in reads_in(node.bodies):
            if isinstance(access.func, Input) and access.func.handle in ours and access.func not in on_host:
                pieces.setdefault(access.func, {})[access] = node
                if not isinstance(node, Map) or access.mask is not ALWAYS or access.loaded:
                    on_host.add(access.func)
    return {
        func
        for func, readers in pieces.items()
        if func not in on_host
        and 1 < len(readers) <= MOST_CHUNKS
        and {sizes.count(reader.axes) * len(readers) for reader in readers.values()} == {sizes.count(func.axes)}
    }


def _chunk(definition: list[Func], access: Read, reader: Func) -> list[Func]:
    """A matmul of its own for one piece of a wider one, over the axes of the Func that reads it."""
    total, result = definition
    assert isinstance(total, Reduce) and isinstance(result, Map)
    at, name = dict(zip(result.axes, access.indices, strict=True)), f"{result.name}_for_{reader.name}"
    piece = replace(total, name=f"{name}_sum", axes=reader.axes, elements=rewrite(total.elements, indices=at))
    (body,) = rewrite(result.bodies, indices=at, replace={read(total, total.axes): read(piece, reader.axes)})
    return [piece, replace(result, name=name, axes=reader.axes, body=body, strides=None)]
