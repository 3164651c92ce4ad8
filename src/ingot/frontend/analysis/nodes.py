"""What every pass asks of a graph of ATen ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

Runner = Callable[[list[Any]], Sequence[Any]]  # stands in for a graph. It may clear its one list of arguments


def outputs_of(graph: fx.Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def value_of(node: Any) -> Any:
    """The fake tensor, size or tuple that tracing found at a node, if any."""
    return node.meta.get("val")
