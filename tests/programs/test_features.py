"""What users put around and inside their models: precision and memory switches, their own ops, and control flow."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.experimental import control_flow
from torch import nn
from torch._higher_order_ops import scan
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ingot


def outcome(f, args):
    """Results, their strides, the arguments afterwards, and their gradients."""
    torch.manual_seed(1)
    args = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
    results = tree_leaves(f(*args))
    leaves, roots = ([x for x in xs if getattr(x, "requires_grad", False)] for xs in (tree_leaves(args), results))
    seeds = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()
    return results, [x.stride() for x in results if torch.is_tensor(x)], args, gradients


@pytest.fixture
def agrees(place):
    def check(f, *calls, dynamic=None, fullgraph=True, options=None, **tolerance):
        compiled = place.compile(f, options, fullgraph=fullgraph, dynamic=dynamic)
        for args in calls:
            torch.testing.assert_close(outcome(compiled, args), outcome(f, args), **tolerance)

    return check


@pytest.fixture
def randn(place):
    torch.manual_seed(0)
    return lambda *shape, grad=True, **kind: torch.randn(shape, device=place.device, requires_grad=grad, **kind)


def block(x, w):
    return F.layer_norm(F.gelu(x @ w) + x, x.shape[-1:])


# Autograd


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_around_the_call(dtype, place, randn):
    def f(x, w):
        y = block(x, w) @ w
        return y, y.softmax(-1), y.sum()

    def under_autocast(run):
        return outcome(torch.autocast(place.device, dtype)(run), args)

    args = randn(8, 16), randn(16, 16) / 4
    torch.testing.assert_close(under_autocast(place.compile(f)), under_autocast(f), rtol=0.03, atol=0.03)


def test_autocast_switched_on_and_off_inside(agrees, place, randn):
    def f(x, w):
        with torch.autocast(place.device, torch.bfloat16):
            low = x @ w
            with torch.autocast(place.device, enabled=False):
                return low, low.float() @ w

    agrees(f, (randn(8, 16), randn(16, 16) / 4), rtol=0.03, atol=0.03)


def test_a_backward_under_autocast_keeps_the_forwards_precision(place, randn):
    x, w = randn(8, 16), randn(16, 16)
    y = place.compile(lambda x, w: (x * 2) @ w)(x, w)
    with torch.autocast(place.device, torch.bfloat16):
        (gradient,) = torch.autograd.grad(y, x, y)
    torch.testing.assert_close(gradient, y @ w.t() * 2)


@pytest.mark.parametrize("after", [torch.sgn, lambda y: torch.complex(y.detach(), y).conj().abs(), torch._neg_view])
def test_a_gradient_that_is_only_marked_as_zero_or_negated(after, place, randn):
    x, seed = randn(9), randn(9, grad=False)
    got, want = (torch.autograd.grad(after(f(x)), x, seed) for f in (place.compile(torch.sin), torch.sin))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "outputs",
    [lambda y: (y, y.detach()), lambda y: (y.detach(), y), lambda y: (y.cos(), y.detach(), y.t())],
    ids=["after", "before", "beside a view"],
)
def test_a_detached_output_leaves_its_source_a_gradient(outputs):
    def outcome(f):
        results = f(x := torch.arange(6.0).view(2, 3).requires_grad_())
        total = sum(each.sum() for each in results)
        return results, [each.requires_grad for each in results], torch.autograd.grad(total, x)

    def f(x):
        return outputs(x.exp())

    torch.testing.assert_close(outcome(torch.compile(f, backend="ingot")), outcome(f))


def test_a_whole_view_of_an_output_is_another_object():
    y, view = torch.compile(lambda x: (y := x + 1, y.view(3)), backend="ingot")(torch.ones(3))
    assert view.unsqueeze_(0).shape == (1, 3) and y.shape == (3,) and y.data_ptr() == view.data_ptr()


def test_a_backward_that_has_an_effect(agrees, randn):
    """The solver's check for errors is ordered by a token, which is traced as a tensor."""
    agrees(lambda x: torch.linalg.eigvals(x).abs().sum(), (randn(4, 4),), atol=1e-4, rtol=1e-4)


def test_an_argument_that_is_only_marked_as_zero(place, randn):
    x = randn(9)
    (zeros,) = torch.autograd.grad(x.sgn(), x, x)
    compiled = place.compile(torch.cos)
    torch.testing.assert_close([compiled(y) for y in (x.detach(), zeros)], [x.cos(), torch.ones_like(x)])


