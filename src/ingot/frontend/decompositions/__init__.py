"""The ops that are taken apart before the forward is split from the backward.

An op belongs here if its parts give the partitioner a choice (a norm saves two small statistics, and its backward
recomputes the rest), or if its parts are as fast as a rule of its own would be. The list is explicit because
PyTorch's core table changes from one release to the next.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ingot.frontend import private
from ingot.frontend.decompositions.eager_strides import with_eager_strides
from ingot.frontend.decompositions.range_checks import with_range_checks

aten = torch.ops.aten

_NORMS = """
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward _fused_rms_norm
    _fused_rms_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update _batch_norm_with_update_functional batch_norm_backward cudnn_batch_norm
    cudnn_batch_norm_backward _weight_norm_interface norm renorm dist logsumexp
"""
_LOSSES = """
    nll_loss_forward nll_loss2d_forward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward smooth_l1_loss
    soft_margin_loss soft_margin_loss_backward multi_margin_loss multilabel_margin_loss_forward
"""
# The partitioner recomputes only the ops that it knows, so these become ones that it does.
_SPELLINGS = """
    t transpose detach masked_fill zeros_like ones_like new_ones new_full
"""
_OTHERS = """
    _chunk_cat _prelu_kernel _prelu_kernel_backward _unsafe_masked_index addr affine_grid_generator channel_shuffle
    diag_embed diagonal_backward glu glu_backward im2col linalg_cross linspace log_sigmoid_backward
    log_sigmoid_forward logit_backward logspace pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward
    trace upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
_SPACED = (aten.linspace, aten.logspace)
_VIEW_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = private.stock_decompositions((_NORMS + _LOSSES + _SPELLINGS + _OTHERS).split())
    table |= {op: partial(_for_floats, rule) for op, rule in table.items() if op.overloadpacket in _SPACED}
    table |= {
        aten.max_unpool2d.default: max_unpool,
        aten.max_unpool3d.default: max_unpool,
        aten.pow.Tensor_Scalar: power_of_bools,
        aten._foreach_pow.Scalar: lambda xs, exponent: powers_of_bools(xs, [exponent] * len(xs)),
        aten._foreach_pow.ScalarList: powers_of_bools,
        aten.smooth_l1_loss_backward.default: smooth_l1_loss_backward,
        aten._log_softmax.default: log_softmax,
        aten._log_softmax_backward_data.default: log_softmax_backward,
        aten.nll_loss_backward.default: nll_loss_backward,
        aten.nll_loss2d_backward.default: nll_loss_backward,
        **{op: partial(scatter_into_expanded, op) for op in _VIEW_SCATTERS},
    }
    return with_range_checks(table | with_eager_strides(table)) | {private.out_dtype: widening_op}


def widening_op(op: Any, dtype: torch.dtype, *args: Any) -> Any:
    """torchao spells `_int_mm` as an `mm` with a wider result."""
    is_int_mm = op is aten.mm.default and dtype is torch.int32 and all(x.dtype is torch.int8 for x in args)
    return aten._int_mm(*args) if is_int_mm else NotImplemented


def _for_floats(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Eager cuts the ends of an integer range to whole numbers first, which PyTorch's decomposition does not."""
    return rule(*args, **kwargs) if (kwargs.get("dtype") or torch.float32).is_floating_point else NotImplemented


def power_of_bools(x: Tensor, exponent: Any) -> Any:
    """Eager's result is of bools too, but PyTorch traces it as int64."""
    return x.logical_or(x.new_full((), not exponent)) if _are_bools(x, exponent) else NotImplemented


def powers_of_bools(xs: list[Tensor], exponents: list[Any]) -> Any:
    return list(map(torch.pow, xs, exponents)) if any(map(_are_bools, xs, exponents)) else NotImplemented


def _are_bools(x: Tensor, exponent: Any) -> bool:
    return x.dtype is torch.bool and isinstance(exponent, bool)


def max_unpool(x: Tensor, places: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    rank = len(size)
    planes = x.new_zeros([*x.shape[:-rank], math.prod(size)])
    return planes.scatter(-1, places.flatten(-rank), x.flatten(-rank)).view(*x.shape[:-rank], *size)


def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    """PyTorch's decomposition takes the sign of the difference, which loses a NaN."""
    difference = _widened(x) - _widened(target)
    slope = torch.where(difference <= -beta, -1, torch.where(difference >= beta, 1, difference / beta))
    return (slope * (_widened(grad) / x.numel() if reduction == 1 else grad)).to(x.dtype)


def scatter_into_expanded(op: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result has memory of its own, but torch 2.11 traces it with the base's strides of 0."""
    if not any(isinstance(stride, int) and stride == 0 for stride in base.stride()):
        return NotImplemented
    return op(base.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _exp(x: Tensor, result: torch.dtype) -> Tensor:
    """Within a decomposition, `exp2` is lowered to the approximate instruction, which suits a 16-bit result."""
    return (x * math.log2(math.e)).exp2() if result.itemsize == 2 else x.exp()


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    dtype = torch.float32 if half_to_float else x.dtype
    if any(private.hinted(size) == 0 and size == 0 for size in x.shape):  # the second test adds a guard
        return x.new_empty(x.shape, dtype=dtype)  # `amax` refuses an empty row
    wide = _widened(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    return (shifted - _exp(shifted, dtype).sum(dim, keepdim=True).log()).to(dtype)


def log_softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    wide = _widened(grad)
    return (wide - _exp(_widened(output), input_dtype) * wide.sum(dim, keepdim=True)).to(input_dtype).contiguous()


def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """Compares each class with the target, so that the one-hot gradient fuses into its reader and is never stored."""
    dim = min(1, x.dim() - 1)
    counted = target != ignored
    if reduction == 1:  # the mean
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[torch.where(counted, target.long(), 0).reshape(-1)].reshape(target.shape)
    # The forward has checked the targets, so they fit the narrower type, which a GPU compares in one instruction.
    narrow = torch.int32 if isinstance(x.shape[dim], int) and x.shape[dim] < 2**31 else torch.int64
    classes = torch.arange(x.shape[dim], dtype=narrow, device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
    grad = torch.where(counted, -grad, 0)
    target = target.to(narrow)
    if x.dim() > 1:
        grad = grad.unsqueeze(dim)
        target = target.unsqueeze(dim)
    return torch.where(classes == target, grad, 0).contiguous()
