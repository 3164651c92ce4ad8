"""Every op and cast, on every type, against its meaning in the op table."""

import re

import numpy as np
import pytest
from cpu_kernels import ISAS, assert_identical, mapper, mapping, on_each_isa, target_for

from ingot.ir.dtypes import DType, convert, from_bits
from ingot.ir.ops import OPS
from ingot.ir.values import apply, bitcast, cast, const
from ingot.targets.cpu.arithmetic import ARITHMETIC

EXACT = [op for op in ARITHMETIC if op not in ("rsqrt", "select", "fma")]


def edges(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        numbers = [0, 1, -1, 2, -2, 3, 7, -7, 31, 64, 100, dtype.lowest, dtype.lowest + 1, dtype.highest]
        return from_bits([n % 2**dtype.bits for n in numbers], dtype)
    sizes = [0, 1e-42, 6e-8, 0.3, 0.5, 1, 1.5, 2.5, 255.9, 65519, 65520, 2**31, 2**32 + 512, 2**40, 3.4e38, np.inf]
    return convert(np.array([np.nan, *sizes, *(-float(size) for size in sizes)]), dtype)


def noise(dtype, size, seed):
    """Half random bits, and half numbers of a modest size."""
    random = np.random.default_rng(seed)
    bits = random.integers(0, 2 if dtype is DType.BOOL else 2**dtype.bits, size, dtype=np.uint64)
    modest = random.normal(size=size) * 2.0 ** random.integers(-2, 34, size)
    return np.concatenate([from_bits(bits, dtype), convert(abs(modest) if dtype is DType.U64 else modest, dtype)])


def pairs(dtype):
    grid = np.meshgrid(edges(dtype), edges(dtype))
    return [np.concatenate([side.ravel(), noise(dtype, 500, seed)]) for seed, side in enumerate(grid)]


def applying(op):
    return lambda *operands: apply(op, *operands[: OPS[op].arity])


def meaning(op, dtype, *columns):
    with np.errstate(all="ignore"):
        return convert(OPS[op].meaning(*columns[: OPS[op].arity]), DType.BOOL if OPS[op].compares else dtype)


def check_exact_ops(dtype, lanes, isa):
    ops = [op for op in EXACT if dtype in OPS[op].accepts]
    a, b = pairs(dtype)
    for op, actual in zip(ops, mapper(map(applying, ops), [dtype] * 2, lanes, isa)(a, b), strict=True):
        assert_identical(actual, meaning(op, dtype, a, b), op, signed_zeros=op not in ("min", "max"))


PRINTED = [dtype for dtype in DType if not dtype.is_float8]  # lowering spells out the casts of 8-bit floats
COMPUTED = [dtype for dtype in PRINTED if not dtype.is_half]


@on_each_isa
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_exact_ops_on_vectors(dtype, isa):
    check_exact_ops(dtype, 8, isa)


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_exact_ops_on_scalars(dtype):
    check_exact_ops(dtype, 1, None)


@pytest.mark.parametrize("dtype", [DType.I8, DType.U16, DType.I32, DType.I64, DType.F32], ids=str)
def test_a_constant_operand_changes_nothing(dtype):
    numbers = [0, -1, 7, dtype.lowest, *([np.nan] if dtype.is_float else [])]
    ops = [op for op in ("min", "max", "quot", "rem", "shl", "lt") if dtype in OPS[op].accepts]
    cases = [(op, const(number, dtype), side) for op in ops for number in numbers for side in (1, -1)]
    functions = [lambda x, op=op, c=c, side=side: apply(op, *(x, c)[::side]) for op, c, side in cases]
    x = edges(dtype)
    for (op, c, side), actual in zip(cases, mapper(functions, [dtype], 4)(x), strict=True):
        expected = meaning(op, dtype, *(x, np.full_like(x, c.value))[::side])
        assert_identical(actual, expected, (op, c, side), signed_zeros=False)


@pytest.mark.parametrize("dtype", PRINTED, ids=str)
def test_select(dtype):
    a, b = pairs(dtype)
    condition = np.arange(len(a)) % 3 == 0
    functions = [applying("select"), lambda c, a, _: apply("select", c, a, const(1, dtype))]
    between, with_one = mapper(functions, [DType.BOOL, dtype, dtype])(condition, a, b)
    assert_identical(between, np.where(condition, a, b), "select")
    assert_identical(with_one, np.where(condition, a, np.ones_like(a)), "select")


@on_each_isa
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_only_fma_is_fused(dtype, isa):
    step = 2.0 ** -(np.finfo(dtype.numpy).nmant - 2)
    functions = [applying("fma"), lambda a, b, c: apply("add", apply("mul", a, b), c)]
    fused, separate = mapper(functions, [dtype] * 3, isa=isa)([1 + step], [1 - step], [-1])
    assert (fused[0], separate[0]) == (-step * step, 0)


def check_casts(source, lanes, isa):
    x = np.concatenate([edges(source), noise(source, 2000, 0)])
    if source.bits == 16:
        x = from_bits(np.arange(2**16), source)
    targets = [dtype for dtype in PRINTED if dtype is not source]
    results = mapper([lambda x, dtype=dtype: cast(x, dtype) for dtype in targets], [source], lanes, isa)(x)
    for dtype, actual in zip(targets, results, strict=True):
        defined = np.full(len(x), True)
        if source.is_float and dtype.is_integer:
            lo, hi = (-1, 2.0**64) if dtype is DType.U64 else (-(2.0**63), 2.0**63)
            defined = (convert(x, DType.F64) > lo) & (convert(x, DType.F64) < hi)
        assert_identical(actual[defined], convert(x[defined], dtype), (source, dtype))


@on_each_isa
@pytest.mark.parametrize("source", PRINTED, ids=str)
def test_casts_on_vectors(source, isa):
    check_casts(source, 8, isa)


@pytest.mark.parametrize("source", PRINTED, ids=str)
def test_casts_on_scalars(source):
    check_casts(source, 1, None)


@on_each_isa
@pytest.mark.parametrize("half", [DType.F16, DType.BF16], ids=str)
def test_narrowing_rounds_every_tie_to_even(half, isa):
    with np.errstate(all="ignore"):
        values = from_bits(np.arange(2**16), half).astype(np.float64)
        ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
        x = np.concatenate([np.nextafter(ties, np.float32(0)), ties, np.nextafter(ties, ties * 2)])
    assert_identical(mapper([lambda x: cast(x, half)], [DType.F32], isa=isa)(x)[0], convert(x, half), half)


def test_bitcasts_keep_every_bit():
    bits = np.arange(2**16).astype(np.uint16)
    through = [lambda x, half=half: bitcast(bitcast(x, half), DType.U16) for half in (DType.F16, DType.BF16)]
    for result in mapper(through, [DType.U16])(bits):
        assert_identical(result, bits, "bitcast")


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_half_conversions_call_no_library(isa):
    functions = [
        lambda a, b, c: cast(a, DType.F16),
        lambda a, b, c: cast(b, DType.F64),
        lambda a, b, c: cast(c, DType.F16),
    ]
    functions += [lambda a, b, c: cast(a, DType.BF16), lambda a, b, c: cast(b, DType.I32)]
    target = target_for(isa)
    assembly = target.assembly(target.source(mapping(functions, [DType.F64, DType.F16, DType.I8], 16)))
    assert not re.findall(r"__\w*(?:hf|bf|h2f|f2h)\w*", assembly)


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_every_float32_op_compiles_for_every_isa(isa):
    ops = [op for op, entry in OPS.items() if DType.F32 in entry.accepts and op != "select"]
    target = target_for(isa)
    binary = target.build(target.source(mapping(map(applying, ops), [DType.F32] * 3, isa.vector_bytes // 4)))
    assert (binary[:4], binary[18]) == (b"\x7fELF", 183 if isa.is_arm else 62)
