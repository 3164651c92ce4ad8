"""Whole schedules, lowered: their collectives and addresses, and that the simulator notices when one is damaged."""

import re
from dataclasses import replace

import pytest
import torch

import ingot
from ingot.errors import SimulationError
from ingot.index import ALWAYS, FloorDiv, Mod, Predicate
from ingot.ir.loops import Barrier, Declare, For, Let, LoopKind, Move, Store, statements
from ingot.ir.memory import Memory
from ingot.ir.values import Load, load
from ingot.lower import lower
from ingot.lower.visit import expressions, map_statement
from ingot.targets.simulator import simulate


def scheduled(f, x, steps, target="sm_90a", **keywords):
    s = ingot.Schedule(f, x, target=target, **keywords)
    s.restart(steps)
    return s


def kernel_of(s):
    (kernel,) = lower(s._schedule).kernels
    return kernel


def ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 251.0).view(shape)


# Collectives


@pytest.mark.parametrize(
    ("threads", "distances", "barriers"),
    [(32, [16, 8, 4, 2, 1], 0), (64, [16, 8, 4, 2, 1], 1), (256, [16, 8, 4, 2, 1, 4, 2, 1], 1), (24, [], 1)],
)
def test_threads_combine_by_shuffles_within_a_warp_and_through_memory_beyond(threads, distances, barriers):
    x = ramp(threads)
    kernel = scheduled(torch.sum, x, "s['sum_0'].parallelize(0, 'thread.x')").compile()
    assert [int(n) for n in re.findall(r"shuffle\(\w+, (\d+)\)", kernel.loops)] == distances
    assert kernel.loops.count("barrier") == barriers
    assert kernel(x) == x.sum()


# Damage

TRANSPOSE = """
    s['add_0'].parallelize(1, 'thread.x')
    s['add_0'].store_in('shared')
    s['add_0'].cache_read('in0')
    s['mul_1'].split(1, 32)
    s['mul_1'].parallelize(2, 'thread.x')
"""


def run_damaged(damage):
    def everywhere(block):
        return tuple(new for old in block if (new := damage(map_statement(old, block=everywhere))) is not None)

    x, y = ramp(20, 32), torch.zeros(32, 20)
    kernel = kernel_of(scheduled(lambda x: ((x + 1).T * 2).contiguous(), x, TRANSPOSE))
    body = everywhere(kernel.body)
    shared = {s.buffer for s in statements(body) if isinstance(s, Store) and s.buffer.memory is Memory.SHARED}
    simulate(replace(kernel, body=body, shared=tuple(shared)))(1, x.data_ptr(), y.data_ptr())
    assert torch.equal(y, (x + 1).T * 2)


def test_the_kernel_is_right_before_it_is_damaged():
    run_damaged(lambda statement: statement)


def test_a_removed_barrier_is_a_race():
    where = r"block 0, thread \d+ reads add_0\[\d+\], in a race with a write by block 0, thread \d+\n  t\d+ = add_0\["
    with pytest.raises(SimulationError, match=where):
        run_damaged(lambda statement: None if isinstance(statement, Barrier) else statement)


def test_a_removed_guard_is_a_stray_write():
    def unguarded(statement):
        return replace(statement, mask=ALWAYS) if isinstance(statement, Store) else statement

    with pytest.raises(SimulationError, match=r"thread \d+ writes out0\[\d+\], .*\n  out0\[.*\] = t\d+$"):
        run_damaged(unguarded)


@pytest.mark.parametrize("name", ["add_0", "in0_cache"])
def test_a_shrunk_buffer_is_out_of_bounds(name):
    def shrunk(statement):
        def smaller(b):
            return type(b)(b.name, b.dtype, b.size - 1, b.memory, b.alignment) if b.name == name else b

        match statement:
            case Declare() | Store():
                return replace(statement, buffer=smaller(statement.buffer))
            case Let(temp, Load() as value):
                return Let(temp, load(smaller(value.buffer), value.index, value.mask))
        return statement

    with pytest.raises(SimulationError, match=rf"thread \d+ writes {name}\[(\d+)\], .* the size is \1\n  {name}\["):
        run_damaged(shrunk)


# Addresses


def divisions(kernel):
    def inside(e):
        for atom in (atom for monomial, _ in e.terms for atom in monomial if hasattr(atom, "left")):
            yield from [atom] * isinstance(atom, FloorDiv | Mod)
            yield from inside(atom.left)

    parts = [e for part in expressions(kernel.body) for e in (part.margins if isinstance(part, Predicate) else [part])]
    return [atom for e in parts for atom in inside(e)]


