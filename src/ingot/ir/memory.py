"""Where a kernel's data lives."""

from enum import Enum

from ingot.index import Expr, Interned, node
from ingot.ir.dtypes import DType

ALIGNED = 16  # bytes: the widest access that a GPU thread makes


class Memory(Enum):
    GLOBAL = "global"
    SHARED = "shared"  # one copy per block
    REGISTERS = "registers"  # one copy per thread; on the CPU, the stack
    ARGUMENT = "argument"  # one element passed by value: how a GPU kernel reads a 0-d CPU tensor


@node
class Buffer(Interned):
    """A flat array of `size` elements, whose address is a multiple of `alignment` bytes."""

    name: str
    dtype: DType
    size: Expr
    memory: Memory
    alignment: int

    @property
    def bytes(self) -> int:
        """The room that a buffer of constant size takes, up to the next address that is as aligned as its own."""
        unit = max(ALIGNED, self.alignment)
        return -(-int(self.size) * self.dtype.size // unit) * unit

    def __repr__(self) -> str:
        return self.name
