"""Programs at the edges of what may share a kernel with a matmul."""

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import FORMS, assert_right, precision
from torch.utils._pytree import tree_leaves

from ingot import strategies
from ingot.compiler import compile_graph
from ingot.frontend import private
from ingot.frontend.trace import trace
from ingot.lower import lower
from ingot.options import Options

M, N, K = 40, 48, 24


def tensors(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [(torch.randn(shape) * shape[-1] ** -0.25).to(dtype) for shape in shapes]


def compiled(f, dynamic=False, matmul="ingot"):
    torch.compiler.reset()
    return torch.compile(f, backend="ingot", dynamic=dynamic, options={"target": "sm_90a", "matmul": matmul})


PROGRAMS = {
    "operand_within_operand": (lambda a, b, c: (a @ b) * ((a * 2) @ c), (M, K), (K, N), (K, N)),
    "weight_within_weight": (lambda a, b, c: a @ b + c @ (b * 2), (M, K), (K, N), (M, K)),
    "one_column_for_two_depths": (
        lambda a, b, c: a.expand(M, K) @ b + a.expand(M, 16) @ c,
        *((M, 1), (K, N), (16, N)),
    ),
    "narrow_sibling": (
        lambda a, b, c: ((a @ b.T).relu(), (a @ c.T).unflatten(1, (3, 4)).mT * 2),
        (4, K),
        (4, K),
        (12, K),
    ),
    "siblings_without_a_common_width": (lambda a, b, c: (a @ b.T, a @ c.T), (M, K), (3, K), (4, K)),
    "piece_of_padding": (lambda a, b, c: (a @ b.T, a @ F.pad(c, (0, 0, 0, 16)).T), (M, K), (16, K), (16, K)),
    "terms_returned_too": (lambda a, b: ((terms := a[:, None] * b), terms.sum(-1)), (12, K), (16, K)),
    "same_operand_both_sides": (lambda a, b: a @ b.T + b @ a.T, (M, K), (M, K)),
    "result_returned_and_multiplied": (lambda a, b, c: ((y := a @ b), y @ c), (M, K), (K, 35), (35, 19)),
    "padded_operand_returned": (lambda a, b: ((y := a * 2) @ b, y.view(-1)[3:]), (70, 35), (35, 67)),
    "three_chunks": (lambda v, a, b: torch.addcmul(*torch.addmm(v, a, b).chunk(3, 1)), (N,), (M, K), (K, N)),
    "no_depth": (lambda v, a, b: torch.addmm(v, a[:, :0], b[:0]).relu(), (N,), (M, K), (K, N)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_agrees_with_eager(name):
    f, *shapes = PROGRAMS[name]
    args = tensors(*shapes)
    assert_right(compiled(f)(*args), f, args)


def test_a_thin_operand_may_be_multiplied_both_normed_and_as_it_is():
    def f(x, scale, a, b):
        return x @ a.T - (F.rms_norm(x, [200], eps=1e-5) * scale) @ b.T

    args = tensors((4, 200), (200,), (N, 200), (N, 200))
    assert_right(compiled(f, matmul="auto")(*args), f, args)


def test_a_chained_sum_may_start_from_an_input_that_the_epilogue_would_prefetch(steering):
    def f(before, between, after, a, b, c, d):
        return (before + a @ b + between + c @ d) * after

    steering.knobs = FORMS["two_passes"]
    args = tensors((M, N), (M, N), (M, N), (M, K), (K, N), (M, 16), (16, N))
    assert_right(compiled(f)(*args), f, args)
    (schedule,) = steering.schedules
    assert any(stage.initial for stage in schedule.stages)
    assert sum(len(stage.prefetched) for stage in schedule.stages) == 1  # only `after` is left in the epilogue


def test_float32_adapters_beside_frozen_siblings_compile_at_their_real_size():
    def f(x, *weights):
        triples = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
        return [(F.linear(x, w) + F.linear(F.linear(x.float(), a), b) * 0.5).to(x.dtype) for w, a, b in triples]

    def adapted(n):
        frozen = torch.empty(n, 2048, dtype=torch.bfloat16)
        return frozen, torch.empty(16, 2048, requires_grad=True), torch.empty(n, 16, requires_grad=True)

    def build(traced):
        kernels[traced.phase] = compile_graph(traced.graph, Options(target="sm_90a")).describe().kernels
        return lambda arguments: traced.module(*arguments)

    kernels = {}
    with private.fake_tensors():
        x = torch.empty(4, 1024, 2048, dtype=torch.bfloat16, requires_grad=True)
        run = torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build))
        results = run(x, *adapted(2048), *adapted(512), *adapted(512))
        torch.autograd.backward(results, list(map(torch.ones_like, results)))
    assert any("wgmma" in kernel.source for kernel in kernels["backward"])


def test_an_argument_can_repeat_one_row():
    def f(a, b, c):
        y = (a @ c) * (b @ c)
        return y, (a @ c).relu().sum(0)

    row, b, c = tensors((1, K), (M, K), (K, N))
    args = row.expand(M, K), b, c
    assert_right(compiled(f)(*args), f, args)


@pytest.mark.parametrize("matmul", ["auto", "ingot"])
def test_an_epilogue_can_reduce_a_symbolic_axis(matmul):
    def f(a, b):
        return (a @ b).relu().sum(1)

    run = compiled(f, dynamic=True, matmul=matmul)
    for batch, rows in ((3, M), (2, 137)):
        args = tensors((batch, rows, K), (batch, K, N))
        assert_right(run(*args), f, args)


def test_training_with_odd_sizes_gives_eagers_gradients():
    def gradients(f, x, w, b, v):
        return torch.autograd.grad(f(x, w, b, v).sum(), (x, w, b, v))

    def mlp(x, w, b, v):
        return F.linear(F.gelu(F.linear(x, w, b)), v)

    args = [each.requires_grad_() for each in tensors((23, 19), (77, 19), (77,), (67, 77))]
    assert_right(gradients(compiled(mlp), *args), lambda *args: gradients(mlp, *args), args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_form_on_offer_can_update_in_place(steering, dtype):
    def f(a, b, r):
        y = (a @ b).tanh() * r
        return y, r.add_(y)

    a, b, r = tensors((M, 35), (35, N), (M, N), dtype=dtype)
    with precision("high"):
        got = compiled(f)(a, b, updated := r.clone())
    assert tree_leaves(got)[1] is updated
    assert_right(got, lambda a, b, r: f(a, b, r.clone()), (a, b, r))
    (schedule,) = steering.schedules
    assert schedule.fusion.updated
    for recipe in strategies.recipes(schedule.fusion, schedule.machine):
        assert lower(recipe.schedule(schedule.fusion, schedule.machine)).kernels
