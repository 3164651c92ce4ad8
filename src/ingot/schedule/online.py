"""Lets sums use a maximum before it is complete, as FlashAttention does. This is the step `online`.

    top   = max over j of x[j]                  for each block of j:
    total = sum over j of exp(x[j] - top)           partial  = max of the block's x
                                                    previous = max of the earlier blocks' partials: an exclusive scan
                                                    running  = max(previous, partial)
                                                    decay    = exp(previous - running)
                                                    total    = total * decay + sum of exp(x[j] - running)

That is exact, since exp(x - a) * exp(a - b) is exp(x - b). It holds for any term that is *proportional* to the weight
exp(x - top): a product of it with anything that does not depend on `top`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ingot.index import Var
from ingot.ir.funcs import Func, Map, Scan
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.softmax import keeps_proportion, softmax_weight, weight_parts
from ingot.ir.values import Read, Value, apply, read
from ingot.schedule.factoring import factor_reduction
from ingot.schedule.transforms import Split

if TYPE_CHECKING:
    from ingot.schedule.stage import Stage


def go_online(top: Stage, blocks: Var) -> list[Stage]:
    """Returns the new stages, in the order of the picture above."""
    split = _split_into(top, blocks)
    whole = read(top.func, tuple(axis * 1 for axis in top.axes))
    scale, weighted = _weighted_stages(top, whole, split.loop)

    partial = factor_reduction(top, tuple(loop for loop in top.loops if loop in top.reducing and loop is not blocks))
    axes = partial.axes
    here = tuple(axis * 1 for axis in axes)
    assert top.combiner is not None

    def name(suffix: str) -> str:
        return top.schedule.fresh_name(f"{top.name}_{suffix}")

    scan = Scan(name=name("previous"), axes=axes, along=(blocks,), combiner=top.combiner, elements=top.bodies)
    previous = _beside(top, replace(scan, is_exclusive=True))
    before = read(previous.func, here)
    running = _beside(top, Map(name=name("running"), axes=axes, body=apply("max", before, read(partial.func, here))))
    factor = softmax_weight(before, read(running.func, here), scale)
    decay = _beside(top, Map(name=name("decay"), axes=axes, body=factor))

    in_block = (*here[:-1], split.forward([split.loop * 1])[0])
    for stage in weighted:
        stage.bodies = rewrite(stage.bodies, replace={whole: read(running.func, in_block)})
        if stage.combiner is not None:
            stage.decay = (read(decay.func, in_block),)
            stage.decays_along = blocks
    return [partial, previous, running, decay]


def _split_into(top: Stage, blocks: Var) -> Split:
    reduced = [axis for axis in top.roots if axis not in top.axes]
    splits = [each for each in top.history if isinstance(each, Split) and each.results[0] is blocks]
    if top.combiner is None or top.combiner.name != "max" or top.initial:
        _refuse(top, "it is no maximum", "Choose the maximum of a softmax")
    if not splits or reduced != [splits[0].loop]:
        _refuse(top, f"{blocks} is not the outer half of its one reduced axis", "Split that axis into blocks first")
    return splits[0]


def _beside(top: Stage, func: Func) -> Stage:
    """A new stage with the loops of `top`, which now only combines the blocks' maxima."""
    stage = top.schedule.insert(func, before=top)
    stage.take_loops_of(top)
    return stage


def _weighted_stages(top: Stage, whole: Value, along: Var) -> tuple[float, list[Stage]]:
    """The weights' scale, and the stages that run along the reduced axis and depend on the maximum."""
    proportional: set[Value] = set()
    scales: set[float] = set()
    stages: list[Stage] = []
    for stage in top.schedule.stages:
        if stage is top or along not in stage.roots:
            if unfinished := [each for each in top.schedule.producers(stage) if each in stages and not each.combiner]:
                _refuse(top, f"`{stage.name}` reads `{unfinished[0].name}` from outside its loops")
            continue
        dependent: set[Value] = set()
        for value in walk(stage.values):
            is_read = isinstance(value, Read) and top.schedule.stage_of(value.func) in (top, *stages)
            if is_read or not dependent.isdisjoint(value.children):
                dependent.add(value)
            if (parts := weight_parts(value)) and parts[:2] == (top.bodies[0], whole):
                proportional.add(value)
                scales.add(parts[2])
            elif keeps_proportion(value, proportional, dependent):
                proportional.add(value)
        if not dependent:
            continue
        is_sum = stage.combiner is not None and stage.combiner.name == "add" and along not in stage.axes
        is_operand = stage.combiner is None and stage.running is None and not stage.outputs
        is_per_row = set(top.axes) <= set(stage.axes) and not stage.initial and not stage.decay
        if not ((is_sum or is_operand) and is_per_row and proportional.issuperset(stage.bodies)) or len(scales) > 1:
            reason = f"`{stage.name}` needs the final maximum, since it is no sum or part of one that scales with it"
            _refuse(top, reason)
        stages.append(stage)
        if is_operand:
            proportional.add(read(stage.func, tuple(axis * 1 for axis in stage.axes)))
    if not scales:
        _refuse(top, "no sum of a softmax's weights follows it")
    return scales.pop(), stages


def _refuse(top: Stage, reason: str, advice: str = "Leave out the step") -> NoReturn:
    top.refuse("go online", reason, advice)
