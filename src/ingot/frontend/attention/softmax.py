"""Attention's softmax and its backward, in plain PyTorch around the two ops that mark it. All is in float32."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ingot.frontend.rules.softmax_weights import softmax_probability, softmax_weight
from ingot.ir.softmax import LOG2_E


class Softmax(NamedTuple):
    """Other than the probabilities, each has one element for a row."""

    probabilities: Tensor
    top: Tensor
    reciprocal: Tensor  # of the sum of the weights
    offset: Tensor  # for `softmax_probability`
    lse: Tensor  # the log-sum-exp


def marked_softmax(scores: Tensor, is_safe: bool) -> Softmax:
    """A row of -inf gets zeros if `is_safe`, and otherwise NaN."""
    scores = scores.float()
    top = scores.amax(-1, keepdim=True)
    weights = softmax_weight(scores, top)
    total = weights.sum(-1, keepdim=True)
    reciprocal = total.reciprocal()
    lse = top + total.log()
    offset = lse * -LOG2_E
    if is_safe:
        reciprocal = torch.where(total == 0, 0, reciprocal)
        offset = torch.where(lse == -math.inf, 0, offset)
    return Softmax(weights * reciprocal, top, reciprocal, offset, lse)


def saved_probabilities(scores: Tensor, saved: Sequence[Tensor]) -> Tensor:
    """From each row's offset, or from its top and its reciprocal."""
    wide = scores.float()
    is_one = len(saved) == 1
    found: Tensor = softmax_probability(wide, *saved) if is_one else softmax_weight(wide, saved[0]) * saved[1]
    return found


def row_term(result: Tensor, gradient: Tensor) -> Tensor:
    """sum(P * dP) over the keys. With O = P @ V and dP = dO @ V.mT, that is sum(O * dO) over the width."""
    return (result.float() * gradient.float()).sum(-1, keepdim=True)


def score_gradient(probabilities: Tensor, gradient: Tensor, term: Tensor) -> Tensor:
    return probabilities * (gradient.float() - term)
