"""Which scores the lists of a `BlockMask` leave.

PyTorch's reference looks only at the mask function. A compiled kernel visits the blocks that are listed, and applies
that function to those that are not listed as full.
"""

from typing import Any

import torch
from torch import Tensor

BlockMask = tuple[Any, ...]  # as the higher-order op takes it, with the mask function last

_NO_BLOCKS = 1 << 30  # the size of a block, where the call has no BlockMask


def following_lists(block_mask: BlockMask, key: Tensor) -> BlockMask:
    """With a mask function that says all of it."""
    _, _, partial_counts, partial_blocks, full_counts, full_blocks, *_, rows, columns, mask_mod = block_mask
    if isinstance(rows, int) and rows == columns == _NO_BLOCKS:
        return block_mask
    width = -(-key.shape[2] // columns)
    is_partial = _listed(partial_counts, partial_blocks, width)
    is_full = None if full_counts is None else _listed(full_counts, full_blocks, width)

    def sees(b: Tensor, h: Tensor, m: Tensor, n: Tensor, *captured: Any) -> Tensor:
        block = b, h, m // rows, n // columns
        seen: Tensor = _entry(is_partial, *block) & mask_mod(b, h, m, n, *captured)
        return seen if is_full is None else seen | _entry(is_full, *block)

    return (*block_mask[:-1], sees)


def _listed(counts: Tensor, blocks: Tensor, width: Any) -> Tensor:
    """For each batch, head, block of queries and block of keys: whether the last is among the first `counts`."""
    counted = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
    wanted = torch.arange(width, device=blocks.device)
    return (counted[..., None, :] & (blocks[..., None, :] == wanted[:, None])).any(-1)


def _entry(table: Tensor, b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Lists that all heads share give a mask that visibly does not depend on the head."""
    shared = [dim for dim in (0, 1) if table.shape[dim] == 1]
    outer = (index % table.shape[dim] for dim, index in enumerate((b, h)) if dim not in shared)
    return (table.squeeze(shared) if shared else table)[(*outer, row, column)]
