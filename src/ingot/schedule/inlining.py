"""Finds how deeply stages can share loops.

Stages are lined up by phase, where a new phase starts once a reduction or an exchange through memory must be complete.
Each then shares with the next as many loops as every value that crosses between them allows. For a softmax:

    for row:                       # shared by all three
        for column: top = ...      # phase 0
        for column: total = ...    # phase 1
        for column: out = ...      # phase 2
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from ingot.index import Var
from ingot.ir.memory import Memory
from ingot.ir.values import Read
from ingot.schedule.launches import launch_numbers
from ingot.schedule.transforms import ancestry

if TYPE_CHECKING:
    from ingot.schedule.schedule import Schedule
    from ingot.schedule.stage import Stage


def deepest_nesting(schedule: Schedule, stages: list[Stage]) -> Iterator[tuple[Stage, Stage, int]]:
    """Triples of a stage, its parent, and how many of the parent's loops they share."""
    launch = launch_numbers(schedule)
    phase = _phases(schedule)
    for number in sorted({launch[stage] for stage in stages}):
        line = [stage for stage in stages if launch[stage] == number]
        line.sort(key=lambda stage: (phase[stage], len(stage.loops)))
        place = {stage: at for at, stage in enumerate(line)}
        depths = [_common_loops(stage, parent) for stage, parent in pairwise(line)]
        for reader in line:
            for producer, limit in _limits(schedule, reader, line):
                between = range(place.get(producer, len(line)), place[reader])
                if between and min(depths[at] for at in between) > limit:
                    # Cut where the phase changes, so that the stages of one phase stay together.
                    cut = next((at for at in between if phase[line[at]] != phase[line[at + 1]]), between[0])
                    depths[cut] = limit
        yield from ((line[at], line[at + 1], depth) for at, depth in enumerate(depths) if depth)


def _phases(schedule: Schedule) -> dict[Stage, int]:
    phase: dict[Stage, int] = {}
    for stage in schedule.stages:
        earliest = [0]
        for producer in schedule.producers(stage):
            earliest.append(phase[producer] + (producer.loops != stage.loops or _must_finish(producer)))
        earliest += [phase[loader] + (loader.loops != stage.loops) for loader in phase if stage.overwrites(loader)]
        phase[stage] = max(earliest)
    return phase


def _limits(schedule: Schedule, reader: Stage, line: list[Stage]) -> Iterator[tuple[Stage, int]]:
    """The stages that a reader waits for, and how many loops it may share with each."""
    for access in reader.reads:
        producer = schedule.stage_of(access.func)
        yield producer, _shareable_loops(producer, access)
        if producer not in line and producer.attach_point is None:  # it runs outside all their loops
            sources = schedule.ancestors(producer)
            yield from ((stage, 0) for stage in line if stage in sources)


def _must_finish(stage: Stage) -> bool:
    return stage.combiner is not None or stage.memory is not Memory.REGISTERS


def _common_loops(a: Stage, b: Stage) -> int:
    depth = 0
    for mine, theirs in zip(a.loops, b.loops, strict=False):
        if mine is not theirs or a.bindings.get(mine) != b.bindings.get(theirs):
            break
        depth += 1
    return depth


def _shareable_loops(producer: Stage, access: Read) -> int:
    """How many of the producer's loops have yielded, by the end of an iteration, what that iteration reads."""
    in_step: set[Var] = {axis for axis, index in zip(producer.axes, access.indices, strict=True) if index is axis * 1}
    roots = ancestry(producer.history, producer.axes)
    for depth, loop in enumerate(producer.loops):
        in_memory = producer.memory is Memory.SHARED and loop in producer.bindings
        if not producer.is_parallel(loop) and (in_memory or loop not in roots or not roots[loop] <= in_step):
            return depth
    return len(producer.loops)
