"""A program's own mistakes raise as in eager, and neither they nor Ctrl-C leave anything broken."""

import gc
import os
import subprocess
import sys
from itertools import count

import pytest
import torch
import torch.nn.functional as F

import ingot

LOOKUPS = {
    "index": lambda x, at: x[at] + 1,
    "index_of_size_one": lambda x, at: x[:1][at] + 1,
    "gather": lambda x, at: x.gather(0, at[:, None]).sum(),
    "index_select": lambda x, at: x.index_select(1, at).softmax(0),
    "take": lambda x, at: x.take(at) * 2,
    "embedding": lambda x, at: F.layer_norm(F.embedding(at, x), (4,)),
    "cross_entropy": lambda x, at: F.cross_entropy(x, at),
    "index_put": lambda x, at: x.index_put((at,), x * 2),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None], x + 1),
    "index_add": lambda x, at: x.index_add(0, at, x * 2),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_what_eager_raises(name):
    f, x, good = LOOKUPS[name], torch.randn(3, 4), torch.zeros(3, dtype=torch.long)
    compiled = torch.compile(f, backend="ingot")
    for index in (12, -13, 2**32, -(2**63)):
        bad = torch.tensor([0, index, 0])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            f(x, bad)
        with pytest.raises(eager.type):
            compiled(x, bad)
    torch.testing.assert_close(compiled(x, good), f(x, good))


def test_an_index_out_of_range_in_the_simulator_and_on_another_thread():
    for target, size in (("sm_90a", 100), ("cpu", 1 << 20)):
        at = torch.zeros(size, dtype=torch.long).index_fill(0, torch.tensor(size - 1), 3)
        with pytest.raises(IndexError, match="out of range"):
            torch.compile(LOOKUPS["index"], backend="ingot", options={"target": target})(torch.ones(3), at)


@pytest.mark.gpu
def test_an_index_out_of_range_asserts_on_the_card():
    """An assertion ends the process's use of the card, so this takes a process of its own."""
    script = """
import torch
compiled = torch.compile(lambda x, at: x[at] + 1, backend="ingot")
compiled(torch.ones(3, device="cuda"), torch.tensor([0, 3], device="cuda")).cpu()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "an index is out of range" in done.stdout + done.stderr
    assert "device-side assert" in done.stderr


def divisions(a, b):
    return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integer_division_never_kills_the_process(dtype, place):
    compiled, a = place.compile(divisions), torch.full((40,), torch.iinfo(dtype).min, dtype=dtype, device=place.device)
    if place.device == "cpu":
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compiled(a, torch.arange(40).to(dtype))
    else:
        assert compiled(a, torch.zeros_like(a))[0].cpu().shape == a.shape  # its values are unspecified, as in eager
    wrapped = compiled(a, torch.full_like(a, -1 if dtype.is_signed else 1))  # x86 traps on this quotient too
    torch.testing.assert_close(wrapped, (a, a * 0, a * 0, a))


@pytest.mark.parametrize("f", [lambda a: a // 0, lambda a: a % torch.zeros_like(a), lambda a: a // (a.shape[0] - 5)])
def test_division_by_a_zero_that_is_known_while_compiling(f):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(f, backend="ingot", dynamic=True)(torch.arange(5))


@torch.library.custom_op("ingot_tests::narrower", mutates_args=())
def narrower(x: torch.Tensor, shorter: bool) -> list[torch.Tensor]:
    return [x[1:].clone() if shorter else x.half()]


narrower.register_fake(lambda x, shorter: [torch.empty_like(x)])


@pytest.mark.parametrize("shorter", [False, True])
def test_a_fake_kernel_that_promises_more_bytes_than_come(shorter, place):
    with pytest.raises(ingot.Error, match="its fake kernel promised"):
        place.compile(lambda x: narrower(x, shorter)[0] + 1)(torch.ones(9, device=place.device))


@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_whose_storage_was_freed(place, offset):
    compiled, x = place.compile(lambda x: x * 2), torch.ones(9, device=place.device)[offset:]
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ingot.Error, match="no memory"):
        compiled(x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("change", [lambda x: x[:8].clone(), lambda x: x[:, :8].clone(), torch.Tensor.flatten])
def test_a_saved_tensor_whose_shape_changes(change, dynamic, place):
    x, weight = torch.ones(64, 48, device=place.device, requires_grad=True), torch.ones(64, 48, device=place.device)
    y = place.compile(lambda x, weight: (x * weight).sum(), dynamic=dynamic)(x, weight)
    weight.data = change(weight.data)
    with pytest.raises(ingot.Error, match=r"shape \(64, 48\) was saved for the backward, and came back"):
        y.backward()


def test_a_saved_tensor_that_comes_back_on_another_device(place):
    x = torch.ones(9, device=place.device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.to("meta"), lambda saved: saved):
        y = place.compile(lambda x: x.sin().sum())(x)
    with pytest.raises(ingot.Error, match=r"came back torch\.float32 on meta"):
        y.backward()


def interrupted(work, after):
    """Raises KeyboardInterrupt at that call of one of Ingot's functions. Returns how many there were, if fewer."""
    calls, home = count(), os.path.dirname(ingot.__file__)

    def watch(frame, event, argument):
        if frame.f_code.co_filename.startswith(home) and frame.f_code.co_name != "_forget" and next(calls) == after:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        work()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(before)
    return next(calls)


@pytest.mark.parametrize(
    ("target", "points"), [("cpu", 2), *(pytest.param(name, 40, marks=pytest.mark.slow) for name in ("cpu", "sm_90a"))]
)
def test_ctrl_c_leaves_nothing_broken(target, points, tmp_path):
    """It strikes in the forward's compilation, in the backward's, and in that of a variant at its first launch."""

    def f(x):
        return (x * 2).softmax(1)

    def step(run):
        return [torch.autograd.grad(run(x), x, x) for x in inputs]

    def fresh(name):
        torch.compiler.reset()
        return torch.compile(f, backend="ingot", options={"target": target, "cache_dir": tmp_path / name})

    inputs = [torch.randn(130)[start : start + 128].view(4, 32).detach().requires_grad_() for start in (0, 1)]
    step(fresh("imports"))
    compiled = fresh("count")
    total, struck = interrupted(lambda: step(compiled), -1), 0
    for point in range(points):
        compiled = fresh(str(point))
        struck += interrupted(lambda: step(compiled), total * (2 * point + 1) // (2 * points)) is None  # noqa: B023
        assert gc.isenabled()
        torch.testing.assert_close(step(compiled), step(f))
    assert struck >= points * 3 // 4
