"""Puts a function of plain PyTorch into a graph of ATen ops."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of
from ingot.frontend.decompositions import decompositions
from ingot.frontend.fx_passes.relayout import memory_order

_INHERITED = ("stack_trace", "recompute", "ac_graph_id", "partitioner_tag", "custom")  # keys of a node's meta
_TRACES: WeakKeyDictionary[fx.Graph, dict[Hashable, fx.GraphModule]] = WeakKeyDictionary()


def splice(
    f: Callable[..., Sequence[Tensor]],
    operands: Sequence[Any],
    before: fx.Node,
    mark: Callable[[fx.Node], None] | None = None,
    model: fx.Node | None = None,
    table: Mapping[Any, Callable[..., Any]] | None = None,
    given: Hashable = None,
) -> list[fx.Node]:
    """Returns the nodes of `f(*operands)`. Each new node is annotated as `model` or else `before` is, and marked.

    If `given` has all that `f` depends on besides its operands, a model's layers share one trace of it.
    """
    graph = before.graph
    meta = (model or before).meta
    values = [value_of(node) for node in operands]
    known = _TRACES.setdefault(graph, {})
    key = None if given is None else (f.__code__, given, *map(_form, values), *map(operands.index, operands))
    if key in known:
        traced = _with_new_values(known[key], values)
    else:
        traced = private.trace_aten(f, values, table or decompositions())
        if key is not None and not traced.graph.find_nodes(op="get_attr"):
            known[key] = traced
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    new = [node for node in traced.graph.nodes if node.op not in ("placeholder", "output")]
    originals = [node.meta for node in new]
    for node in new:
        node.meta = node.meta | {name: meta[name] for name in _INHERITED if name in meta}
        if node.op == "get_attr":
            name = f"{before.name}{node.target}"
            graph.owning_module.register_buffer(name, getattr(traced, str(node.target)))  # type: ignore[union-attr]
            node.target = name
        if mark is not None:
            mark(node)
    with graph.inserting_before(before):
        results: Any = graph.graph_copy(traced.graph, copies)
    for node, original in zip(new, originals, strict=True):
        node.meta = original
    return list(results)


def _form(value: Tensor) -> Hashable:
    return str((value.shape, value.stride(), value.storage_offset())), value.dtype, value.device


def _with_new_values(traced: fx.GraphModule, operands: Sequence[Tensor]) -> fx.GraphModule:
    """Passes tell what shares memory by the nodes' values, so each use of a trace needs its own."""
    values = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in (node for node in traced.graph.nodes if node.op == "call_function"):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = private.fake_result(operands[0], node.target, args, kwargs)
        node.meta = node.meta | {"val": values[node]}
    return traced


def laid_like(result: Tensor, model: Tensor) -> Tensor:
    """With its dims in the same order in memory."""
    with private.real_tensors():  # the trace does not know the model's sizes
        if private.same_strides(result, model):
            return result
    order = memory_order(model)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
