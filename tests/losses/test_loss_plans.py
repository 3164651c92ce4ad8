"""What a projection and its loss hold in memory at real sizes, and which of its work is the matmul's epilogue."""

import math
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loss_cases import Case, Watched, long_rows

from ingot import compiler, strategies
from ingot.frontend.losses.loop import LOOP_NAME
from ingot.frontend.trace import trace
from ingot.ir.contractions import contractions
from ingot.ir.graph import Call
from ingot.ir.plan import RequireStrides, Tensor
from ingot.lower import lower
from ingot.options import Options
from ingot.plan.sizes import Sizes
from ingot.runtime.devices import target_for
from ingot.targets.cuda import nvrtc

sys.path.insert(0, str(Path(__file__).parents[1] / "plan"))
from plans import launches, library_calls, peak_bytes

HOPPER = Options.resolve(given={"target": "sm_90a"})


def planned(f, tokens, width, classes, trains=True):
    """The plans by phase, and the bytes that the loops return. Nothing is allocated."""
    plans = {}
    returned = []

    def build(traced):
        plans.setdefault(traced.phase, []).append(compiler.plan_graph(traced.graph, HOPPER))
        loops = (node for node in traced.module.graph.nodes if getattr(node.target, "__name__", "") == LOOP_NAME)
        returned.extend(each.nbytes for loop in loops for each in loop.meta["val"])
        return lambda arguments: traced.module(*arguments)

    with torch._subclasses.FakeTensorMode():
        x = torch.empty(8, tokens // 8, width, dtype=torch.bfloat16, requires_grad=trains)
        weight = torch.empty(classes, width, dtype=torch.bfloat16, requires_grad=trains)
        result, *_ = torch.compile(f, backend=partial(trace, build=build, options=HOPPER), dynamic=False)(
            x, weight, torch.empty(8, tokens // 8, dtype=torch.int64)
        )
        if trains:
            torch.autograd.grad(result, (x, weight), torch.empty_like(result))
    return plans, sum(returned)


def loss(x, weight, labels, **keywords):
    return (F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels.flatten(), **keywords),)


def log_probabilities(x, weight, labels):
    return ((F.linear(x, weight) / 0.7).log_softmax(-1).gather(-1, labels[..., None]),)


def with_logits(x, weight, labels):
    z = F.linear(x, weight)
    return F.cross_entropy(z[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1), z


def products(plan):
    ours = [launch for launch in launches(plan) if contractions(launch.fusion.funcs)]
    return ours + [name for name in library_calls(plan) if "mm" in name]


def test_the_peak_is_a_third_of_the_logits_however_many_tokens_there_are():
    width, classes = 2048, 128256
    peaks = []
    for tokens in (32768, 131072):
        plans, returned = planned(loss, tokens, width, classes)
        (body,), (forward,), (backward,) = (plans[phase] for phase in ("subgraph", "forward", "backward"))
        assert (len(products(body)), products(forward), products(backward)) == (3, [], [])
        gradients = 2 * width * (tokens + classes)
        peaks.append(returned + max(peak_bytes(body), peak_bytes(backward)) - gradients)
    assert peaks[0] <= 2 * 32768 * classes / 3
    assert peaks[1] - peaks[0] <= 32 * (131072 - 32768)  # a few numbers for each token


@pytest.mark.parametrize(("tokens", "width", "classes"), [(16384, 768, 50257), (8192, 2048, 128256)])
def test_logits_of_a_gigabyte_or_two_are_held_whole_since_that_is_faster(tokens, width, classes):
    assert "subgraph" not in planned(loss, tokens, width, classes)[0]


def large_tensors(plan, elements):
    made = (step for step in plan.steps if isinstance(step, Tensor | RequireStrides))
    own = (step for step in made if isinstance(step, Tensor) or isinstance(step.source, Call))
    return [step for step in own if Sizes(plan.hints).elements(step.shape) >= elements]


@pytest.mark.parametrize("f", [partial(loss, label_smoothing=0.1), log_probabilities], ids=["smoothed", "gathered"])
def test_a_forward_by_itself_stores_no_logits(f):
    (plan,) = planned(f, 4096, 2048, 128256, trains=False)[0]["inference"]
    assert not large_tensors(plan, 4096 * 16) and not library_calls(plan)


def test_returned_logits_are_written_once_and_only_their_targets_are_read():
    (plan,) = planned(with_logits, 4096, 768, 50257, trains=False)[0]["inference"]
    product, *others = launches(plan)
    assert len(large_tensors(plan, 4096 * 16)) == 1 and products(plan) == [product]
    axes = (func.axes + getattr(func, "reduced", ()) for launch in others for func in launch.fusion.funcs)
    assert max(map(Sizes(plan.hints).count, axes)) <= 4096


@pytest.mark.slow
def test_no_matmul_of_a_chunk_spills_or_waits_for_each_wgmma():
    target = target_for("cpu", "sm_90a")
    bodies = planned(log_probabilities, 32768, 2048, 128256)[0]["subgraph"]
    fusions = [launch.fusion for plan in bodies for launch in launches(plan) if contractions(launch.fusion.funcs)]
    assert len(fusions) >= 3
    for fusion in fusions:
        source = target.source(lower(strategies.automatic(fusion, target.machine)).kernels[0])
        log = nvrtc.compile_source(source, "sm_90a").log
        assert "serialized" not in log and " 0 bytes spill stores" in log, log


def test_the_gradient_of_a_gather_needs_no_sum_along_the_row():
    (backward,) = planned(log_probabilities, 4096, 768, 50257)[0]["backward"]
    elementwise = [launch for launch in launches(backward) if launch not in products(backward)]
    assert not any(hasattr(func, "reduced") for launch in elementwise for func in launch.fusion.funcs)


@pytest.fixture
def short_rows_are_long():
    with long_rows():
        yield


GPUS = [pytest.param("cpu", id="simulator"), pytest.param("cuda", id="card", marks=pytest.mark.gpu)]
EPILOGUES = [
    Case("smoothed", "temperature", shifts=True),
    Case("smoothed", "padded_classes", has_bias=True),
    *(pytest.param(Case(*each), marks=pytest.mark.slow) for each in [("written_out", "soft_cap"), ("indexed",)]),
    pytest.param(Case("per_token", "banned_classes", dynamic=True), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("case", EPILOGUES, ids=lambda case: f"{case.loss}-{case.head}")
def test_reductions_in_the_epilogue_are_as_accurate_as_eager(short_rows_are_long, case, device):
    case = replace(case, length=25, classes=301, dtype=torch.bfloat16, trained=())
    compiled = Watched(case.f, target="sm_90a", matmul="ingot", cache=False)
    ((ours, eager, _),) = case.errors(compiled, device)
    assert ours <= eager + 2e-6
    (plan,) = compiled.plans
    assert len(large_tensors(plan, 70 * 298)) == case.shifts  # then the targets are gathered


@pytest.mark.slow
def test_a_target_in_the_epilogue_keeps_its_edge_values_and_its_check(short_rows_are_long):
    def f(x, weight, bias, labels):
        z = F.linear(x, weight, bias).float()
        return z.logsumexp(-1), z.gather(-1, labels)

    x, weight = torch.randint(-2, 3, (70, 16)).bfloat16(), torch.randint(-2, 3, (304, 16)).bfloat16()
    bias = torch.zeros(304).bfloat16().index_fill(0, torch.tensor([5]), -math.inf)
    x[3, 0] = math.nan
    labels = torch.randint(304, (70, 1)).index_fill(0, torch.tensor([0]), 5)
    compiled = Watched(f, target="sm_90a", matmul="ingot", cache=False)
    torch.testing.assert_close(compiled(x, weight, bias, labels), f(x, weight, bias, labels), equal_nan=True)
    assert not large_tensors(compiled.plans[0], 70 * 304)
    for wrong in (304, -1, 2**32):
        with pytest.raises(Exception, match="out of range"):
            compiled(x, weight, bias, labels.index_fill(0, torch.tensor([9]), wrong))


MEASURE = """
import resource, sys, torch, torch.nn.functional as F
tokens = int(sys.argv[1])
x, weight = torch.randn(tokens, 16, requires_grad=True), torch.randn(32768, 16, requires_grad=True)
f = torch.compile(lambda x, w, labels: F.cross_entropy(x @ w.T, labels), backend="ingot")
f(x, weight, torch.randint(32768, (tokens,))).backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
"""


@pytest.mark.slow
def test_the_cpus_resident_memory_does_not_grow_with_the_tokens():
    few, many = (int(subprocess.check_output([sys.executable, "-c", MEASURE, str(n)])) for n in (4096, 32768))
    assert many <= few + (64 << 20) and many < 4 * 32768 * 32768 / 3
