"""Dropout inside kernels: each element's random number is a pure function of a seed and the element's position.

The seed is one draw from PyTorch's generator, on the device. So `manual_seed`, checkpointing and CUDA graphs treat a
mask as they treat any other random op. The function is Philox4x32-10, which gives four words for each counter.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ingot.frontend.scalars import Scalar, call, scalar, where
from ingot.frontend.site import Position, Site, at, lowers, static
from ingot.index import Expr, equal, flatten, less
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View

Word = TypeVar("Word", Scalar, np.ndarray)  # of 32 bits

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10


def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """The decomposition."""
    if train is False or not isinstance(p, float | int) or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    seed = torch.randint(-(2**63), 2**63 - 1, (), device=x.device)
    strides = x.stride()
    # The mask lies in memory as `x` does.
    order = sorted(range(x.dim()), key=lambda dim: -strides[dim] if _all_ints(strides) else dim)
    kept = kept_mask(seed, [x.shape[dim] for dim in order], p).permute([order.index(dim) for dim in range(x.dim())])
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * kept * (1 / (1 - p))).to(x.dtype), kept


def _all_ints(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def philox(
    counter: Sequence[Word], key: Sequence[Word], multiply: Callable[[Word, int], tuple[Word, Word]]
) -> Sequence[Word]:
    """`multiply` gives the high and the low word of a product."""
    for _ in range(ROUNDS):
        high0, low0 = multiply(counter[0], _MULTIPLIERS[0])
        high1, low1 = multiply(counter[2], _MULTIPLIERS[1])
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return counter


def _threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1)


@torch.library.custom_op("ingot::kept_mask", mutates_args=())
def kept_mask(seed: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """False with probability `p`. This definition runs only where a graph is interpreted."""
    count = int(np.prod(shape))
    block = np.arange(-(-count // 4), dtype=np.uint64)
    key = np.array([int(seed) % 2**64], np.uint64)
    zero = np.zeros(len(block), np.uint32)
    words = philox((*_array_halves(block)[::-1], zero, zero), _array_halves(key)[::-1], multiply_arrays)
    return torch.from_numpy(np.stack(words, 1).ravel()[:count] >= _threshold(p)).view(shape).to(seed.device)


kept_mask.register_fake(lambda seed, shape, p: seed.new_empty(shape, dtype=torch.bool))
KEPT_MASK = torch.ops.ingot.kept_mask  # which exists only once this module is imported


def multiply_arrays(a: np.ndarray, b: int) -> tuple[np.ndarray, np.ndarray]:
    return _array_halves(a.astype(np.uint64) * np.uint64(b))


def _array_halves(wide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (wide >> np.uint64(32)).astype(np.uint32), wide.astype(np.uint32)


def _halves(wide: Scalar) -> tuple[Scalar, Scalar]:
    return call("shr", wide, 32).to(DType.U32), wide.to(DType.U32)


@lowers("ingot.kept_mask")
def _kept_mask(site: Site, seed: View, shape: Any, p: float) -> View:
    def body(position: Position) -> Scalar:
        element: Expr = flatten(position, site.shape)
        block = element // 4
        zero = scalar(0, DType.U32)
        high = zero
        low = scalar(block, DType.I32).to(DType.U32)
        if not block.fits_32_bits:
            high, low = _halves(scalar(block, DType.I64).to(DType.U64))
        key = _halves(at(seed, ()).to(DType.U64))[::-1]
        words = philox((low, high, zero, zero), key, lambda a, b: _halves(a.to(DType.U64) * b))
        pairs = [where(equal(element % 2, 0), *words[first : first + 2]) for first in (0, 2)]
        return where(less(element % 4, 2), *pairs) >= _threshold(static(p))

    return site.map(body)
