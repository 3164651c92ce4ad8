"""Padded strides and the order of dimensions: of intermediates, of saved activations, and of what others see."""

import pytest
import torch
import torch.nn.functional as F
from layout_cases import (
    AMPERE,
    HOPPER,
    assert_as_eager,
    blank,
    exact,
    launches,
    layouts,
    library_calls,
    plans_of,
    with_gradients,
)

import ingot.compiler
from ingot.ir.plan import Tensor
from ingot.plan import MatmulBackend
from ingot.plan.context import Context

M, K, N = 40, 24, 1490

# Each takes the operands that we produce, which are (K, N) or (2, K, N), and then the others.
PRODUCTS = {
    "mm": (lambda b, d, a, c, bias: a[0].t() @ b, ()),
    "addmm": (lambda b, d, a, c, bias: torch.addmm(bias, a[0].t(), b), ()),
    "bmm": (lambda b, d, a, c, bias: torch.bmm(a.transpose(1, 2), b), (2,)),
    "mm_plus_mm": (lambda b, d, a, c, bias: a[0].t() @ b + c.t() @ d, ()),
}
OTHER_USES = {"alone": lambda b: (), "read_again": lambda b: (b.sum(-2),), "returned": lambda b: (b,)}
WAYS = [*MatmulBackend, "force_shape_pad"]


def at_1490(product, use, device):
    multiply, batch = PRODUCTS[product]

    def f(wide_b, wide_d, *others):
        b = wide_b.bfloat16()
        return multiply(b, wide_d.bfloat16(), *others).float(), *OTHER_USES[use](b)

    wide = [exact(*shape, dtype=torch.float32, device=device) for shape in ((*batch, K, N), (K + 8, N))]
    return f, [*wide, *(exact(*shape, device=device) for shape in ((2, K, M), (K + 8, M), (N,)))]


def forcing(way, monkeypatch):
    """The options that, with a patch, have every matmul run that way."""
    if way in ("force_shape_pad", MatmulBackend.AUTO, MatmulBackend.INGOT, MatmulBackend.LIBRARY):
        return {"matmul": way.value} if isinstance(way, MatmulBackend) else {way: True}
    monkeypatch.setattr(Context, "backend", lambda context, matmul: way)
    return {}


def assert_intermediates_aligned(plan, use):
    returned = {getattr(output, "base", output) for output in plan.outputs}
    for step in plan.steps:
        if isinstance(step, Tensor) and step.dtype.is_half and len(step.shape) > 1 and step not in returned:
            assert all(int(stride) % 8 == 0 for stride in step.strides[:-1]), step
    if use != "returned":  # nor does the library get anything unaligned
        for operand in (operand for call in library_calls(plan) for operand in (call.lhs, call.rhs)):
            assert all(int(stride) % 8 == 0 or int(stride) == 1 for stride in getattr(operand, "strides", ()))


@pytest.mark.parametrize("use", OTHER_USES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_way_aligns_what_feeds_a_matmul(product, use, monkeypatch):
    f, args = at_1490(product, use, "cpu")
    graphs, plan_graph = [], ingot.compiler.plan_graph
    monkeypatch.setattr("layout_cases.plan_graph", lambda *given: graphs.append(given[0]) or plan_graph(*given))
    plans_of(f, *args, target="sm_90a")
    for target, way in ((target, way) for target in ("sm_90a", "sm_80") for way in WAYS):
        with monkeypatch.context() as patch:
            options = ingot.options.Options(target=target, **forcing(way, patch))
            assert_intermediates_aligned(plan_graph(graphs[0], options), use)


def every_case():
    """All on a card and in the long sweep. The quick ones show each way, product and use."""
    for i, way in enumerate(WAYS):
        for j, product in enumerate(PRODUCTS):
            for k, use in enumerate(OTHER_USES):
                is_quick = (j, k) == (i % len(PRODUCTS), i % len(OTHER_USES))
                name, slow = f"{getattr(way, 'value', way)}-{product}-{use}", [] if is_quick else [pytest.mark.slow]
                yield pytest.param(way, product, use, "cpu", "sm_90a", id=name, marks=slow)
                on_card = [pytest.mark.gpu, *([] if k == (i + j) % len(OTHER_USES) else [pytest.mark.slow])]
                yield pytest.param(way, product, use, "cuda", "auto", id=f"{name}-card", marks=on_card)


@pytest.mark.parametrize(("way", "product", "use", "device", "target"), list(every_case()))
def test_every_way_gives_eagers_values_and_strides(way, product, use, device, target, monkeypatch, programs):
    f, args = at_1490(product, use, device)
    run = torch.compile(f, backend="ingot", options={"target": target} | forcing(way, monkeypatch))
    assert_as_eager(run(*args), f(*args))
    assert_intermediates_aligned(programs[0].plan, use)


def head(x, weight, labels):
    logits = F.linear(x * 0.25, weight.bfloat16())
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    "options", [{"target": "sm_90a"}, {"target": "sm_90a", "matmul": "library"}, {"target": "sm_80"}]
)
def test_an_odd_vocabulary_costs_no_unaligned_matmul_and_no_extra_pass(options):
    args = (
        blank(4, 1024, 768, grad=True),
        blank(50257, 768, dtype=torch.float32, grad=True),
        blank(4, 1024, dtype=torch.long),
    )
    forward, backward = plans_of(head, *args, **options)
    for plan in (forward, backward):
        large = [strides for shape, strides in layouts(plan) if max(shape, default=0) >= 50257 and 768 not in shape]
        assert [strides[-2:] for strides in large] in ([], [(50304, 1)])
        for operand in (operand for call in library_calls(plan) for operand in call.args):
            assert all(int(size) % 8 == 0 for size in getattr(operand, "shape", ()))
    assert len(forward.padded) == 1 and any("*50304" in launch.fusion.text for launch in launches(backward))


