"""What a graph asks of its kernels: the Funcs that the host sees, the updates of arguments, and the roots of both."""

from typing import Any

from ingot.index import axes_of
from ingot.ir.funcs import Bundle, Func, Input, Map, View
from ingot.ir.graph import Call, Graph, Handle, Mutation, Node, RowScatter, Scatter, Update, Write, operands_in
from ingot.ir.values import Read
from ingot.plan.aliases import aliases_of
from ingot.plan.context import Context
from ingot.plan.fusion.inline import Definition, Inliner, reads_in
from ingot.plan.fusion.row_scatters import computed_by
from ingot.plan.fusion.scatters import updates_of
from ingot.plan.fusion.writes import Writes
from ingot.plan.layout.host_views import Exposed, expose


class Boundary:
    """Making one runs the `Inliner`, whose result is `roots`. It holds for this graph only, and for no edit of it."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self.nodes: list[Node] = []  # the graph's, and the copies that the host needs
        self.exposed: dict[View, Exposed] = {}
        self.scattered: dict[Call, Bundle] = {}  # the updates of each scatter, which only its own kernel computes
        self.by_rows: dict[Call, list[Bundle]] = {}  # likewise, the base and the updates of a scatter within rows
        for node in graph.nodes:
            if isinstance(node, RowScatter):
                self.by_rows[node] = computed_by(node)
            elif isinstance(node, Scatter):
                self._expose(node.args[0])
                self.scattered[node] = updates_of(node)
            elif isinstance(node, Write):
                self._expose(node.args[0])
            elif isinstance(node, Call):
                self._expose((node.args, node.kwargs))
            assert not isinstance(node, Update) or self.exposed[node.args[0]].func is node.destination
            self.nodes.append(node)
        self._expose(graph.outputs)
        self.required = {exposed.func for exposed in self.exposed.values()}
        # The Funcs that are stored over an argument, and that argument.
        self.updates: dict[Func, Input] = {_new_contents(each): each.destination for each in graph.mutations}
        self.aliases = aliases_of(self.updates.values(), self.nodes)
        self.writes = Writes(self.nodes)
        self.destinations = self.updates | self.writes.parts  # of each root that has no memory of its own
        funcs = [node for node in self.nodes if isinstance(node, Func)]
        sinks = [*self.updates, *self.scattered.values(), *self.writes.roots.values()]
        sinks += [bundle for bundles in self.by_rows.values() for bundle in bundles]
        self.roots = Inliner([*funcs, *sinks], self.required | graph.pinned | set(sinks), context).roots

    @property
    def with_fixed_strides(self) -> set[Func]:
        """The roots whose layout the host or a matmul has settled."""
        return self.required | self.graph.pinned | set(self.destinations)

    def add_root(self, func: Func, definition: Definition, before: Func) -> None:
        self.nodes.insert(self.nodes.index(before), func)
        roots = list(self.roots.items())
        at = list(self.roots).index(before)
        self.roots = dict([*roots[:at], (func, definition), *roots[at:]])

    def read_by_kernel(self, call: Call) -> list[Read]:
        """For a scatter, whose kernel computes its operands."""
        bundles = [self.scattered[call]] if call in self.scattered else self.by_rows.get(call, [])
        return [access for bundle in bundles for access in reads_in(self.roots[bundle].bodies)]

    def operands(self, call: Call) -> list[Func | Handle]:
        """What must exist before it runs."""
        given = () if call in self.by_rows else call.args[0] if call in self.scattered else (call.args, call.kwargs)
        on_host = (
            self.exposed[each].func if isinstance(each, View) else each for each in operands_in(given, View | Handle)
        )
        return [*on_host, *(access.func for access in self.read_by_kernel(call))]

    def _expose(self, tree: Any) -> None:
        for view in operands_in(tree, View):
            if view not in self.exposed:
                self.exposed[view] = exposed = expose(view)
                if exposed.func is not view.func:
                    self.nodes.append(exposed.func)


def _new_contents(mutation: Mutation) -> Map:
    target = mutation.destination
    axes = axes_of(target.shape)
    return Map(
        name=f"new_{target.name}",
        axes=axes,
        body=mutation.value.at(axes),
        device=target.device,
        strides=target.layout,
        origin=mutation.origin,
    )
