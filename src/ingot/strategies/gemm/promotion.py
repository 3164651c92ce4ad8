"""Sums of which tensor cores keep too few bits, as of 8-bit floats. Each step along K is *promoted* to float32.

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


def promote(totals: list[Stage], within: Var, scales: list[Value], instruction: str) -> None:
    """Tensor cores take the loops inside `within`, and start afresh in each iteration of it. All nest in the last."""
    last = totals[-1]
    at = last.loops.index(within)
    summed = [loop for loop in last.loops[at + 1 :] if loop in last.reducing]
    partials = [factored(total, summed) for total in totals]
    for load in (value for value in walk(scales) if isinstance(value, Load)):
        if user := next((total for total in totals if total.uses(load)), None):  # a split of K may have taken it along
            _hold_scale(held := user.cache(load), user, within)
            nest(held, last, last.loops[at - 1])
    for total, partial in zip(totals, partials, strict=True):
        bind(total, dict.fromkeys(total.loops[at:], "unroll"))
        partial.unroll(at)
        partial.tensorize(at + 1, instruction)
    for stage in totals[:-1] + partials:
        nest(stage, last, within)


def _hold_scale(stage: Stage, user: Stage, within: Var) -> None:
    """A thread loads each of its scales once, before it waits for the tensor cores."""
    stage.schedule.transform_like(user, [stage])
    axes = ancestry(stage.history, stage.roots)
    for loop in stage.loops[stage.loops.index(within) :]:
        if axes[loop].isdisjoint(stage.bodies[0].leaves):
            stage.drop(stage.loops.index(loop))
        else:
            stage.unroll(stage.loops.index(loop))
