"""What attention compiles to, and which programs keep their scores."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from attention_cases import Case

import ingot
from ingot import compiler
from ingot.frontend import private
from ingot.frontend.trace import trace
from ingot.ir.instructions import Wgmma
from ingot.machines import gpu_tables
from ingot.options import Options
from ingot.targets.simulator.execute import Executor

sdpa = F.scaled_dot_product_attention
LENGTH = 328


@pytest.fixture
def without_nvrtc(monkeypatch):
    monkeypatch.setattr("ingot.targets.cuda.target.CudaTarget.build", lambda *_: b"")
    monkeypatch.setenv("INGOT_CACHE", "0")
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


def explained(case, **options):
    q, k, v, data = case.arguments("cpu")
    return ingot.explain(case.function(q, k, data), q, k, v, data, options={"target": "sm_90a"} | options)


def explain_ours(f, *arguments):
    return ingot.explain(f, *arguments, target="sm_90a", options={"attention": "ingot"})


def chains(report):
    return [kernel for kernel in report.kernels if kernel.name.startswith("ingot_attention")]


def halves(count, *shape, grad=False):
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad) for _ in range(count)]


@pytest.mark.parametrize(
    "case",
    [
        Case("sdpa", "documents", group=2),
        Case("sdpa_additive", "left_padding"),
        Case("matmul", "window", "soft_cap"),
        Case("einsum", "prefix", "alibi"),
        Case("flex", "causal_padding"),
    ],
    ids=str,
)
def test_neither_scores_nor_masks_are_stored(case, without_nvrtc):
    report = explained(replace(case, queries=LENGTH, width=32))
    assert len(chains(report)) == 3
    assert not report.library_calls
    assert all(torch.Size(buffer.shape).numel() < LENGTH**2 for buffer in report.buffers)


def test_layers_that_share_a_mask_classify_its_tiles_once(without_nvrtc):
    def layers(count):
        def f(x, real):
            for _ in range(count):
                x = sdpa(x, x, x, real[:, None, None, :])
            return x

        report = ingot.explain(f, *halves(1, 8, 16, LENGTH, 32), torch.rand(8, LENGTH) < 0.5, target="sm_90a")
        return len(chains(report)), len(report.kernels) - len(chains(report))

    (one, tables), (three, shared) = layers(1), layers(3)
    assert (one, three) == (1, 3)
    assert 0 < tables == shared


@pytest.mark.parametrize(
    ("case", "options", "is_ours"),
    [
        (Case(mask="padding"), {}, True),
        (Case(mask="causal"), {}, True),
        (Case(mask="causal", width=256), {}, False),
        (Case(keys=5000), {}, False),
        (Case(mask="padding", keys=5000), {}, True),
        (Case(mask="causal", width=256), {"attention": "ingot"}, True),
        (Case(mask="padding"), {"attention": "library"}, False),
        (Case("matmul"), {"attention": "library"}, False),
        (Case(mask="padding"), {"target": "sm_80"}, False),
        (Case(mask="padding"), {"target": "cpu", "attention": "ingot"}, False),
        (Case(mask="padding", dtype=torch.float32), {"attention": "ingot"}, False),
        (Case(mask="padding", width=36), {"attention": "ingot"}, False),
    ],
    ids=str,
)
def test_whose_attention_runs(case, options, is_ours, without_nvrtc):
    assert bool(chains(explained(replace(case, queries=64, trains=False), **options))) == is_ours


def test_written_out_attention_with_dropout_keeps_its_scores_since_that_is_faster(without_nvrtc):
    def f(q):
        return F.dropout((q @ q.mT).softmax(-1)) @ q

    arguments = halves(1, 4, 49, 32, grad=True)
    assert not chains(ingot.explain(f, *arguments, target="sm_90a"))
    assert chains(explain_ours(f, *arguments))


def test_tiny_windows_with_a_learned_bias_are_chained(without_nvrtc):
    arguments = *halves(1, 4, 49, 32, grad=True), *halves(1, 49, 49, grad=True)
    assert chains(ingot.explain(lambda q, bias: (q @ q.mT + bias).softmax(-1) @ q, *arguments, target="sm_90a"))


@pytest.mark.parametrize(("spelling", "count"), [("sdpa", 0), ("matmul", 0), ("flex", 1)])
def test_the_backward_of_one_query_is_not_chained(spelling, count, without_nvrtc):
    assert len(chains(explained(Case(spelling, "padding", queries=1, keys=64), attention="ingot"))) == count


def test_probabilities_that_are_returned_are_stored(without_nvrtc):
    def f(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert not chains(ingot.explain(f, *halves(3, 2, 64, 32), target="sm_90a"))


@pytest.mark.parametrize("batch", [32, 64, 4096])
def test_the_gradient_of_a_small_bias_is_shared_out_over_the_batch(batch, without_nvrtc):
    def f(q, bias):
        return (q @ q.mT + bias).softmax(-1) @ q

    arguments = *halves(1, batch, 3, 16, 16, grad=True), *halves(1, 3, 16, 16, grad=True)
    wide = (each for each in explain_ours(f, *arguments).buffers if each.dtype is torch.float32)
    parts = [buffer.shape[0] for buffer in wide if buffer.shape[1:] == (3, 16, 16)]
    assert len(parts) == 1
    assert 3 * parts[0] >= min(3 * batch // 2, gpu_tables()["sm_90a"].sms)


def test_a_scale_may_be_computed_on_the_host(without_nvrtc, monkeypatch):
    def f(q):
        return (q @ q.mT / torch.sqrt(torch.tensor(32.0) * 3).to(q.dtype)).softmax(-1) @ q

    def build(traced):
        plan = compiler.plan_graph(traced.graph, Options())
        names.extend(step.fusion.name for step in plan.steps if hasattr(step, "fusion"))
        return lambda arguments: traced.module(*arguments)

    def machine_for(device, options, stock=compiler.machine_for):
        return stock(device, options) if device == "cpu" else gpu_tables()["sm_90a"]

    names = []
    monkeypatch.setattr(compiler, "machine_for", machine_for)
    with private.fake_tensors():
        q = torch.empty(2, 64, 32, dtype=torch.bfloat16, device="cuda")
        torch.compile(f, backend=lambda module, inputs: trace(module, inputs, build), fullgraph=True)(q)
    assert "ingot_attention" in names


@pytest.mark.parametrize(("mask", "tiles"), [("none", 9), ("causal", 6), ("window", 5), ("filled", 3), ("padding", 3)])
def test_hidden_tiles_are_skipped(mask, tiles, monkeypatch):
    """There are three tiles each way, and data leaves a quarter of the keys."""

    def counted(executor, statement, scope, step=Executor._step):
        if isinstance(statement, Wgmma) and statement.overwrites:
            threads.append(scope.lanes.size)
        return step(executor, statement, scope)

    threads = []
    monkeypatch.setattr(Executor, "_step", counted)
    case = Case(mask=mask, batch=1, heads=1, queries=384, width=16, trains=False)
    case.compiled_results(lambda f, **_: torch.compile(f, backend="ingot", options={"target": "sm_90a"}), "cpu")
    assert sum(threads) == tiles * 256
