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
    return trace(gm, example_inputs, lambda traced: compile_graph(traced.graph, resolved), resolved.eager_random)
