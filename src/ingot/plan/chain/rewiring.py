"""Puts the chains into the graph, and drops the matmuls that they make needless.

A chain runs where its last sink stood. The Funcs that need its results wait until then, and no call is moved, but for a
matmul that needs a softmax's statistics.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import Bind, Call, Chain, Graph, Handle, Matmul, Node, operands_in
from ingot.plan.editing import GraphEdit
from ingot.plan.fusion.inline import reads_in


@dataclass(frozen=True)
class Placed:
    chain: Chain
    at: Node  # the node before which it runs
    replacements: dict[Func, Func]


def sources(node: Node) -> list[Func | Handle]:
    if isinstance(node, Input):
        return [node.handle]
    if isinstance(node, Func):
        return [access.func for access in reads_in(node.bodies)]
    return _operands(node.source if isinstance(node, Bind) else (node.args, node.kwargs))


def _operands(tree: object) -> list[Func | Handle]:
    return [each.func if isinstance(each, View) else each for each in operands_in(tree, View | Handle)]


def live_nodes(graph: Graph, cut: Collection[Node] = ()) -> set[object]:
    """What the graph's results and effects need, but for what only the `cut` nodes do."""
    live: set[object] = set(_operands((graph.outputs, [mutation.value for mutation in graph.mutations])))
    live.update(mutation.destination for mutation in graph.mutations)
    for node in reversed(graph.nodes):
        if isinstance(node, Call | Bind) and not isinstance(node, Matmul):
            live.add(node)
        if node in live and node not in cut:
            live.update(sources(node))
    return live


def can_wait(
    nodes: Iterable[Node], replaced: Collection[Func], needed: Collection[Node], matmuls_wait: bool = False
) -> bool:
    """Whether a chain can run after these nodes, and only then provide what it replaces. `needed` cannot wait."""
    waiting: set[object] = set(replaced)
    for node in nodes:
        is_late = not waiting.isdisjoint(sources(node))
        can_move = matmuls_wait and isinstance(node, Matmul)
        if isinstance(node, Call) and ((is_late and not can_move) or node.overwrites):
            return False
        if is_late:
            waiting.add(node)
    return waiting.isdisjoint(needed)


def rewired(graph: Graph, chains: list[Placed]) -> Graph:
    edit = GraphEdit(graph)
    replacements = {old: new for placed in chains for old, new in placed.replacements.items()}
    before = {placed.at: placed for placed in chains}
    old = set(graph.nodes)
    done: set[object] = set()
    waiting: dict[Node, None] = {}

    def add(node: Node) -> None:
        """With the new nodes that it needs."""
        if node in done:
            return
        done.add(node)
        for source in sources(node):
            if isinstance(source, Func | Call) and source not in old and (source in made or isinstance(source, Func)):
                add(source)
        edit.keep(node)

    def is_ready(node: Node) -> bool:
        return node not in unprovided and waiting.keys().isdisjoint(sources(node))

    def settle(node: Node) -> None:
        if isinstance(node, Func) and node in replacements:
            add(replacements[node])
            edit.substitute(node, edit.current(replacements[node]))
        else:
            edit.keep(node)

    made = {tensor.handle for placed in chains for tensor in placed.chain.results}
    unprovided: set[Node] = set(replacements)
    for node in graph.nodes:
        if placed := before.get(node):
            add(placed.chain)
            unprovided -= placed.replacements.keys()
            for late in list(waiting):
                if is_ready(late):
                    del waiting[late]
                    settle(late)
        if is_ready(node):
            settle(node)
        else:
            waiting[node] = None
    edited = edit.finish()
    live = live_nodes(edited)
    kept = (node for node in edited.nodes if node in live or (isinstance(node, Input) and not _is_of_matmul(node)))
    return replace(edited, nodes=list(kept))


def _is_of_matmul(node: Input) -> bool:
    return isinstance(node.handle, Matmul)
