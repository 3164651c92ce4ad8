"""Tensors that a forward graph saves for its backward. No user sees them, so the two can agree on padded strides.

There is one padded form of a saved tensor, which each side works out from the shape and eager's strides. So all that
the forward tells the backward is which tensors have it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ingot.index import ONE, Shape, row_major
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import Argument, Call, Graph, operands_in
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu, Machine
from ingot.plan.layout.strides import is_aligned, memory_order, strides_for, strides_of
from ingot.plan.matmul.backend import fits_tensor_cores, matmuls_in
from ingot.plan.sizes import Sizes


@dataclass(frozen=True)
class Paddable:
    """A forward's output that the backward can take in padded form."""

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


def _padded_form(view: View, sizes: Sizes) -> Shape:
    order = memory_order(view.shape, view.strides or row_major(view.shape), sizes)
    return strides_for(view.shape, order, view.dtype)


def seen_by_host(graph: Graph, saved: Collection[int]) -> set[Func]:
    """The Funcs that must keep eager's strides, for the user or for a call that is no matmul."""
    calls = [(node.args, node.kwargs) for node in graph.nodes if isinstance(node, Call) and node.define is None]
    outputs = [output for at, output in enumerate(graph.outputs) if at not in saved]
    return {view.func for view in operands_in((calls, outputs), View)} | {m.destination for m in graph.mutations}


def _arguments(graph: Graph) -> dict[int, Input]:
    inputs = (node for node in graph.nodes if isinstance(node, Input))
    return {node.handle.position: node for node in inputs if isinstance(node.handle, Argument)}


def _asks_for_stride(call: Call) -> bool:
    """Such a call gives a symbol its value, and other tensors may be laid out by that symbol."""
    return getattr(call.target, "__name__", "") == "stride"


def paddable_outputs(graph: Graph, machine_of: Callable[[str], Machine]) -> Saved:
    if graph.handover is None:
        return {}
    sizes, seen = Sizes(graph.hints), seen_by_host(graph, graph.handover.positions)

    def is_odd(view: object) -> bool:
        if not isinstance(view, View) or view.func in seen or not (view.dtype.is_half or view.dtype is DType.F32):
            return False
        order = memory_order(view.shape, view.strides or row_major(view.shape), sizes)
        lengths = [sizes.of(view.shape[dim]) for dim in order if view.shape[dim] is not ONE]
        is_made = not isinstance(view.func, Input) or getattr(view.func.handle, "define", None) is not None
        on_gpu = isinstance(machine_of(view.func.device), Gpu)
        return is_made and on_gpu and len(lengths) > 1 and lengths[0] * view.dtype.size % ALIGNED != 0

    odd = {at: position for at, position in graph.handover.positions.items() if is_odd(graph.outputs[at])}
    if not odd:
        return {}
    backward = graph.handover.backward()
    arguments, fixed, found = _arguments(backward), seen_by_host(backward, {}), {}
    asked = [node.args[0] for node in backward.nodes if isinstance(node, Call) and _asks_for_stride(node)]
    for at, position in odd.items():
        if (func := arguments[position]) not in fixed and func.handle not in asked:
            layout = _padded_form(View.of(func), Sizes(backward.hints))
            wanted = any(
                view.func is func and is_aligned(view, layout) and fits_tensor_cores(call)
                for call, _ in matmuls_in(backward)
                for view in call.args[-2:]
            )
            found[at] = Paddable(position, _padded_form(graph.outputs[at], sizes), wanted)
    return found


def with_padded_outputs(graph: Graph, saved: Saved) -> tuple[Graph, frozenset[int]]:
    """Has the graph return as they lie the saved tensors that came out padded, and says which arguments they become."""
    padded = {at: each for at, each in saved.items() if each.fits(graph.outputs[at])}
    outputs = [
        replace(out, strides=padded[at].strides) if at in padded else out for at, out in enumerate(graph.outputs)
    ]
    return replace(graph, outputs=outputs), frozenset(each.position for each in padded.values())


def strides_of_padded_arguments(graph: Graph) -> dict[Func, Shape]:
    padded = [func for at, func in _arguments(graph).items() if at in graph.padded_arguments]
    return {func: _padded_form(View.of(func), Sizes(graph.hints)) for func in padded}