def test_a_hook_that_changes_a_saved_tensors_type_is_an_error(place, randn):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda t: t):
        y = place.compile(torch.sin)(randn(9))
    with pytest.raises(ingot.Error, match=r"came back torch\.float16"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, place, randn):
    def f(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=reentrant), w, use_reentrant=reentrant)

    def gradients(run):
        x.grad = w.grad = None
        run(x, w).sin().sum().backward()
        return x.grad, w.grad

    x, w = randn(8, 16), randn(16, 16)
    torch.testing.assert_close(gradients(place.compile(f, fullgraph=True)), gradients(f), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("keeps_products", "count"), [(False, 2), (True, 3)])
def test_a_checkpoint_saves_only_what_its_policy_asks_for(keeps_products, count, place, randn):
    def policy(context, op, *args, **kwargs):
        keep = keeps_products and op is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.MUST_RECOMPUTE

    def f(x, w):
        return checkpoint(block, x, w, use_reentrant=False, context_fn=contexts)

    contexts, x, w = partial(create_selective_checkpoint_contexts, policy), randn(64, 16), randn(16, 16)
    y = place.compile(f, fullgraph=True)(x, w)
    assert len(y.grad_fn.saved_tensors) == count
    got, want = (torch.autograd.grad(z.sin().sum(), (x, w)) for z in (y, block(x, w)))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, state: (x * (state * 2), state.add_(1)),
        lambda x, state: (x @ state.clone().t(), state.lerp_(x.detach(), 0.5), x * state.clone()),
        lambda x, state: (x * state[1].exp().expand(4, 6), state.index_fill_(0, torch.tensor(1, device=x.device), 3)),
        lambda x, state: (x * state.clone(), append(state, x.detach()[0], 1)),
    ],
)
def test_the_backward_sees_a_buffer_as_it_was_before_the_forward_updated_it(f, agrees, randn):
    """As with a moving average of a codebook. PyTorch's partitioner would compute again from the new contents."""
    agrees(f, (randn(4, 6), randn(4, 6, grad=False)))


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.mul_(3), lambda x: x.detach()[1:].zero_()])
def test_the_backward_sees_an_activation_as_it_was_before_the_forward_updated_it(write, place, randn):
    def f(x):
        y = (x * 2).sin()
        write(x)
        return y

    x = randn(9)
    got, want = (torch.autograd.grad(run(x * 1).sum(), x) for run in (place.compile(f), f))
    torch.testing.assert_close(got, want)


def test_a_retained_graph_gives_the_same_gradients_again(place, randn):
    compiled, x, w = place.compile(block), randn(8, 16), randn(16, 16)
    compiled(x, w).sum().backward()  # PyTorch takes a first plain backward as leave to overwrite what is saved
    loss = compiled(x, w).sin().sum()
    compiled(x + 1, w)
    first, second = (torch.autograd.grad(loss, (x, w), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.autograd.grad(block(x, w).sin().sum(), (x, w)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "write",
    [
        lambda state, grad: state.mul_(2),
        lambda state, grad: state.index_add_(0, torch.arange(2, device=grad.device), grad[:2]),
    ],
)
@pytest.mark.parametrize("pack", [torch.Tensor.contiguous, torch.Tensor.detach])
def test_a_backward_writes_to_a_saved_tensor_however_a_hook_lays_it_out(write, pack, place, randn):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.save_for_backward(state)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * write(*ctx.saved_tensors, grad), None

    def step(f):
        x, state, packed = randn(3, 4), torch.arange(12.0, device=place.device).view(4, 3).t(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(pack(t)), lambda _: packed[0]):
            y = f(x, state)
        return torch.autograd.grad(y.sum(), x), state, packed

    torch.testing.assert_close(step(place.compile(lambda *args: Scaled.apply(*args))), step(Scaled.apply))


def test_saved_tensors_that_hooks_move_and_lay_out_anew(place, randn):
    compiled, x, w = place.compile(block), randn(8, 16), randn(16, 16)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu().t().contiguous(), lambda t: t.to(x.device).t()):
        y = compiled(x, w)
    got, want = (torch.autograd.grad(z.sin().sum(), (x, w)) for z in (y, block(x, w)))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_forward_mode_keeps_its_tangents(place, randn):
    compiled, x = place.compile(lambda x: x.sin() * 2), randn(9, grad=False)
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="runs eagerly"):
        torch.testing.assert_close(
            forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x.cos() * 2 * x
        )


