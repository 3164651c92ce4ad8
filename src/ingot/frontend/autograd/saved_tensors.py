"""Ties a forward graph to its backward, so that they can agree on the layout and the use of what is saved."""

import operator
from collections import Counter
from functools import cache, partial

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.aliases import aliases
from ingot.frontend.analysis.nodes import outputs_of, value_of
from ingot.frontend.translate import translate
from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import BackwardInfo, Call, Graph

aten = torch.ops.aten


class Pairing:
    """Of the graphs that come from one of Dynamo's. The forward is always compiled first."""

    def __init__(self) -> None:
        self._backward: fx.GraphModule | None = None
        self._visible: set[str] = set()
        self._backward_info: BackwardInfo | None = None
        self._donated: frozenset[int] = frozenset()

    def split(self, forward: fx.GraphModule, backward: fx.GraphModule, visible_count: int) -> None:
        """The forward's first outputs are the user's, and the rest are saved."""
        _save_old_contents(forward, backward, visible_count)
        self._backward = backward
        self._visible = set(_output_names(forward)[:visible_count])

    def link(self, phase: str, module: fx.GraphModule, graph: Graph) -> None:
        if phase == "backward" and self._backward_info is not None:
            graph.padded_arguments = self._backward_info.padded
            graph.donated = self._donated
        elif phase == "forward" and (backward := self._backward) is not None:
            placeholders = backward.graph.find_nodes(op="placeholder")
            position = {node.name: at for at, node in enumerate(placeholders) if node.name not in self._visible}
            saved = {at: position[name] for at, name in enumerate(_output_names(module)) if name in position}
            examples = [value_of(node) for node in placeholders]
            text = partial(_text, backward)
            graph.backward_info = self._backward_info = BackwardInfo(
                saved, cache(lambda: translate(backward, examples)), text
            )
            self._donated = frozenset(saved[at] for at in _sole_outputs(graph) if at in saved)


def _save_old_contents(forward: fx.GraphModule, backward: fx.GraphModule, visible_count: int) -> None:
    """Saves a copy in place of an argument that the call overwrites.

    For `y = x * (s * 2); s.add_(1)` PyTorch's partitioner saves `s`, and has the backward compute `s * 2` again.
    """
    graph = forward.graph
    output = forward.graph.output_node()
    writes, later = (
        half.graph.find_nodes(op="call_function", target=aten.copy_.default) for half in (forward, backward)
    )
    needed_itself = {write.all_input_nodes[0].name for write in later}
    written = [write.all_input_nodes[0] for write in writes if write.all_input_nodes[0].name not in needed_itself]
    written += private.written_afterwards(graph)
    fresh = {node for node in graph.nodes if not (private.is_view(node.target) or node.target is operator.getitem)}
    stale = {alias for argument in written for alias in aliases(argument, fresh)}
    outputs = list(outputs_of(graph))
    for at, saved in list(enumerate(outputs))[visible_count:]:
        if saved in stale:
            with graph.inserting_before(writes[0] if writes else output):
                outputs[at] = copy = graph.call_function(aten.clone.default, (saved,))
            copy.meta = saved.meta | {"val": saved.meta["val"].clone(), "original_aten": aten.clone.default}
    if outputs != list(outputs_of(graph)):
        output.args = (tuple(outputs),)
        forward.recompile()


def _sole_outputs(graph: Graph) -> list[int]:
    """The outputs whose memory the graph makes, and shows in no other."""
    funcs = {at: output.func for at, output in enumerate(graph.outputs) if isinstance(output, View)}
    shown = Counter(funcs.values())
    return [at for at, func in funcs.items() if shown[func] == 1 and not _is_given(func)]


def _is_given(func: Func) -> bool:
    return isinstance(func, Input) and not isinstance(func.handle, Call)


def _text(module: fx.GraphModule) -> str:
    values = (value_of(node) for node in module.graph.find_nodes(op="placeholder"))
    layouts = [(v.shape, v.stride(), v.dtype, v.device) if isinstance(v, Tensor) else v for v in values]
    return f"{layouts}\n{module.code}"


def _output_names(module: fx.GraphModule) -> list[str]:
    return [getattr(output, "name", "") for output in outputs_of(module.graph)]
