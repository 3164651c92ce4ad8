"""Complex tensors as pairs of reals, so that their ops are ordinary Funcs and fuse with those around them.

A rule here is called like any other. A complex operand is an `Encoded`, and the site has the type of a result's parts.
"""

from functools import cache
from typing import Any

from ingot.frontend import private
from ingot.frontend.complex_numbers import arithmetic, movement
from ingot.frontend.complex_numbers.encoded import RULES
from ingot.frontend.site import Rule

__all__ = ["arithmetic", "encoded_rule_for", "movement"]


@cache
def encoded_rule_for(target: Any) -> Rule | None:
    name = str(target).removeprefix("aten.") if private.is_operator(target) else ""
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])
