"""The loop over chunks, which the host runs. Its body is a program of its own, which writes the results in place."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ingot.frontend.analysis.nodes import Runner, value_of

LOOP_NAME = "loss_in_chunks"  # as the report shows it


class Result(NamedTuple):
    shape: tuple[int, ...]  # without the rows, if it has them
    dtype: torch.dtype
    is_by_row: bool  # each chunk fills its rows. Otherwise each adds to the whole


def chunk_loop(body: fx.GraphModule | Runner, rows: int, by_row: Sequence[bool], results: Sequence[Result]) -> Any:
    """What a graph calls. `by_row` tells which operands are cut into chunks, as the first is."""
    loop = partial(_run, body, rows, tuple(by_row), tuple(results))  # which pickles
    vars(loop).update(__name__=LOOP_NAME, __qualname__=LOOP_NAME, __module__=__name__)
    return loop


def _run(
    body: Any, rows: int, by_row: tuple[bool, ...], results: tuple[Result, ...], *operands: Tensor
) -> list[Tensor]:
    count = len(first := operands[0])
    made = [
        first.new_empty((count, *shape), dtype=dtype) if is_by_row else first.new_zeros(shape, dtype=dtype)
        for shape, dtype, is_by_row in results
    ]
    tensors = list(zip((*operands, *made), (*by_row, *(result.is_by_row for result in results)), strict=True))
    # A last row by itself joins the chunk before it, since PyTorch takes a symbolic size to be at least 2.
    for start, end in pairwise([*range(0, count - 1, rows), count]):
        chunk = [tensor[start:end] if is_by_row else tensor for tensor, is_by_row in tensors]
        body(*chunk) if isinstance(body, fx.GraphModule) else body(chunk)
    return made


def compile_loops(module: fx.GraphModule, build: Callable[[fx.GraphModule, Sequence[Any]], Runner]) -> None:
    """Edits a graph of ATen ops. `build` compiles a graph for its traced arguments."""
    loops = [node for node in module.graph.nodes if isinstance(node.target, partial) and node.target.func is _run]
    for node in loops:
        body, *rest = node.target.args
        node.target = chunk_loop(build(body, list(map(value_of, body.graph.find_nodes(op="placeholder")))), *rest)
    if loops:
        module.recompile()
