"""How long memory is held, and how much that comes to."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate


@dataclass
class Lifetime:
    """From one position to another, inclusive: among a graph's nodes, or among a plan's tasks or steps."""

    first: int
    last: int
    bytes: int


def bytes_alive(lifetimes: Iterable[Lifetime]) -> list[int]:
    """At each position."""
    changes = [0]
    for each in lifetimes:
        changes += [0] * (each.last + 2 - len(changes))
        changes[each.first] += each.bytes
        changes[each.last + 1] -= each.bytes
    return list(accumulate(changes))
