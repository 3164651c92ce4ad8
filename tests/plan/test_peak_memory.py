"""A program that works in chunks to save memory still holds one chunk at a time when it is compiled."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from plans import elements_written, launches, peak_bytes, plans_of
from torch.utils.checkpoint import checkpoint

import ingot
from ingot import compiler

CHUNKS = 8


def chunked_loss(h, weight, labels):
    def piece(h, weight, labels):
        return F.cross_entropy((h @ weight.t()).float(), labels, reduction="sum")

    pairs = zip(h.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True)
    return sum(checkpoint(piece, a, weight, b, use_reentrant=False) for a, b in pairs)


def losses_in_a_list(h, weight, labels):
    pairs = zip(h.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True)
    return torch.cat([F.cross_entropy(a @ weight.t(), b, reduction="none") for a, b in pairs]).mean()


def running_maximum(h, weight, _):
    best = h.new_full((len(h),), -1e9)
    for part in weight.chunk(CHUNKS):
        best = torch.maximum(best, (h @ part.t()).amax(1))
    return best


def few_elements_of_each(h, weight, _):
    return sum((a @ weight.t()).diagonal() * 2 for a in h.chunk(CHUNKS))


def accumulated(h, weight, _):
    return sum((a @ weight.t()).tanh() for a in h.chunk(CHUNKS))


def siblings_for_the_library(h, weight, _):
    wide = h[: len(h) // CHUNKS] @ weight.t()
    return sum((wide * n).sin() @ weight for n in range(1, CHUNKS))


# With the chunks that each may hold. Eager holds at least as many.
PROGRAMS = {
    chunked_loss: 2,
    losses_in_a_list: 1,
    running_maximum: 1,
    few_elements_of_each: 1,
    accumulated: 2,
    siblings_for_the_library: 2,
}


def operands(f, rows, classes, make=torch.empty, dtype=torch.float32):
    floats = (make(n, 16, dtype=dtype).requires_grad_(f is chunked_loss) for n in (rows, classes))
    return *floats, torch.randint(classes, (rows,))


@pytest.fixture
def short_of_memory(monkeypatch):
    def machine_for(device, options, stock=compiler.machine_for):
        machine = stock(device, options)
        memory = replace(machine.planning.memory, free_peak_bytes=0, least_crowding_bytes=256)
        return replace(machine, planning=replace(machine.planning, memory=memory))

    monkeypatch.setattr(compiler, "machine_for", machine_for)


@pytest.mark.parametrize("f", PROGRAMS)
def test_holds_few_chunks(f):
    chunk = 4096 * 32000 * 4 // CHUNKS
    for plan in plans_of(f, *operands(f, 4096, 32000)):
        assert peak_bytes(plan) < (PROGRAMS[f] + 0.3) * chunk


@pytest.mark.parametrize(("f", "dtype"), [(running_maximum, torch.float32), (accumulated, torch.bfloat16)])
def test_with_symbolic_sizes(f, dtype):
    chunk = 4096 * 32000 * dtype.itemsize // CHUNKS
    for plan in plans_of(f, *operands(f, 4096, 32000, dtype=dtype), dynamic=True):
        assert peak_bytes(plan) < (PROGRAMS[f] + 0.3) * chunk


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.parametrize("f", [pytest.param(f, marks=[pytest.mark.slow] * (f is not accumulated)) for f in PROGRAMS])
def test_values(f, place):
    args = [x.to(place.device) for x in operands(f, 64, 96, torch.randn)]
    results = [g(*args) for g in (place.compile(f), f)]
    got, want = ([y, *torch.autograd.grad(y, args[:2])] if y.requires_grad else y for y in results)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_gradients_are_accumulated_where_they_lie():
    def f(totals, xs):
        for x in xs.chunk(2):
            for total in totals:
                total += x.t() @ x

    totals = [torch.empty(4096, 4096) for _ in range(4)]
    for plan in plans_of(f, totals, torch.empty(128, 4096)):
        assert peak_bytes(plan) == totals[0].nbytes


def test_a_few_large_chunks_go_straight_into_their_buffer():
    def f(h, weight):
        out = torch.empty(len(h), len(weight))
        for part in (slice(0, 2048), slice(2048, None)):
            out[part] = (h[part] @ weight.t()).relu()
        return out

    for plan in plans_of(f, torch.empty(4096, 64), torch.empty(32000, 64)):
        assert peak_bytes(plan) == 1.5 * 4096 * 32000 * 4


def test_small_chunks_still_share_a_kernel():
    for plan in plans_of(running_maximum, *operands(running_maximum, 256, 4096)):
        assert len(launches(plan)) == 1


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.parametrize("f", [running_maximum, few_elements_of_each])
def test_the_report_gives_the_figures(f):
    report = ingot.explain(f, *operands(f, 512, 4096, torch.randn), target="cpu")
    reason = "it would keep 1.0 MB alive that the program has freed by then. Fused freely, the graph would take 8.4 MB"
    assert reason in report.full_text


@pytest.mark.parametrize("last", [F.relu6, F.hardswish, F.leaky_relu, F.mish, lambda x: x.norm(dim=1)])
def test_the_forward_stores_nothing_that_the_backward_recomputes_for_free(last):
    x = torch.empty(4096, 512, requires_grad=True)
    forward, _ = plans_of(lambda x: last(x * 3 + 1), x, targets=["sm_90a"])
    assert elements_written(forward) <= x.numel()
    assert peak_bytes(forward) == last(x.to("meta")).nbytes
