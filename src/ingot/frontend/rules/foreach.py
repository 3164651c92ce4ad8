"""The `_foreach_` ops, which optimisers are written in: an ordinary op, applied along lists."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ingot.frontend.rules import activations, arithmetic, creation, reductions  # noqa: F401  (they fill RULES)
from ingot.frontend.site import RULES, NotLowered, Rule, Site, lowers
from ingot.ir.funcs import View

_SAME_NAME = """
    abs acos add addcdiv.Scalar addcdiv.ScalarList addcmul.Scalar addcmul.ScalarList asin atan clamp_max clamp_min clone
    copy cos cosh div erf erfc exp expm1 frac lerp log log10 log1p log2 maximum minimum mul neg reciprocal rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh zero
"""
_RULES = {op: RULES[op.partition(".")[0]] for op in _SAME_NAME.split()}
_RULES |= {op: RULES[f"{op}.default"] for op in ("ceil", "floor", "max", "round", "trunc")}
_RULES |= dict.fromkeys(("pow.Scalar", "pow.ScalarList"), RULES["pow.Tensor_Scalar"])
_RULES |= dict.fromkeys(("pow.List", "pow.ScalarAndTensor"), RULES["pow.Tensor_Tensor"])
_RULES["norm"] = lambda site, x, order=2, dtype=None: reductions.vector_norm(site, x, order)


def _along_lists(rule: Rule, site: Site, *args: Any, **kwargs: Any) -> list[View]:
    """An argument that is not a list goes to every application."""
    if len({layout.device for layout in site.results}) > 1:
        raise NotLowered
    results = []
    for n, layout in enumerate(site.results):
        own = Site(replace(site.origin, node=f"{site.origin.node}_{n}"), [layout], site.decomposed)
        results.append(rule(own, *(arg[n] if isinstance(arg, list) else arg for arg in args), **kwargs))
        site.funcs += own.funcs
    return results


for _op, _rule in _RULES.items():
    if hasattr(torch.ops.aten, f"_foreach_{_op.partition('.')[0]}"):  # older releases lack some
        lowers(f"_foreach_{_op}")(partial(_along_lists, _rule))
