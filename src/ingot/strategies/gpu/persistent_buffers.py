"""What stays on the chip while a kernel goes over a row several times.

In a softmax, that is the input, which the sum needs after the maximum, and each `exp`, which the result needs last.
"""

from ingot.ir.rewrite import walk
from ingot.ir.values import Value
from ingot.machines import REGISTER_BYTES
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import user_of
from ingot.strategies.problem import Problem


def hold(s: Schedule, problem: Problem) -> list[Stage]:
    """Gives each such value a stage."""
    held = []
    for value in _held(problem):
        whole = [stage for stage in s.stages if len(stage.roots) == len(problem.axes)]
        held.append(user_of(value, whole).cache(value))
    return held


def held_bytes(problem: Problem) -> int:
    """For each element of a row. What is loaded can stay packed, and what is computed takes a whole register."""
    return sum(
        max(REGISTER_BYTES, value.dtype.size) if value.children else value.dtype.size for value in _held(problem)
    )


def _held(problem: Problem) -> list[Value]:
    """The values that later passes need again, and loads that can be issued ahead of them. Users come first."""
    first, *later = (set(walk(body for func in funcs for body in func.bodies)) for funcs in problem.passes)
    only_later = set().union(*later) - first
    loads = [access.value for access in problem.heavy if access.value and not access.value.loaded]
    early = [load for load in loads if load in only_later and load.leaves.issuperset(problem.axes)]
    wanted = {*early, *problem.carried}
    return [value for value in reversed(problem.fusion.values) if value in wanted]
