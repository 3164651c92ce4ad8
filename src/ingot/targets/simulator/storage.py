"""Simulated memory. Each kind holds raw bits, and refuses the accesses that are wrong for it."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingot.ir.dtypes import from_bits
from ingot.ir.memory import Buffer
from ingot.ir.ops import OPS
from ingot.targets.simulator.wave import BLOCK, EPOCH, Agent, Integers, MemoryAccess, Misbehaviour, Wave, author

Bits = NDArray[Any]
Stamps = dict[tuple[int, int], Integers]  # of each element, by flip and party


class SimulatedMemory:
    """Memory that a kernel may only read."""

    def __init__(self, buffer: Buffer, size: int, bits: Bits, address: int | None = None) -> None:
        self.buffer = buffer
        self.size = size
        self.bits = bits
        self.address = buffer.alignment if address is None else address  # if unknown, the least aligned it may be

    def read(self, access: MemoryAccess) -> Bits:
        return self.bits[self._locate(access, "reads")]

    def write(self, access: MemoryAccess, bits: Bits) -> None:
        raise Misbehaviour(access.lanes[0], f"writes `{self.buffer}`, which the kernel declares as only read")

    def store(self, access: MemoryAccess, bits: Bits, scatter: str | None) -> None:
        """A write, or with `scatter` one that may collide with others of its kind."""
        self.write(access, bits)

    def require_aligned(self, access: MemoryAccess) -> None:
        width = len(access.elements) * self.buffer.dtype.size
        addresses = self.address + access.elements[:1] * self.buffer.dtype.size
        self._refuse(access, addresses % width != 0, "moves from or to", f"which is misaligned for {width} bytes")

    def _locate(self, access: MemoryAccess, verb: str) -> Integers:
        """Where the elements are in `bits`."""
        outside = access.elements.view(np.uint64) >= self.size  # which takes in the negative ones
        self._refuse(access, outside, verb, f"which is out of bounds: the size is {self.size}")
        return self._positions(access)

    def _positions(self, access: MemoryAccess) -> Integers:
        return access.elements

    def _refuse(self, access: MemoryAccess, wrong: Any, verb: str, reason: str, others: Integers | None = None) -> None:
        if np.count_nonzero(wrong):
            column, row = np.argwhere(wrong.T)[0]
            other = "" if others is None else f" by {author(int(others[row, column]))}"
            element = f"{self.buffer}[{access.elements[row, column]}]"
            raise Misbehaviour(access.lanes[column], f"{verb} {element}, {reason}{other}")


class Contended(SimulatedMemory):
    """Memory that several threads can write. Each element keeps the stamps of its last writer and of some readers.

    Of each party's readers, it keeps the one with the highest block and thread and the one with the lowest, each from
    its block's latest epoch. Where threads meet only at barriers, a write that is unordered with any earlier read is
    unordered with one of these two.

    An asynchronous write is stored at once: any access that could tell the difference is a race.
    """

    _FLIPS = (0, (2**63 - BLOCK) | (EPOCH - 1))  # xor with the second reverses the order of blocks and of threads

    def __init__(self, buffer: Buffer, size: int, bits: Bits, address: int | None = None) -> None:
        super().__init__(buffer, size, bits, address)
        self.writer = np.zeros(len(bits), np.int64)
        self.readers: Stamps = {}
        self.scatterers: Stamps = {}  # like readers, they race with every other kind of access, and not with each other

    def read(self, access: MemoryAccess) -> Bits:
        at = self._locate(access, "reads")
        self._require_written(access, self.writer[at], "reads")
        self._require_after_all(access, self.scatterers, at, "reads", "scatter")
        self._note(self.readers, access, at)
        return self.bits[at]

    def write(self, access: MemoryAccess, bits: Bits) -> None:
        at = self._locate(access, "writes")
        self._require_written(access, self.writer[at], "writes")
        for kept, kind in ((self.readers, "read"), (self.scatterers, "scatter")):
            self._require_after_all(access, kept, at, "writes", kind)
            for greatest in kept.values():  # what follows this write must be ordered after it, and so after them
                greatest[at] = 0
        self.bits[at] = bits
        self.writer[at] = access.stamps
        winners = self.writer[at]  # of two lanes that wrote one element just now, one has lost
        self._refuse(access, winners != access.stamps, "writes", "in a race with a write", winners)

    def store(self, access: MemoryAccess, bits: Bits, scatter: str | None) -> None:
        if scatter is None:
            self.write(access, bits)
            return
        at = self._locate(access, "scatters into")
        self._require_written(access, self.writer[at], "scatters into")
        self._require_after_all(access, self.readers, at, "scatters into", "read")
        self._note(self.scatterers, access, at)
        dtype = self.buffer.dtype
        if scatter == "set":
            self.bits[at] = bits
        else:
            OPS[scatter].meaning.at(self.bits.view(dtype.numpy), at, from_bits(bits, dtype))  # type: ignore[attr-defined]

    def _note(self, kept: Stamps, access: MemoryAccess, at: Integers) -> None:
        for party, lanes in access.wave.parties(access):
            elements = at[:, lanes].ravel()
            stamps = access.stamps[lanes]
            for flip in self._FLIPS[: 1 if access.agent is Agent.WGMMA else 2]:  # a group's products have one maker
                if (flip, party) not in kept:
                    kept[flip, party] = np.zeros(len(self.bits), np.int64)
                np.maximum.at(kept[flip, party], elements, (stamps ^ flip)[None].repeat(len(at), 0).ravel())

    def _require_after_all(self, access: MemoryAccess, kept: Stamps, at: Integers, verb: str, kind: str) -> None:
        if found := list(self._stamps_at(kept, at)):
            earlier = np.stack(found)
            for racing in earlier[access.wave.unordered(earlier, access).any(axis=(1, 2))]:
                self._require_after(access, racing, verb, kind)

    def _stamps_at(self, kept: Stamps, at: Integers) -> Iterator[Integers]:
        for (flip, _), greatest in kept.items():
            if np.count_nonzero(stamps := greatest[at]):
                yield np.where(stamps == 0, 0, stamps ^ flip) if flip else stamps

    def _require_written(self, access: MemoryAccess, writers: Integers, verb: str) -> None:
        self._require_after(access, writers, verb, "write")

    def _require_after(self, access: MemoryAccess, earlier: Integers, verb: str, kind: str) -> None:
        self._refuse(access, access.wave.unordered(earlier, access), verb, f"in a race with a {kind}", earlier)


class Shared(Contended):
    """One copy per block."""

    def __init__(self, buffer: Buffer, wave: Wave) -> None:
        super().__init__(buffer, int(buffer.size), fresh(buffer, len(wave.blocks)))

    def credit(self, access: MemoryAccess) -> None:
        """Gives an earlier write the stamps that the access has now."""
        self.writer[self._positions(access)] = access.stamps

    def _require_after_all(self, access: MemoryAccess, kept: Stamps, at: Integers, verb: str, kind: str) -> None:
        super()._require_after_all(access, kept, at, verb, kind)
        if access.agent is Agent.TMA_LOAD:
            for earlier in self._stamps_at(kept, at):
                unfenced = access.wave.unfenced(earlier, access)
                self._refuse(access, unfenced, verb, f"with no ProxyFence since a {kind}", earlier)

    def _require_written(self, access: MemoryAccess, writers: Integers, verb: str) -> None:
        super()._require_written(access, writers, verb)
        if verb != "writes":
            self._refuse(access, writers == 0, verb, "which is unwritten")
        self._refuse(access, access.wave.unfenced(writers, access), verb, "with no ProxyFence since a write", writers)

    def _positions(self, access: MemoryAccess) -> Integers:
        owners = access.lanes // access.wave.threads if access.owners is None else access.owners
        return access.elements + owners * self.size


def global_memory(buffer: Buffer, size: int, address: int, writable: bool) -> SimulatedMemory:
    memory: Any = (ctypes.c_char * (size * buffer.dtype.size)).from_address(address) if size else b""
    bits = np.frombuffer(memory, f"uint{buffer.dtype.bits}")
    return (Contended if writable else SimulatedMemory)(buffer, size, bits, address)


def fresh(buffer: Buffer, copies: int) -> Bits:
    return np.empty(int(buffer.size) * copies, f"uint{buffer.dtype.bits}")
