"""Whether an attention runs as a kernel of ours."""

from typing import Any

import torch
from torch import Tensor

from ingot.frontend import private
from ingot.index import as_expr
from ingot.machines import Gpu, Machine, gpu_tables
from ingot.options import Options
from ingot.runtime.devices import target_for
from ingot.strategies.chain import takes_width

HALVES = (torch.bfloat16, torch.float16)


def prefers_ours(device: torch.device, options: Options) -> bool:
    """Unless the library has a kernel that fits. Ours have been timed only with wgmma."""
    gpu = gpu_of(device, options)
    return gpu is not None and (options.attention == "ingot" or (options.attention == "auto" and gpu.has_wgmma))


def gpu_of(device: torch.device, options: Options) -> Gpu | None:
    machine: Machine | None = None
    if device.type == "cuda" and not torch.cuda.is_available():  # fake tensors
        machine = gpu_tables().get("sm_90a" if options.target == "auto" else options.target)
    elif device.type == "cuda" or (device.type == "cpu" and options.target not in ("auto", "cpu")):
        machine = target_for(str(device), options.target).machine
    return machine if isinstance(machine, Gpu) else None


def can_chain(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Whether the planner takes products of these sizes in this type. The width is the last dim of each."""
    if dtype not in HALVES or not (private.has_hints(query) and private.has_hints(value)):
        return False
    is_empty = 0 in private.hinted((*query.shape, *value.shape))
    has_keys = has_several(value.shape[-2])
    return has_keys and not is_empty and _is_width(query.shape[-1]) and _is_width(value.shape[-1])


def has_several(size: Any) -> bool:
    return _bounds(size)[0] >= 2


def _is_width(size: Any) -> bool:
    least, most = _bounds(size)
    return least == most and takes_width(as_expr(int(least)))


def _bounds(size: Any) -> tuple[float, float]:
    return private.value_range(size) if private.is_size(size) else (size, size)
