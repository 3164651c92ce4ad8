"""The simulator on kernels that are built by hand: right ones give right values, and each fault is noticed."""

import math
import random
import re

import pytest
import torch

from ingot.errors import SimulationError
from ingot.index import ALWAYS, ZERO, Loaded, Symbol, Var, as_expr, ceildiv, equal, less, xor
from ingot.ir.dtypes import DType
from ingot.ir.loops import Barrier, Declare, For, If, Kernel, Let, LoopKind, Move, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Fault, Shuffle, Temp, apply, bitcast, cast, checked, const, index_value, load
from ingot.targets.simulator import launch, simulate

F32, I64 = DType.F32, DType.I64
N = Symbol("n", 0, math.inf)
B, T = Var("b", as_expr(4)), Var("t", as_expr(32))
ONE = const(1, F32)


def buffer(name, size, memory=Memory.GLOBAL, dtype=F32, alignment=16):
    return Buffer(name, dtype, as_expr(size), memory, alignment)


X, Y = buffer("x", 512), buffer("y", 512)
S, R = buffer("s", 128, Memory.SHARED), buffer("r", 8, Memory.REGISTERS)
OWN = B * 32 + T


def store(to, index, value=ONE, mask=ALWAYS):
    return Store(to, as_expr(index), value, mask)


def read(source, index, mask=ALWAYS):
    return Let(Temp("v", source.dtype), load(source, as_expr(index), mask))


def move(destination, to, source, start, count=4, mask=ALWAYS):
    return Move(destination, as_expr(to), source, as_expr(start), count, mask)


def loop(var, *body):
    return For(var, LoopKind.SERIAL, body)


def kernel_of(body, parameters=(X, Y), symbols=(), block=B, thread=T):
    """The last parameter is the written one."""
    return Kernel("probe", parameters, frozenset(parameters[-1:]), symbols, block, thread, (S,), (), tuple(body))


def run(*body, blocks=4, seed=0, **keywords):
    x, y = torch.arange(512.0), torch.full((512,), -1.0)
    simulate(kernel_of(body, **keywords), seed)(blocks, x.data_ptr(), y.data_ptr())
    return x, y


@pytest.fixture(params=["one wave", "a wave per block"])
def waves(request, monkeypatch):
    if request.param != "one wave":
        monkeypatch.setattr(launch, "WAVE_LANES", 1)


