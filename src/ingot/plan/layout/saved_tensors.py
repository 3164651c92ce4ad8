"""Tensors that a forward graph saves for its backward. No user sees them, so the two can agree on padded strides.

There is one padded layout of a saved tensor, which each side works out from the shape and eager's strides. So all that
the forward tells the backward is which tensors have it.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ingot.index import ONE, Shape, row_major
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import Argument, Call, Graph, Matmul, operands_in
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.layout.strides import is_aligned, memory_order, padded_strides, strides_of
from ingot.plan.matmul.definition import fits_tensor_cores
from ingot.plan.sizes import Sizes


@dataclass(frozen=True)
class Paddable:
    """A forward's output that the backward can take with padded strides."""

    position: int  # among the backward's arguments
    strides: Shape
    is_wanted: bool  # it would align a matmul of the backward

    def fits(self, view: View, layout: Shape | None = None) -> bool:
        found = zip(view.shape, strides_of(view, layout), self.strides, strict=True)
        return all(extent is ONE or actual is wanted for extent, actual, wanted in found)


Saved = dict[int, Paddable]  # by position among the outputs


def can_save(graph: Graph, saved: Saved, func: Func, layout: Shape | None) -> bool:
    """Whether the backward would take what it gets of a Func with these strides. None stands for unknown ones."""
    handed = [(each, view) for at, each in saved.items() if (view := graph.outputs[at]).func is func]
    return layout == func.layout or all(layout is not None and each.fits(view, layout) for each, view in handed)


def _order(view: View, sizes: Sizes) -> list[int]:
    return memory_order(view.shape, view.strides or row_major(view.shape), sizes)


def _padded_layout(view: View, context: Context) -> Shape:
    return padded_strides(view.shape, _order(view, context.sizes), view.dtype, context.costs(view.func.device).layout)


def seen_by_host(graph: Graph, saved: Collection[int], ours: Collection[Matmul] = ()) -> set[Func]:
    """The Funcs that must keep eager's strides, for the user or for a call. `ours` will be no calls."""
    calls = [node for node in graph.nodes if isinstance(node, Call) and node not in ours]
    calls = [call for call in calls if not (isinstance(call, Matmul) and call.takes_any_strides)]
    operands = [(call.args, call.kwargs) for call in calls]
    outputs = [output for at, output in enumerate(graph.outputs) if at not in saved]
    return {view.func for view in operands_in((operands, outputs), View)} | {m.destination for m in graph.mutations}


def _arguments(graph: Graph) -> dict[int, Input]:
    inputs = (node for node in graph.nodes if isinstance(node, Input))
    return {node.handle.position: node for node in inputs if isinstance(node.handle, Argument)}


def _asks_for_stride(call: Call) -> bool:
    """Such a call gives a symbol its value, and other tensors may be laid out by that symbol."""
    return getattr(call.target, "__name__", "") == "stride"


def paddable_outputs(graph: Graph, context: Context) -> Saved:
    if graph.backward_info is None:
        return {}
    seen = seen_by_host(graph, graph.backward_info.positions)
    unaligned = {
        at: position
        for at, position in graph.backward_info.positions.items()
        if isinstance(view := graph.outputs[at], View) and view.func not in seen and _is_worth_padding(view, context)
    }
    if not unaligned:
        return {}
    backward = graph.backward_info.backward()
    backward_context = replace(context, sizes=Sizes(backward.hints))
    arguments = _arguments(backward)
    fixed = seen_by_host(backward, {})
    asked = [node.args[0] for node in backward.nodes if isinstance(node, Call) and _asks_for_stride(node)]
    factors = [view for each in backward.matmuls() if fits_tensor_cores(each) for view in (each.lhs, each.rhs)]
    found = {}
    for at, position in unaligned.items():
        if (func := arguments[position]) not in fixed and func.handle not in asked:
            layout = _padded_layout(View.of(func), backward_context)
            is_wanted = any(view.func is func and is_aligned(view, layout) for view in factors)
            found[at] = Paddable(position, _padded_layout(graph.outputs[at], context), is_wanted)
    return found


def _is_worth_padding(view: View, context: Context) -> bool:
    """Whether it is a matrix that we lay out, that tensor cores could read, and whose rows are unaligned."""
    if not (view.dtype.is_half or view.dtype is DType.F32):
        return False
    if isinstance(view.func, Input) and not isinstance(view.func.handle, Matmul):
        return False
    lengths = [context.sizes.of(view.shape[dim]) for dim in _order(view, context.sizes) if view.shape[dim] is not ONE]
    on_gpu = isinstance(context.machine(view.func.device), Gpu)
    return on_gpu and len(lengths) > 1 and lengths[0] * view.dtype.size % ALIGNED != 0


def with_padded_outputs(graph: Graph, saved: Saved) -> tuple[Graph, frozenset[int]]:
    """Has the graph return as they lie the saved tensors that came out padded, and says which arguments they become."""
    padded = {at: each for at, each in saved.items() if each.fits(graph.outputs[at])}
    outputs = [
        replace(out, strides=padded[at].strides) if at in padded else out for at, out in enumerate(graph.outputs)
    ]
    return replace(graph, outputs=outputs), frozenset(each.position for each in padded.values())


def strides_of_padded_arguments(graph: Graph, context: Context) -> dict[Func, Shape]:
    padded = [func for at, func in _arguments(graph).items() if at in graph.padded_arguments]
    return {func: _padded_layout(View.of(func), context) for func in padded}
