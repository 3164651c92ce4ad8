"""Interleaves groups of threads. Each is a generator, which yields wherever it synchronises."""

from collections.abc import Callable, Iterator
from random import Random

Stall = tuple[str, ...]  # who waits for what
Group = Iterator[Stall | None]  # None says that the group has done something, for which another may be waiting


def interleave(groups: list[Group], random: Random) -> Group:
    """Stalls only when all the groups do. The odds are very uneven, so that some run far ahead of the others."""
    odds = {group: 8.0 ** random.randrange(3) for group in groups}
    stalls: dict[Group, Stall] = {}
    while odds:
        ready = [group for group in odds if group not in stalls]
        if not ready:
            yield tuple(line for group in odds for line in stalls[group])
            stalls.clear()
            continue
        (group,) = random.choices(ready, [odds[group] for group in ready])
        try:
            stall = next(group)
        except StopIteration:
            del odds[group]
            stall = None
        if stall:
            stalls[group] = stall
        else:
            stalls.clear()
            odds = odds if random.random() < 0.98 else {group: 8.0 ** random.randrange(3) for group in odds}
            yield None


def run_to_end(group: Group, in_flight: list[Callable[[], None]], random: Random) -> Stall:
    """Runs a group, and returns who is stuck for ever, if anyone.

    What is in flight completes in any order: at once, or some time later, or only when nothing else can happen.
    """
    haste = random.choice((0.0, 0.2, 1.0))

    def complete_one() -> None:
        in_flight.pop(random.randrange(len(in_flight)))()

    for stall in group:
        if stall and not in_flight:
            return stall
        if stall:
            complete_one()
        while in_flight and random.random() < haste:
            complete_one()
    while in_flight:
        complete_one()
    return ()
