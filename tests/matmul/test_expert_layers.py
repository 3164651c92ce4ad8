"""Whole layers of experts: what fuses, what stays with the library, and the values of their gradients."""

from dataclasses import replace

import pytest
import torch
from grouped_cases import expert_layer, gated, grouped_mm, layer_arguments
from matmul_cases import assert_right

from ingot import compiler
from ingot.errors import OutOfRange
from ingot.frontend.trace import trace
from ingot.ir.contractions import contractions
from ingot.ir.graph import GroupedMatmul, Matmul
from ingot.ir.plan import Launch
from ingot.options import Options


def plans_of(f, *args, **given):
    """Of the forward and of the backward. Nothing runs."""
    options = Options.resolve(given={"target": "sm_90a", "cache": False} | given)
    plans = []

    def build(traced):
        plans.append(compiler.plan_graph(traced.graph, options))
        values = [node and node.meta["val"] for node in traced.module.graph.output_node().args[0]]
        return lambda _: [x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values]

    torch.compiler.reset()
    result = torch.compile(f, backend=lambda module, inputs: trace(module, inputs, build, options))(*args)
    if result.requires_grad:
        torch.autograd.grad(result, [each for each in args if each.requires_grad], torch.empty_like(result))
    return plans


def fusions(plan):
    return [step.fusion for step in plan.steps if isinstance(step, Launch)]


def library_calls(plans):
    return sum(isinstance(step, GroupedMatmul | Matmul) for plan in plans for step in plan.steps)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def large_layer(tokens=4096, width=1024, inner=768, experts=16, chosen=4):
    floats = empty(tokens, width), empty(tokens, chosen), empty(experts, 2 * inner, width), empty(experts, width, inner)
    x, *rest = (each.requires_grad_() for each in floats)
    return x, torch.empty(tokens, chosen, dtype=torch.long), *rest


def with_gradients(f):
    def both(*args):
        args = [each.detach().requires_grad_() if each.is_floating_point() else each for each in args]
        result = f(*args)
        seed = torch.linspace(-1, 1, result.numel(), device=result.device).view(result.shape).bfloat16()
        return result, *torch.autograd.grad(result, [a for a in args if a.requires_grad], seed.to(result.dtype))

    return both


def assert_as_accurate_as_eager(got, f, args):
    exact = f(*(each.double() if each.is_floating_point() else each for each in args))
    for ours, eager, want in zip(got, f(*args), exact, strict=True):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        assert (ours - want).norm() <= min(2**-6 * want.norm(), 1.25 * (eager - want).norm())


def test_the_gate_and_its_backward_are_epilogues_and_no_row_is_scattered():
    plans = plans_of(expert_layer, *large_layer())
    shapes = [
        [(len(products), len(fusion.outputs)) for fusion in fusions(plan) if (products := contractions(fusion.funcs))]
        for plan in plans
    ]
    assert shapes[0] == [(2, 3), (1, 1)] and sorted(shapes[1]) == [(1, 1), (1, 1), (1, 1), (1, 2)]
    scattered = [out for plan in plans for fusion in fusions(plan) for out in fusion.outputs if out.scatter]
    assert library_calls(plans) == 0 and all(int(out.buffer.size) == 4096 * 4 for out in scattered)


def test_the_table_the_option_and_the_cpu_keep_the_library(monkeypatch):
    def without(device, options, stock=compiler.machine_for):
        gpu = stock(device, options)
        return replace(gpu, gemm=replace(gpu.gemm, grouped=replace(gpu.gemm.grouped, is_automatic=False)))

    args = empty(16384, 1024), empty(16, 1024, 1536), torch.empty(16, dtype=torch.int32)

    def calls(**options):
        return library_calls(plans_of(lambda *given: gated(grouped_mm(*given)), *args, **options))

    assert (calls(), calls(matmul="library"), calls(target="cpu", matmul="ingot")) == (0, 1, 1)
    monkeypatch.setattr(compiler, "machine_for", without)
    assert (calls(), calls(matmul="ingot")) == (1, 0)


@pytest.mark.parametrize("matmul", ["ingot", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_layers_gradients(matmul):
    args = layer_arguments(tokens=37, width=40, inner=24, experts=5, chosen=2)
    compiled = torch.compile(expert_layer, backend="ingot", options={"target": "sm_90a", "matmul": matmul})
    assert_as_accurate_as_eager(with_gradients(compiled)(*args), with_gradients(expert_layer), args)


@pytest.mark.gpu
def test_a_layer_on_the_card_waits_for_nothing_and_replays_with_other_groups():
    def arguments():
        return layer_arguments(tokens=4099, width=1024, inner=768, experts=12, chosen=4, device="cuda")

    args = arguments()
    assert library_calls(plans_of(expert_layer, *large_layer(4099, 1024, 768, 12, 4))) == 0
    torch.compiler.reset()
    step = with_gradients(torch.compile(expert_layer, backend="ingot"))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert_as_accurate_as_eager(step(*args), with_gradients(expert_layer), args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        results = step(*args)
    for old, new in zip(args, arguments(), strict=True):
        old.detach().copy_(new if new.is_floating_point() else 11 - new)
    graph.replay()
    assert_as_accurate_as_eager(results, with_gradients(expert_layer), args)


def by_token(x, ids, weights):
    return x @ weights[ids]


# The rows of each token, and whether its weights lie along K.
PICKS = [(1, True), (1, False), (5, True), (5, False), (200, False)]


@pytest.mark.parametrize(("rows", "along_k"), PICKS)
def test_weights_that_are_picked_by_token_are_read_in_place(rows, along_k):
    weights = empty(32, 2048, 2048).mT if along_k else empty(32, 2048, 2048)
    (plan,) = plans_of(by_token, empty(8, rows, 2048), torch.empty(8, dtype=torch.long), weights)
    assert library_calls([plan]) == 0 and len(fusions(plan)) == 1


@pytest.mark.parametrize(
    ("rows", "along_k"), [PICKS[-1], *(pytest.param(*each, marks=pytest.mark.slow) for each in PICKS[:-1])]
)
def test_weights_that_are_picked_by_token(place, rows, along_k):
    weights = torch.randn(4, 72, 72).to(place.device, torch.bfloat16)
    x, ids = torch.randn(3, rows, 72).to(weights), torch.tensor([2, -1, 2], device=place.device)
    args = x, ids, weights.mT if along_k else weights
    compiled = place.compile(by_token, {"matmul": "ingot"})
    assert_right(compiled(*args), by_token, args)
    if place.device == "cpu":  # on a card, a check that fails is fatal
        with pytest.raises(OutOfRange):
            compiled(x, ids + 2, args[2])


MODELS = {
    "MixtralForCausalLM": {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": {"num_experts": 4, "moe_intermediate_size": 24},
    "GptOssForCausalLM": {"num_local_experts": 4, "sliding_window": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("matmul", ["auto", "ingot"])
@pytest.mark.parametrize("name", MODELS)
def test_a_models_loss_and_gradients(name, matmul, place):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "num_hidden_layers": 1, "vocab_size": 56, "num_experts_per_tok": 2}
    kind = getattr(hf, name)
    config = kind.config_class(**sizes, **MODELS[name], experts_implementation="grouped_mm", initializer_range=0.2)
    model = kind(config).to(place.device, torch.bfloat16)
    ids = torch.randint(56, (2, 13), device=place.device)

    def step(run):
        loss = run(input_ids=ids, labels=ids, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    got, eager = step(place.compile(model, {"matmul": matmul}, fullgraph=True)), step(model)
    for ours, theirs, exact in zip(got, eager, step(model.float()), strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 2**-8 * exact.norm()
