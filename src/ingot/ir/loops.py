"""The loop IR: what one thread of one block does. Every target starts from it.

In a finished `Kernel`, each `Let` binds a single node whose children are `Temp`s and `Const`s, and a `Store` stores
one of those. A `Temp` or a declared buffer is visible to the rest of its own block of statements. Control flow
is the same for all threads of a block: what differs between threads is masked.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from ingot.index import Expr, Predicate, Symbol, Var, as_expr
from ingot.ir.instructions import Instruction, TensorMap
from ingot.ir.memory import Buffer
from ingot.ir.values import Fault, Temp, Value


class LoopKind(Enum):
    SERIAL = "serial"
    UNROLLED = "unrolled"  # the extent is constant
    # CPU only. The extent is constant, the body is only Lets and Stores, and all iterations run as the lanes of one
    # vector, statement by statement. No two lanes that pass a Store's mask write the same element.
    VECTOR = "vector"


@dataclass(frozen=True)
class For:
    """Runs `body` with `var` from 0 up to its extent, which may be zero.

    A GPU's serial loop may have `bounds`, a start and a stop within that range. They may depend on data.
    """

    var: Var
    kind: LoopKind
    body: Block
    bounds: tuple[Expr, Expr] | None = None

    @property
    def always_runs(self) -> bool:
        return self.bounds is None and self.var.extent.lo > 0


@dataclass(frozen=True)
class If:
    condition: Predicate
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Declare:
    """Makes a buffer of constant size in registers, with unspecified contents."""

    buffer: Buffer


@dataclass(frozen=True)
class Let:
    temp: Temp
    value: Value


@dataclass(frozen=True)
class Store:
    """With `scatter`, a GPU's threads may store to one element with no barrier between them.

    Under "set" any of them wins. Under a scalar op, each value is combined with what is there, atomically.
    """

    buffer: Buffer
    index: Expr
    value: Value
    mask: Predicate
    scatter: str | None = None


@dataclass(frozen=True)
class Move:
    """GPU only. Copies `count` consecutive elements in one access of 2, 4, 8 or 16 bytes, aligned on both sides.

    Where the mask fails, a destination in registers is zeroed and any other is left alone. A move from global to
    shared memory is asynchronous: it is complete at this thread's next `Barrier`. With a `lane`, which counts the
    elements, the mask is linear in it and holds for each on its own: a vector that it cuts moves one by one.
    """

    destination: Buffer
    to: Expr
    source: Buffer
    start: Expr
    count: int
    mask: Predicate
    lane: Var | None = None
    scatter: str | None = None  # as in a Store, for each element

    @property
    def bytes(self) -> int:
        return self.count * self.source.dtype.size

    @property
    def whole_mask(self) -> Predicate:
        """Where the mask holds for every element. It is linear, so the two ends decide."""
        return self.mask_at(0) & self.mask_at(self.count - 1)

    def mask_at(self, element: int) -> Predicate:
        return self.mask.substitute({self.lane: as_expr(element)})


@dataclass(frozen=True)
class Barrier:
    """GPU only. Waits for every thread of the block, and makes their writes visible to each other.

    With `threads`, it concerns only the aligned run of so many threads that this one is in. With `cluster`, it concerns
    all the blocks of the cluster. With `orders_copies`, their asynchronous copies come before it too.
    """

    threads: int | None = None
    cluster: bool = False
    orders_copies: bool = True


@dataclass(frozen=True)
class WarpRole:
    thread: Var  # counts the threads of this role, which takes up whole warp groups: any spare threads skip it
    body: Block
    registers: int | None = None  # how many each thread trades up or down to


@dataclass(frozen=True)
class Specialise:
    """GPU only. Shares out the block's threads among roles, in order. Control flow may differ between warp groups."""

    roles: tuple[WarpRole, ...]


Statement = For | If | Declare | Let | Store | Move | Barrier | Specialise | Instruction
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    """One launch: `body` runs for every `block` and `thread`. Blocks are independent, and run in any order.

    On the CPU a block is a task for one core, and there is one thread. The arguments of a launch are `parameters`
    (an address, or a number for a buffer in `Memory.ARGUMENT`) and then the values of `symbols`. Parameters that are
    written overlap no other.

    A GPU kernel with a `batch` takes that many *rows* of such arguments, and runs each row's blocks as if they were a
    launch of their own. Before the rows come the numbers of their first blocks. A row with no blocks is ignored.
    """

    name: str
    parameters: tuple[Buffer, ...]
    written: frozenset[Buffer]
    symbols: tuple[Symbol, ...]
    block: Var
    thread: Var
    shared: tuple[Buffer, ...]  # laid end to end, so the most aligned come first
    faults: tuple[Fault, ...]  # of all the `Checked` values in the body
    body: Block
    cluster: int = 1  # so many consecutive blocks run at the same time, and can reach each other's shared memory
    tensor_maps: tuple[TensorMap, ...] = ()  # the launcher makes these from the arguments
    batch: int = 1  # a power of two
    resident: int = 0  # so many blocks should fit an SM's registers, and no more need to; 0 leaves it open
    streamed: frozenset[Buffer] = frozenset()  # on the CPU, whole cache lines of these are stored past the cache

    @property
    def shared_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.shared)


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in program order."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)
        elif isinstance(statement, If):
            yield from statements(statement.then + statement.otherwise)
        elif isinstance(statement, Specialise):
            yield from statements(inner for role in statement.roles for inner in role.body)
