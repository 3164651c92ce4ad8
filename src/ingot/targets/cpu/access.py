"""Loads and stores, by the cheapest instructions that the index and the mask allow.

Where the lanes' offsets from a shared base are constants, they are covered by a few windows of consecutive elements,
each one plain access and a shuffle. For four lanes:

    index           offsets     windows
    i + lane        0 1 2 3     [0, 4)
    i - lane        0 -1 -2 -3  [-3, 1)
    i + lane // 2   0 0 1 1     [0, 2)
    i + 2 * lane    0 2 4 6     [0, 4) and [3, 7)

A window never reaches below the least offset or above the greatest, so it stays inside the buffer. A column of a square
tile on the stack is shuffled out of the tile's rows. Any other index is a gather or a scatter.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from ingot.index import Expr, Predicate, provably_within
from ingot.ir.dtypes import DType
from ingot.ir.memory import Buffer, Memory
from ingot.targets.cpu.builder import Pointer, Reg
from ingot.targets.cpu.caching import stream
from ingot.targets.cpu.indices import IndexScope

MOST_WINDOWS = 8  # loads and shuffles for one vector. Beyond this, a gather is far less code


def stored_as(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else dtype


def _windows_over(offsets: Sequence[int], width: int) -> list[range]:
    """The fewest ranges of at most `width` that hold every offset. Each starts and ends on one."""
    windows: list[range] = []
    for offset in sorted(set(offsets)):
        start = windows.pop().start if windows and offset < windows[-1].start + width else offset
        windows.append(range(start, offset + 1))
    return windows


def _widened(window: range, limits: range) -> range:
    """A window whose length is a power of two, if `limits` has room: an odd length takes several loads."""
    length = 1 << (len(window) - 1).bit_length()
    start = min(window.start, limits.stop - length)
    return range(start, start + length) if start >= limits.start else window


class VectorAccess:
    """One load or store, for all the lanes of a vector."""

    def __init__(self, scope: IndexScope, buffer: Buffer, address: Pointer, index: Expr, mask: Predicate) -> None:
        self.scope = scope
        self.builder = scope.builder
        self.lanes = scope.lanes
        self.dtype = buffer.dtype
        index = scope.settle(index)
        self.mask = scope.mask(scope.settle(mask))
        shared, self.rest = scope.split(index)
        self.base = address + scope.index(shared)
        self.zero = self.builder.constant(0, address.dtype)
        # On the stack, touching a masked element harms nobody, and only plain accesses let a buffer become registers.
        self.is_private = buffer.memory is Memory.REGISTERS and provably_within(index, buffer.size)
        pattern = scope.pattern(self.rest)
        self.offsets = {lane: at for lane, at in enumerate(pattern or ()) if self.mask.live[lane]}
        self.windows = _windows_over(list(self.offsets.values()), self.lanes)
        if len(self.windows) > min(MOST_WINDOWS, max(1, self.lanes // 2)):
            self.windows = []
        # Which column of its buffer the lanes walk down, if that is a square tile on the stack.
        is_column = self.is_private and pattern == list(range(0, self.lanes**2, self.lanes))
        is_square = self.lanes > 2 and self.lanes.bit_count() == 1 and buffer.size.constant == self.lanes**2
        self.column = shared.constant if is_column and is_square else None

    @cached_property
    def _lane_at(self) -> dict[int, int]:
        return {offset: lane for lane, offset in self.offsets.items()}

    @property
    def _is_one_to_one(self) -> bool:
        return bool(self.windows) and len(self._lane_at) == len(self.offsets)

    def _passing(self) -> Reg | None:
        """The lanes that pass the mask, given that its uniform part holds, or None for all."""
        live = None if all(self.mask.live) else self.builder.constants(self.mask.live, DType.BOOL)
        if not self.mask.varying:
            return live
        varying = self.scope.holds(self.mask.varying)
        return varying if live is None else varying & live

    def load(self) -> Reg:
        is_uniform = self.rest.constant is not None and all(self.mask.live) and not self.mask.varying
        zeros = self.zero if is_uniform else self.zero.spread(self.lanes)
        if not any(self.mask.live):
            value = self.zero
        else:
            value = self.builder.branch(self.mask.uniform, self.base.load if is_uniform else self._load, lambda: zeros)
        return value.differs(0) if self.dtype is DType.BOOL else value

    def _load(self) -> Reg:
        passing = self._passing()
        if self.column is not None:
            value = _transposed_row(self.base + -self.column, self.lanes, self.column, self.lanes // 2)
            return value if passing is None else passing.select(value, 0)
        if passing is None:
            return self._load_windows() if self.windows else self._gather(None)
        if self.rest.constant is not None:
            return passing.select(self.builder.branch(passing.any(), self.base.load, lambda: self.zero), 0)
        if not self.windows:
            return self._gather_any(passing)
        if self.is_private or not self.mask.varying:
            return passing.select(self._load_windows(), 0)
        if self._is_one_to_one and self.builder.isa.masks(self.dtype):
            return self._only_live(self._load_windows(passing))
        whole = self.scope.holds_in_every_lane(self.mask.varying)
        return self.builder.branch(
            whole, lambda: self._only_live(self._load_windows()), lambda: self._gather_any(passing)
        )

    def _only_live(self, value: Reg) -> Reg:
        return value if all(self.mask.live) else self.builder.constants(self.mask.live, DType.BOOL).select(value, 0)

    def _load_windows(self, passing: Reg | None = None) -> Reg:
        limits = range(self.windows[0].start, self.windows[-1].stop)
        result = None
        for window in (_widened(window, limits) for window in self.windows):
            start = self.base + window.start
            if passing is not None:
                part = _masked_load(start, self._wanted(window, passing))
            else:
                part = start.load(len(window)) if self.is_private else _load_run(start, len(window))
            picks = {lane: at - window.start for lane, at in self.offsets.items() if at in window}
            part = part.shuffle([picks.get(lane, lane % len(window)) for lane in range(self.lanes)])
            blend = [lane + self.lanes * (lane in picks) for lane in range(self.lanes)]
            result = part if result is None else result.shuffle(blend, part)
        assert result is not None
        return result

    def _wanted(self, window: range, passing: Reg | None) -> Reg:
        """Which elements of a window belong to a lane that passes."""
        owned = [at in self._lane_at for at in window]
        if passing is None:
            return self.builder.constants(owned, DType.BOOL)
        wanted = self._in_memory_order(passing, window)
        return wanted if all(owned) else wanted & self.builder.constants(owned, DType.BOOL)

    def _in_memory_order(self, value: Reg, window: range) -> Reg:
        return value.shuffle([self._lane_at.get(at, 0) for at in window])

    def _gather_any(self, passing: Reg) -> Reg:
        """Skips a vector that is all masked, as most are under the other inputs of a concatenation."""
        return self.builder.branch(passing.any(), lambda: self._gather(passing), lambda: self.zero.spread(self.lanes))

    def _gather(self, passing: Reg | None) -> Reg:
        offsets = self.scope.index(self.rest).spread(self.lanes)
        zeros = self.zero.spread(self.lanes)
        if passing is None or not self.mask.varying:
            return self._load_one_by_one(offsets, zeros)
        if self._is_indexed_natively(passing):
            name = f"llvm.masked.gather.{zeros.suffix}.v{self.lanes}p0"
            arguments = (self.base + offsets, _alignment(self.base), self._or_all(passing), zeros)
            return Reg(self.builder, self.builder.call(zeros.type, name, *arguments), *zeros.shape)
        result = self.builder.spill(zeros)
        self._each_lane(offsets, passing, lambda element, lane: (result + lane).store(element.load()))
        return result.load(self.lanes)

    def _load_one_by_one(self, offsets: Reg, result: Reg) -> Reg:
        """The gather instruction is microcoded on AMD's cores, and on those of Intel's that mitigate Downfall."""
        for lane in (lane for lane in range(self.lanes) if self.mask.live[lane]):
            element = self.base + (self.offsets[lane] if self.offsets else offsets.shuffle([lane]))
            result = result.with_lane(lane, element.load())
        return result

    def store(self, value: Reg, past_cache: bool = False) -> None:
        value = (value.resize(DType.U8) if self.dtype is DType.BOOL else value).spread(self.lanes)
        if any(self.mask.live):
            self.builder.when(self.mask.uniform, lambda: self._store(value, past_cache))

    def _store(self, value: Reg, past_cache: bool) -> None:
        passing = self._passing()
        isa = self.builder.isa
        is_dense = sum(map(len, self.windows)) == len(self.offsets)
        if not self._is_one_to_one or not (is_dense or self.is_private or isa.has_avx512):
            self._scatter(value, passing)
        elif not self.mask.varying:
            self._store_windows(value, past_cache=past_cache)
        elif self.is_private or isa.has_avx512:
            self._store_windows(value, passing)
        else:  # a masked store is slow on AVX2 and missing elsewhere, so keep it for the ragged edge
            ragged = self._store_windows if isa.masks(self.dtype) else self._scatter
            whole = self.scope.holds_in_every_lane(self.mask.varying)
            self.builder.branch(
                whole, lambda: self._store_windows(value, past_cache=past_cache), lambda: ragged(value, passing)
            )

    def _store_windows(self, value: Reg, passing: Reg | None = None, past_cache: bool = False) -> None:
        for window in self.windows:
            start = self.base + window.start
            part = self._in_memory_order(value, window)
            if passing is None and all(at in self._lane_at for at in window):
                (stream if past_cache else Pointer.store)(start, part)
            elif self.is_private:
                start.store(self._wanted(window, passing).select(part, start.load(len(window))))
            else:
                _masked_store(start, part, self._wanted(window, passing))

    def _scatter(self, value: Reg, passing: Reg | None) -> None:
        offsets = self.scope.index(self.rest).spread(self.lanes)
        if self._is_indexed_natively(passing):
            arguments = (value, self.base + offsets, _alignment(self.base), self._or_all(passing))
            self.builder.call("void", f"llvm.masked.scatter.{value.suffix}.v{self.lanes}p0", *arguments)
        else:
            values = self.builder.spill(value)

            def write(element: Pointer, lane: Reg) -> None:
                element.store((values + lane).load())

            self.builder.when(self._or_all(passing).any(), lambda: self._each_lane(offsets, passing, write))

    def _is_indexed_natively(self, passing: Reg | None) -> bool:
        """Otherwise LLVM would spell out a branch for each lane, which takes long to compile."""
        return passing is None or not self.mask.varying or (self.builder.isa.has_avx512 and self.dtype.size >= 4)

    def _or_all(self, passing: Reg | None) -> Reg:
        return self.builder.constant(True, DType.BOOL).spread(self.lanes) if passing is None else passing

    def _each_lane(self, offsets: Reg, passing: Reg | None, visit: Callable[[Pointer, Reg], None]) -> None:
        places = self.builder.spill(offsets)
        flags = self.builder.spill(self._or_all(passing).resize(DType.U8))
        with self.builder.repeat(self.lanes) as lane:
            element = self.base + (places + lane).load()
            self.builder.when((flags + lane).load().differs(0), lambda: visit(element, lane))


def _transposed_row(tile: Pointer, size: int, row: int, bit: int) -> Reg:
    """A row of a square tile, once each bit up to `bit` of the row's number is exchanged with that of the column's.

    All the rows together take `size * log2(size)` shuffles, since LLVM computes what they have in common once.
    """
    if not bit:
        return (tile + row * size).load(size)
    low, high = (_transposed_row(tile, size, half, bit // 2) for half in (row & ~bit, row | bit))
    return low.shuffle([at & ~bit | row & bit | size * bool(at & bit) for at in range(size)], high)


def _load_run(start: Pointer, length: int) -> Reg:
    """A length that is no power of two takes one masked load, where LLVM would assemble it from several."""
    lanes = 1 << (length - 1).bit_length()
    if lanes == length or not start.builder.isa.masks(start.dtype):
        return start.load(length)
    wanted = start.builder.constants([lane < length for lane in range(lanes)], DType.BOOL)
    return _masked_load(start, wanted).shuffle(range(length))


# The masked intrinsics are written as LLVM 20 has them, with an alignment operand. Later versions upgrade that form.
def _alignment(address: Pointer) -> Reg:
    return address.builder.constant(address.dtype.size, DType.I32)


def _masked_load(start: Pointer, mask: Reg) -> Reg:
    builder = start.builder
    zeros = builder.constant(0, start.dtype).spread(mask.lanes)
    if mask.lanes == 1:
        return builder.branch(mask, start.load, lambda: zeros)
    name = builder.call(zeros.type, f"llvm.masked.load.{zeros.suffix}.p0", start, _alignment(start), mask, zeros)
    return Reg(builder, name, *zeros.shape)


def _masked_store(start: Pointer, value: Reg, mask: Reg) -> None:
    builder = start.builder
    if mask.lanes == 1:
        builder.when(mask, lambda: start.store(value))
        return
    if builder.isa.has_avx512 and value.dtype not in (DType.F32, DType.F64):
        # If LLVM 22 finds that one lane passes, it stores a truncated value at its old width, over the next element.
        mask &= builder.opaque(builder.constant(1, DType.I32)).differs(0)
    builder.call("void", f"llvm.masked.store.{value.suffix}.p0", value, start, _alignment(start), mask)
