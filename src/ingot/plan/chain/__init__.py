"""Keeps attention's scores on the chip: products, the softmax between them and the next products become one kernel.

The front end marks the weights of a softmax that may be treated so (`ir/softmax.py`). Whatever is computed from them
and then summed is a *sink*: `weights @ V`, the backward's three products, or the gradient of a bias.

    sinks.py       finds each sink, and writes its operand in terms of the first products
    scores.py      simplifies what lies between the products
    draft.py       gives the sinks of one kernel their axes, their softmax and their mask
    masks.py       finds what hides a score
    tables.py      classifies the tiles, where that depends on data
    kernel.py      makes the Fusion
    results.py     lays out what it stores
    rewiring.py    puts it into the graph

What a sum that does not fit needs is stored, by a chain of its own if possible.
"""

from bisect import bisect
from collections import Counter

from ingot.ir.funcs import Func
from ingot.ir.graph import Call, Graph, Node, Scatter
from ingot.ir.rewrite import walk
from ingot.ir.softmax import is_weight
from ingot.ir.values import Read
from ingot.machines import Gpu
from ingot.plan.chain.draft import (
    Draft,
    draft_of,
    has_tiles_to_sort,
    with_mask,
    with_packed_rows,
    with_split_batch,
    with_split_columns,
)
from ingot.plan.chain.kernel import ChainKernel
from ingot.plan.chain.results import Results, statistic_place
from ingot.plan.chain.rewiring import Placed, can_wait, live_nodes, rewired
from ingot.plan.chain.sinks import Sink, SinkFinder
from ingot.plan.chain.tables import Definitions
from ingot.plan.context import Context
from ingot.plan.fusion.inline import reads_in
from ingot.strategies import chain as strategy


def chain_products(graph: Graph, context: Context) -> Graph:
    """A checkpoint's backward computes the statistics again. Its sinks get their turn once a chain provides those."""
    definitions = Definitions()
    has_more = True
    while has_more:
        finder = SinkFinder(graph, context)
        if not finder.weighted:
            return graph
        graph, has_more = _chained(finder, finder.sinks(), definitions)
    finder = SinkFinder(graph, context)
    return _chained(finder, finder.stored_tiles(), definitions)[0]


def _chained(finder: SinkFinder, sinks: list[Sink], definitions: Definitions) -> tuple[Graph, bool]:
    """The new graph, and whether it may have sinks that had to wait for these."""
    if not sinks:
        return finder.graph, False
    chainer = _Chainer(finder.graph, finder, sinks, definitions)
    if not (placed := [each for siblings in chainer.siblings() for each in chainer.place(siblings)]):
        return finder.graph, False
    return rewired(finder.graph, placed), len(chainer.sinks) < len(sinks)


class _Chainer:
    def __init__(self, graph: Graph, finder: SinkFinder, sinks: list[Sink], definitions: Definitions) -> None:
        self.graph = graph
        self.finder = finder
        self.position = {node: at for at, node in enumerate(graph.nodes)}
        self.sinks = self._without_borrowers(sorted(sinks, key=lambda sink: self.position[_anchor(sink)]))
        self.anchors = {_anchor(sink) for sink in self.sinks}
        self.definitions = definitions
        self.live = live_nodes(graph, cut=self.anchors)
        # After one of these, an Input may hold something else. What a Scatter leaves is another Input.
        calls = (node for node in graph.nodes if isinstance(node, Call) and not isinstance(node, Scatter))
        self.writes = [self.position[call] for call in calls if call.overwrites]

    def _without_borrowers(self, sinks: list[Sink]) -> list[Sink]:
        """Of the sinks that read the same statistics, the first that can compute them does so."""
        needs = [{access.func for access in self.finder.statistics(sink)} for sink in sinks]
        readers = Counter(func for funcs in needs for func in funcs)
        owners: dict[Func, Sink] = {}
        for sink, funcs in zip(sinks, needs, strict=True):
            is_contested = any(readers[func] > 1 for func in funcs) and funcs.isdisjoint(owners)
            if is_contested and draft_of([sink], self.finder):
                owners |= dict.fromkeys(funcs, sink)
        pairs = zip(sinks, needs, strict=True)
        return [sink for sink, funcs in pairs if all(owners.get(func, sink) is sink for func in funcs)]

    def siblings(self) -> list[list[Sink]]:
        """Sinks of one frame and one weight can share their first products, as the gradients of K and V do."""
        found: dict[object, list[Sink]] = {}
        for sink in self.sinks:
            weights = frozenset(filter(is_weight, walk([sink.summand])))
            found.setdefault((sink.frame, sink.group, weights), []).append(sink)
        return list(found.values())

    def place(self, sinks: list[Sink]) -> list[Placed]:
        """In one kernel if they fit it, or else each in its own."""
        if (placed := self._placed(sinks)) is not None:
            return [placed]
        return [each for sink in sinks for each in self.place([sink])] if len(sinks) > 1 else []

    def _placed(self, sinks: list[Sink]) -> Placed | None:
        context = self.finder.context
        gpu = context.machine(sinks[0].func.device)
        draft = draft_of(sinks, self.finder)
        if draft is None or not isinstance(gpu, Gpu) or not self._is_in_time(draft, []):
            return None
        self.definitions.epoch = self, bisect(self.writes, self.position[_anchor(sinks[-1])])
        packed = with_packed_rows(draft, strategy.GROUP_ROWS)
        trial = Results(ChainKernel(packed, self.definitions), self.finder, self.definitions).finish(set())
        if (tile := strategy.tile_of(trial.fusion, gpu)) is None:
            return None
        sorts = has_tiles_to_sort(draft, tile[0], gpu, context.sizes)
        masked = with_packed_rows(with_mask(draft, tile, self.definitions, sorts), strategy.GROUP_ROWS)
        split = with_split_batch(with_split_columns(masked, tile, gpu, context.sizes), tile, gpu, context.sizes)
        if split is None:
            return None
        kernel = ChainKernel(split, self.definitions)
        results = Results(kernel, self.finder, self.definitions)
        return Placed(results.finish(self._wanted_statistics(draft)), _anchor(sinks[-1]), results.replacements)

    def _wanted_statistics(self, draft: Draft) -> set[Func]:
        softmax = draft.softmax
        accesses = (softmax.top, softmax.total) if softmax else ()
        funcs = [access.func for access in accesses if isinstance(access, Read) and access.func in self.live]
        can_replace = all(statistic_place(func, draft.sinks[0]) for func in funcs) and self._is_in_time(draft, funcs)
        return set(funcs) if can_replace else set()

    def _is_in_time(self, draft: Draft, statistics: list[Func]) -> bool:
        """From its first product on, nothing may overwrite the chain's operands, or need its results before it runs."""
        first = min(
            self.position[access.func] for access in reads_in(tuple(draft.products)) if access in draft.products
        )
        last = self.position[_anchor(draft.sinks[-1])]
        own = {access.func for access in reads_in(tuple(draft.values)) if access.func in self.finder.weighted}
        needed = {access.func for access in reads_in(tuple(draft.values))} - own
        replaced = [*(sink.func for sink in draft.sinks), *statistics]
        others = self.anchors.difference(map(_anchor, draft.sinks))  # their chains run where they stand
        return can_wait(self.graph.nodes[first:last], replaced, others | needed, matmuls_wait=bool(statistics))


def _anchor(sink: Sink) -> Node:
    """Where it stands in the graph."""
    return sink.matmul or sink.func
