"""Keeps `F.interpolate` whole through autograd, as one op for every mode and rank, and one for its gradient.

PyTorch would take it apart into gathers before autograd sees it, and their gradients are scatters. ATen's own ops
cannot stand in: tracing takes most of them apart as well, and their gradients fix symbolic sizes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ingot.frontend import private

# By mode, the ATen op for each number of resampled dims.
_OPS = {
    "nearest": {rank: f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    "nearest-exact": {rank: f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    "linear": {1: "upsample_linear1d", 2: "upsample_bilinear2d", 3: "upsample_trilinear3d"},
    "cubic": {2: "upsample_bicubic2d"},
}
_SCHEMA = "(Tensor x, SymInt[] size, str mode, bool corners, float[]? factors) -> Tensor"


@contextmanager
def whole_interpolation() -> Iterator[None]:
    with ExitStack() as stack:
        for mode, names in _OPS.items():
            for rank, name in names.items():
                stack.enter_context(private.traced_as(getattr(torch.ops.aten, name).vec, partial(_whole, mode, rank)))
        yield


def _whole(mode: str, rank: int, x: Tensor, size: Any, *rest: Any) -> Any:
    """Integers round in ways of their own, and what eager refuses is left to PyTorch to refuse."""
    *corners, factors = rest
    if not (x.is_floating_point() and x.dim() == rank + 2 and private.takes_custom_ops(x)):
        return NotImplemented
    if (size is None) == (factors is None) or len(size or factors or ()) != rank:
        return NotImplemented
    if size is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        size = [n * int(factor) if factor % 1 == 0 else torch.sym_int(n * factor) for n, factor in pairs]
    for extent in (*x.shape[1:], *size):
        torch._check(extent > 0, lambda: f"Input and output sizes should be greater than 0, but got {x.shape}, {size}")
    return interpolate(x, size, mode, any(corners), factors)


def _result(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    shape = (*x.shape[:2], *size)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=private.memory_format_of(x))


def _in_aten(suffix: str, x: Tensor, sizes: list[Any], mode: str, corners: bool, factors: list[float] | None) -> Tensor:
    op = getattr(torch.ops.aten, _OPS[mode][x.dim() - 2] + suffix).default
    result: Tensor = op(x, *sizes, *[corners] * (not mode.startswith("nearest")), *factors or ())
    return result.contiguous(memory_format=private.memory_format_of(x))


@torch.library.custom_op("ingot::interpolate", mutates_args=(), schema=_SCHEMA)
def interpolate(x: Tensor, size: list[int], mode: str, corners: bool, factors: list[float] | None) -> Tensor:
    """`factors` is None if the user gave the size."""
    return _in_aten("", x, [size], mode, corners, factors)


@torch.library.custom_op("ingot::interpolate_backward", mutates_args=(), schema=_SCHEMA)
def interpolate_backward(x: Tensor, size: list[int], mode: str, corners: bool, factors: list[float] | None) -> Tensor:
    """`x` is the result's gradient, and `size` the operand's."""
    return _in_aten("_backward", x, [x.shape[2:], [*x.shape[:2], *size]], mode, corners, factors)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[0].shape[2:], *inputs[2:]


def _gradients(transpose: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return transpose(grad, *ctx.arguments), None, None, None, None


for _op, _transpose in ((interpolate, interpolate_backward), (interpolate_backward, interpolate)):
    _op.register_fake(_result)
    _op.register_autograd(partial(_gradients, _transpose), setup_context=_remember)
