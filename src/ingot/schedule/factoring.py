"""Takes a reduction or a scan apart, so that threads can share it. This is the step `rfactor`.

A reduction:

    partial[chunk]    = combine over k of x[chunk, k]
    result            = combine over chunk of partial[chunk]

A scan:

    totals[chunk]     = combine over k of x[chunk, k]                   a reduction
    offsets[chunk]    = combine of the totals before `chunk`            an exclusive scan
    result[chunk, k]  = offsets[chunk], and then x[chunk, 0] to x[chunk, k]

The last can be taken apart again, so that blocks share a row and their threads share each block's chunk.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ingot.index import ALWAYS, ZERO, Var
from ingot.ir.combiners import Combiner
from ingot.ir.contractions import split_scale
from ingot.ir.funcs import Reduce, Scan
from ingot.ir.rewrite import masked, substitute, walk
from ingot.ir.values import Load, Read, apply, read
from ingot.schedule.transforms import ancestry, unwind

if TYPE_CHECKING:
    from ingot.schedule.stage import Stage


def factor_reduction(stage: Stage, inner: tuple[Var, ...]) -> Stage:
    """Leaves the stage only its other reduction loops. Returns the stage of the partial results."""
    if stage.combiner is None or stage.attach_point or stage.schedule.attached_to(stage):
        stage.refuse("rfactor", "it is no reduction, or already shares loops", "Take rfactor before compute_at")
    if stage.decay:
        stage.refuse("rfactor", "it follows a running maximum", "Leave out one of the steps")
    kept = tuple(loop for loop in stage.loops if loop in stage.reducing and loop not in inner)
    partial = _reduce_first(stage, "partial", stage.axes + kept, inner, stage.combiner)
    stage.copy_from(partial, [loop for loop in stage.loops if loop not in inner])
    _scale_partial_results(stage, partial, inner)
    return partial


def _scale_partial_results(stage: Stage, partial: Stage, inner: tuple[Var, ...]) -> None:
    """The sum of `x[k] * s` is `s` times the sum of `x[k]`, so a block scale that the inner loops share leaves them."""
    assert stage.combiner is not None
    product, scale = split_scale(stage.combiner, partial.bodies[0])
    if scale is None:
        return
    plain = ancestry(partial.history, stage.axes)
    cuts = [transform for transform in partial.history if transform.sources[0] not in plain]
    values = unwind(cuts, {loop: loop * 1 for loop in (*partial.axes, *partial.loops)})
    in_loops = {root: values[root] for root in partial.roots if root not in partial.axes}
    if not substitute(scale, in_loops).leaves.isdisjoint(inner):
        return
    exists = ALWAYS  # a ragged split may leave a partial result with no terms, and so with no scale
    for transform in cuts:
        exists &= transform.guard(values).substitute(dict.fromkeys(inner, ZERO))
    for part in (value for value in walk([scale]) if isinstance(value, Load)):
        stage.schedule.rename(part, masked(substitute(part, in_loops), exists))
    partial.bodies = (product,)
    stage.bodies = (apply("mul", stage.bodies[0], masked(substitute(scale, in_loops), exists)),)


def factor_scan(stage: Stage, inner: tuple[Var, ...]) -> Stage:
    """Leaves only the `inner` loops to the stage's own scan. Returns the stage of the totals."""
    scan = stage.func
    schedule = stage.schedule
    order = stage.required_order()
    assert isinstance(scan, Scan)
    outer = tuple(order[: -len(inner)])
    if not outer or set(inner) != set(order[len(outer) :]):
        reason = "they must be the last of its ordered loops, and not all of them"
        stage.refuse(f"rfactor loops {[stage.loops.index(loop) for loop in inner]}", reason, "Split the scanned axis")
    if scan.is_exclusive or stage.attach_point or schedule.attached_to(stage):
        reason = "it scans the totals of a factored scan, or already shares loops"
        stage.refuse("rfactor", reason, "Take rfactor in the scan itself, and before compute_at")
    # If it has been factored before, each of its runs is a row of its own, with an offset to start from.
    earlier = next((start.func for start in stage.initial if isinstance(start, Read)), None)
    axes = (earlier.axes if earlier else tuple(axis for axis in stage.axes if axis not in scan.along)) + outer
    totals = _reduce_first(stage, "totals", axes, inner, scan.combiner)

    name = schedule.fresh_name(f"{stage.name}_offsets")
    func = Scan(name=name, axes=axes, along=outer, combiner=scan.combiner, elements=stage.bodies, is_exclusive=True)
    offsets = schedule.insert(func, before=stage)
    offsets.take_loops_of(stage)
    offsets.copy_from(totals, [loop for loop in stage.loops if loop not in inner])

    offsets.initial = stage.initial
    stage.initial = tuple(read(func, axes, part) for part in range(len(stage.bodies)))
    stage.ordered = set(inner)
    return totals


def _reduce_first(
    stage: Stage, suffix: str, axes: tuple[Var, ...], inner: tuple[Var, ...], combiner: Combiner
) -> Stage:
    """A new stage with all the loops and the elements of `stage`, which reduces over the `inner` loops alone."""
    name = stage.schedule.fresh_name(f"{stage.name}_{suffix}")
    func = Reduce(name=name, axes=axes, reduced=inner, combiner=combiner, elements=stage.bodies)
    first = stage.schedule.insert(func, before=stage)
    first.take_loops_of(stage)
    first.roots = stage.roots
    first.reducing = set(inner)
    return first
