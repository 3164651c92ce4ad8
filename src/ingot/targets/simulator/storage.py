"""Simulated memory. Each kind holds raw bits, and refuses the accesses that are wrong for it."""

import ctypes
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingot.ir.memory import Buffer
from ingot.targets.simulator.wave import ASYNCHRONOUS, BLOCK, EPOCH, Integers, Misbehaviour, Wave, author, unordered

Bits = NDArray[Any]


@dataclass
class Access:
    """Each of `lanes` touches the elements in its column of `elements`."""

    wave: Wave
    lanes: Integers
    elements: Integers
    asynchronous: bool = False

    @cached_property
    def stamps(self) -> Integers:
        return self.wave.stamps[self.lanes]

    @property
    def recorded(self) -> Integers:
        """The stamps that later accesses are held against."""
        return self.stamps | ASYNCHRONOUS if self.asynchronous else self.stamps


class Storage:
    """Memory that a kernel may only read."""

    def __init__(self, buffer: Buffer, size: int, bits: Bits, address: int | None = None) -> None:
        self.buffer, self.size, self.bits = buffer, size, bits
        self.address = buffer.alignment if address is None else address  # if unknown, the least aligned it may be

    def read(self, access: Access) -> Bits:
        return self.bits[self._locate(access, "reads")]

    def write(self, access: Access, bits: Bits) -> None:
        raise Misbehaviour(access.lanes[0], f"writes `{self.buffer}`, which the kernel declares as only read")

    def require_aligned(self, access: Access) -> None:
        width = len(access.elements) * self.buffer.dtype.size
        addresses = self.address + access.elements[:1] * self.buffer.dtype.size
        self._refuse(access, addresses % width != 0, "moves from or to", f"which is misaligned for {width} bytes")

    def _locate(self, access: Access, verb: str) -> Integers:
        """Where the elements are in `bits`."""
        outside = access.elements.view(np.uint64) >= self.size  # which takes in the negative ones
        self._refuse(access, outside, verb, f"which is out of bounds: the size is {self.size}")
        return self._positions(access)

    def _positions(self, access: Access) -> Integers:
        return access.elements

    def _refuse(self, access: Access, wrong: Any, verb: str, reason: str, others: Integers | None = None) -> None:
        if wrong.any():
            column, row = np.argwhere(wrong.T)[0]
            other = "" if others is None else f" by {author(int(others[row, column]))}"
            element = f"{self.buffer}[{access.elements[row, column]}]"
            raise Misbehaviour(access.lanes[column], f"{verb} {element}, {reason}{other}")


class Registers(Storage):
    """One copy per lane."""

    def __init__(self, buffer: Buffer, wave: Wave) -> None:
        super().__init__(buffer, int(buffer.size), _fresh(buffer, wave.lanes.size))
        self.written = np.zeros(len(self.bits), bool)

    def read(self, access: Access) -> Bits:
        at = self._locate(access, "reads")
        self._refuse(access, ~self.written[at], "reads", "which is unwritten")
        return self.bits[at]

    def write(self, access: Access, bits: Bits) -> None:
        at = self._locate(access, "writes")
        self.bits[at], self.written[at] = bits, True

    def _positions(self, access: Access) -> Integers:
        return access.elements * access.wave.lanes.size + access.lanes


class Contended(Storage):
    """Memory that several threads can write. Each element keeps the stamps of its last writer and of two readers.

    The readers are the one with the highest block and thread, and the one with the lowest, each from its block's latest
    epoch. A write that is unordered with any earlier read is unordered with one of these two.

    An asynchronous write is stored at once: any access that could tell the difference is a race.
    """

    _LOWEST_FIRST = (2**63 - BLOCK) | (EPOCH - 1)  # xor with this reverses the order of blocks and of threads

    def __init__(self, buffer: Buffer, size: int, bits: Bits, address: int | None = None) -> None:
        super().__init__(buffer, size, bits, address)
        self.writer = np.zeros(len(bits), np.int64)
        self.readers: dict[int, Integers] = {}

    def read(self, access: Access) -> Bits:
        at = self._locate(access, "reads")
        self._require_after(access, self.writer[at], "reads", "write")
        self.readers = self.readers or {flip: np.zeros(len(self.bits), np.int64) for flip in (0, self._LOWEST_FIRST)}
        for flip, greatest in self.readers.items():
            np.maximum.at(greatest, at.ravel(), np.tile(access.recorded ^ flip, len(at)))
        return self.bits[at]

    def write(self, access: Access, bits: Bits) -> None:
        at = self._locate(access, "writes")
        self._require_after(access, self.writer[at], "writes", "write")
        for flip, greatest in self.readers.items():
            kept = greatest[at]
            self._require_after(access, np.where(kept == 0, 0, kept ^ flip), "writes", "read")
        self.bits[at], self.writer[at] = bits, access.recorded
        winners = self.writer[at]  # of two lanes that wrote one element just now, one has lost
        self._refuse(access, winners != access.recorded, "writes", "in a race with a write", winners)

    def _require_after(self, access: Access, earlier: Integers, verb: str, kind: str) -> None:
        self._refuse(access, unordered(earlier, access.stamps), verb, f"in a race with a {kind}", earlier)


class Shared(Contended):
    """One copy per block."""

    def __init__(self, buffer: Buffer, wave: Wave) -> None:
        super().__init__(buffer, int(buffer.size), _fresh(buffer, len(wave.blocks)))

    def read(self, access: Access) -> Bits:
        bits = super().read(access)
        self._refuse(access, self.writer[self._positions(access)] == 0, "reads", "which is unwritten")
        return bits

    def _positions(self, access: Access) -> Integers:
        return access.elements + access.lanes // access.wave.threads * self.size


def global_memory(buffer: Buffer, size: int, address: int, writable: bool) -> Storage:
    memory: Any = (ctypes.c_char * (size * buffer.dtype.size)).from_address(address) if size else b""
    bits = np.frombuffer(memory, f"uint{buffer.dtype.bits}")
    return (Contended if writable else Storage)(buffer, size, bits, address)


def _fresh(buffer: Buffer, copies: int) -> Bits:
    return np.empty(int(buffer.size) * copies, f"uint{buffer.dtype.bits}")
