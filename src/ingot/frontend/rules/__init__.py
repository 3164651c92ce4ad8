"""The lowering rules, by family. Importing a family registers its rules."""

from functools import cache
from typing import Any

from ingot.frontend import private
from ingot.frontend.rules import (
    activations,
    arithmetic,
    creation,
    embeddings,
    foreach,
    gathers,
    interpolation,
    movement,
    reductions,
    resampling,
    scans,
    scatters,
    searches,
    softmax_weights,
    views,
    windows,
)
from ingot.frontend.site import RULES, Rule

__all__ = [
    "activations",
    "arithmetic",
    "creation",
    "embeddings",
    "foreach",
    "gathers",
    "interpolation",
    "movement",
    "reductions",
    "resampling",
    "rule_for",
    "scans",
    "scatters",
    "searches",
    "softmax_weights",
    "views",
    "windows",
]


@cache
def rule_for(target: Any) -> Rule | None:
    if not private.is_operator(target) or target.namespace not in ("aten", "prims", "ingot"):
        return None
    overload = str(target).removeprefix("aten.")
    return RULES.get(overload) or RULES.get(overload.rpartition(".")[0])
