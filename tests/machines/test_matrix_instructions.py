"""The records of the matrix instructions."""

import numpy as np
import pytest

from ingot.ir.dtypes import DType, to_bits
from ingot.machines.instructions import matrix_instruction


@pytest.mark.parametrize(
    ("family", "dtype", "n", "ptx"),
    [
        ("mma", DType.BF16, 8, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("mma", DType.F32, 8, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("wgmma", DType.F16, 176, "wgmma.mma_async.sync.aligned.m64n176k16.f32.f16.f16"),
        ("mma", DType.I8, 8, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"),
        ("wgmma", DType.E4M3, 128, "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"),
    ],
)
def test_a_record_spells_its_ptx(family, dtype, n, ptx):
    assert matrix_instruction(family, dtype, dtype).ptx(n) == ptx


def test_tf32_ignores_the_low_bits_of_its_operands():
    operand = to_bits(np.full((1, 1), 1 + 2**-10 + 2**-11), DType.F32)
    assert matrix_instruction("mma", DType.F32, DType.F32).meaning(operand, operand) == (1 + 2**-10) ** 2


def test_no_instruction_mixes_the_two_16_bit_types():
    assert matrix_instruction("wgmma", DType.BF16, DType.F16) is None
