"""A GPU's consecutive launches run as one recorded call, whose intermediates share a workspace."""

import weakref

import pytest
import torch

from ingot.runtime import host, recording, stretches
from ingot.targets.cuda import CudaTarget

ON_GPUS = pytest.mark.parametrize(
    ("device", "target"), [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
)


@pytest.fixture
def recorded(monkeypatch):
    """The number of launches in each recording."""
    counts, sequence = [], CudaTarget.sequence
    monkeypatch.setattr(CudaTarget, "sequence", lambda *given: counts.append(len(given[1])) or sequence(*given))
    return counts


def after_each_allocation(monkeypatch, measure):
    found, allocator = [], host.allocator

    def allocate(device, *layout):
        found.append(measure(tensor := allocator(device)(*layout)))
        return tensor

    monkeypatch.setattr(host, "allocator", lambda device: lambda *layout: allocate(device, *layout))
    return found


@pytest.fixture
def allocated(monkeypatch):
    """The bytes of each allocation."""
    return after_each_allocation(monkeypatch, lambda tensor: tensor.nbytes)


@pytest.fixture
def peaks(monkeypatch):
    """The bytes that are alive after each allocation."""
    alive = weakref.WeakSet()

    def bytes_alive(tensor):
        alive.add(tensor.untyped_storage())
        return sum(storage.nbytes() for storage in alive)

    return after_each_allocation(monkeypatch, bytes_alive)


def sweeps(x):
    """Scans along different axes share no kernel."""
    for _ in range(3):
        x = x.cumsum(0).sin().cumsum(1).cos()
    return x


def compiled(f, target, **keywords):
    return torch.compile(f, backend="ingot", options={"target": target}, fullgraph=True, **keywords)


def assert_right(run, f, *args):
    torch.testing.assert_close(run(*args), f(*args), atol=1e-6, rtol=1e-6)


def matrix(device, rows=8, offset=0):
    return torch.rand(rows * 16 + offset, dtype=torch.float64, device=device)[offset:].view(rows, 16)


@ON_GPUS
def test_intermediates_take_turns_in_one_allocation(device, target, recorded, allocated):
    run = compiled(sweeps, target)
    for _ in range(2):
        assert_right(run, sweeps, x := matrix(device))
    assert recorded == [6]
    assert allocated == [x.nbytes, 2 * x.nbytes] * 2


@ON_GPUS
def test_each_size_and_alignment_is_recorded_once(device, target, recorded):
    def f(x):
        return x.cumsum(0).sin().cumsum(1)

    run = compiled(f, target, dynamic=True)
    for rows, offset in [(8, 0), (9, 0), (8, 1), (9, 0), (8, 1), (8, 0)]:
        assert_right(run, f, matrix(device, rows, offset).detach())
    assert recorded == [2] * 3


@ON_GPUS
def test_a_number_from_the_host_is_read_in_each_call(device, target):
    def f(x, scale):
        return (x.cumsum(0) * scale).cumsum(1)

    run = compiled(f, target)
    for scale in (2.0, -0.25):
        assert_right(run, f, matrix(device), torch.tensor(scale))


@ON_GPUS
def test_what_a_library_call_or_the_caller_sees_has_memory_of_its_own(device, target, recorded):
    def f(x):
        first = x.cumsum(0)
        return first[2:], first.cumsum(1).sort(0).values.cumsum(0).cumsum(1)

    run, x = compiled(f, target), matrix(device)
    earlier = run(x)
    assert_right(run, f, matrix(device))
    torch.testing.assert_close(earlier, f(x))
    assert recorded == [2, 2] and earlier[0].untyped_storage().nbytes() == x.nbytes


def test_a_stretch_ends_before_it_holds_much_memory(recorded, monkeypatch):
    def f(x):
        results = [x]
        for _ in range(3):
            results += [down := results[-1].cumsum(0).sin(), down.cumsum(1).sin()]
        return results[1:]

    monkeypatch.setattr(stretches, "MOST_HELD", 2 * (x := matrix("cpu")).nbytes)
    assert_right(compiled(f, "sm_90a"), f, x)
    assert recorded == [3, 3]


def tower(x):
    for _ in range(12):
        x = x.cumsum(0).sin().cumsum(1).cos()
    return x.sum()


def tower_beside_a_wide_result(x):
    wide = x.repeat(24, 1).cumsum(0).cumsum(1)
    return sweeps(x + wide[-8:].cos())


@pytest.mark.parametrize(("f", "trains"), [(tower, True), (tower_beside_a_wide_result, False)])
def test_stretches_grow_where_that_leaves_the_peak_as_it_is(f, trains, recorded, peaks, monkeypatch):
    def counted(most_below_peak):
        monkeypatch.setattr(stretches, "MOST_HELD_BELOW_PEAK", most_below_peak)
        torch.compiler.reset()
        recorded.clear(), peaks.clear()
        result = compiled(f, "sm_90a")(x)
        found = torch.autograd.grad(result, x)[0] if trains else result
        torch.testing.assert_close(found, torch.autograd.grad(f(x), x)[0] if trains else f(x))
        return len(recorded), max(peaks)

    x = (matrix("cpu") / 16).requires_grad_(trains)
    monkeypatch.setattr(stretches, "MOST_HELD", 0)
    (many, least), (few, peak) = counted(0), counted(1 << 30)
    assert few <= many / 2 and peak <= least


def test_symbolic_sizes_lengthen_no_stretch(recorded, monkeypatch):
    monkeypatch.setattr(stretches, "MOST_HELD", 0)
    assert_right(
        compiled(tower_beside_a_wide_result, "sm_90a", dynamic=True), tower_beside_a_wide_result, matrix("cpu")
    )
    assert set(recorded) == {1}


def test_a_workspace_fills_its_gaps():
    own, grain = recording.Recording(), recording.GRAIN
    first, second, third = (own.take(size) for size in (2 * grain, 1, grain + 1))
    own.release({first})
    starts = [own.take(size) - recording.WORKSPACE for size in (3 * grain, grain, grain, grain)]
    assert (second - first, third - first) == (2 * grain, 3 * grain)
    assert (starts, own.bytes) == ([5 * grain, 0, grain, 8 * grain], 9 * grain)
