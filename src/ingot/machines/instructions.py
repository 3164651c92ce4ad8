"""The matrix instructions of tensor cores. Lowering, the CUDA printer and the simulator all work from these records.

Each adds the product of an `m` by `k` and a `k` by `n` operand to accumulators in registers. A family's statement in
`ir/instructions.py` says which lane holds which element. docs/internals/extending.md lists what a new operand type or
a new family needs besides its records.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ingot.ir.dtypes import DType, from_bits
from ingot.ir.memory import Memory


@dataclass(frozen=True)
class OperandType:
    dtype: DType  # as it is stored
    ptx: str
    ignored_bits: int = 0  # the lowest, which the instruction takes for zeros

    def numbers(self, bits: Any) -> Any:
        """What the instruction takes these stored bits for, as float32."""
        kept = bits >> self.ignored_bits << self.ignored_bits
        return from_bits(kept, self.dtype).astype(np.float32, copy=False)


@dataclass(frozen=True)
class MatrixInstruction:
    family: str  # as `tensorize` and a machine's features name it
    lhs: OperandType
    rhs: OperandType
    accumulator: DType
    m: int
    n: range
    k: int
    lhs_in: tuple[Memory, ...]  # where the instruction can find the operand
    rhs_in: tuple[Memory, ...]
    transposes: bool  # whether an operand in shared memory may be contiguous along M or N, and not only along K
    opcode: str  # what precedes the shape in PTX
    layout: str = ""  # and what follows it

    def ptx(self, n: int) -> str:
        sums = self.accumulator
        types = f"{sums}.{self.lhs.ptx}.{self.rhs.ptx}" + f".{sums}" * (self.family == "mma")
        return f"{self.opcode}.m{self.m}n{n}k{self.k}{self.layout}.{types}"

    def meaning(self, lhs_bits: Any, rhs_bits: Any) -> Any:
        """What it adds to the accumulators, given operands of the shapes [..., m, k] and [..., k, n]."""
        return self.lhs.numbers(lhs_bits) @ self.rhs.numbers(rhs_bits)


BF16 = OperandType(DType.BF16, "bf16")
F16 = OperandType(DType.F16, "f16")
TF32 = OperandType(DType.F32, "tf32", ignored_bits=13)


def _mma(operand: OperandType, k: int) -> MatrixInstruction:
    """A warp's, which is done when the next instruction runs. ldmatrix can transpose what it fetches for it."""
    return MatrixInstruction(
        family="mma",
        lhs=operand,
        rhs=operand,
        accumulator=DType.F32,
        m=16,
        n=range(8, 9),
        k=k,
        lhs_in=(Memory.REGISTERS,),
        rhs_in=(Memory.REGISTERS,),
        transposes=operand.dtype.bits == 16,
        opcode="mma.sync.aligned",
        layout=".row.col",
    )


def _wgmma(operand: OperandType, k: int) -> MatrixInstruction:
    """A warp group's, which runs asynchronously."""
    return MatrixInstruction(
        family="wgmma",
        lhs=operand,
        rhs=operand,
        accumulator=DType.F32,
        m=64,
        n=range(8, 257, 8),
        k=k,
        lhs_in=(Memory.SHARED, Memory.REGISTERS),
        rhs_in=(Memory.SHARED,),
        transposes=operand.dtype.bits == 16,
        opcode="wgmma.mma_async.sync.aligned",
    )


MATRIX_INSTRUCTIONS = (
    _mma(BF16, k=16),
    _mma(F16, k=16),
    _mma(TF32, k=8),
    _wgmma(BF16, k=16),
    _wgmma(F16, k=16),
    _wgmma(TF32, k=8),
)

_BY_OPERANDS = {(each.family, each.lhs.dtype, each.rhs.dtype): each for each in MATRIX_INSTRUCTIONS}


def matrix_instruction(family: str, lhs: DType, rhs: DType) -> MatrixInstruction | None:
    return _BY_OPERANDS.get((family, lhs, rhs))
