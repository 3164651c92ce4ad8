"""What surrounds the rules: sizes, host values, library calls, and what a forward saves."""

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.ir.funcs import Map, View


def test_one_graph_serves_every_size(agrees, reference):
    def f(x, n):
        rows = torch.cat([x, x[1:] * n]).reshape(-1)[3:-2:2]
        return rows.softmax(0) / x.shape[1] ** 0.5, x[-2:, n - 9 :].mean(1), x.roll(n, 0) * (x.shape[0] > 2)

    agrees(
        f,
        *((torch.randn(a, b, requires_grad=True), n) for a, b, n in [(4, 9, 5), (7, 11, 6), (5, 16, 3)]),
        dynamic=True,
    )
    assert [traced.phase for traced in reference.traced] == ["forward", "backward"]


def test_symbolic_strides(agrees, reference):
    compiled = torch.compile(lambda x: x.t() * 2, backend=reference, dynamic=True)
    for x in (torch.randn(5, 20)[:, :14:2], torch.randn(6, 30)[:, :24:3]):
        torch.testing.assert_close(compiled(x), x.t() * 2)


def test_a_float_that_changes_between_calls(agrees):
    agrees(lambda x, scale: x * scale + 1, *((torch.randn(5), scale) for scale in (0.1, 0.2, 0.3)), dynamic=None)


def test_sizes_and_numbers_that_come_from_data(agrees):
    def f(x):
        kept = x[x > 0]
        return kept.exp().sum() * (x[0] * 2).item(), F.leaky_relu(x, x.sum().item()), torch.arange(kept.shape[0]) + kept

    calls = [(torch.tensor(values),) for values in ([1.0, -2, 3], [-1.0, -2, -3], [-1.0, 2, -3])]
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        agrees(f, *calls, library=["aten.index.Tensor", "aten._local_scalar_dense.default"])


def test_a_check_on_data_still_fails(reference):
    def f(x, count):
        n = (count + 1).item()
        torch._check(n == 3)
        return x[:n] + 1

    compiled = torch.compile(f, backend=reference, fullgraph=True)
    assert compiled(torch.zeros(5), torch.tensor(2)).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="assertion"):
        compiled(torch.zeros(5), torch.tensor(4))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (lambda x, count: x * torch.arange(count.item() // 5), int),
        (lambda x, count: x + torch.arange(count.item() + 1)[5::5].cumsum(0), int),
        (lambda x, count: x + torch.arange(count.item() + 1.0)[5::5].cumsum(0), float),
    ],
)
def test_what_only_the_second_tracing_assumes_of_data_is_checked(f, kind, is_training):
    """Dynamo knows an argument's `item`, and broadcasts. AOTAutograd does not, and takes the sizes to be equal."""
    x = torch.randn(3, 4, requires_grad=is_training)
    compiled = torch.compile(f, backend="ingot", fullgraph=True)
    torch.testing.assert_close(compiled(x, torch.tensor(kind(22))), f(x, torch.tensor(kind(22))))
    with pytest.raises((RuntimeError, ingot.Error), match=r"assertion|promised \(4,\)"):
        compiled(x, torch.tensor(kind(7)))


def test_a_complex_op_without_a_rule_goes_to_the_library(agrees):
    def f(z):
        return torch.view_as_real(z.exp()).sum(-1)

    agrees(f, (torch.randn(4, dtype=torch.complex64),), library=["aten.exp.default"])


def test_higher_order_ops_are_called_as_they_stand(agrees):
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    agrees(f, (torch.ones(3),), (-torch.ones(3),), library=["cond"])


def test_as_strided_reaches_around_an_input(reference):
    def f(x):
        return x.as_strided((4,), (2,), 1) * 2, x.as_strided((3,), (3,)) + 1

    ours, theirs = torch.arange(10.0), torch.arange(10.0)
    torch.testing.assert_close((torch.compile(f, backend=reference)(ours[3:6]), ours), (f(theirs[3:6]), theirs))


def test_an_output_of_another_dtype_shares_memory(reference):
    def f(x):
        y = x + 1
        return y, y.view(torch.int32)

    y, bits = torch.compile(f, backend=reference)(torch.ones(4))
    assert y.data_ptr() == bits.data_ptr()


def test_a_backward_can_run_twice(reference):
    x = torch.randn(5, requires_grad=True)
    y = torch.compile(lambda x: (x @ x).sin() * x.exp().softmax(0)[0], backend=reference, dynamic=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w, labels: F.cross_entropy(x.float(), labels),
        lambda x, w, labels: F.cross_entropy(x, labels),
        lambda x, w, labels: F.layer_norm(x, w.shape, w, w).sum(),
        lambda x, w, labels: F.gelu(x + w).sum(),
    ],
)
def test_a_forward_saves_nothing_as_large_as_its_input(reference, f):
    x, w = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(16, 64), (64,)])
    torch.compile(f, backend=reference)(x, w, torch.arange(16)).backward()
    saved = [out.func for out in reference.traced[0].graph.outputs if isinstance(out, View)]
    assert all(sum(map(int, func.shape)) <= 64 for func in saved if isinstance(func, Map))
    assert not reference.library_calls
