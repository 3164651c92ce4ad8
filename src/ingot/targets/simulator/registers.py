"""Simulated registers: a row for each element, and a column for each lane."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ingot.ir.memory import Buffer
from ingot.targets.simulator.storage import Bits, SimulatedMemory, fresh
from ingot.targets.simulator.wave import Integers, MemoryAccess, Misbehaviour, Wave

# Who has an element. A positive number is the group of the last wgmma that used it.
ORDINARY = 0
OFFERED = -1
_LENT = "which a product may still be using: no WgmmaWait has handed it back"


class Registers(SimulatedMemory):
    """Besides any access, it takes those to whole rows of a run of lanes, which are much faster."""

    def __init__(self, buffer: Buffer, wave: Wave) -> None:
        super().__init__(buffer, int(buffer.size), fresh(buffer, wave.lanes.size))
        self.lanes = wave.lanes.ravel()
        self.rows = self.bits.reshape(self.size, len(self.lanes))
        self.written = np.zeros(self.rows.shape, bool)
        self.holder: Any = None  # until a product may want them

    def read(self, access: MemoryAccess) -> Bits:
        at = self._locate(access, "reads")
        self._refuse(access, ~self.written.ravel()[at], "reads", "which is unwritten")
        if self.holder is not None:
            self._refuse(access, self.holder.ravel()[at] > 0, "reads", _LENT)
        return self.bits[at]

    def write(self, access: MemoryAccess, bits: Bits) -> None:
        at = self._locate(access, "writes")
        if self.holder is not None:
            self._refuse(access, self.holder.ravel()[at] > 0, "writes", _LENT)
            self.holder.ravel()[at] = ORDINARY
        self.bits[at] = bits
        self.written.ravel()[at] = True

    def read_rows(self, lanes: slice, start: int, count: int) -> Bits:
        """A view, which a later write changes."""
        at = self._rows(lanes, start, count, "reads")
        self._refuse_rows(at, ~self.written[at], "reads", "which is unwritten")
        if self.holder is not None:
            self._refuse_rows(at, self.holder[at] > 0, "reads", _LENT)
        return self.rows[at]

    def write_rows(self, lanes: slice, start: int, bits: Bits) -> None:
        at = self._rows(lanes, start, len(bits), "writes")
        if self.holder is not None:
            self._refuse_rows(at, self.holder[at] > 0, "writes", _LENT)
            self.holder[at] = ORDINARY
        self.rows[at] = bits
        self.written[at] = True

    def offer(self, lanes: slice) -> None:
        """Lets products have what ordinary code has written so far."""
        if self.holder is None:
            self.holder = np.zeros(self.rows.shape, np.int32)
        holder = self.holder[:, lanes]
        holder[holder == ORDINARY] = OFFERED

    def accumulate(
        self, lanes: slice, start: int, terms: Any, add: Callable[[Bits, Any], Bits], group: int, overwrites: bool
    ) -> None:
        at = self._rows(lanes, start, len(terms), "adds to")
        if overwrites:
            self.rows[at] = 0
            self.written[at] = True
        self._hand_over(at, group, "adds to")
        self.rows[at] = add(self.rows[at], terms)

    def lend(self, lanes: slice, start: int, count: int, group: int) -> Bits:
        at = self._rows(lanes, start, count, "multiplies")
        self._hand_over(at, group, "multiplies")
        return self.rows[at]

    def _hand_over(self, at: tuple[slice, slice], group: int, verb: str) -> None:
        self._refuse_rows(at, ~self.written[at], verb, "which is unwritten")
        unoffered = self.written[at] if self.holder is None else self.holder[at] == ORDINARY
        self._refuse_rows(at, unoffered, verb, "with no WgmmaFence since ordinary code had it")
        self.holder[at] = group

    def take_back(self, lanes: slice, finished: int) -> None:
        if self.holder is not None:
            holder = self.holder[:, lanes]
            holder[(holder > 0) & (holder <= finished)] = ORDINARY

    def _positions(self, access: MemoryAccess) -> Integers:
        return access.elements * len(self.lanes) + access.lanes

    def _rows(self, lanes: slice, start: int, count: int, verb: str) -> tuple[slice, slice]:
        if not 0 <= start <= self.size - count:
            element = f"{self.buffer}[{start if start < 0 else max(start, self.size)}]"
            raise Misbehaviour(lanes.start, f"{verb} {element}, which is out of bounds: the size is {self.size}")
        return slice(start, start + count), lanes

    def _refuse_rows(self, at: tuple[slice, slice], wrong: Any, verb: str, reason: str) -> None:
        if np.count_nonzero(wrong):
            column, row = np.argwhere(wrong.T)[0]
            raise Misbehaviour(at[1].start + column, f"{verb} {self.buffer}[{at[0].start + row}], {reason}")
