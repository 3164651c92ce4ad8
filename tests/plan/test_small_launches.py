"""Launches move past library calls to share a batch, and small neighbours of other shapes share a kernel."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from plans import launches, peak_bytes, plans_of

import ingot
from ingot.frontend.trace import trace
from ingot.ir.plan import Merged
from ingot.options import Options
from ingot.tools.check import Checker

WIDTHS = [24, 40, 16, 56, 32, 8]


def weights(device="cpu"):
    return [torch.randn(*shape, device=device).requires_grad_() for shape in pairwise(WIDTHS)]


def layers(x, *weights):
    for weight in weights:
        x = torch.mm(x, weight.double()).sin()
    return x


def test_the_casts_of_weights_and_of_their_gradients_each_take_one_launch(place):
    x, given = torch.randn(12, WIDTHS[0], dtype=torch.float64, device=place.device), weights(place.device)
    ours, eager = (torch.autograd.grad(f(x, *given).sum(), given) for f in (place.compile(layers), layers))
    torch.testing.assert_close(ours, eager)
    for plan in plans_of(layers, x.cpu(), *weights(), targets=["sm_90a"]):
        (casts,) = (launch for launch in launches(plan) if "to_copy" in launch.fusion.name)
        assert len(casts.lengths) == len(given)


def test_gathering_holds_few_bytes_in_inference():
    x, given = torch.empty(4, 1024, dtype=torch.float64), [torch.empty(1024, 1024) for _ in range(12)]
    (plan,) = plans_of(layers, x, *given, targets=["sm_90a"])
    assert peak_bytes(plan) < 3 * given[0].nbytes


@torch.library.custom_op("small_launches::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.parametrize("change", [double_, lambda weight: weight.mul_(2)])
def test_a_cast_does_not_pass_a_write_to_its_source(place, change):
    def f(x, *given):
        x = layers(x, *given[:-1])
        change(given[-1])
        return layers(x, given[-1])

    x, given = torch.randn(12, WIDTHS[0], dtype=torch.float64), [each.detach() for each in weights()]
    ours, eager = ([each.to(place.device).clone() for each in (x, *given)] for _ in range(2))
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*eager), eager))


def decoding_step(qkv, cos, keys, values, position):
    q, k, v = (part.unflatten(1, (-1, 1, 16)) for part in qkv.split([96, 32, 32], 1))
    keys[:, :, position], values[:, :, position] = k * cos[position], v
    return q * cos[position], F.pad(qkv[:, :7], (1, 1)) > 0


def step_arguments(device, position=5):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(device) for shape in ((3, 160), (9, 16), (3, 2, 9, 16), (3, 2, 9, 16))]
    return [*tensors, torch.tensor([position], device=device)]


@pytest.mark.parametrize("position", [5, -1])
def test_a_step_of_decoding_updates_its_caches_in_one_launch(place, position):
    ours, eager = (step_arguments(place.device, position) for _ in range(2))
    torch.testing.assert_close((place.compile(decoding_step)(*ours), ours), (decoding_step(*eager), eager))
    (plan,) = plans_of(decoding_step, *step_arguments("cpu"), targets=["sm_90a"])
    assert [type(launch) for launch in launches(plan)] == [Merged]


def test_a_merged_kernel_still_checks_its_indices():
    compiled = torch.compile(decoding_step, backend="ingot", options={"target": "sm_90a"})
    with pytest.raises(IndexError, match="out of range"):
        compiled(*step_arguments("cpu", 9))


def test_each_part_of_a_merged_kernel_is_checked():
    checker, options = Checker(), Options.resolve(given={"target": "sm_90a"})
    backend = partial(trace, build=lambda traced: checker(traced, options), options=options)
    torch.compile(decoding_step, backend=backend)(*step_arguments("cpu"))
    assert (checker.launches, checker.results >= 4) == (1, True)


def test_launches_that_depend_on_each_other_stay_apart(place):
    def f(table, rows, values):
        table[rows] = values
        return table.flip(0)[1:] * 2, values.T.contiguous()

    given = torch.randn(9, 8), torch.tensor([7, 2]), torch.randn(2, 8)
    ours, eager = ([each.to(place.device).clone() for each in given] for _ in range(2))
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*eager), eager))


def test_a_kernel_that_a_saved_schedule_steers_is_left_alone(tmp_path):
    def f(x, y):
        return x.sin(), y.cos()

    x, y = torch.randn(300), torch.randn(70)
    assert len(ingot.explain(f, x, y, target="sm_90a").kernels) == 1
    ingot.Schedule.automatic(torch.sin, x, target="sm_90a").save(tmp_path / "sin.json")
    report = ingot.explain(f, x, y, target="sm_90a", options={"schedules": str(tmp_path)})
    assert [kernel.saved_in for kernel in report.kernels] == ["sin.json", ""]
