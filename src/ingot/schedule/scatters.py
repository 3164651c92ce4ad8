"""A scatter within rows has no buffer of its own. It updates its base's, where its readers then find it.

    base[row, place]  = ...
    base[row, place of update[row, k]] += update[row, k]         the scatter
    result[row, place] = base[row, place]

Its destination counts as a read of the base, so the rules for reads decide where each stage may run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ingot.ir.funcs import Scattered
from ingot.ir.rewrite import index_from
from ingot.ir.values import Value, read

if TYPE_CHECKING:
    from ingot.schedule.stage import Stage


def destination(stage: Stage) -> tuple[Value, ...]:
    """The element that an update goes to, or nothing if the stage is no such scatter."""
    func = stage.func
    if not isinstance(func, Scattered):
        return ()
    place = index_from(stage.bodies[1], func.along.extent)
    return (read(func.base, tuple(place if axis is func.along else axis * 1 for axis in func.axes)),)


def holder(stage: Stage) -> Stage:
    """The stage whose buffer holds the results of this one."""
    return holder(stage.schedule.stage_of(stage.func.base)) if isinstance(stage.func, Scattered) else stage
