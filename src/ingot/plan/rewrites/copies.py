"""Copies between library calls that put every element back where it was."""

from ingot.index import ZERO
from ingot.ir.funcs import Input, Map, View
from ingot.ir.graph import FACTORS, Call, Graph, Matmul, operands_in
from ingot.ir.values import Cast, Read, cast
from ingot.plan.aliases import is_fresh
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.layout.host_views import expose
from ingot.plan.rewrites.matching import as_view, opened


def skip_copies(graph: Graph, _: Context) -> Replacements:
    """A call that only reads a copy gets the original instead, if that has the same strides and nothing changes it."""
    calls = [node for node in graph.nodes if isinstance(node, Call)]
    lent = {view.func for call in calls if call.may_alias for view in operands_in((call.args, call.kwargs), View)}

    def original(view: View) -> View:
        element = opened(view.at(view.axes)) if isinstance(view.func, Map) and view.strides else None
        if not isinstance(element, Read) or element.loaded or not isinstance(source := element.func, Input):
            return view
        if element is not View(source, view.shape, element.indices).at(view.axes):  # it is masked
            return view
        if source in lent or source.device != view.func.device or not is_fresh(source.handle):
            return view
        direct = View(source, view.shape, element.indices, view.strides)
        exposed = expose(direct)
        return direct if exposed.func is source and exposed.offset is ZERO else view

    return {
        call: [call.mapped(original, View)]
        for call in calls
        if call.is_library and not call.may_alias
        if any(original(view) is not view for view in operands_in((call.args, call.kwargs), View))
    }


def skip_round_trips(graph: Graph, _: Context) -> Replacements:
    """A matmul takes a factor as it was before it was widened and narrowed again, as a gradient often is."""
    if graph.has_foreign_writes():
        return {}

    def original(view: View) -> View:
        if not (
            isinstance(narrowed := opened(view.at(view.axes)), Cast)
            and isinstance(widened := opened(narrowed.source), Cast)
        ):
            return view
        source = as_view(cast(widened, view.dtype), view.shape)
        return (
            source
            if source is not None and source.func.layout == view.func.layout and source.func.device == view.func.device
            else view
        )

    changes = {
        matmul: {arg: original(matmul.operands[arg]) for arg in FACTORS}
        for matmul in graph.matmuls()
        if type(matmul) is Matmul
    }
    return {
        matmul: [matmul.with_operands(factors)]
        for matmul, factors in changes.items()
        if any(view is not matmul.operands[arg] for arg, view in factors.items())
    }
