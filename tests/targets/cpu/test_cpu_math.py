"""The error bounds of docs/numerics.md, against float64."""

import numpy as np
import pytest
import torch
from cpu_kernels import RUNNABLE, assert_identical, mapper, on_each_isa

from ingot.ir.dtypes import DType
from ingot.ir.ops import OPS
from ingot.ir.values import apply
from ingot.targets.cpu.arithmetic import ARITHMETIC
from ingot.targets.cpu.elementary import ELEMENTARY

ULPS = {
    "exp": 1.1, "exp2": 1.1, "expm1": 2.0, "log": 1.3, "log2": 1.3, "log10": 1.3, "log1p": 1.5, "tanh": 2.5,
    "erf": 1.3, "sin": 1.6, "cos": 1.6, "rsqrt": 1.5, "fast_exp2": 2.0, "fast_reciprocal": 0.5,
}  # fmt: skip
POW_ULPS = 0.6
TINY = np.finfo(np.float32).tiny
SIZES = [0, 1e-45, 1e-39, TINY, 0.5, 1, 2, 2.5, 3, 88.72, 88.73, 103.9, 127.9, 128, 2**23 + 1, 2**24, 3.4e38, np.inf]
EDGES = np.array([np.nan, *SIZES, *(-float(size) for size in SIZES)], np.float32)


def function(op, isa=None, lanes=16, dtype=DType.F32):
    call = mapper([lambda *operands: apply(op, *operands)], [dtype] * OPS[op].arity, lanes, isa)
    return lambda *columns: call(*columns)[0]


def worst_error(op, actual, *columns):
    """In units of the last place. NaNs and the signs of zeros have to match outright."""
    with np.errstate(all="ignore"):
        wide = [column.astype(np.float64) for column in columns]
        exact = torch.erf(torch.from_numpy(wide[0])).numpy() if op == "erf" else OPS[op].meaning(*wide)
        assert np.array_equal(np.isnan(actual), np.isnan(exact)), op
        assert np.array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0])), op
        if op == "fast_exp2":
            exact = np.where((exact < TINY) & (actual == 0), 0, exact)
        actual, exact = (np.clip(side.astype(np.float64), -(2.0**128), 2.0**128) for side in (actual, exact))
        ulp = np.ldexp(1.0, np.frexp(np.maximum(abs(exact), TINY))[1] - 24)
        return np.nanmax(abs(actual - exact) / ulp, initial=0)


def samples(size, seed=0):
    random = np.random.default_rng(seed)
    anywhere = random.integers(0, 2**32, size, dtype=np.uint32).view(np.float32)
    usual = random.normal(size=size) * 2.0 ** random.integers(-3, 8, size)
    near_zeros_of_sine = np.arange(50_000) * np.pi / 2
    return np.concatenate([EDGES, anywhere, usual.astype(np.float32), near_zeros_of_sine.astype(np.float32)])


def powers(size, seed=0):
    """Bases and exponents whose powers span the whole range."""
    random = np.random.default_rng(seed)
    x = samples(size, seed)
    with np.errstate(all="ignore"):
        y = (random.uniform(-155, 130, len(x)) / np.log2(abs(x))).astype(np.float32)
        y[::2] = np.rint(y[::2])
    return [np.concatenate([a.ravel(), b]) for a, b in zip(np.meshgrid(EDGES, EDGES), (x, y), strict=True)]


@on_each_isa
@pytest.mark.parametrize("op", ULPS)
def test_error_bound(op, isa):
    x = samples(50_000)
    assert worst_error(op, function(op, isa)(x), x) <= ULPS[op]


@on_each_isa
def test_error_bound_of_pow(isa):
    x, y = powers(100_000)
    assert worst_error("pow", function("pow", isa)(x, y), x, y) <= POW_ULPS


@pytest.mark.slow
@pytest.mark.parametrize("op", ULPS)
def test_error_bound_on_every_61st_float(op):
    compiled, chunk = function(op), 2**24
    pieces = (np.arange(at, at + chunk, 61).astype(np.uint32).view(np.float32) for at in range(0, 2**32, chunk))
    worst = max(worst_error(op, compiled(x), x) for x in pieces)
    print(f"{op}: {worst:.2f} ulp")
    assert worst <= ULPS[op]


@pytest.mark.slow
def test_error_bound_of_pow_on_many_pairs():
    compiled, pairs = function("pow"), (powers(200_000, seed) for seed in range(25))
    worst = max(worst_error("pow", compiled(x, y), x, y) for x, y in pairs)
    print(f"pow: {worst:.2f} ulp")
    assert worst <= POW_ULPS


@pytest.mark.parametrize("op", ELEMENTARY)
def test_the_bits_depend_on_neither_lanes_nor_isa(op):
    columns = powers(2000) if op == "pow" else [samples(2000)]
    expected = function(op, lanes=1)(*columns)
    assert_identical(function(op, lanes=32)(*columns), expected, op)
    assert_identical(function(op, next(iter(RUNNABLE.values())), lanes=3)(*columns), expected, op)


def test_exact_cases_are_exact():
    n = np.arange(-149, 128, dtype=np.float32)
    assert_identical(function("exp2")(n), np.ldexp(np.float32(1), n.astype(int)), "exp2")
    assert_identical(function("log2")(np.ldexp(np.float32(1), n.astype(int))), n, "log2")
    assert function("log10")(10.0 ** np.arange(11)).tolist() == list(range(11))
    assert function("pow")([2, 3, -3, 10, 49], [10, 4, 3, 7, 0.5]).tolist() == [1024, 81, -27, 1e7, 7]
    assert function("exp")([0, -np.inf]).tolist() == [1, 0]
    for op in ("tanh", "erf"):
        assert function(op)([np.inf, 20, -20]).tolist() == [1, 1, -1]


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
@pytest.mark.parametrize("lanes", [1, 4])
def test_library_functions(dtype, lanes):
    ops = [op for op in OPS if op not in ARITHMETIC and dtype in OPS[op].accepts]
    x, y = np.random.default_rng(0).uniform(-2, 2, (2, 200)).astype(dtype.numpy)
    functions = [lambda *operands, op=op: apply(op, *operands[: OPS[op].arity]) for op in ops]
    for op, actual in zip(ops, mapper(functions, [dtype] * 2, lanes)(x, y), strict=True):
        with np.errstate(all="ignore"):
            expected = OPS[op].meaning(*(x, y)[: OPS[op].arity])
        np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(dtype.numpy).eps, err_msg=op)
