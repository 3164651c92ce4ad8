"""Decides whether a result strays: whether it is further from float64's than eager's rounding can account for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ingot.tools.check.reference import in_eager, in_float64

ELEMENT_MARGIN = 8  # times eager's own error in its worst element
NORM_MARGIN = 3  # times the norm of eager's own error
# The relative error that is allowed even where eager happens to be exact. It covers a math function's last bits.
SLACK = {torch.float64: 1e-12, torch.float32: 1e-5}
LEAST_NOISY_RUNS = 3
ENOUGH_RESULTS = 64  # fewer say little about the spread of their errors


@dataclass(frozen=True)
class Difference:
    """How many elements stray, and the worst of them."""

    count: int
    total: int
    position: tuple[int, ...]
    ours: Any
    eager: Any
    exact: Any


def difference(ours: Tensor, node: fx.Node, known: Mapping[fx.Node, Any], sums: bool) -> Difference | None:
    """`sums` says that a reduction is involved, whose error depends on how much its terms cancel."""
    eager = in_eager(node, known)
    if eager.shape != ours.shape or ours.is_complex() or torch.equal(ours, eager):
        return None
    exact = in_float64(node, known)
    excess = _excess(ours, eager, exact, [eager])
    if sums and excess.any():  # eager may have been lucky, so see how much other roundings would change
        noise = torch.Generator()
        runs = max(LEAST_NOISY_RUNS, ENOUGH_RESULTS // ours.numel())
        excess = _excess(ours, eager, exact, [eager, *(in_float64(node, known, noise) for _ in range(runs))])
    if not excess.any():
        return None
    position = tuple(map(int, torch.unravel_index(excess.argmax().cpu(), ours.shape))) if ours.dim() else ()
    worst = (tensor[position].item() for tensor in (ours, eager, exact))
    return Difference(int(excess.count_nonzero()), ours.numel(), position, *worst)


def _excess(ours: Tensor, eager: Tensor, exact: Tensor, fair: list[Tensor]) -> Tensor:
    """The error of each element that strays, and zero elsewhere. The `fair` results show what error is fair."""
    if not ours.is_floating_point():
        wrong = (ours != eager) & (ours != exact)
        near_ties = max(int((each != exact).sum()) for each in fair)
        return wrong.float() * (int(wrong.sum()) > ELEMENT_MARGIN * near_ties)
    slack = SLACK.get(ours.dtype, torch.finfo(ours.dtype).eps)
    error = torch.minimum(_distance(ours, eager), _distance(ours, exact))
    errors = [_distance(each, exact).nan_to_num(posinf=0) for each in fair]
    size = exact.double().abs().nan_to_num(nan=0, posinf=0)
    size += size.flatten()[:: 1 + size.numel() // 4096].median() + torch.finfo(ours.dtype).tiny
    strays = error > ELEMENT_MARGIN * max(float(each.max()) for each in errors) + 2 * slack * size
    fair_norm = NORM_MARGIN * max(float(each.norm()) for each in errors) + slack * size.norm()
    if not strays.any() and ours.numel() >= ENOUGH_RESULTS and error.norm() > fair_norm:
        return error
    return error.where(strays, 0)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between two NaNs or equal infinities, and infinite between either and anything else."""
    a = a.double()
    b = b.double()
    apart = (a - b).abs_().nan_to_num_(nan=torch.inf, posinf=torch.inf)
    return apart.masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
