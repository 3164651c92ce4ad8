"""The matrix instructions of tensor cores. Lowering, the CUDA printer and the simulator all work from these records.

Each adds the product of an `m` by `k` and a `k` by `n` operand to accumulators in registers. A family's statement in
`ir/instructions.py` says which lane holds which element. docs/internals/extending.md lists what a new operand type or
a new family needs besides its records.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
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
        """What the instruction takes these stored bits for, as float32. One instruction's integers sum exactly."""
        kept = bits >> self.ignored_bits << self.ignored_bits
        return from_bits(kept, self.dtype).astype(np.float32, copy=False)

    @property
    def accumulator(self) -> DType:
        return DType.F32 if self.dtype.is_float else DType.I32


@dataclass(frozen=True)
class MatrixInstruction:
    family: str  # as `tensorize` and a machine's features name it
    lhs: OperandType
    rhs: OperandType
    accumulator: DType
    m: int
    n: Sequence[int]
    k: int
    lhs_in: tuple[Memory, ...]  # where the instruction can find the operand
    rhs_in: tuple[Memory, ...]
    transposes: bool  # whether an operand in shared memory may be contiguous along M or N, and not only along K
    opcode: str  # what precedes the shape in PTX
    layout: str = ""  # and what follows it

    @property
    def dropped_bits(self) -> int:
        """The lowest of a float32 sum, which it does not keep."""
        return 10 if self.lhs.dtype.is_float8 else 0

    def ptx(self, n: int) -> str:
        sums = "f32" if self.accumulator.is_float else "s32"
        types = f"{sums}.{self.lhs.ptx}.{self.rhs.ptx}" + f".{sums}" * (self.family == "mma")
        return f"{self.opcode}.m{self.m}n{n}k{self.k}{self.layout}.{types}"

    def meaning(self, lhs_bits: Any, rhs_bits: Any) -> Any:
        """What it adds to the accumulators, given operands of the shapes [..., m, k] and [..., k, n]."""
        terms = self.lhs.numbers(lhs_bits) @ self.rhs.numbers(rhs_bits)
        return terms.astype(self.accumulator.numpy, copy=False)

    def added(self, sum_bits: Any, terms: Any) -> Any:
        """The accumulators' bits, after it has added those terms to them."""
        bits = (sum_bits.view(terms.dtype) + terms).view(np.uint32)
        return bits >> self.dropped_bits << self.dropped_bits if self.dropped_bits else bits


BF16 = OperandType(DType.BF16, "bf16")
F16 = OperandType(DType.F16, "f16")
TF32 = OperandType(DType.F32, "tf32", ignored_bits=13)
S8 = OperandType(DType.I8, "s8")
FLOAT8 = OperandType(DType.E4M3, "e4m3"), OperandType(DType.E5M2, "e5m2")


def _mma(operand: OperandType, k: int, rhs: OperandType | None = None) -> MatrixInstruction:
    """A warp's, which is done when the next instruction runs. ldmatrix can transpose what it fetches for it."""
    return MatrixInstruction(
        family="mma",
        lhs=operand,
        rhs=rhs or operand,
        accumulator=operand.accumulator,
        m=16,
        n=range(8, 9),
        k=k,
        lhs_in=(Memory.REGISTERS,),
        rhs_in=(Memory.REGISTERS,),
        transposes=operand.dtype.bits == 16,
        opcode="mma.sync.aligned",
        layout=".row.col",
    )


def _wgmma(operand: OperandType, k: int, rhs: OperandType | None = None) -> MatrixInstruction:
    """A warp group's, which runs asynchronously."""
    return MatrixInstruction(
        family="wgmma",
        lhs=operand,
        rhs=rhs or operand,
        accumulator=operand.accumulator,
        m=64,
        n=range(8, 257, 8) if operand.dtype.is_float else (8, 16, 24, *range(32, 257, 16)),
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
    _mma(S8, k=32),
    *(_mma(lhs, k=32, rhs=rhs) for lhs, rhs in product(FLOAT8, FLOAT8)),
    _wgmma(BF16, k=16),
    _wgmma(F16, k=16),
    _wgmma(TF32, k=8),
    _wgmma(S8, k=32),
    *(_wgmma(lhs, k=32, rhs=rhs) for lhs, rhs in product(FLOAT8, FLOAT8)),
)

_BY_OPERANDS = {(each.family, each.lhs.dtype, each.rhs.dtype): each for each in MATRIX_INSTRUCTIONS}


def matrix_instruction(family: str, lhs: DType, rhs: DType) -> MatrixInstruction | None:
    return _BY_OPERANDS.get((family, lhs, rhs))
