"""From Dynamo's graph to Ingot's: one for inference, or a forward and a backward one for training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from ingot.collection import collection_paused
from ingot.frontend import private
from ingot.frontend.attention import simplify_attention
from ingot.frontend.decompositions import decompositions
from ingot.frontend.dropout import native_dropout
from ingot.frontend.handover import Pairing
from ingot.frontend.in_place import write_in_place
from ingot.frontend.recompute import recompute_beside_sources
from ingot.frontend.translate import translate
from ingot.ir.graph import Graph

Runner = Callable[[list[Any]], Sequence[Any]]  # takes one list of arguments, which it may clear


@dataclass(frozen=True)
class Traced:
    phase: str  # "inference", "forward" or "backward"
    module: GraphModule  # of ATen ops
    graph: Graph  # the same program, as Funcs


def trace(
    gm: GraphModule, example_inputs: Sequence[Any], build: Callable[[Traced], Runner], eager_random: bool = False
) -> Callable[..., Any]:
    """A function that stands in for `gm`, and runs what `build` makes of each graph."""
    pairing = Pairing()

    def compile_phase(phase: str, module: GraphModule, inputs: Sequence[Any]) -> Runner:
        private.keep_saved_tensors()
        overwritten = write_in_place(module)
        with private.real_tensors(), collection_paused():
            graph = translate(module, inputs)
            graph.overwritten = overwritten
            pairing.link(phase, module, graph)
            return private.boxed(build(Traced(phase, module, graph)))

    compilers = (partial(compile_phase, phase) for phase in ("inference", "forward", "backward"))
    simplify_attention(gm, eager_random)
    table = decompositions() | ({} if eager_random else {torch.ops.aten.native_dropout.default: native_dropout})
    with collection_paused():  # tracing makes many objects and frees few, so each collection is a vain pass over all
        return private.trace_autograd(gm, example_inputs, table, recompute_beside_sources, pairing.split, *compilers)
