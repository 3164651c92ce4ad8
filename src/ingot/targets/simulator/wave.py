"""The threads that are simulated at once, and the stamps that say who made an access, and when.

A stamp packs, from high bits to low: the block, its epoch (how many barriers it has passed, plus one), a flag for an
asynchronous access, and the thread. No stamp is zero.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

MOST_THREADS = 1 << 10
ASYNCHRONOUS = MOST_THREADS  # such an access is unordered even with its own thread, until the next barrier
EPOCH = 2 * ASYNCHRONOUS
BLOCK = EPOCH << 22
MOST_BLOCKS = 2**63 // BLOCK


class Wave:
    """Some blocks of a launch. Their threads are numbered in one run, as *lanes*."""

    def __init__(self, blocks: Integers, threads: int) -> None:
        self.blocks, self.threads = blocks, threads
        self.lanes = np.arange(len(blocks) * threads).reshape(-1, threads)
        self.stamps = (blocks[:, None] * BLOCK + EPOCH + np.arange(threads)).ravel()

    def pass_barrier(self, lanes: Integers) -> None:
        self.stamps[lanes] += EPOCH


class Misbehaviour(Exception):
    """What one lane did wrong. Whoever runs the statement adds the rest."""

    def __init__(self, lane: Any, deed: str) -> None:
        super().__init__(deed)
        self.lane = int(lane)


def unordered(earlier: Integers, later: Integers) -> NDArray[np.bool_]:
    """Whether a card could make the two accesses in either order. Zero stands for no access."""
    differing = earlier ^ later
    result: NDArray[np.bool_] = (earlier != 0) & ((differing >= BLOCK) | ((differing != 0) & (differing < EPOCH)))
    return result


def author(stamp: int) -> str:
    who = f"block {stamp // BLOCK}, thread {stamp % MOST_THREADS}"
    return f"{who}, whose asynchronous move is still in flight" if stamp & ASYNCHRONOUS else who
