"""The step `inline`: a stage's definition takes the place of each read of it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ingot.ir.combiners import written_out
from ingot.ir.rewrite import masked, rewrite
from ingot.schedule.loop_nest import MOST_UNROLLED
from ingot.schedule.scatters import holder

if TYPE_CHECKING:
    from ingot.schedule.stage import Stage


def inline_stage(stage: Stage) -> None:
    schedule = stage.schedule
    reduced = [axis for axis in stage.roots if axis not in stage.axes]
    if stage.outputs:
        stage.refuse("be inlined", "it is an output", "Inline the stage that cache_write returns")
    if stage.running:
        stage.refuse("be inlined", "it is a scan", "Use compute_at")
    if stage.scatter or any(other.scatter and holder(other) is stage for other in schedule.stages):
        stage.refuse("be inlined", "a scatter updates its buffer", 'Use store_in("shared")')
    if math.prod(axis.extent.constant or math.inf for axis in reduced) > MOST_UNROLLED:
        reason = f"its reduction is not of a constant length of at most {MOST_UNROLLED}"
        stage.refuse("be inlined", reason, "Use compute_at")
    if any(taken.method not in ("inline", "cache_write") for taken in schedule.steps):
        stage.refuse("be inlined", "other steps may rest on its loops", "Take inline first")
    bodies = written_out(stage.combiner, stage.bodies, reduced) if stage.combiner else stage.bodies
    reads = [access for reader in schedule.stages for access in reader.reads if access.func is stage.func]
    for access in dict.fromkeys(reads):
        moved = {axis: index for axis, index in zip(stage.axes, access.indices, strict=True) if index is not axis * 1}
        schedule.substitute(access, masked(rewrite([bodies[access.part]], indices=moved)[0], access.mask))
    schedule.stages.remove(stage)