def test_fake_tensors_get_fake_results():
    with FakeTensorMode():
        assert torch.compile(lambda x: x.sum(1), backend="ingot")(torch.ones(400, 9)).shape == (400,)


def test_jagged_tensors(place, randn):
    def f(rows):
        return F.layer_norm(rows.sin(), (8,))

    def run(f, lengths):
        offsets = torch.tensor([0, *lengths], device=place.device).cumsum(0)
        return lambda x: f(torch.nested.nested_tensor_from_jagged(x, offsets)).values()

    compiled = place.compile(f, fullgraph=True)
    for lengths in ((2, 5), (4, 1, 6)):
        args = (randn(sum(lengths), 8),)
        torch.testing.assert_close(outcome(run(compiled, lengths), args), outcome(run(f, lengths), args))


def test_function_transforms(agrees, randn):
    def f(x, w):
        return torch.vmap(torch.func.grad(lambda w, row: (row @ w).tanh().sum()), (None, 0))(w, x)

    agrees(f, (randn(4, 8, grad=False), randn(8, 8, grad=False)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.slow
def test_a_compiled_optimiser_with_a_moving_learning_rate(kind, place):
    def train(model, wrap):
        optimiser = kind(model.parameters(), lr=torch.tensor(0.1), weight_decay=0.1)
        schedule, step = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5), wrap(lambda: optimiser.step())
        for _ in range(3):
            for p in model.parameters():
                p.grad = p.detach().cos()
            step()
            schedule.step()
        return model.state_dict()

    model = nn.Linear(5, 3, device=place.device)
    torch.testing.assert_close(train(copy.deepcopy(model), place.compile), train(model, lambda f: f))


# Ops of the user's


@torch.library.custom_op("ingot_tests::split_sign", mutates_args=())
def split_sign(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return (x.abs() * scale).t().contiguous().t(), x.sign()  # not the strides that the fake kernel promises


split_sign.register_fake(lambda x, scale: (torch.empty_like(x), torch.empty_like(x)))
split_sign.register_autograd(
    lambda context, grad, _: (grad * context.saved_tensors[0] * context.scale, None),
    setup_context=lambda ctx, inputs, output: (ctx.save_for_backward(output[1]), setattr(ctx, "scale", inputs[1])),
)


def test_a_custom_op_with_a_gradient_and_other_strides_than_promised(agrees, randn):
    agrees(lambda x: split_sign(x + 1, 3.0)[0].sum(0), (randn(4, 6),), (randn(5, 7),))


@torch.library.custom_op("ingot_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def test_a_custom_op_whose_size_depends_on_data(agrees, randn):
    x = randn(50, grad=False)
    agrees(lambda x: positives(x * 2).sqrt() + 1, (x,), (-x,), (-x.abs(),))


addresses = []


@torch.library.custom_op("ingot_tests::append", mutates_args={"cache"})
def append(cache: torch.Tensor, row: torch.Tensor, at: int) -> torch.Tensor:
    addresses.append(cache.data_ptr())
    cache[at] = row
    return cache.sum(0)


append.register_fake(lambda cache, row, at: torch.empty_like(row))


def test_a_custom_op_that_writes_to_arguments_and_their_views(agrees, randn):
    def f(cache, row):
        before = cache * 2
        return before, append(cache, row + 1, 1), append(cache[2:], row, 0), cache + 1

    agrees(f, (randn(4, 6, grad=False), randn(6, grad=False)))


def test_a_custom_op_writes_to_an_argument_where_it_lies(place, randn):
    cache, row = randn(4, 6, grad=False), randn(6, grad=False)
    place.compile(lambda cache, row: append(cache, append(cache, row.sin(), 1), 2) * 2, fullgraph=True)(cache, row)
    assert addresses[-2:] == [cache.data_ptr()] * 2


@pytest.mark.parametrize(
    "f",
    [
        lambda cache, row: (append(cache, cache[0], 0), append(cache, cache[1] + 1, 2)),
        lambda cache, row: (append(cache, row, 0), cache.mul_(2), append(cache, row, 1), cache[1]),
        lambda cache, row: (cache.clone(), append(cache, row, 0), cache.clone(), append(cache, row * 3, 0)),
        lambda cache, row: (append(cache.clone(), row, 0), cache.add_(1)),
        lambda cache, row: [append(out, row * n, 0) + out for n in (1, 2) for out in [torch.empty_like(cache[:1])]],
    ],
)
def test_writing_in_place_spoils_no_other_value(f, agrees, randn):
    agrees(f, (randn(4, 6, grad=False), randn(6, grad=False)))


@pytest.mark.gpu
def test_a_triton_kernel():
    pytest.importorskip("triton")
    from users_kernel import scale

    def f(x, total):
        out = torch.empty_like(x)
        scale[(x.numel() + 63) // 64,](x.sin(), out, total, x.numel(), BLOCK=64)
        return out + total

    compiled = torch.compile(f, backend="ingot", fullgraph=True)
    for size in (100, 300, 301):
        args = torch.randn(size, device="cuda"), torch.randn(size, device="cuda")
        torch.testing.assert_close(outcome(compiled, args), outcome(f, args))


def test_an_autograd_function(agrees, randn):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, grad):
            return grad * (context.saved_tensors[0].abs() < 1)

    agrees(lambda x: Rounded.apply(x * 2) * x, (randn(40),))


# Control flow


def test_cond(agrees, randn):
    def f(x, w):
        return torch.cond(x.sum() > 0, lambda y: (y @ w).sin(), lambda y: y.cos() * 2, (x * 3,)) + 1

    x, w = randn(4, 4).abs(), randn(4, 4)
    agrees(f, (x, w), (-x, w), rtol=1e-4, atol=1e-4)


def test_cond_on_a_size_with_branches_of_different_sizes(agrees, randn):
    def f(x):
        return torch.cond(x.shape[0] > 4, lambda: x[:3] + 1, lambda: x.repeat(2, 1) * 2).exp()

    agrees(f, *((randn(n, 5, grad=False),) for n in (3, 7, 4)), dynamic=True)


def test_while_loop(agrees, randn):
    def f(x, limit):
        start = torch.zeros_like(limit), x + 1
        count, y = torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, (y * x).tanh() + 1), start)
        return count, y * 2

    x = randn(3, 5, grad=False)
    agrees(f, *((x, torch.tensor(n, device=x.device)) for n in (4, 0)))


@pytest.mark.slow
def test_while_loop_with_a_gradient_and_a_nested_cond(agrees, randn):
    def f(x):
        def body(i, y):
            return i + 1, torch.cond(i % 2 == 0, lambda: y.sin(), lambda: y * x)

        return torch.while_loop(lambda i, y: i < 3, body, (torch.zeros((), device=x.device), x * 2))[1]

    agrees(f, (randn(6),))


def test_a_region_that_is_compiled_once(agrees, randn):
    region = torch.compiler.nested_compile_region(block)
    agrees(lambda x, w: region(region(x, w), w), (randn(8, 16), randn(16, 16)), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_scan_and_map(agrees, randn):
    def f(x):
        last, all_steps = scan(lambda h, row: ((h * row).tanh() + 1, h * 2), x[0].clone(), x)
        return last, control_flow.map(lambda row, last: row.softmax(0) * last, all_steps, last)

    agrees(f, (randn(5, 6),))


def test_branches_are_fused_too():
    def f(x):
        return torch.cond(x.sum() > 0, lambda: x.sin() * 2, lambda: (x.cos() + 1).softmax(0))

    report = ingot.explain(f, torch.ones(8))
    assert (len(report.kernels), report.library_calls) == (3, ["cond"])


def sliding_window(place, length):
    return create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 9), None, None, length, length, device=place.device)


