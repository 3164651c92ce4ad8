"""The entry point that `torch.compile(backend="ingot")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ingot.compiler import compile_graph
from ingot.frontend.trace import trace
from ingot.options import Options


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    resolved = Options.resolve(mode, options)
    build = compile_graph
    if resolved.autotune:
        from ingot.tuning import tune_graph

        build = tune_graph
    return trace(gm, example_inputs, lambda traced: build(traced.graph, resolved), resolved.eager_random)
