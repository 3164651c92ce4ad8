"""What a training step keeps between its passes, and what the backward may overwrite."""

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.runtime import host


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels)


@pytest.fixture
def recycled(monkeypatch, small_donations):
    """For each saved tensor that a backward asks to overwrite, whether it got the memory itself."""
    found, recycle = [], host.recycle

    def watched(box, *layout):
        address = box[0].data_ptr()
        tensor = recycle(box, *layout)
        found.append(tensor.data_ptr() == address)
        return tensor

    monkeypatch.setattr(host, "recycle", watched)
    return found


def operands(device):
    torch.manual_seed(0)
    x, w = (torch.randn(shape).to(device).requires_grad_() for shape in ((24, 8), (8, 200)))
    return x, w, torch.randint(200, (24,)).to(device)


def test_the_logits_gradient_takes_their_memory_unless_the_graph_is_kept(place, recycled):
    args = operands(place.device)
    expected, result = torch.autograd.grad(loss(*args), args[:2]), place.compile(loss)(*args)
    for retain_graph in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(result, args[:2], retain_graph=retain_graph), expected)
    assert recycled == [False, False, True]


@pytest.mark.parametrize("keep", [lambda t: t, torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_a_saved_tensor_that_a_hook_keeps_is_left_alone(recycled, keep):
    args, kept = operands("cpu"), []

    def pack(tensor):
        kept.append((keep(tensor), tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = torch.compile(loss, backend="ingot")(*args)
    result.backward()
    assert recycled == [False]
    logits, before = max(kept, key=lambda pair: pair[1].numel())
    assert torch.equal(logits if torch.is_tensor(logits) else torch.empty(0).set_(logits).view_as(before), before)


def test_memory_that_a_hook_only_lends_is_left_alone(recycled):
    args = operands("cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy(), torch.from_numpy):
        result = torch.compile(loss, backend="ingot")(*args)
    first, second = (torch.autograd.grad(result, args[:2], retain_graph=True) for _ in range(2))
    assert recycled == [False, False]
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_returned_logits_are_never_asked_for(recycled):
    def f(x, w, labels):
        return F.cross_entropy(logits := x @ w, labels), logits.detach()

    args = operands("cpu")
    result, logits = torch.compile(f, backend="ingot")(*args)
    result.backward()
    assert not recycled
    torch.testing.assert_close(logits, args[0] @ args[1])


@pytest.mark.parametrize(("pool", "shape"), [(F.max_pool2d, (2, 3, 12, 10)), (F.max_pool3d, (1, 2, 4, 6, 6))])
def test_max_pooling_saves_only_narrow_indices(place, pool, shape):
    def f(x):
        return pool(x + 1, 3, 2, 1)

    x, saved = torch.randn(shape, device=place.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = place.compile(f)(x)
    assert [(tensor.shape, tensor.dtype) for tensor in saved] == [(result.shape, torch.int16)]
    tangent = torch.randn_like(result)
    torch.testing.assert_close(torch.autograd.grad(result, x, tangent), torch.autograd.grad(f(x), x, tangent))
    assert not ingot.explain(f, x, target=place.target).library_calls


def pooled_gradient(x):
    return torch.func.grad(lambda x: F.max_pool2d(x.sin(), 2).square().sum())(x)


def penalty(x, w, state):
    return (pooled_gradient(x) * w).square().sum()


def ascent(x, w, state):
    state.add_(pooled_gradient(state))
    return (x * w).sum()


def statistics(x, w, state):
    hidden = x @ w
    active = (hidden * 2).relu()
    with torch.no_grad():
        state.add_(active * hidden)
    return (active @ w).sum()


@pytest.mark.parametrize("f", [penalty, ascent, statistics])
def test_nothing_that_the_forward_needs_moves_to_the_backward(f):
    def step(f):
        torch.manual_seed(0)
        x, w = torch.randn(2, 8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
        state = torch.randn(2, 8, 8)
        result = f(x, w, state)
        return result, state.clone(), torch.autograd.grad(result, (x, w)), state

    torch.testing.assert_close(step(torch.compile(f, backend="ingot")), step(f))


@pytest.mark.parametrize("activation", [F.silu, F.relu])
def test_a_gated_activation_is_made_again_from_its_matmuls_result(activation):
    def f(x, w, gate):
        y = activation(x @ w)
        return y * (y.mean(0) @ gate).sigmoid()

    args, saved = [torch.randn(shape).requires_grad_() for shape in ((256, 8), (8, 64), (64, 64))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        result = torch.compile(f, backend="ingot")(*args)
    assert saved.count(256 * 64) == 1
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), args) for y in (result, f(*args))), atol=1e-3, rtol=1e-4)
