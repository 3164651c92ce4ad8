"""Which launch computes each stage: the earliest that can.

A stage in global memory is complete only when its launch has ended, and any other lasts only until then. So in a sum
whose partial results are in global memory, they and all that they read are launch 0, and the total is launch 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from ingot.ir.memory import Memory

if TYPE_CHECKING:
    from ingot.schedule.schedule import Schedule
    from ingot.schedule.stage import Stage

    Gap = tuple[Stage, Stage, int]  # the second comes at least so many launches after the first


def launch_numbers(schedule: Schedule) -> dict[Stage, int]:
    stages = schedule.stages
    reads = [(producer, reader) for reader in stages for producer in schedule.producers(reader)]
    gaps = [(producer, reader, int(producer.memory is Memory.GLOBAL)) for producer, reader in reads]
    gaps += [(reader, producer, 0) for producer, reader in reads if producer.memory is not Memory.GLOBAL]
    gaps += [(loader, writer, 0) for writer in stages for loader in stages if writer.overwrites(loader)]
    # A stage that nothing reads waits for the launch of its parent.
    was_read = {producer for producer, _ in reads}
    gaps += [(stage.attach_point.stage, stage, 0) for stage in stages if stage.attach_point and stage not in was_read]
    launch = _earliest(stages, gaps)
    if launch is None:
        _refuse(stages, reads, gaps)
    return launch


def earlier(stage: Stage) -> list[Stage]:
    """If a stage waits for a launch, the stages in global memory that wait for none."""
    schedule = stage.schedule
    stored = {each for each in schedule.stages if each.memory is Memory.GLOBAL}
    if not stored or stored.isdisjoint(schedule.ancestors(stage)):
        return []
    return [each for each in stored if stored.isdisjoint(schedule.ancestors(each))]


def _refuse(stages: list[Stage], reads: list[tuple[Stage, Stage]], gaps: list[Gap]) -> NoReturn:
    """Without the demand to last, there is an order. It shows which stage would have to outlive its launch."""
    launch = (
        _earliest(stages, [(first, second, gap) for first, second, gap in gaps if (second, first) not in reads]) or {}
    )
    lasting = [
        (producer, reader)
        for producer, reader in reads
        if producer.memory is not Memory.GLOBAL and launch.get(producer) != launch.get(reader)
    ]
    producer, reader = (lasting or reads)[-1]
    advice = f'Use {producer.name}.store_in("global")'
    producer.refuse(f"stay in {producer.memory.value}", f"`{reader.name}` reads it in another launch", advice)


def _earliest(stages: list[Stage], gaps: list[Gap]) -> dict[Stage, int] | None:
    """The least numbers that leave every gap, if there are any."""
    number = dict.fromkeys(stages, 0)
    while late := [(first, second, gap) for first, second, gap in gaps if number[second] < number[first] + gap]:
        for first, second, gap in late:
            number[second] = max(number[second], number[first] + gap)
        if max(number.values()) >= len(stages):
            return None
    return number
