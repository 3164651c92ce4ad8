"""Statements, threads, faults and loading."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cpu_kernels import ISAS, RUNNABLE, buffer, compiled, kernel, run, target_for, var

from ingot.errors import ToolchainError
from ingot.index import ALWAYS, ZERO, Symbol, less
from ingot.ir.dtypes import DType
from ingot.ir.loops import Declare, For, If, Let, LoopKind, Store
from ingot.ir.memory import Memory
from ingot.ir.values import Fault, Temp, apply, checked, const, load
from ingot.targets.cpu import launch

I32, N = DType.I32, Symbol("n", 0, np.inf)
X, Y, Z = (Temp(name, I32) for name in "xyz")


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def adding(amount):
    block, data = var("block", N), buffer("data", I32, N)
    body = [Let(X, load(data, block)), Let(Y, apply("add", X, const(amount, I32))), Store(data, block, Y, ALWAYS)]
    return kernel([data], body, block, [N])


@pytest.mark.parametrize("blocks", [1, 2, 3, 1000])
def test_each_block_runs_once(blocks, threads):
    data = np.zeros(blocks + 1, np.int32)
    run(adding(1), [data], blocks=blocks, symbols=[blocks])
    assert data.tolist() == [1] * blocks + [0]


def test_kernels_run_without_openmp(monkeypatch, threads):
    monkeypatch.setattr(launch, "openmp", lambda: None)
    data = np.zeros(9, np.int32)
    run(adding(1), [data], blocks=9, symbols=[9])
    assert data.tolist() == [1] * 9


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this build of PyTorch has no OpenMP")
def test_the_openmp_of_pytorch_is_found():
    assert set(launch.openmp()) == set(launch.OPENMP)


def test_threads_build_load_and_launch_kernels_of_one_name():
    shared = compiled(adding(1))

    def work(amount):
        own, data = compiled(adding(amount)), np.zeros(64, np.int32)
        for launcher in [own, shared] * 20:
            launcher(64, data.ctypes.data, 64)
        return set(data.tolist())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(2, 8))) == [{20 * (amount + 1)} for amount in range(2, 8)]
    gc.collect()
    data = np.zeros(1, np.int32)
    shared(1, data.ctypes.data, 1)
    assert data[0] == 1


@pytest.mark.parametrize("size", [0, 1, 16, 37])
def test_a_sum_through_loops_branches_and_a_stack_buffer(size):
    data, out, partial = buffer("data", I32, N), buffer("out", I32, 1), buffer("partial", I32, 8, Memory.REGISTERS)
    step, lane = var("step", (N + 7) // 8), var("lane", 8)

    def add(to, at, value):
        return Let(X, value), Let(Y, load(to, at)), Let(Z, apply("add", X, Y)), Store(to, at, Z, ALWAYS)

    def vector(mask):
        return (For(lane, LoopKind.VECTOR, add(partial, lane, load(data, step * 8 + lane, mask))),)

    body = [
        Declare(partial),
        For(lane, LoopKind.VECTOR, (Store(partial, lane, const(0, I32), ALWAYS),)),
        For(step, LoopKind.SERIAL, (If(less(step * 8 + 7, N), vector(ALWAYS), vector(less(step * 8 + lane, N))),)),
        For(lane, LoopKind.UNROLLED, add(out, ZERO, load(partial, lane))),
    ]
    result = np.zeros(1, np.int32)
    run(kernel([data, out], body, symbols=[N]), [np.arange(1, 99, dtype=np.int32), result], symbols=[size])
    assert result[0] == size * (size + 1) // 2


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, LoopKind.VECTOR], ids=lambda kind: kind.value)
def test_a_failed_check_raises_its_own_fault(kind, threads):
    block, lane, data, ok = var("block", 4), var("lane", 8), buffer("data", I32, 32), Temp("ok", DType.BOOL)
    faults = (Fault(IndexError, 'a "large" one\n'), Fault(ZeroDivisionError, "a zero"))
    at = block * 8 + lane
    body = (
        Let(X, load(data, at)),
        Let(ok, apply("lt", X, const(10, I32))),
        Let(Y, checked(X, ok, faults[0], less(at, N))),
        Let(nonzero := Temp("nonzero", DType.BOOL), apply("ne", X, const(0, I32))),
        Let(Z, checked(Y, nonzero, faults[1])),
        Store(data, at, Z, ALWAYS),
    )
    launcher = compiled(kernel([data], [For(lane, kind, body)], block, [N], faults))
    for place, value, fault in [(29, 10, faults[0]), (3, 0, faults[1]), (30, 10, None)]:
        array = np.ones(32, np.int32)
        array[place] = value
        if fault is None:
            launcher(4, array.ctypes.data, 30)
        else:
            with pytest.raises(fault.error, match=fault.message):
                launcher(4, array.ctypes.data, 30)
        assert array.tolist() == [int(at != place) for at in range(32)]


def test_bad_code_is_a_toolchain_error():
    with pytest.raises(ToolchainError, match="could not compile"):
        target_for(None).build("define nonsense")
    with pytest.raises(ToolchainError, match="could not load the kernel test"):
        target_for(None).load(adding(1), b"not an object file")


def test_code_for_another_machine_is_not_loaded():
    with pytest.raises(ToolchainError, match="cannot run on"):
        compiled(adding(1), next(isa for name, isa in ISAS.items() if name not in RUNNABLE))


def test_the_toolchain_tells_instruction_sets_apart():
    assert len({target_for(isa).toolchain for isa in ISAS.values()}) == len(ISAS)
