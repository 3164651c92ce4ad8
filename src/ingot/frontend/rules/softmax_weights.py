"""The two ops that mark a softmax as the inside of attention. The planner looks for what they lower to.

Their own definitions run only where a graph is interpreted.
"""

import math

import torch
from torch import Tensor

from ingot.frontend.scalars import Scalar
from ingot.frontend.site import Site, at, lowers
from ingot.ir import softmax
from ingot.ir.funcs import View


@torch.library.custom_op("ingot::softmax_weight", mutates_args=())
def softmax_weight(score: Tensor, top: Tensor) -> Tensor:
    """exp(score - top) in float32, where `top` is the largest score of each row. A row of -inf gets zeros."""
    return (score - top.where(top != -math.inf, 0)).exp().contiguous()


@torch.library.custom_op("ingot::softmax_probability", mutates_args=())
def softmax_probability(score: Tensor, offset: Tensor) -> Tensor:
    """exp(score - lse) in float32, where `offset` is each row's log-sum-exp times -log2(e), or any finite number
    for a row of -inf.
    """
    return (score * softmax.LOG2_E + offset).exp2().contiguous()


for _op in (softmax_weight, softmax_probability):
    _op.register_fake(lambda score, _: score.new_empty(score.shape))


@lowers("ingot.softmax_weight")
def _weight(site: Site, score: View, top: View) -> View:
    return site.map(lambda place: Scalar(softmax.softmax_weight(at(score, place).value, at(top, place).value)))


@lowers("ingot.softmax_probability")
def _probability(site: Site, score: View, offset: View) -> View:
    return site.map(lambda place: Scalar(softmax.softmax_probability(at(score, place).value, at(offset, place).value)))