def test_unpacking_nibbles_is_one_flat_loop_of_vectors(place):
    def unpack(x):
        return torch.stack([x >> 4, x & 15], dim=-1).view(*x.shape[:-1], -1) * 2

    s = ingot.Schedule.automatic(unpack, torch.empty(2, 4096, 5504, dtype=torch.uint8), target="sm_90a")
    kernel = kernel_of(s)
    everything = list(statements(kernel.body))
    (store,) = (move for move in everything if isinstance(move, Move) and move.destination in kernel.written)
    assert store.to is (kernel.block * kernel.thread.extent + kernel.thread) * 16
    assert all(loop.kind is LoopKind.UNROLLED for loop in everything if isinstance(loop, For))
    scalars = [s.value if isinstance(s, Let) else s for s in everything if isinstance(s, Let | Store)]
    assert all(each.buffer.memory is Memory.REGISTERS for each in scalars if isinstance(each, Load | Store))
    assert {move.count for move in everything if isinstance(move, Move)} == {8, 16}
    # What is left picks a register in an unrolled loop, and so is a constant in the machine code.
    assert all(atom.leaves.isdisjoint((kernel.block, kernel.thread)) for atom in divisions(kernel))
    x = ramp(2, 9, 5504).to(place.device, torch.uint8)
    assert torch.equal(place.compile(unpack)(x), unpack(x))


@pytest.mark.parametrize("most", [100, 2**20], ids=["32 bits", "64 bits"])
def test_a_division_by_a_size_is_a_multiply(most, place):
    x = ramp(5, 7).to(place.device)
    steps = "s['add_0'].merge(0); s['add_0'].split(0, 8); s['add_0'].vectorize(1); s['add_0'].parallelize(0, 'block.x')"
    f = lambda x: x + x[0]  # noqa: E731
    kernel = scheduled(f, x, steps, place.target, dynamic={(0, 0): most, (0, 1): most}).compile()
    assert ">> 62" in kernel.loops
    assert not re.search(r"(//|%) s\d", kernel.loops.partition("\n")[2])
    for shape in [(5, 7), (2, 2), (100, 3), (9, 97), (4, 64)]:
        x = ramp(*shape).to(place.device)
        assert torch.equal(kernel(x), f(x))


LARGE = {
    "pointwise": lambda x: x + 1,
    "transpose": lambda x: x.T.contiguous(),
    "rows": lambda x: x.amax(1),
    "columns": lambda x: x.amax(0),
    "all": lambda x: x.argmax(),
}
BEYOND_32_BITS = (2**16 + 8, 2**15 + 16)


@pytest.mark.parametrize("name", LARGE)
def test_addresses_are_64_bits_only_where_they_must_be(name):
    for shape, is_wide in (((2**15, 2**15), False), (BEYOND_32_BITS, True)):
        s = ingot.Schedule.automatic(LARGE[name], torch.empty(shape, dtype=torch.uint8), target="sm_90a", kernel=0)
        assert bool(re.search(r"in0\[[^]]*\(i64\)", s.compile().source)) == is_wide


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_more_than_two_billion_elements(name, dynamic):
    x = torch.randint(0, 100, BEYOND_32_BITS, dtype=torch.uint8, device="cuda")
    x[-1] = 100 + torch.arange(x.shape[1], device="cuda") % 101  # the maxima lie beyond what 32 bits reach
    x[:-1, -1] = 100 + torch.arange(x.shape[0] - 1, device="cuda") % 97
    assert torch.equal(torch.compile(LARGE[name], backend="ingot", dynamic=dynamic)(x), LARGE[name](x))


def test_a_slot_of_the_ring_is_loaded_again_once_it_is_refilled():
    def f(a, b, c):
        return a + 1, b + 2, c + 3

    xs = [ramp(128) * scale for scale in (1, 2, 3)]
    s = ingot.Schedule(f, *xs, target="sm_90a")
    for at, reader in enumerate(s.stages):  # three steps in two slots, with no loop around any
        fetch = reader.cache_read(f"in{at}")
        for stage, axis in ((reader, "thread.x"), (fetch, "producer")):
            stage.split(0, 128)
            stage.parallelize(1, axis)
        fetch.compute_at(reader, 0)
        fetch.pipeline(2)
    torch.testing.assert_close(s.compile()(*xs), f(*xs), rtol=0, atol=0)


def test_more_tensors_than_a_launch_takes_are_refused(monkeypatch):
    monkeypatch.setattr("ingot.lower.kernels.MOST_ARGUMENTS", 8)
    s = ingot.Schedule(lambda *xs: [x + 1 for x in xs], *(ramp(4) for _ in range(5)), target="sm_90a")
    with pytest.raises(ingot.ScheduleError, match="it has 10 tensors and sizes, and a launch takes 8"):
        s.compile()


def test_a_tile_out_of_range_still_fills_registers_that_outlive_it():
    x = ramp(4, 256)
    s = ingot.Schedule(lambda x: (x + 1).sum(1), x, target="sm_90a")
    added, total = s.stages
    fetch = added.cache_read("in0")
    for stage, axis in ((fetch, "producer"), (added, "thread.x"), (total, "thread.x")):
        stage.split(1, 128)
        stage.parallelize(2, axis)
        stage.split(0, 3)  # two of the blocks have no second row
        stage.parallelize(1, "block.x")
    fetch.compute_at(added, 2)
    fetch.pipeline(2)
    assert torch.equal(s.compile()(x), (x + 1).sum(1))
