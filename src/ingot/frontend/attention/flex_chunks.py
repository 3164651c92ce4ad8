"""Runs PyTorch's reference for flex attention on a few queries at a time, so that memory is linear in the length.

One chunk is compiled, with its first row as an argument, and the host loops. Rows past the end repeat the last one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def forward_chunk(arguments: Sequence[Any], start: Tensor, rows: int) -> list[Any]:
    query, key, value, score_mod, block_mask, *rest = arguments
    at, moved = _rows_from(start, rows, query)
    return [query[:, :, at], key, value, moved(score_mod, 3), (*block_mask[:-1], moved(block_mask[-1], 2)), *rest]


def backward_chunk(arguments: Sequence[Any], start: Tensor, rows: int) -> list[Any]:
    query, key, value, result, lse, gradient, lse_gradient, score_mod, joint, block_mask, *rest = arguments
    at, moved = _rows_from(start, rows, query)
    is_real = torch.arange(rows, device=start.device) + start == at
    gradient = None if gradient is None else gradient[:, :, at].where(is_real[:, None], 0)
    lse_gradient = None if lse_gradient is None else lse_gradient[:, :, at].where(is_real, 0)
    tensors = query[:, :, at], key, value, result[:, :, at], lse[:, :, at], gradient, lse_gradient
    return [*tensors, moved(score_mod, 3), moved(joint, 3), (*block_mask[:-1], moved(block_mask[-1], 2)), *rest]


def _rows_from(start: Tensor, rows: int, query: Tensor) -> tuple[Tensor, Callable[..., Any]]:
    """The chunk's rows, and what makes a function of a row take one of the chunk as its argument at a position."""

    def whole(row: Tensor) -> Tensor:
        return (row + start).clamp(max=query.shape[2] - 1)

    def moved(f: Callable[..., Any], position: int) -> Callable[..., Any]:
        return lambda *args: f(*args[:position], whole(args[position]), *args[position + 1 :])

    return whole(torch.arange(rows, device=start.device)), moved


def chunk_loop(run: Callable[[list[Any]], Sequence[Tensor]], rows: int, by_row: Sequence[bool]) -> Callable[..., Any]:
    """Each result either has the queries' rows, or is summed over the chunks."""

    def flex_attention(query: Tensor, *operands: Any) -> list[Tensor]:
        length = query.shape[2]
        wholes: list[Tensor] = []
        for start in range(0, length, rows):
            parts = run([torch.full((), start, device=query.device), *operands])
            wholes = wholes or [_whole(part, length if has else None) for part, has in zip(parts, by_row, strict=True)]
            for whole, part, has_rows in zip(wholes, parts, by_row, strict=True):
                if has_rows:
                    whole[:, :, start : start + rows] = part[:, :, : length - start]
                else:
                    whole += part
        return wholes

    return flex_attention


def _whole(part: Tensor, length: int | None) -> Tensor:
    return (
        part.new_zeros(part.shape, dtype=summed_type(part))
        if length is None
        else part.new_empty(*part.shape[:2], length, *part.shape[3:])
    )


def summed_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