@pytest.mark.parametrize(("device", "target"), HOPPER)
@pytest.mark.parametrize("options", [{"matmul": "ingot"}, {"matmul": "library", "force_shape_pad": True}], ids=str)
def test_padded_logits_give_eagers_gradients(device, target, options, programs):
    x, weight = exact(2, 8, 16, device=device, grad=True), exact(75, 16, dtype=torch.float32, device=device, grad=True)
    labels = torch.arange(16, device=device).view(2, 8) * 4 + 14
    run = torch.compile(head, backend="ingot", options={"target": target} | options)
    results = [(loss := f(x, weight, labels), torch.autograd.grad(loss, (x, weight))) for f in (run, head)]
    assert_as_eager(*results, tolerance=2**-6)
    assert programs[0].plan.padded


def two_layers(x, first, second):
    return (x @ first).relu() @ second


@pytest.mark.parametrize(("device", "target"), AMPERE)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_activation_is_padded_even_if_a_hook_repacks_it(device, target, dynamic, programs):
    run = torch.compile(two_layers, backend="ingot", options={"target": target}, dynamic=dynamic)
    for hidden in (21, 67) if dynamic else (21,):
        args = [exact(*shape, device=device, grad=True) for shape in ((16, 8), (8, hidden), (hidden, 24))]
        expected = with_gradients(two_layers, *args)
        assert_as_eager(with_gradients(run, *args), expected)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            assert_as_eager(with_gradients(run, *args), expected)
    assert programs[0].plan.padded


@torch.library.custom_op("layouts::row_stride", mutates_args=())
def row_stride(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, x.stride(0), memory_format=torch.contiguous_format)


row_stride.register_fake(lambda x: x.new_empty(x.shape))


class SeenByBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(h := x.relu())
        return h @ w

    @staticmethod
    def backward(ctx, gradient):
        return row_stride(*ctx.saved_tensors), ctx.saved_tensors[0].t() @ gradient


def test_a_custom_op_gets_eagers_strides_in_either_pass():
    def f(x, w):
        return (h := x.detach() * 2) @ w.detach() + SeenByBackward.apply(x, w) + row_stride(h)[:, :8]

    args = exact(16, 21, grad=True), exact(21, 8, grad=True)
    run = torch.compile(f, backend="ingot", options={"target": "sm_80"})
    assert_as_eager(with_gradients(run, *args), with_gradients(f, *args))


def test_a_line_is_padded_where_the_matmul_sees_its_end():
    (plan,) = plans_of(lambda x, w: x.cos().flatten(1) @ w, blank(64, 3, 7), blank(21, 64), target="sm_80")
    assert layouts(plan) == [((64, 3, 7), (24, 7, 1))]
    (plan,) = plans_of(lambda x, w: x.cos().view(64, 21) @ w, blank(64 * 21), blank(21, 64), target="sm_80")
    assert layouts(plan) == [((64, 21), (24, 1))]


def test_an_operand_lies_as_its_source_does_or_as_a_matrix():
    (plan,) = plans_of(lambda x, w: x.t().contiguous().cos() @ w, blank(128, 64), blank(128, 64), target="sm_80")
    assert layouts(plan) == [((64, 128), (1, 64))]
    (plan,) = plans_of(lambda x, w: x.cos().permute(2, 0, 1) @ w, blank(32, 64, 8), blank(8, 64, 16), target="sm_80")
    assert layouts(plan) == [((32, 64, 8), (512, 1, 64))]


def test_an_intermediate_lies_as_its_neighbours_do(place):
    def f(x, y, z):
        shared = x.t().contiguous().sin().cos().tanh().erf().exp()
        ranked = (shared.t().clone(memory_format=torch.contiguous_format).mul_(y)).sort(0).values
        return ranked * shared.t() * z

    args = [
        torch.rand(64, 128, device=place.device, generator=torch.Generator(place.device).manual_seed(n))
        for n in range(3)
    ]
    torch.testing.assert_close(place.compile(f)(*args), f(*args))
    assert ((128, 64), (1, 128)) in layouts(plans_of(f, *args, target=place.target)[0])


@pytest.mark.parametrize(("device", "target"), HOPPER)
def test_an_unaligned_matrix_and_its_transpose_share_one_copy(device, target):
    def f(g, a, b):
        return g @ a, g.t() @ b

    (plan,) = plans_of(f, blank(4096, 5027), blank(5027, 768), blank(4096, 768), target="sm_90a")
    assert [each for each in layouts(plan) if 768 not in each[0]] == [((4096, 5027), (5056, 1))]
    args = [exact(*shape, device=device) for shape in ((72, 83), (83, 80), (72, 80))]
    assert_as_eager(torch.compile(f, backend="ingot", options={"target": target})(*args), f(*args))
