"""Zeros along M, N and K: when they are added, and that they never show."""

import pytest
import torch
import torch.nn.functional as F
from layout_cases import (
    AMPERE,
    assert_as_eager,
    blank,
    exact,
    is_padded,
    launches,
    layouts,
    library_calls,
    plans_of,
    with_gradients,
)

import ingot
from ingot.errors import OptionError
from ingot.options import Options
from ingot.tuning import timing

M, K, N = 11, 13, 21
FORCED = {"force_shape_pad": True, "matmul": "library"}
PLACES = [("cpu", "cpu"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]  # the edit is the same on every target


def forced(f, target, options=None, **keywords):
    options = {"target": target} | FORCED | (options or {})
    return torch.compile(lambda *args: f(*args), backend="ingot", options=options, **keywords)


def shapes_given_to_library(plan):
    return [[tuple(map(int, operand.shape)) for operand in (call.lhs, call.rhs)] for call in library_calls(plan)]


@pytest.mark.parametrize(("device", "target"), PLACES)
@pytest.mark.parametrize("bias_shape", [(), (1,), (N,), (1, N), (M, 1), (M, N)], ids=str)
def test_a_bias_broadcasts_as_before(device, target, bias_shape, programs):
    def f(bias, a, b):
        return torch.addmm(bias, a, b, beta=2, alpha=0.5), torch.addmm(bias.expand(M, N), a, b)

    args = [exact(*shape, device=device) for shape in (bias_shape, (M, K), (K, N))]
    assert_as_eager(forced(f, target)(*args), f(*args))
    assert shapes_given_to_library(programs[0].plan) == [[(16, 16), (16, 24)]] * 2


@pytest.mark.parametrize(("device", "target"), [*PLACES[:1], *AMPERE])
@pytest.mark.parametrize("matmul", ["library", "ingot"])
def test_a_nan_bias_is_ignored_when_beta_is_zero(device, target, matmul):
    def f(bias, a, b):
        return torch.addmm(bias, a, b, beta=0)

    args = torch.full((N,), torch.nan, device=device).bfloat16(), exact(M, K, device=device), exact(K, N, device=device)
    assert_as_eager(forced(f, target, {"matmul": matmul})(*args), args[1] @ args[2])


@pytest.mark.parametrize(("device", "target"), [*PLACES[:1], *AMPERE])
@pytest.mark.parametrize("matmul", ["library", "ingot"])
def test_infinities_stay_infinite_from_one_matmul_to_the_next(device, target, matmul):
    def f(a, b, c):
        return (first := a @ b), first @ c, (a @ b).exp2().clamp(max=2) @ c

    a, b, c = (exact(*shape, device=device).abs() + 1 for shape in ((M, K), (K, N), (N, 5)))
    a[3, K - 1], b[K - 1, N - 1] = torch.inf, torch.inf
    expected = [each.bfloat16() for each in f(a.float(), b.float(), c.float())]
    assert expected[1].isposinf().all() and expected[2].isfinite().all()
    assert_as_eager(forced(f, target, {"matmul": matmul})(a, b, c), expected)


PROGRAMS = {
    "turned": (lambda a, b: a.t() @ b.t(), (K, M), (N, K)),
    "not_zero_at_zero": (lambda a, b: (a + 1) @ (2 - b), (M, K), (K, N)),
    "shared_operand": (lambda a, b: ((h := a + 1) @ b, h.t() @ h, h.sum(0)), (M, K), (K, N)),
    "returned_operand": (lambda a, b: ((h := a + 1) @ b, h), (M, 16), (16, N)),
    "sliced": (lambda a, b: a[1:, 2:] @ (b + 1)[2:, ::2], (M, K), (K, N)),
    "merged_axes": (lambda a, b: F.linear(a + 1, b), (3, M, K), (N, K)),
    "bmm": (lambda a, b: torch.bmm(a.permute(2, 0, 1), b + 1), (M, K, 3), (3, K, N)),
    "baddbmm": (torch.baddbmm, (3, 1, N), (3, M, K), (3, K, N)),
    "vectors": (lambda a, b: (a @ b, b.t()[:1] @ a.t()), (1, K), (K, N)),
    "two_layers": (lambda x, w, bias, v: F.linear(x, w, bias).relu() @ v, (M, K), (N, K), (N,), (N, 5)),
}


@pytest.mark.parametrize(("device", "target"), PLACES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients_are_eagers(device, target, name, programs):
    f, *shapes = PROGRAMS[name]
    args = [exact(*shape, dtype=torch.float32, device=device, grad=True) for shape in shapes]
    assert_as_eager(with_gradients(forced(f, target), *args), with_gradients(f, *args))
    assert all(is_padded(program.plan) for program in programs) and len(programs) == 2


@pytest.mark.parametrize(("device", "target"), PLACES)
def test_sizes_can_be_symbolic(device, target, programs):
    f, run = PROGRAMS["not_zero_at_zero"][0], forced(PROGRAMS["not_zero_at_zero"][0], target, dynamic=True)
    for m, k, n in ((M, K, N), (64, 128, 3), (2, 65, 64)):
        args = exact(m, k, device=device), exact(k, n, device=device)
        assert_as_eager(run(*args), f(*args))
    assert len(programs) == 1 and is_padded(programs[0].plan)


def test_views_of_a_padded_result_still_share_memory():
    a, b = exact(M, K), exact(K, N)
    whole, flat = forced(lambda a, b: ((y := a @ b), y.view(-1)), "cpu")(a, b)
    assert_as_eager((whole, flat), (a @ b, (a @ b).view(-1)))
    assert whole.data_ptr() == flat.data_ptr()


def test_an_operand_can_be_overwritten_with_the_result():
    def f(a, b):
        return a.copy_((a + 1) @ b)

    a, twin, b = exact(M, K), exact(M, K), exact(K, K)
    assert_as_eager((forced(f, "cpu")(a, b), a), (f(twin, b), twin))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_cost_rule_weighs_the_copy_against_the_gain(target):
    def pads(f, *shapes):
        return is_padded(plans_of(f, *(blank(*shape) for shape in shapes), target=target, matmul="library")[0])

    assert pads(torch.mm, (4096, 4096), (4096, 4097))
    assert not pads(torch.mm, (4097, 4096), (4096, 4096))  # nothing is contiguous along M
    assert not pads(torch.mm, (33, 33), (33, 33))
    assert not pads(lambda a, b: (a @ b).relu(), (16, 4096), (4096, 4097))  # the weight is read only once
    assert pads(lambda a, b: (a @ b.cos()).relu(), (16, 4096), (4096, 4097))  # but here the pad is free
    assert not is_padded(plans_of(torch.mm, *(blank(4097, 4097, dtype=torch.float32),) * 2, target=target)[0])


def test_a_pad_fuses_into_its_producer_and_serves_every_reader():
    def f(a, b):
        h = b.cos()
        return (a @ h).float(), h.sum(0)

    (plan,) = plans_of(f, blank(512, 4608), blank(4608, 1490), target="sm_80")
    assert [layout for layout in layouts(plan) if layout[0][0] == 4608] == [((4608, 1536), (1536, 1))]
    assert sum("cos" in launch.fusion.text for launch in launches(plan)) == 1


@pytest.mark.parametrize(
    ("changes", "padded"),
    [
        ({}, True),
        ({"target": "sm_89"}, True),
        ({"target": "sm_90a"}, False),
        ({"dtype": torch.float16}, False),
        ({"n": 14}, False),
        ({"m": 63}, True),
        ({"m": 64}, False),
        ({"n": 63}, True),
        ({"n": 65}, False),
        ({"k_threshold_to_pad": 65}, False),
        ({"matmul": "auto", "m": 8}, True),
        ({"matmul": "ingot", "m": 8}, True),
        ({"matmul": "ingot", "m": 8, "target": "sm_90a"}, False),
        ({"matmul": "ingot"}, False),  # so few results are a reduction, which uses no tensor cores
    ],
    ids=str,
)
def test_the_known_slow_case_is_padded_without_asking(changes, padded):
    """At these sizes the cost rule pads nothing."""
    options = {"target": "sm_80", "matmul": "library", "k_threshold_to_pad": 64} | changes
    m, n, dtype = options.pop("m", 2), options.pop("n", 13), options.pop("dtype", torch.bfloat16)
    assert is_padded(plans_of(torch.mm, blank(m, 64, dtype=dtype), blank(64, n, dtype=dtype), **options)[0]) == padded


def test_the_default_threshold_pads_a_long_k_on_ampere():
    k = 15691904
    (plan,) = plans_of(torch.mm, blank(2, k), blank(k, 13), target="sm_80", matmul="library")
    assert ((k, 16), (16, 1)) in layouts(plan) and Options().k_threshold_to_pad == 8388608


@pytest.mark.parametrize(("device", "target"), AMPERE)
def test_the_known_slow_case_is_not_timed_against_no_padding(device, target, monkeypatch, programs):
    timed = []
    timer = timing.Timer("fake", lambda works: timed.extend(works) or [1.0] * len(works))
    monkeypatch.setattr(timing, "timer_for", lambda *_: timer)
    monkeypatch.setattr("ingot.tuning.schedules.Tuner.tune", lambda *_: None)
    options = {"target": target, "matmul": "library", "k_threshold_to_pad": 64, "autotune": True}
    a, b = exact(2, 64, device=device), exact(64, 13, device=device)
    assert_as_eager(torch.compile(lambda a, b: a @ b, backend="ingot", options=options)(a, b), a @ b)
    assert is_padded(programs[0].plan) and not timed


def test_the_options_are_checked_and_reported(monkeypatch):
    report = ingot.explain(torch.mm, exact(M, K), exact(K, N), target="sm_80", options={"force_shape_pad": True})
    assert {buffer.shape for buffer in report.buffers} >= {(16, 16), (16, 24)}
    monkeypatch.setenv("INGOT_K_THRESHOLD_TO_PAD", "100")
    assert Options.resolve().k_threshold_to_pad == 100
    with pytest.raises(OptionError, match="'k_threshold_to_pad' takes a"):
        Options.resolve(given={"k_threshold_to_pad": "long"})
