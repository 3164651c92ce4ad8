"""Lets a sum start from what is added to it afterwards, so that `a @ b + c @ d` needs one accumulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ingot.ir.contractions import unrounded
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Apply, Read, Temp, Value

if TYPE_CHECKING:
    from ingot.schedule.stage import Stage


def absorbable(stage: Stage, addition: Value) -> tuple[Value, Value] | None:
    """What `stage` could start from, and what `addition` then becomes. Nothing else may need the plain sum."""
    is_plain_sum = stage.combiner is not None and stage.combiner.name == "add" and not stage.initial + stage.decay
    if not is_plain_sum or stage.outputs or not isinstance(addition, Apply) or addition.op != "add":
        return None
    stages = stage.schedule.stages
    hidden: dict[Value, Value] = {addition: Temp("addition", addition.dtype)}
    others = [value for other in stages for value in rewrite(other.bodies + other.initial, replace=hidden)]
    foreign_axes = {axis for other in stages for axis in other.roots if axis not in stage.axes}
    for mine, start in (addition.operands, addition.operands[::-1]):
        rest = unrounded(mine)
        terms = rest.operands if isinstance(rest, Apply) and rest.op == "add" else (rest,)  # there may be a bias
        own = [term for term in terms if isinstance(term, Read) and term.func is stage.func]
        if len(own) != 1 or any(index is not axis * 1 for index, axis in zip(own[0].indices, stage.axes, strict=True)):
            continue
        elsewhere = walk([*others, start, *(term for term in terms if term is not own[0])])
        is_read_elsewhere = any(isinstance(value, Read) and value.func is stage.func for value in elsewhere)
        if start.leaves.isdisjoint(foreign_axes) and not is_read_elsewhere:
            return start, rest
    return None
