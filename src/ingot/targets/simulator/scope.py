"""What names mean to a group of threads. A value is a NumPy array that broadcasts to [block, thread]."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ingot.index import Expr, Leaf, Loaded, Predicate, evaluate, polynomial
from ingot.ir.dtypes import DType, convert, from_bits, to_bits
from ingot.ir.instructions import WARP_GROUP
from ingot.ir.memory import Buffer, Memory
from ingot.ir.ops import OPS
from ingot.ir.values import Apply, Bitcast, Cast, Checked, Const, Holds, IndexValue, Load, Shuffle, Temp, Value
from ingot.machines import WARP
from ingot.targets.simulator.registers import Registers
from ingot.targets.simulator.storage import Bits, SimulatedMemory
from ingot.targets.simulator.wave import Agent, Integers, MemoryAccess, Misbehaviour, Wave


@dataclass
class Scope:
    wave: Wave
    lanes: Integers  # [block, thread]: the threads that run in this scope
    fixed: frozenset[Leaf]  # the block, the thread and the symbols, which no statement changes
    names: dict[Leaf | Temp, Any]
    storage: dict[Buffer, SimulatedMemory]
    known: dict[Expr, Any] = field(default_factory=dict)  # the values of expressions of `fixed` leaves

    def nested(self) -> Scope:
        return Scope(self.wave, self.lanes, self.fixed, dict(self.names), dict(self.storage), self.known)

    def of_blocks(self, chosen: Any) -> Scope:
        """A nested scope for the blocks where `chosen` is true."""
        if chosen.all():
            return self.nested()
        names = {name: v[chosen] if np.ndim(v) and len(v) > 1 else v for name, v in self.names.items()}
        return Scope(self.wave, self.lanes[chosen], self.fixed, names, dict(self.storage))

    def of_threads(self, block: int, first: int, count: int) -> Scope:
        """A nested scope for a run of the threads of one block."""
        part = slice(block, block + 1), slice(first, first + count)
        names = {n: np.broadcast_to(v, self.lanes.shape)[part] if np.ndim(v) else v for n, v in self.names.items()}
        return Scope(self.wave, self.lanes[part], self.fixed, names, dict(self.storage))

    def of_lanes(self, chosen: Any) -> Scope:
        """A nested scope in which each chosen thread goes its own way, as if it were a block."""
        chosen = np.broadcast_to(chosen, self.lanes.shape)
        names = {n: self.where(chosen, v)[:, None] if np.ndim(v) else v for n, v in self.names.items()}
        return Scope(self.wave, self.lanes[chosen][:, None], self.fixed, names, dict(self.storage))

    def warp_groups(self) -> list[Scope]:
        """A scope for each warp group of each block."""
        blocks, threads = self.lanes.shape
        if threads % WARP_GROUP:
            raise self.misbehaviour(f"is one of {threads} threads, which are not whole warp groups")
        if self.lanes.size == WARP_GROUP:
            return [self]
        firsts = range(0, threads, WARP_GROUP)
        return [self.of_threads(block, first, WARP_GROUP) for block in range(blocks) for first in firsts]

    def require_whole_warps(self) -> None:
        if spare := self.lanes.shape[1] % WARP:
            raise Misbehaviour(self.lanes[0, -1], f"is in a warp of only {spare} threads, and needs all {WARP}")

    @cached_property
    def span(self) -> slice:
        """The lanes, which must be consecutive."""
        if not self.is_consecutive:
            raise self.misbehaviour(
                "uses a matrix instruction in a branch that a block between two others does not take"
            )
        return slice(int(self.lanes[0, 0]), int(self.lanes[-1, -1]) + 1)

    @cached_property
    def is_consecutive(self) -> bool:
        return bool(self.lanes[-1, -1] - self.lanes[0, 0] + 1 == self.lanes.size)

    def require_dtype(self, given: DType, wanted: DType) -> None:
        if given is not wanted:
            raise self.misbehaviour(f"puts {given} where {wanted} belongs")

    def misbehaviour(self, deed: str) -> Misbehaviour:
        return Misbehaviour(self.lanes[0, 0], deed)

    def __getitem__(self, name: Leaf | Temp) -> Any:
        if isinstance(name, Loaded):
            return self.value(name.source).astype(np.int64)  # type: ignore[arg-type]
        if name not in self.names:
            raise self.misbehaviour(f"uses `{name}`, which is not defined here")
        return self.names[name]

    def memory(self, buffer: Buffer) -> SimulatedMemory:
        if buffer not in self.storage:
            raise self.misbehaviour(f"uses `{buffer}`, which is not declared here")
        return self.storage[buffer]

    def registers(self, buffer: Buffer) -> Registers:
        if not isinstance(storage := self.memory(buffer), Registers):
            raise self.misbehaviour(f"uses `{buffer}` where registers belong")
        return storage

    def uniform(self, e: Expr) -> int:
        """The value of an index that all the threads must agree on."""
        value = self.index(e)
        if not isinstance(value, np.ndarray):
            return int(value)
        if (differs := value != value.flat[0]).any():
            raise Misbehaviour(self.where(differs, self.lanes)[0], f"has another value of {e} than its neighbours")
        return int(value.flat[0])

    def index(self, e: Expr) -> Any:
        steady, changing = _split(e, self.fixed)
        if steady not in self.known:
            self.known[steady] = evaluate(steady, self)  # type: ignore[arg-type]
        return self.known[steady] + evaluate(changing, self)  # type: ignore[arg-type]

    def holds(self, predicate: Predicate) -> Any:
        result = np.True_
        for margin in predicate.margins:
            result = result & (self.index(margin) >= 0)
        return result

    def value(self, value: Value) -> Any:
        match value:
            case Temp():
                return self[value]
            case Const():
                return from_bits(value.bits, value.dtype)
            case Apply():
                result = np.asarray(OPS[value.op].meaning(*map(self.value, value.operands)))
                return result if result.dtype == value.dtype.numpy else convert(result, value.dtype)
            case Cast():
                return convert(self.value(value.source), value.dtype)
            case Bitcast():
                return from_bits(to_bits(self.value(value.source), value.source.dtype), value.dtype)
            case IndexValue():
                return convert(self.index(value.expr), value.dtype)
            case Holds():
                return self.holds(value.predicate)
            case Load():
                return from_bits(self._load(value), value.dtype)
            case Checked():
                ok = self.value(value.ok)
                if np.any(self.holds(value.mask) & ~ok):
                    raise value.fault.error(value.fault.message)
                return np.where(ok, self.value(value.value), np.zeros((), value.dtype.numpy))
            case Shuffle():
                return self._shuffle(value)
        raise self.misbehaviour(f"evaluates a {type(value).__name__}, which has no place in a finished kernel")

    def where(self, active: Any, values: Any) -> Any:
        """The flat list of the values of the lanes that are `active`."""
        if np.shape(values) != self.lanes.shape:
            values = np.broadcast_to(values, self.lanes.shape)
        if active is np.True_ or active.all():
            return values.ravel()
        return values[np.broadcast_to(active, self.lanes.shape)]

    def access(self, active: Any, start: Expr, count: int = 1, agent: Agent = Agent.THREAD) -> MemoryAccess:
        elements = self.where(active, self.index(start)) + np.arange(count)[:, None]
        return MemoryAccess(self.wave, self.where(active, self.lanes), elements, agent)

    def row(self, buffer: Buffer, index: Expr, active: Any) -> int | None:
        """The index, if it is a register that all of a run of lanes use."""
        if buffer.memory is Memory.REGISTERS and active is np.True_ and self.is_consecutive:
            at = self.index(index)
            return None if isinstance(at, np.ndarray) else int(at)
        return None

    def _load(self, load: Load) -> Bits:
        active = self.holds(load.mask)
        if (row := self.row(load.buffer, load.index, active)) is not None:
            return self.registers(load.buffer).read_rows(self.span, row, 1).reshape(self.lanes.shape).copy()
        found = self.memory(load.buffer).read(self.access(active, load.index))
        if found.size == self.lanes.size:
            return found.reshape(self.lanes.shape)
        bits = np.zeros(self.lanes.shape, found.dtype)
        bits[np.broadcast_to(active, bits.shape)] = found[0]
        return bits

    def _shuffle(self, shuffle: Shuffle) -> Any:
        threads = self.lanes.shape[1]
        self.require_whole_warps()
        if not 0 <= shuffle.distance < WARP:
            raise self.misbehaviour("shuffles with a lane outside its warp")
        return np.broadcast_to(self.value(shuffle.source), self.lanes.shape)[:, np.arange(threads) ^ shuffle.distance]


@lru_cache(maxsize=1 << 12)
def _split(e: Expr, fixed: frozenset[Leaf]) -> tuple[Expr, Expr]:
    """The terms of `fixed` leaves, and the rest. The first has no constant, so neighbouring accesses share it."""
    steady = [term for term in e.terms if term[0] and all(atom.leaves <= fixed for atom in term[0])]
    return polynomial(steady), polynomial(term for term in e.terms if term not in steady)
