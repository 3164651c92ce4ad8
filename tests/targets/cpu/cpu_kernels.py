"""Builds small kernels by hand, and runs them on NumPy arrays."""

from functools import cache

import numpy as np
import pytest

from ingot.index import ALWAYS, Var, as_expr
from ingot.ir.dtypes import from_bits, to_bits
from ingot.ir.loops import For, Kernel, Let, LoopKind, Store, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Temp, load
from ingot.targets.cpu import AVX2, AVX512, NEON, SSE2, CpuTarget, Isa

ISAS = {"sse2": SSE2, "avx2": AVX2, "avx512": AVX512, "neon": NEON}
RUNNABLE = {name: isa for name, isa in ISAS.items() if isa.runs_on(Isa.host())}
on_each_isa = pytest.mark.parametrize("isa", RUNNABLE.values(), ids=RUNNABLE)
target_for = cache(CpuTarget)


def var(name, extent):
    return Var(name, as_expr(extent))


def buffer(name, dtype, size, memory=Memory.GLOBAL):
    return Buffer(name, dtype, as_expr(size), memory, dtype.size)


def kernel(parameters, body, block=None, symbols=(), faults=()):
    written = frozenset(s.buffer for s in statements(body) if isinstance(s, Store)) & frozenset(parameters)
    block = var("block", 1) if block is None else block
    return Kernel("test", tuple(parameters), written, tuple(symbols), block, var("thread", 1), (), faults, tuple(body))


def compiled(k, isa=None):
    target = target_for(isa)
    return target.load(k, target.build(target.source(k)))


def run(k, arrays, isa=None, blocks=1, symbols=()):
    compiled(k, isa)(blocks, *(array.ctypes.data for array in arrays), *symbols)


def mapping(functions, dtypes, lanes):
    """A kernel that applies each function to one element of each input. Each block does `lanes` elements."""
    block, lane = var("block", 2**24), var("lane", lanes)
    at = block * lanes + lane
    inputs = [buffer(f"in{n}", dtype, 2**24 * lanes) for n, dtype in enumerate(dtypes)]
    operands = [Temp(f"x{n}", dtype) for n, dtype in enumerate(dtypes)]
    body, outputs = [Let(x, load(source, at)) for x, source in zip(operands, inputs, strict=True)], []
    for n, function in enumerate(functions):
        value = function(*operands)
        outputs.append(buffer(f"out{n}", value.dtype, 2**24 * lanes))
        body += [Let(result := Temp(f"y{n}", value.dtype), value), Store(outputs[-1], at, result, ALWAYS)]
    return kernel(inputs + outputs, [For(lane, LoopKind.VECTOR, tuple(body))], block)


def mapper(functions, dtypes, lanes=16, isa=None):
    """`mapping` as a function from arrays to a list of arrays."""
    k = mapping(functions, dtypes, lanes)
    launch, outputs = compiled(k, isa), k.parameters[len(dtypes) :]

    def call(*columns):
        size = len(columns[0])
        blocks = -(-size // lanes)
        arrays = [np.resize(to_bits(c, dtype), blocks * lanes) for c, dtype in zip(columns, dtypes, strict=True)]
        results = [np.empty(blocks * lanes, f"uint{output.dtype.bits}") for output in outputs]
        launch(blocks, *(array.ctypes.data for array in arrays + results))
        return [from_bits(bits[:size], output.dtype) for bits, output in zip(results, outputs, strict=True)]

    return call


def assert_identical(actual, expected, what, signed_zeros=True):
    """Equal, where any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected, err_msg=str(what))
    if signed_zeros and expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), err_msg=str(what))
