"""Steps that several strategies take. These name loops, where a user counts positions.

block, thread, lane = split(stage, merged(stage, axes), 256, 4)         merge(0, 1);  split(0, 4);  split(0, 256)
"""

from collections.abc import Collection, Iterable, Sequence

from ingot.index import Var
from ingot.ir.fusion import domain
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Value
from ingot.schedule import Schedule, Stage
from ingot.strategies.problem import Problem, most


def arrange(stage: Stage, loops: Sequence[Var]) -> None:
    """Puts these loops into this order."""
    positions = [stage.loops.index(loop) for loop in loops]
    if positions != sorted(positions):
        stage.reorder(positions)


def merged(stage: Stage, loops: Sequence[Var]) -> Var:
    """Makes one loop of these, in this order, and returns it."""
    if len(loops) == 1:
        return loops[0]
    first = min(map(stage.loops.index, loops))
    others = [loop for loop in stage.loops[first:] if loop not in loops]
    arrange(stage, [*loops, *others])
    stage.merge(first, first + len(loops) - 1)
    return stage.loops[first]


def along(stage: Stage, problem: Problem, axes: Sequence[Var], lanes: int) -> Var:
    """One loop over a row's axes, which starts early if its vectors would otherwise be misaligned."""
    if lanes <= problem.lanes(axes):
        return merged(stage, axes)
    at = stage.loops.index(axes[0])
    access = next(access for access in problem.accesses if axes[0] in access.address.leaves)
    stage.align(at, access.buffer.name, lanes)
    return stage.loops[at]


def reversed_loop(stage: Stage, loop: Var) -> Var:
    at = stage.loops.index(loop)
    stage.reverse(at)
    return stage.loops[at]


def sorted_loop(stage: Stage, loop: Var) -> Var:
    at = stage.loops.index(loop)
    stage.sort(at)
    return stage.loops[at]


def zigzagged(stage: Stage, loop: Var, run: int) -> Var:
    at = stage.loops.index(loop)
    stage.zigzag(at, run)
    return stage.loops[at]


def split(stage: Stage, loop: Var, *factors: int) -> list[Var]:
    """Splits a loop into what is left over, and then one loop for each factor, outermost first."""
    at = stage.loops.index(loop)
    for factor in reversed(factors):
        stage.split(at, factor)
    return stage.loops[at : at + len(factors) + 1]


def split_by_groups(stage: Stage, loop: Var, rows: int) -> list[Var]:
    at = stage.loops.index(loop)
    stage.split_groups(at, rows)
    return stage.loops[at : at + 2]


def fixed(stage: Stage, loop: Var) -> Var:
    """The loop with a constant extent."""
    at = stage.loops.index(loop)
    if loop.extent.constant is None:
        stage.bound(at, most(loop.extent))
    return stage.loops[at]


def bind(stage: Stage, bindings: dict[Var, str]) -> None:
    """Puts the loops in this order, and gives each its hardware axis, "unroll", "vector" or "serial"."""
    arrange(stage, list(bindings))
    for loop, binding in bindings.items():
        at = stage.loops.index(loop)
        if binding == "unroll":
            stage.unroll(at)
        elif binding == "vector":
            stage.vectorize(at)
        elif binding != "serial":
            stage.parallelize(at, binding)


def factored(stage: Stage, loops: Iterable[Var]) -> Stage:
    """A new stage that reduces over just these loops."""
    return stage.rfactor([stage.loops.index(loop) for loop in loops])


def factored_but(stage: Stage, kept: Collection[Var]) -> Stage:
    """A new stage that has a partial result for each iteration of the `kept` loops."""
    return factored(stage, [loop for loop in stage.loops if loop in stage.reducing and loop not in kept])


def nest(stage: Stage, parent: Stage, loop: Var) -> None:
    stage.compute_with(parent, parent.loops.index(loop))


def user_of(value: Value, stages: Iterable[Stage]) -> Stage:
    """The first, which is the one to cache it."""
    return next(stage for stage in stages if stage.uses(value))


def without(stages: Iterable[Stage], others: Collection[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage not in others]


def stages_without_rows(s: Schedule, problem: Problem) -> list[Stage]:
    """Those that only go on with the results of the reductions across rows."""
    return [stage for stage in s.stages if set(problem.rows).isdisjoint(stage.roots)]


def hold_elements(s: Schedule, problem: Problem) -> list[Stage]:
    """Gives a stage to each value that is loaded for a scan. Returns those that wait for no other scan."""
    held = []
    for scan in problem.scans:
        for element in scan.elements:
            if any(isinstance(value, Load) for value in walk([s.resolve(element)])):
                held.append(s.stage_of(scan).cache(element))
    return [stage for stage in held if not any(other.running for other in s.ancestors(stage))]


def whole_stages(s: Schedule, problem: Problem) -> list[Stage]:
    """The fusion's own stages that span all its axes."""
    return [s.stage_of(func) for func in s.fusion.funcs if len(domain(func)) == len(problem.axes)]


def finish_in_second_launch(
    s: Schedule, reductions: Sequence[Stage], kept: Sequence[Var]
) -> tuple[list[Stage], list[Stage]]:
    """Has each reduction leave a partial result in global memory for every iteration of the `kept` loops.

    Returns the stages of the first launch, partial results first, and those of the second, reductions first.
    """
    partials = []
    for stage in reductions:
        partials.append(factored_but(stage, kept))
        partials[-1].store_in("global")
    whole = max(len(partial.roots) for partial in partials)
    needed = set().union(*map(s.ancestors, partials))

    def is_early(stage: Stage) -> bool:
        sources = s.ancestors(stage)
        return sources.isdisjoint(reductions) and (stage in needed or len(stage.roots) == whole or bool(sources))

    others = without(s.stages, [*partials, *reductions])
    early = list(filter(is_early, others))
    return partials + early, [*reductions, *without(others, early)]
