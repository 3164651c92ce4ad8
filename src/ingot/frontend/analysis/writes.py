"""Finds the writes to views in a functional graph, and decides which are worth making in place.

AOTAutograd spells `x[2][at] = y` as changed copies, from the part outwards:

    part = index_put(select(x, 0, 2), [at], y)
    new_x = select_scatter(x, part, 0, 2)

The two are one *write*, which makes a new version of its *source* `x`. As selects over the whole, a few writes fuse
with everything around them. In place, each costs a launch and its own part. The answer here is only about speed: a
write goes to a copy of its source, and `plan/memory/in_place.py` drops that copy where nobody can tell.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import EMPTY, op_of, value_of
from ingot.frontend.costs import costs_on

aten = torch.ops.aten

# The ops that replace a part, each with the view that shows it.
PART_VIEWS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# The ops that write at positions from data, each with ATen's form that does so in place.
IN_PLACE_FORMS = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.index_fill.int_Tensor: aten.index_fill_.int_Tensor,
    aten.index_reduce.default: aten.index_reduce_.default,
    aten.masked_scatter.default: aten.masked_scatter_.default,
    aten.put.default: aten.put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten.scatter.value_reduce: aten.scatter_.value_reduce,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
}
# Views that show each element once, and views that show none twice.
_REARRANGING = {aten.view, aten._unsafe_view, aten.alias, aten.permute, aten.squeeze, aten.unsqueeze}
_NARROWING = {aten.slice, aten.select, aten.diagonal, aten.split, aten.split_with_sizes, aten.unbind}
_SIZES = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset}


@dataclass(frozen=True)
class InPlace:
    """What is known of a node that is part of a write in place."""

    encloses: bool  # its value is the result of the node inside it, which has done the writing
    is_to_argument: bool


@dataclass
class _Write:
    nodes: list[fx.Node]  # outermost first
    source: fx.Node

    @property
    def is_indexed(self) -> bool:
        return self.nodes[-1].target in IN_PLACE_FORMS

    @property
    def needs_memory(self) -> bool:
        """Whether its result is stored, in place or not."""
        return self.nodes[0].target in IN_PLACE_FORMS


def writes_in_place(graph: fx.Graph, is_lowered: Callable[[Any], object]) -> dict[fx.Node, InPlace]:
    """`is_lowered` tells whether an op has a rule."""
    updates = [node for node in graph.nodes if node.target in PART_VIEWS or node.target in IN_PLACE_FORMS]
    return _Analysis(graph, is_lowered).decide(updates) if updates else {}


def _is_view_among(node: fx.Node, ops: set[Any]) -> bool:
    if node.target is operator.getitem:
        return op_of(node.all_input_nodes[0]) in ops
    return op_of(node) in ops and node.target is not aten.view.dtype


class _Analysis:
    def __init__(self, graph: fx.Graph, is_lowered: Callable[[Any], object]) -> None:
        self.position = {node: at for at, node in enumerate(graph.nodes)}
        self.source: dict[fx.Node, fx.Node] = {}  # what each node is a view of, or else the node
        self.readers: dict[fx.Node, list[fx.Node]] = {}  # of each source, through any view
        self.mutated: set[fx.Node] = set()
        views = _REARRANGING | _NARROWING
        for node in graph.nodes:
            is_view = _is_view_among(node, views)
            self.source[node] = self.source[node.all_input_nodes[0]] if is_view else node
            read = [] if is_view or op_of(node) in _SIZES else node.all_input_nodes
            if node.target is aten.copy_.default and read[0].op == "placeholder":
                self.mutated.add(read[0])
                read = read[1:]
            for operand in read:
                self.readers.setdefault(self.source[operand], []).append(node)
        calls = (node for node in graph.nodes if private.is_operator(node.target) and not is_lowered(node.target))
        self.library = {node for node in calls if op_of(node) not in _SIZES}
        self.calls_so_far = list(accumulate(node in self.library for node in graph.nodes))

    def decide(self, updates: list[fx.Node]) -> dict[fx.Node, InPlace]:
        found: dict[fx.Node, InPlace] = {}
        in_argument = set(self.mutated)
        stored = set(self.mutated)  # the versions that have memory of their own anyway
        for run in self._runs(self._writes(updates)):
            first = run[0]
            maker = first.source.all_input_nodes[0] if first.source.target is operator.getitem else first.source
            is_allocated = maker in self.library or maker.target in IN_PLACE_FORMS or op_of(maker) in EMPTY
            is_stored = is_allocated or first.source in stored
            if not (is_stored if first.needs_memory else self._pays(run, is_stored)):
                continue
            for write in run:
                is_to_argument = write.source in in_argument
                found |= {node: InPlace(node is not write.nodes[-1], is_to_argument) for node in write.nodes}
                stored.add(write.nodes[0])
                in_argument.update(write.nodes[:is_to_argument])
        return found

    def _writes(self, updates: list[fx.Node]) -> list[_Write]:
        """Those that are the last to read their source, and that give all of it."""
        nests: dict[fx.Node, _Write] = {}
        for node in updates:
            write = nests[node] = _Write([node], self.source[node.all_input_nodes[0]])
            inner: Any = node.args[1] if node.target in PART_VIEWS else None
            while inner is not None and len(inner.users) == 1 and _is_view_among(inner, _REARRANGING):
                inner = inner.args[0]
            if inner in nests and len(inner.users) == 1 and nests[inner].source is write.source:
                write.nodes += nests.pop(inner).nodes
        return [write for write in nests.values() if self._replaces_source(write)]

    def _replaces_source(self, write: _Write) -> bool:
        source = write.source
        old, new = value_of(source), value_of(write.nodes[0])
        if not (private.is_plain(old) and private.is_plain(new) and private.same_size(old.numel(), new.numel())):
            return False
        is_last = self.readers[source][-1] is write.nodes[0]
        return is_last and not _is_other_view(source) and (source in self.mutated or private.cannot_overlap(old))

    def _runs(self, writes: list[_Write]) -> list[list[_Write]]:
        """Successive writes to one tensor, with no need for memory in between. They are decided together."""
        runs: list[list[_Write]] = []
        ending_at: dict[fx.Node, list[_Write]] = {}
        for write in writes:
            run = ending_at.get(write.source)
            if run is None or write.needs_memory:
                runs.append(run := [])
            run.append(write)
            if not write.needs_memory:
                ending_at[write.nodes[0]] = run
        return runs

    def _pays(self, run: list[_Write], starts_stored: bool) -> bool:
        """Compares both ways, in elements that pass through memory."""
        readers = self.readers.get(run[-1].nodes[0], ())
        ends_stored = any(r.op == "output" or r in self.library or r.target in IN_PLACE_FORMS for r in readers)
        traced = value_of(run[0].source)
        costs = costs_on(traced.device).in_place
        whole = private.hinted_count(traced)
        run = [write for write in run if not self._is_idle(write)]
        # Between two writes, a library call needs the version so far, or else its result waits for the last write.
        calls = [self.calls_so_far[self.position[write.nodes[0]]] for write in run]
        passes = len(run) / costs.selects_per_pass + sum(before < after for before, after in pairwise(calls))
        as_selects = whole * passes
        in_place = 0.0
        for write in run:
            part = private.hinted_count(value_of(write.nodes[-1] if write.is_indexed else write.nodes[-1].args[1]))
            if write.is_indexed:
                as_selects += part
            else:
                lines = max(1, costs.line_elements / min(map(_contiguous_elements, write.nodes)))
                in_place += min(whole, part * lines) + costs.extra_passes * part + costs.launch_elements
        # Selects fuse with the kernel before or after them, if there is one.
        return in_place + (-whole if starts_stored and ends_stored else whole) < as_selects

    def _is_idle(self, write: _Write) -> bool:
        """Whether it seems to assign a part to itself, as `x[i] += y` ends by doing."""
        value: Any = write.nodes[-1].args[1]
        if write.is_indexed or value.target is not aten.copy.default:
            return False
        pair = value.args[:2]
        traced = (value_of(each) for each in pair if self.source[each] is write.source)
        places = [private.hinted((*x.shape, *x.stride(), x.storage_offset())) for x in traced]
        return len(places) == 2 and places[0] == places[1]


def _is_other_view(node: fx.Node) -> bool:
    return private.is_view(node.all_input_nodes[0].target if node.target is operator.getitem else node.target)


def _contiguous_elements(update: fx.Node) -> int:
    """At most how many neighbours in memory the part has in a row, at the traced sizes."""
    if update.target is aten.diagonal_scatter.default:
        return 1
    named = private.named_arguments(update)
    dim = named.get("dim", 0)
    is_block = update.target is aten.slice_scatter.default and named.get("step", 1) == 1
    length = value_of(update.args[1]).shape[dim] if is_block else 1
    stride, length = private.hinted((value_of(update.args[0]).stride(dim), length))
    return max(1, int(stride * length))
