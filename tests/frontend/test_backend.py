"""The backend's side of its contract with PyTorch, through the whole compiler."""

import sys

import pytest
import torch


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(Exception, match=r"unknown option 'tagret'.*target"):
        torch.compile(torch.sin, backend="ingot", options={"tagret": "cpu"})(torch.ones(2))


def test_kernels_read_before_the_library_overwrites(place):
    def f(z, w):
        before = torch.view_as_real(z) * 2
        z.mul_(w)
        return before + 1

    z, w = torch.randn(2, 5, dtype=torch.complex64, device=place.device)
    ours, theirs = z.clone(), z.clone()
    torch.testing.assert_close((place.compile(f, fullgraph=True)(ours, w), ours), (f(theirs, w), theirs))


def test_ops_that_pass_an_effect_token(place):
    compiled = place.compile(lambda x: torch.linalg.inv(x * 2) + 1, fullgraph=True)
    eye = torch.eye(3, device=place.device)
    torch.testing.assert_close(compiled(eye), eye / 2 + 1)


def test_random_ops_draw_what_eager_draws(place):
    def f(x):
        return torch.rand_like(x) + x, torch.randn(3, device=x.device) * 2

    def seeded(run):
        torch.manual_seed(1)
        return run(torch.ones(7, device=place.device))

    torch.testing.assert_close(seeded(place.compile(f, fullgraph=True)), seeded(f))


def test_running_statistics_follow_eager(place):
    ours, theirs = (torch.nn.BatchNorm1d(4, device=place.device) for _ in range(2))
    x = torch.randn(6, 4, device=place.device)
    for run in (place.compile(ours, fullgraph=True), theirs):
        run(x).square().sum().backward()
    torch.testing.assert_close((ours.state_dict(), ours.weight.grad), (theirs.state_dict(), theirs.weight.grad))


def test_checkpointed_dropout_is_replayed(place):
    def f(x):
        return torch.utils.checkpoint.checkpoint(lambda x: torch.dropout(x, 0.5, True) * x, x, use_reentrant=False)

    x = torch.ones(64, device=place.device, requires_grad=True)
    y = place.compile(f, fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@torch.library.custom_op("ingot_tests::add_strides", mutates_args={"total"})
def add_strides(x: torch.Tensor, total: torch.Tensor) -> None:
    total += x * x.stride(0)


def test_a_custom_op_sees_the_traced_strides_and_may_mutate(place):
    def f(x, total):
        before = total + 1
        add_strides((x * 2).t(), total)
        return before, total * 3

    x = torch.randn(3, 4, device=place.device)
    ours, theirs = (torch.ones(4, 3, device=place.device) for _ in range(2))
    torch.testing.assert_close((place.compile(f, fullgraph=True)(x, ours), ours), (f(x, theirs), theirs))


def test_views_of_an_input_whose_size_is_at_most_one(place):
    x = torch.randn(5, 5, 5, device=place.device)
    torch.testing.assert_close(place.compile(lambda x: x.chunk(5, 1), dynamic=True)(x), x.chunk(5, 1))


def test_only_a_plain_call_skips_the_wrappers_of_aot_autograd():
    def is_wrapped(f, *args):
        seen, compiled = set(), torch.compile(f, backend="ingot")
        compiled(*args)
        sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
        try:
            compiled(*args)
        finally:
            sys.setprofile(None)
        return "runtime_wrapper" in seen

    x = torch.ones(4, 4)
    assert not is_wrapped(lambda x: x + 1, x)
    assert is_wrapped(lambda x: x.add_(1), x)  # its version counter must move
    assert is_wrapped(lambda x: (x + 1, x[0]), x)
    assert is_wrapped(lambda x: x.sort().indices, x.clone().requires_grad_())
    with torch.autocast("cpu", torch.bfloat16):
        assert is_wrapped(lambda x: x @ x, x)
