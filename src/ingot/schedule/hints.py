"""The steps that change no loop and no value, and only advise the assembler or the caches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ingot.index import Var
from ingot.ir.funcs import Func
from ingot.ir.fusion import Output
from ingot.ir.memory import Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Load
from ingot.schedule.loop_nest import LoopNest
from ingot.schedule.steps import step

if TYPE_CHECKING:
    from ingot.schedule.schedule import Schedule
    from ingot.schedule.stage import Stage

MOST_RESIDENT = 16  # blocks on one SM, on every card


class HintedNest(LoopNest):
    """The part of a `Stage` that knows what it loads and stores."""

    def __init__(self, schedule: Schedule, func: Func) -> None:
        super().__init__(schedule, func)
        self.bodies = func.bodies
        self.outputs: list[Output] = []
        self.resident = 0  # how many blocks of its launch share an SM's registers, if that is settled
        self.prefetched: dict[str, tuple[Stage, Var]] = {}  # a buffer's name, and the loop that asks for it
        self.ahead: dict[str, tuple[int, int]] = {}  # a buffer's name, and the distance and pages of `read_ahead`
        self.streams = False

    @step
    def occupy(self, blocks: int) -> None:
        """Shares an SM's registers among so many blocks of this stage's launch.

        The assembler then spends them on issuing loads early. Left alone, it delays loads to save registers.
        """
        if self._on_cpu or not 0 < blocks <= MOST_RESIDENT:
            reason = f"that takes a GPU, and from 1 to {MOST_RESIDENT} blocks"
            self.refuse(f"occupy an SM with {blocks} blocks", reason, "Leave out the step")
        self.resident = blocks

    @step
    def prefetch(self, buffer: str, during: Stage, position: int) -> None:
        """While an earlier stage runs a serial loop, asks the L2 cache for what this stage will load from a buffer."""
        loop = during.loop_at(position, "prefetch during")
        action = f"prefetch {buffer!r} during loop {position} of `{during.name}`"
        if self._on_cpu or not self.plain_loads(buffer):
            reason = "that takes a GPU, and an input that it loads at addresses which are known beforehand"
            self.refuse(action, reason, "See `s.definition` for its loads")
        self.prefetched[buffer] = during, loop

    @step
    def read_ahead(self, buffer: str, distance: int, pages: int = 1) -> None:
        """On the CPU, has each vector that it loads from an input ask the cache for the one `distance` elements on.

        The hardware fetches ahead only within a page. So a dense walk is faster if its requests go to several `pages`
        in turn.
        """
        action = f"read ahead in {buffer!r}"
        if not self._on_cpu or not self.plain_loads(buffer):
            reason = "that takes the CPU, and an input that it loads at addresses which are known beforehand"
            self.refuse(action, reason, "See `s.definition` for its loads")
        if abs(distance) >= 2**40 or pages not in (1, 2, 4, 8, 16):
            reason = f"the distance is {distance} and there are {pages} pages"
            self.refuse(action, reason, "Give a distance below 2**40, and 1, 2, 4, 8 or 16 pages")
        self.ahead[buffer] = distance, pages

    @step
    def stream(self) -> None:
        """On the CPU, stores its outputs past the cache, wherever a vector is whole aligned cache lines.

        That saves reading the lines before they are overwritten.
        """
        if not self._on_cpu or not self.outputs:
            self.refuse("stream", "that takes the CPU, and a stage that is an output", "Leave out the step")
        self.streams = True

    def plain_loads(self, buffer: str) -> list[Load]:
        """Its loads from the input of that name, but for gathers."""
        loads = (value for value in walk(self.bodies) if isinstance(value, Load) and not value.loaded)
        return [load for load in loads if load.buffer.name == buffer and load.buffer.memory is Memory.GLOBAL]