@pytest.mark.parametrize("n", [1, 33, 50_001])
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.F16, DType.I8, DType.BOOL], ids=str)
def test_a_ragged_map_with_a_symbol_and_an_argument(n, dtype):
    x, y, k = buffer("x", N, dtype=dtype), buffer("y", N, dtype=dtype), buffer("k", 1, Memory.ARGUMENT)
    block = Var("b", ceildiv(N, 32))
    at = block * 32 + T
    scaled = apply("mul", cast(load(x, at, less(at, N)), F32), load(k, ZERO))
    kernel = kernel_of([store(y, at, cast(scaled, dtype), less(at, N))], (x, k, y), (N,), block)
    source = (torch.arange(n) % 61 - 30).to(getattr(torch, dtype.value))
    result = torch.empty_like(source)
    simulate(kernel)(-(-n // 32), source.data_ptr(), 1.7, result.data_ptr(), n)
    assert torch.equal(result, (source.float() * 1.7).to(source.dtype))


def test_a_row_sum_through_registers_shuffles_and_shared_memory(waves):
    thread, k = Var("t", as_expr(64)), Var("k", as_expr(2))
    sums = [Temp(f"sum{at}", F32) for at in range(6)]
    x, y = run(
        Declare(R),
        store(R, 0, const(0, F32)),
        loop(k, store(R, 0, apply("add", load(R, ZERO), load(X, B * 128 + k * 64 + thread)))),
        Let(sums[0], load(R, ZERO)),
        *(Let(sums[at + 1], apply("add", sums[at], Shuffle(sums[at], 1 << at))) for at in range(5)),
        store(S, thread // 32, sums[-1], equal(thread % 32, 0)),
        Barrier(),
        store(Y, B, apply("add", load(S, ZERO), load(S, as_expr(1))), equal(thread, 0)),
        thread=thread,
    )
    assert torch.equal(y[:4], x.view(4, 128).sum(1))


def test_moves_through_shared_memory_and_registers(waves):
    x, y = run(
        move(S, T * 4, X, OWN * 4),
        Barrier(),
        Declare(R),
        move(R, 4, S, xor(T, 1) * 4),
        move(Y, OWN * 4, R, 4),
    )
    assert torch.equal(y, x.view(-1, 2, 4).flip(1).flatten())


def test_a_failed_mask_gives_zero_in_registers_and_leaves_memory_alone():
    _, y = run(Declare(R), move(R, 0, X, 508 + T * 4, mask=less(T, 1)), move(Y, T * 4, R, 0, mask=less(T, 2)), blocks=1)
    assert y[:9].tolist() == [508, 509, 510, 511, 0, 0, 0, 0, -1]
    _, y = run(store(Y, T, load(X, T + 511, less(T, 1))), blocks=1)
    assert y[:3].tolist() == [511, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_blocks_take_their_own_branches_and_trip_counts(waves, seed):
    own, k = Temp("own", F32), Var("k", B)
    _, y = run(
        Let(own, cast(index_value(B), F32)),
        Declare(R),
        store(R, 0),
        loop(k, store(R, 0, apply("add", load(R, ZERO), own)), Barrier()),
        If(equal(B % 2, 0), (store(S, T, load(R, ZERO)), Barrier()), (Barrier(), store(S, T, own), Barrier())),
        store(Y, OWN, load(S, 31 - T)),
        seed=seed,
    )
    assert y[:128].view(4, 32).tolist() == [[value] * 32 for value in (1, 1, 5, 3)]


def test_bitcasts_keep_bits():
    sign = const(-(2**31), DType.I32)
    x, y = run(store(Y, OWN, bitcast(apply("xor", bitcast(load(X, OWN), DType.I32), sign), F32)))
    assert torch.equal(y[:128].view(torch.int32), (-x[:128]).view(torch.int32))


def test_a_checked_gather_raises_only_where_its_mask_holds():
    def gather(mask):
        at, safe = index_value(T * 20), Temp("safe", I64)
        check = checked(at, apply("lt", at, const(512, I64)), Fault(IndexError, "too far"), mask)
        return run(Let(safe, check), store(Y, OWN, load(X, Loaded(safe, as_expr(512)))))[1]

    assert gather(less(T, 26))[24:28].tolist() == [480, 500, 0, 0]
    with pytest.raises(IndexError, match="too far"):
        gather(less(T, 27))


FIRST = equal(T, 0)
FILL = (store(S, T), Barrier())
FAULTS = {
    "block 3, thread 31 reads x[512], which is out of bounds": [read(X, OWN + 385)],
    "block 0, thread 0 writes y[-1], which is out of bounds": [store(Y, OWN - 1)],
    "thread 8 writes r[8], which is out of bounds": [Declare(R), store(R, T)],
    "thread 31 writes s[128], which is out of bounds": [store(S, T + 97)],
    "reads x[512], which is out of bounds": [Declare(R), move(R, 0, X, 512)],
    "writes `x`, which the kernel declares as only read": [store(X, OWN)],
    "thread 1 moves from or to x[2], which is misaligned for 16 bytes": [Declare(R), move(R, 0, X, T * 2)],
    "r[1], which is misaligned for 8 bytes": [Declare(R), move(R, 1, X, 0, count=2)],
    "moves 12 bytes at once": [Declare(R), move(R, 0, X, 0, count=3)],
    "thread 1 reads r[0], which is unwritten": [Declare(R), store(R, 0, mask=FIRST), read(R, 0)],
    "reads r[1], which is unwritten": [Declare(R), store(R, 0), move(Y, OWN * 4, R, 0)],
    "reads r[2], which is unwritten": [Declare(R), store(R, 2), Declare(R), read(R, 2)],
    "thread 31 reads s[32], which is unwritten": [*FILL, read(S, T + 1)],
    "block 3, thread 0 reads s[0], which is unwritten": [If(less(B, 3), FILL), read(S, T)],
    "thread 1 reads s[4], which is unwritten": [move(S, T * 4, X, 0, mask=FIRST), Barrier(), read(S, T * 4)],
    "writes s[0], in a race with a write": [store(S, T // 2)],
    "thread 0 writes s[31], in a race with a write": [store(S, T), store(S, 31 - T)],
    "thread 0 reads s[31], in a race with a write": [store(S, T), read(S, 31 - T)],
    "thread 0 writes s[0], in a race with a read": [*FILL, read(S, 0), store(S, T)],
    "thread 31 writes s[0], in a race with a read": [*FILL, read(S, 0), store(S, 31 - T, mask=equal(T, 31))],
    "writes s[1], in a race with a read": [*FILL, read(S, 1), read(S, T), store(S, T, mask=equal(T, 1))],
    "thread 0, whose asynchronous move is still in flight": [move(S, T * 4, X, 0), read(S, T * 4)],
    "thread 0 writes s[0], in a race with a write": [move(S, T * 4, X, 0), move(S, T * 4, X, 4)],
    "writes y[0], in a race with a read": [move(S, T * 4, Y, OWN * 4), store(Y, OWN * 4, mask=equal(B, 0))],
    "writes y[0], in a race with a write": [store(Y, T)],
    "in a race with a write by block": [store(Y, OWN), Barrier(), store(Y, (OWN + 32) % 128)],
    "in a race with a": [read(Y, (OWN + 32) % 128), Barrier(), store(Y, OWN)],
    "thread 0 reads y[31], in a race with a write by block 0, thread 31": [
        If(equal(B, 0), (store(Y, T), read(Y, 31 - T)))
    ],
    "thread 5 diverges": [If(less(T, 5), (Barrier(),))],
    "thread 1 diverges": [loop(Var("k", T), Barrier())],
    "uses `v`, which is not defined": [If(less(B, 2), (read(X, 0),)), store(Y, OWN, Temp("v", F32))],
    "uses `r`, which is not declared": [loop(Var("k", as_expr(2)), Declare(R)), store(R, 0)],
    "puts i64 where f32 belongs": [store(Y, OWN, const(1, I64))],
    "a lane outside its warp": [store(Y, OWN, Shuffle(ONE, 32))],
    "a statement that a GPU cannot run": [For(Var("k", as_expr(4)), LoopKind.VECTOR, ())],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_noticed(waves, message):
    with pytest.raises(SimulationError, match=re.escape(message)):
        run(*FAULTS[message])


def test_the_message_names_the_kernel_the_thread_and_the_statement():
    with pytest.raises(SimulationError) as caught:
        run(loop(Var("k", as_expr(2)), store(S, T), read(S, 31 - T)))
    assert str(caught.value) == (
        "in kernel probe, block 0, thread 0 reads s[31], in a race with a write by block 0, thread 31\n  v = s[-t + 31]"
    )


def test_a_shuffle_needs_whole_warps():
    with pytest.raises(SimulationError, match="a warp of only 16 threads"):
        run(Let(Temp("v", F32), Shuffle(ONE, 1)), thread=Var("t", as_expr(48)))


def test_races_are_exactly_the_unordered_pairs(waves):
    """Random accesses to one element, against the definition applied to every pair."""
    rng, verdicts = random.Random(0), set()
    for _ in range(250):
        body, accesses, epoch = [], [], 0
        for _ in range(rng.randint(2, 5)):
            block, thread, writes = rng.choice([0, 1, 1, 1, 1, 2]), rng.randrange(3), rng.random() < 0.3
            body.append((store if writes else read)(Y, 0, mask=equal(B, block) & equal(T, thread)))
            accesses.append((block, epoch, thread, writes))
            if rng.random() < 0.5:
                body, epoch = [*body, Barrier()], epoch + 1
        racy = any(a[3] and (a[0] != b[0] or (a[1] == b[1] and a[2] != b[2])) for a in accesses for b in accesses)
        verdicts.add(racy)
        if racy:
            with pytest.raises(SimulationError, match="race"):
                run(*body)
        else:
            run(*body)
    assert verdicts == {True, False}


def test_alignment_is_of_real_addresses():
    x, y = torch.arange(516.0), torch.zeros(512)
    loose = buffer("x", 512, alignment=4)
    launcher = simulate(kernel_of([move(Y, T * 4, loose, T * 4 + 1)], (loose, Y)))
    launcher(1, x[3:].data_ptr(), y.data_ptr())
    assert torch.equal(y[:128], x[4:132])
    with pytest.raises(SimulationError, match="misaligned"):
        launcher(1, x.data_ptr(), y.data_ptr())


@pytest.mark.parametrize(
    ("blocks", "offsets", "symbols", "message"),
    [
        (0, (0, 512), [1], "0 blocks"),
        (1, (0, 512), [], "2 arguments, where it takes 3"),
        (1, (0, 512), [-1], "n = -1"),
        (1, (0, 513), [1], "`y` at .* misaligned for 16 bytes"),
        (1, (0, 508), [1], "`x` and `y` overlapping"),
    ],
)
def test_a_launch_keeps_the_kernels_promises(blocks, offsets, symbols, message):
    memory = torch.zeros(2048)
    with pytest.raises(SimulationError, match=message):
        simulate(kernel_of([], symbols=(N,)))(blocks, *(memory[at:].data_ptr() for at in offsets), *symbols)
