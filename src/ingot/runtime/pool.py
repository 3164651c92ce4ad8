"""Keeps large CPU allocations for reuse. The C library hands them back to the system, and faulting their pages in again
takes longer than most kernels.

A block is handed out only while nothing else refers to its storage. So results can come from here too: one that is
kept, even through a view, is never overwritten.
"""

import ctypes
import gc
import mmap
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

import torch

from ingot.runtime import host

LEAST_POOLED = 128 << 10  # bytes, from which the C library maps fresh pages
LEAST_HUGE = 4 << 20  # bytes that hold a whole huge page, wherever they start

# The pool's own work stays in proportion to what it hands out.
BYTES_PER_LOOK = 64 << 10  # of a block, for each of its size that is tested
BYTES_PER_SWEPT = 8 << 10  # that are allocated for each block that a sweep tests

# What it may keep from the rest of the process.
MOST_BYTES = 1 << 30
MOST_SHARE = 1 / 16  # of the physical memory
LEAST_SPARE = 32 << 20  # idle bytes that may always stay
MOST_SPARE = 3  # and beyond those, as a multiple of the most that has been in use at once
MOST_REMEMBERED = 1 << 12  # sizes

Kind = tuple[int, torch.dtype]  # so many elements


class PooledBlock:
    def __init__(self, elements: int, dtype: torch.dtype) -> None:
        with torch.inference_mode():  # what is made of such a tensor takes on the mode of its own time
            self.whole = host.allocator("cpu")((elements,), (1,), dtype)
        self.storage = self.whole.untyped_storage()
        self.address = self.storage.data_ptr()
        self.bytes = self.storage.nbytes()
        self._idle = self._references()
        if self.bytes >= LEAST_HUGE:
            _ask_for_huge_pages(self.address, self.bytes)

    def _references(self) -> tuple[int, int]:
        return host.storage_users(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        return self._references() == self._idle

    def is_intact(self) -> bool:
        """Its last user may have resized it, moved it to shared memory, or fixed its size by showing it to NumPy."""
        storage = self.storage
        return storage.data_ptr() == self.address and storage.nbytes() == self.bytes and storage.resizable()


class Pool:
    """Refers to at most `limit` bytes, in use or not. It forgets first the size that was asked for longest ago."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bytes = 0
        self._blocks: OrderedDict[Kind, list[PooledBlock]] = OrderedDict()
        self._asked: dict[Kind, None] = {}
        self._most_in_use = 0
        self._unswept = 0  # the bytes that have been allocated since the last sweep
        self._lock = Lock()

    def take(self, elements: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A tensor with unspecified contents, over a storage of `elements`."""
        # Never waiting for the lock keeps a finaliser, or the child of a fork, from waiting for ever.
        if not LEAST_POOLED <= elements * dtype.itemsize <= self.limit or not self._lock.acquire(blocking=False):
            return _empty(shape, strides, dtype)
        try:
            return host.reinterpret(self._free_block(elements, dtype).whole, shape, strides, 0)
        finally:
            self._lock.release()

    def take_varying(
        self, elements: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """For a result whose size varies. Most such sizes never come again, so one is pooled only once it has."""
        if (elements, dtype) in self._asked:
            return self.take(elements, shape, strides, dtype)
        if len(self._asked) >= MOST_REMEMBERED:
            self._asked = {}
        self._asked[elements, dtype] = None
        return _empty(shape, strides, dtype)

    def take_roomy(
        self, elements: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """The same with up to an eighth to spare, so that sizes which grow share blocks. Users never see these."""
        step = 1 << max(0, elements.bit_length() - 4)
        return self.take(-(-elements // step) * step, shape, strides, dtype)

    def block_of(self, tensor: torch.Tensor) -> PooledBlock | None:
        storage = tensor.untyped_storage()
        alike = self._blocks.get((storage.nbytes() // tensor.element_size(), tensor.dtype), [])
        return next((block for block in alike[:] if block.storage is storage), None)

    def _free_block(self, elements: int, dtype: torch.dtype) -> PooledBlock:
        alike = self._blocks.setdefault((elements, dtype), [])
        self._blocks.move_to_end((elements, dtype))
        # The latest may still be in the cache. The earliest has had a whole step to come free.
        looks = 2 + elements * dtype.itemsize // BYTES_PER_LOOK
        latest = range(-1, -1 - min(looks, len(alike)), -1)
        for at in (*latest, 0) if len(alike) > looks else latest:
            if alike[at].is_free():
                if (block := alike.pop(at)).is_intact():
                    alike.append(block)
                    return block
                self.bytes -= block.bytes
                break
        if len(alike) > looks + 1:  # one that is kept for good must not hide those behind it
            alike.insert(-looks, alike.pop(0))
        alike.append(block := PooledBlock(elements, dtype))
        self.bytes += block.bytes
        self._unswept += block.bytes
        if self._unswept >= BYTES_PER_SWEPT * sum(map(len, self._blocks.values())):
            self._sweep(block)
        self._keep_to_limit()
        return block

    def _sweep(self, taken: PooledBlock) -> None:
        """Forgets the blocks that their users have changed, and idle ones beyond what the program has shown to need."""
        self._unswept = 0
        self._keep_only(lambda block: block.is_intact())
        idle = [block for alike in self._blocks.values() for block in alike if block is not taken and block.is_free()]
        spare = sum(block.bytes for block in idle)
        self._most_in_use = max(self._most_in_use, self.bytes - spare)
        dropped = set()
        for block in idle:
            if spare > LEAST_SPARE + MOST_SPARE * self._most_in_use:
                spare -= block.bytes
                dropped.add(block)
        self._keep_only(lambda block: block not in dropped)

    def release(self) -> None:
        """Gives back all that is idle."""
        if self._lock.acquire(blocking=False):
            try:
                self._keep_only(lambda block: block.is_intact() and not block.is_free())
                self._most_in_use = 0
            finally:
                self._lock.release()

    def _keep_only(self, is_kept: Callable[[PooledBlock], bool]) -> None:
        kept = ((kind, [*filter(is_kept, alike)]) for kind, alike in self._blocks.items())
        self._blocks = OrderedDict((kind, alike) for kind, alike in kept if alike)
        self.bytes = sum(block.bytes for alike in self._blocks.values() for block in alike)

    def _keep_to_limit(self) -> None:
        while self.bytes > self.limit:
            key, oldest = next(iter(self._blocks.items()))
            self.bytes -= oldest.pop(0).bytes if oldest else 0
            if not oldest:
                del self._blocks[key]


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Linux then faults in 2 MB at a time."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        lead = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + lead), ctypes.c_size_t(size - lead), advice)


def _limit() -> int:
    with suppress(AttributeError, ValueError, OSError):
        return min(MOST_BYTES, int(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * MOST_SHARE))
    return MOST_BYTES // 4


def _after_collection(phase: str, facts: dict[str, int]) -> None:
    """`gc.collect()` is how a program asks for its memory back. Python's own full collections are rare."""
    if phase == "stop" and facts["generation"] == 2:
        POOL.release()


_empty = host.allocator("cpu")
POOL = Pool(_limit())  # one for the process, like the allocator that it stands before
gc.callbacks.append(_after_collection)
