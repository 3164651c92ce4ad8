"""Sums of 8-bit floats. Tensor cores keep too few bits of them, so each step along K is *promoted* to float32.

    for step:
        load the block scales, if there are any
        for each 64 rows:
            partial = the step's products            wgmma, into registers that all the rows use in turn
            total += partial * scales                while the other warp group's wgmma runs
"""

from ingot.index import Var
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Value
from ingot.schedule import Stage
from ingot.schedule.transforms import ancestry
from ingot.strategies.common import bind, factored, nest


def promote(totals: list[Stage], summed: list[Var], inner: list[Var], scales: list[Value]) -> list[Stage]:
    """Returns new stages that sum over just these loops, for tensor cores. They share all but the `inner` loops."""
    partials = [factored(total, summed) for total in totals]
    held = []
    for load in dict.fromkeys(value for value in walk(scales) if isinstance(value, Load)):
        if user := next((total for total in totals if total.uses(load)), None):  # a split of K may have taken it along
            held.append(user.cache(load))
            _hold_scale(held[-1], user, inner)
    last = totals[-1]
    rows = last.loops[last.loops.index(inner[0]) - 1]
    for stage in totals + partials:
        bind(stage, dict.fromkeys([rows, *inner] if stage in totals else [rows], "unroll"))
    for stage in totals[:-1] + partials:
        nest(stage, last, rows)
    for stage in held:
        nest(stage, last, last.loops[last.loops.index(rows) - 1])
    return partials


def _hold_scale(stage: Stage, user: Stage, inner: list[Var]) -> None:
    """A thread loads each of its scales once in a step, before it waits for the tensor cores."""
    stage.schedule.transform_like(user, [stage])
    axes = ancestry(stage.history, stage.roots)
    for loop in stage.loops[stage.loops.index(inner[0]) - 1 :]:
        if axes[loop].isdisjoint(stage.bodies[0].leaves):
            stage.drop(stage.loops.index(loop))
        else:
            stage.unroll(stage.loops.index(loop))
