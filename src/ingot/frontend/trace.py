"""From Dynamo's graph to Ingot's: one for inference, or a forward and a backward one for training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import GraphModule

from ingot.frontend import private
from ingot.frontend.attention import simplify_attention
from ingot.frontend.decompositions import decompositions
from ingot.frontend.recompute import recompute_beside_sources
from ingot.frontend.translate import translate
from ingot.ir.graph import Graph

Runner = Callable[[list[Any]], Sequence[Any]]  # takes one list of arguments, which it may clear


@dataclass(frozen=True)
class Traced:
    phase: str  # "inference", "forward" or "backward"
    module: GraphModule  # of ATen ops
    graph: Graph  # the same program, as Funcs


def trace(gm: GraphModule, example_inputs: Sequence[Any], build: Callable[[Traced], Runner]) -> Callable[..., Any]:
    """A function that stands in for `gm`, and runs what `build` makes of each graph."""

    def compile_phase(phase: str, module: GraphModule, inputs: Sequence[Any]) -> Runner:
        private.keep_saved_tensors()
        with private.real_tensors():
            return private.boxed(build(Traced(phase, module, translate(module, inputs))))

    compilers = (partial(compile_phase, phase) for phase in ("inference", "forward", "backward"))
    simplify_attention(gm)
    return private.trace_autograd(gm, example_inputs, decompositions(), recompute_beside_sources, *compilers)