@pytest.mark.slow
def test_flex_attention(agrees, place, randn):
    slopes = randn(4, grad=False)

    def f(q, k, v, mask):
        scaled = slopes * 2
        y = flex_attention(
            q.transpose(1, 2), k, v, lambda s, b, h, q, k: s + scaled[h] * (k - q), mask, enable_gqa=True
        )
        return y.transpose(1, 2).flatten(2).relu()

    compiled = place.compile(f, fullgraph=True)
    for n in (24, 30, 31):
        args = randn(2, n, 4, 16, grad=False), *randn(2, 2, 2, n, 16, grad=False), sliding_window(place, n)
        torch.testing.assert_close(compiled(*args), f(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_trains_a_bias(dynamic, place, randn, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # it bars the CPU
    mask = sliding_window(place, 24)

    def flexible(q, k, v, table):
        bias = table * 2
        return flex_attention(q, k, v, lambda s, b, h, q, k: s.tanh() + bias[h, k], mask)

    def plain(q, k, v, table):
        scores, ones = (q @ k.mT / 4).tanh() + table[:, None] * 2, q.new_ones(24, 24)
        return scores.masked_fill(ones.tril().triu(-8) == 0, -torch.inf).softmax(-1) @ v

    args = *(randn(1, 2, 24, 16) for _ in "qkv"), randn(2, 24)
    got = outcome(place.compile(flexible, fullgraph=True, dynamic=dynamic), args)
    torch.testing.assert_close(got, outcome(plain, args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_full_blocks", [False, True])
def test_flex_attention_follows_its_block_lists(has_full_blocks, place, randn, monkeypatch):
    """Eager's flex attention ignores them, but the compiled one that users run does not."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    counts, blocks = torch.ones(1, 1, 3), torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]])
    lists = [counts, blocks, *[torch.tensor([[[0, 1, 1]]]), torch.zeros_like(blocks)] * has_full_blocks]
    lists = [each.int().to(place.device) for each in lists]
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=8, mask_mod=lambda b, h, q, k: (q + k) % 2 == 0)
    i, j = torch.arange(24, device=place.device)[:, None], torch.arange(24, device=place.device)
    sees = (i // 8 == j // 8) & ((i + j) % 2 == 0) | (i >= 8) & (j < 8) & has_full_blocks
    args = [randn(2, 2, 24, 16) for _ in "qkv"]
    got = outcome(place.compile(lambda *qkv: flex_attention(*qkv, block_mask=mask), fullgraph=True), args)
    expected = outcome(lambda q, k, v: (q @ k.mT / 4).masked_fill(~sees, -torch.inf).softmax(-1) @ v, args)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_flex_attention_leaves_only_its_products_to_the_library():
    report = ingot.explain(
        lambda x: flex_attention(x, x, x, lambda s, b, h, q, k: s * (q - k)), torch.ones(1, 2, 24, 16)
    )
    assert set(report.library_calls) <= {"aten.bmm.default", "aten.as_strided_scatter.default"}  # 2.11 copies so


# Complex numbers


def test_rotary_embedding_through_complex_numbers(agrees, randn):
    def f(x, angles):
        pairs = torch.view_as_complex((x * 2).reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2) + 1

    agrees(f, (randn(2, 5, 8), randn(5, 4)), (randn(2, 6, 8), randn(6, 4)))


@pytest.mark.parametrize(
    "f",
    [
        lambda z, x: (z.conj() * x + 1j).abs().sum(0),
        lambda z, x: (z.real * x, z.conj().imag + 1, z.conj(), z.conj().imag),
        lambda z, x: torch.fft.irfft(torch.fft.rfft(x.exp()) * z[:, :4]).relu(),
        lambda z, x: torch.view_as_real(z.sgn()) * x.sgn()[..., None],
        lambda z, x: (z.mH @ torch.complex(x, -x)).angle().cos(),
        lambda z, x: torch.where(x > 0, z, 0).to(torch.complex128).mean() + torch.cat([z, x]).exp().sum(),
    ],
)
def test_complex_arithmetic(f, agrees, randn):
    agrees(f, (randn(4, 6, dtype=torch.complex64), randn(4, 6)))


# Two devices in one graph


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["launched", "replayed"])
@pytest.mark.parametrize(
    "f",
    [
        lambda gpu, cpu: (gpu.sin() + cpu.exp().cuda(), cpu * 2),
        lambda gpu, cpu: (gpu * 2).cpu().softmax(1) + cpu,
        lambda gpu, cpu: gpu * cpu.sum() + cpu[1, 2],
        lambda gpu, cpu: gpu[cpu.argmax(0)] + 1,
        lambda gpu, cpu: torch.where(gpu > 0, gpu, cpu.amax().half()).to("cpu", torch.float64),
        lambda gpu, cpu: gpu + torch.arange(6).to(gpu) + torch.tensor(2.0),
        lambda gpu, cpu: cpu.detach().copy_(gpu.detach() * 2) + 1,
    ],
)
def test_cpu_and_gpu_tensors_together(f, options):
    compiled = torch.compile(f, backend="ingot", options=options, fullgraph=True)
    for _ in range(4):
        args = torch.randn(4, 6, device="cuda", requires_grad=True), torch.randn(4, 6, requires_grad=True)
        torch.testing.assert_close(outcome(compiled, args), outcome(f, args))
