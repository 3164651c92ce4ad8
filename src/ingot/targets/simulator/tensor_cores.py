"""Matrix instructions. Each gathers its operands into matrices, for NumPy to multiply."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ingot.ir.dtypes import DType
from ingot.ir.instructions import (
    STEP_BYTES,
    SWIZZLE_BYTES,
    WARP_GROUP,
    WORD_BYTES,
    Ldmatrix,
    Matrix,
    Mma,
    Place,
    Wgmma,
    WgmmaWait,
)
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.machines import WARP
from ingot.machines.instructions import MatrixInstruction, matrix_instruction
from ingot.targets.simulator.cluster import SEEN, Cluster, epoch_of
from ingot.targets.simulator.registers import Registers
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.tma import PATTERN_BYTES, require_swizzlable, swizzled
from ingot.targets.simulator.wave import MOST_THREADS, Agent, Integers, MemoryAccess


def ldmatrix(load: Ldmatrix, scope: Scope) -> None:
    scope.require_whole_warps()
    dtype = load.source.buffer.dtype
    source = scope.memory(load.source.buffer)
    scope.require_dtype(dtype, load.destination.buffer.dtype)
    if load.source.buffer.memory is not Memory.SHARED:
        raise scope.misbehaviour(f"loads fragments from `{source.buffer}`, which is not shared memory")
    access = scope.access(np.True_, load.source.index, ALIGNED // dtype.size)
    source.require_aligned(access)
    matrices = np.ascontiguousarray(source.read(access).T).view(np.uint16).reshape(-1, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if load.transposed else matrices
    by_lane = np.ascontiguousarray(matrices.reshape(-1, 4, WARP, 2).swapaxes(1, 2)).reshape(-1, 8)
    registers, start = _registers(load.destination, scope)
    registers.write_rows(scope.span, start, by_lane.view(source.bits.dtype).T)


def mma(product: Mma, scope: Scope) -> None:
    record = _record("mma", product.left[0].buffer, product.right[0].buffer, (product.accumulator,), scope)
    packed = WORD_BYTES // record.lhs.dtype.size
    scope.require_whole_warps()
    left = _left_operand(product.left, scope)
    right = _words(product.right, scope).reshape(2, packed, -1, 8, 4)
    right = right.transpose(2, 0, 4, 1, 3).reshape(-1, 8 * packed, 8)
    registers, start = _registers(product.accumulator, scope)
    sums = record.added(registers.read_rows(scope.span, start, 4), _fragments(record.meaning(left, right)))
    registers.write_rows(scope.span, start, sums)


def _left_operand(places: tuple[Place, ...], scope: Scope, lent_to: int = 0) -> Any:
    """As [warp, 16 rows, K]. A lane is [warp, lane // 4, lane % 4], and K is [word, lane % 4, part of the word]."""
    packed = WORD_BYTES // places[0].buffer.dtype.size
    words = _words(places, scope, lent_to).reshape(2, 2, packed, -1, 8, 4)
    return words.transpose(3, 1, 4, 0, 5, 2).reshape(-1, 16, 8 * packed)


def _words(places: tuple[Place, ...], scope: Scope, lent_to: int = 0) -> Any:
    """`lent_to` is the group of the wgmma that reads them, which has them until it finishes."""
    packed = WORD_BYTES // places[0].buffer.dtype.size
    held = [_registers(place, scope) for place in places]
    if lent_to:
        return np.concatenate([each.lend(scope.span, start, packed, lent_to) for each, start in held])
    return np.concatenate([each.read_rows(scope.span, start, packed) for each, start in held])


@dataclass
class WgmmaGroups:
    """The wgmmas of one warp group, in the groups that it committed. Each goes by its number, counted from 1."""

    committed: list[int] = field(default_factory=list)  # the warp group's epoch at each commit
    finished: int = 0


class TensorCores:
    """Runs wgmmas. Each is computed at once: what could tell the difference is a fault."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.groups: dict[int, WgmmaGroups] = defaultdict(WgmmaGroups)  # by the warp group's first lane

    def fence(self, scope: Scope) -> None:
        for storage in scope.storage.values():
            if isinstance(storage, Registers):
                storage.offer(scope.span)

    def multiply(self, wgmma: Wgmma, scope: Scope) -> None:
        record = _record("wgmma", wgmma.left_buffer, wgmma.right.start.buffer, wgmma.accumulators, scope)
        shares = len(wgmma.accumulators)
        if wgmma.columns not in record.n or wgmma.columns % (8 * shares):
            raise scope.misbehaviour(f"multiplies into {wgmma.columns} columns")
        for warp_group in scope.warp_groups():
            number = len(self.groups[warp_group.span.start].committed) + 1
            if isinstance(wgmma.left, Matrix):
                left = self._operand(wgmma.left, record.m, warp_group)
            else:
                left = _left_operand(wgmma.left, warp_group, lent_to=number).reshape(record.m, -1)
            right = self._operand(wgmma.right, wgmma.columns, warp_group)
            terms = _fragments(record.meaning(left, right.T).reshape(WARP_GROUP // WARP, 16, -1))
            for place, share in zip(wgmma.accumulators, terms.reshape(shares, -1, WARP_GROUP), strict=True):
                registers, start = _registers(place, warp_group)
                registers.accumulate(warp_group.span, start, share, record.added, number, wgmma.overwrites)

    def commit(self, scope: Scope) -> None:
        for lanes in (warp_group.span for warp_group in scope.warp_groups()):
            self.groups[lanes.start].committed.append(epoch_of(self.cluster.stamps[lanes.start]))
            self.cluster.advance(lanes)

    def wait(self, wait: WgmmaWait, scope: Scope) -> None:
        cluster = self.cluster
        for warp_group in scope.warp_groups():
            lanes = warp_group.span
            groups = self.groups[lanes.start]
            groups.finished = max(groups.finished, len(groups.committed) - wait.pending)
            if groups.finished:
                column = cluster.column(cluster.stamps[lanes.start] + Agent.WGMMA * MOST_THREADS)
                warps = slice(lanes.start // WARP, lanes.stop // WARP)
                cluster.clocks[warps, SEEN, column] = groups.committed[groups.finished - 1]
            for buffer in wait.registers:
                warp_group.registers(buffer).take_back(lanes, groups.finished)

    def _operand(self, matrix: Matrix, rows: int, group: Scope) -> Any:
        buffer = matrix.start.buffer
        start = group.uniform(matrix.start.index)
        lane = group.lanes[0, :1]
        size = buffer.dtype.size
        require_swizzlable(buffer, lane[0])
        if matrix.stride is not None and (size != 2 or matrix.stride * size % PATTERN_BYTES):
            raise group.misbehaviour(f"cannot transpose {buffer.dtype} with a stride of {matrix.stride}")
        width = STEP_BYTES if matrix.stride is None else min(rows * size, SWIZZLE_BYTES)
        if start * size % ALIGNED or start * size % PATTERN_BYTES + width > SWIZZLE_BYTES:
            raise group.misbehaviour(f"has an operand at {buffer}[{start}], which is misaligned for the swizzle")
        within = start % (PATTERN_BYTES // size)
        elements = start - within + _operand_elements(within, rows, matrix.stride, buffer.dtype)
        bits = group.memory(buffer).read(MemoryAccess(self.cluster, lane, elements, Agent.WGMMA))
        return bits.reshape(rows, -1)


@lru_cache(maxsize=256)
def _operand_elements(start: int, rows: int, stride: int | None, dtype: DType) -> Integers:
    i = np.arange(rows)[:, None]
    k = np.arange(STEP_BYTES // dtype.size)
    line = SWIZZLE_BYTES // dtype.size
    elements = i * line + k if stride is None else i // line * stride + k * line + i % line
    return swizzled(start + elements, dtype).reshape(-1, 1)


def _fragments(tiles: Any) -> Any:
    """From [warp, 16 rows, columns] to [register, lane]."""
    warps = len(tiles)
    return tiles.reshape(warps, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * WARP)


def _record(
    family: str, left: Buffer, right: Buffer, accumulators: tuple[Place, ...], scope: Scope
) -> MatrixInstruction:
    if (record := matrix_instruction(family, left.dtype, right.dtype)) is None:
        raise scope.misbehaviour(f"multiplies {left.dtype} by {right.dtype}")
    for place in accumulators:
        scope.require_dtype(record.accumulator, place.buffer.dtype)
    return record


def _registers(place: Place, scope: Scope) -> tuple[Registers, int]:
    start = scope.uniform(place.index)
    if start * place.buffer.dtype.size % WORD_BYTES:
        raise scope.misbehaviour(f"uses {place.buffer}[{start}], which is misaligned for a register")
    return scope.registers(place.buffer), start
