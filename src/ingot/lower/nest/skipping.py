"""The step `skip`: leaves out the iterations of a loop in which a mask hides all the work.

    for block < 32:                                    for block from 0 to row_block + 1:
        x[i, j] = s[i, j] if j <= i else -inf    ->        ...
        top[i] = max(top[i], x[i, j])

A mask is a `Predicate` that the stages select by. It *hides* an iteration if, once it is taken for false, constants
show that the iteration changes nothing: each reduction gets its identity, and all else dies with the iteration. Then
each of its margins must reach zero somewhere in the tile. Where the greatest value of a margin is linear in the loop's
counter, that bounds the loop. Otherwise it is a test in each iteration.
"""

import math
from collections.abc import Mapping
from itertools import chain

from ingot.index import ALWAYS, ZERO, Expr, Predicate, Var, as_expr, ceildiv, maximum, minimum, nonnegative, stride_of
from ingot.ir.loops import LoopKind
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.softmax import weight_parts
from ingot.ir.values import FALSE, Apply, Const, Holds, Read, Value, const, index_value, truth
from ingot.lower.nest.accesses import Accesses
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.tree import Level, Nest, Phase, Skip, Work, levels_in, works_in
from ingot.lower.visit import extreme_over
from ingot.schedule import Stage


def find_skips(nest: Nest, accesses: Accesses) -> None:
    """Fills in the `skip` of each level that a stage asks it for."""
    for stage in nest.counters:
        for loop in stage.skipping:
            level = next((level for level in nest.path(stage) if level.loop is loop), None)
            if level is None or level.kind is not LoopKind.SERIAL:
                reason = "that takes a serial loop that is left as it was"
                stage.refuse(f"skip iterations of {loop}", reason, "Take skip last")
            level.skip = _skip(stage, level, nest, accesses)
            if _differs_in_cluster(level.skip, accesses.grid):
                reason = "the blocks of a cluster must keep in step, and would skip different ones"
                stage.refuse(f"skip iterations of {loop}", reason, "Leave out the step, or the cluster")


def _differs_in_cluster(skip: Skip, grid: Grid) -> bool:
    rank = Var("rank", as_expr(grid.cluster))
    block = {grid.block: Var("cluster", grid.block.extent) * grid.cluster + rank}
    parts = rewrite([index_value(skip.start), index_value(skip.stop), truth(skip.test)], indices=block)
    return grid.cluster > 1 and any(rank in part.leaves for part in parts)


def _skip(asking: Stage, level: Level, nest: Nest, accesses: Accesses) -> Skip:
    stages = [stage for stage in accesses.schedule.stages if Work(stage, Phase.COMPUTE) in works_in(level)]
    inner = {accesses.grid.thread, accesses.grid.producer, *(each.counter for each in levels_in(level))}
    greatest: dict[Value, list[set[Expr]]] = {}  # of each mask's margins, in each stage that has it
    hiding = [
        mask for mask in dict.fromkeys(chain(*map(_masks, stages))) if _hides(mask, stages, level, nest, accesses)
    ]
    for stage in stages:
        point = accesses.locate(stage, nest.counters[stage])
        for mask in (mask for mask in _masks(stage) if mask in hiding or mask.loaded):
            (placed,) = accesses.evaluate((mask,), point)
            margins = placed.predicate.margins if isinstance(placed, Holds) else ()
            accesses.margins.update(margins)  # so that a tile which the mask leaves whole runs without it
            bounds = (extreme_over(margin, inner, upper=True) for margin in margins)
            greatest.setdefault(mask, []).append({bound for bound in bounds if bound is not None})
    if not hiding:
        reason = "no mask on indices makes an iteration do nothing"
        asking.refuse(f"skip iterations of {level.loop}", reason, "Leave out the step, or choose an outer loop")
    return _bounds(level, nonnegative(margin for mask in hiding for margin in set.intersection(*greatest[mask])))


def _masks(stage: Stage) -> list[Value]:
    return [value for value in walk(stage.bodies) if isinstance(value, Holds)]


def _hides(mask: Value, stages: list[Stage], level: Level, nest: Nest, accesses: Accesses) -> bool:
    known: dict[Value, Value] = {mask: FALSE}
    for stage in stages:
        bodies = folded(stage.bodies, known)
        combiner = stage.combiner or stage.running
        adds_nothing = combiner is not None and bodies == combiner.identity
        is_carried = combiner is not None and level in nest.accumulating(stage)
        kept = accesses.storage.get(stage)
        path = nest.path(stage)
        dies = not stage.outputs and (kept is None or kept.level in path[path.index(level) :])
        if is_carried and not adds_nothing:
            return False
        if not (dies or (is_carried and stage.combiner)):
            return False
        is_constant = adds_nothing and not (is_carried or stage.initial) if combiner else True
        if is_constant and dies:
            here = tuple(axis * 1 for axis in stage.axes)
            readers = (access for reader in stages for access in reader.reads if access.func is stage.func)
            known |= {each: bodies[each.part] for each in readers if _is_known(each, here, bodies)}
    return True


def _is_known(access: Read, here: tuple[Expr, ...], bodies: tuple[Value, ...]) -> bool:
    """An element that is read in step was computed in this very iteration."""
    return access.indices == here and access.mask is ALWAYS and isinstance(bodies[access.part], Const)


def folded(bodies: tuple[Value, ...], known: Mapping[Value, Value]) -> tuple[Value, ...]:
    """Given some of their parts."""
    return rewrite(bodies, _zero_if_hidden, replace=known)


def _zero_if_hidden(_: Value, value: Value) -> Value:
    """A hidden element need not be read, so its weight of zero counts whatever it is multiplied by."""
    zero = const(0, value.dtype)
    if parts := weight_parts(value):
        return zero if parts[0] is const(-math.inf, value.dtype) else value
    match value:
        case Apply("mul", (Const(value=0), _) | (_, Const(value=0))) | Apply("div", (Const(value=0), _)):
            return zero
    return value


def _bounds(level: Level, needed: Predicate) -> Skip:
    counter = level.counter
    start, stop, tests = ZERO, counter.extent, []
    for margin in needed.margins:
        rest = margin.substitute({counter: ZERO})
        stride = stride_of(margin, counter)
        is_linear = stride is not None and stride.constant and extreme_over(rest, {counter}, upper=True) is rest
        if not is_linear or stride is None:
            tests.append(margin)
        elif int(stride) > 0:
            start = maximum(start, ceildiv(-rest, stride))
        else:
            stop = minimum(stop, rest // -stride + 1)
    return Skip(start, stop, nonnegative(tests), frozenset(needed.margins))
