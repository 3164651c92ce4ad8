"""Convolutions on tensor cores: as matmuls, and as implicit GEMMs whose windows TMA copies."""

from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from convolution_cases import Layer
from gemm_cases import assert_close, check, random_layer

import ingot
from ingot import compiler, strategies
from ingot.ir.contractions import contractions
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.problem import GemmProblem


def layer(pixels, taps, channels, features, **rest):
    usual = {"channels_last": True, "dtype": torch.bfloat16, "bias": False}
    return Layer(pixels, taps, channels=channels, features=features, **usual | rest)


LAYERS = {
    "dense": layer((9, 7), (3, 3), 64, 72, padding=1),
    "grouped": layer((7, 6), (3, 2), 40, 24, padding=1, groups=3, dtype=torch.float16),
    "strided": layer((45,), (3,), 64, 64, stride=2, padding=1, bias=True),
    "stem": layer((17, 18), (5, 5), 3, 24, stride=(1, 2), padding=2, channels_last=False),
    "pointwise": layer((9, 7), (1, 1), 24, 40, stride=2),
    "patches": layer((5, 13, 10), (2, 4, 3), 3, 40, stride=(2, 4, 3), channels_last=False, bias=True),
}
SLOW_LAYERS = {
    "long_taps": layer((150,), (19,), 64, 64, padding=9, groups=2),
    "narrow_groups": layer((9, 7), (3, 3), 8, 8, padding=1, groups=6),
    "dilated": layer((9, 11), (3, 3), 72, 16, padding=(3, 0), dilation=(3, 2)),
    "four_phases": layer((9, 8), (3, 3), 64, 64, stride=2, padding=1),
    "transposed": layer((5, 6), (4, 3), 64, 24, stride=2, padding=1, transposed=True, output_padding=1, bias=True),
    "volume": layer((4, 5, 6), (3, 2, 3), 64, 16, padding=1),
    "one_image": layer((12, 13), (3, 3), 40, 40, padding=1, groups=2, batch=1),
    "planar": layer((8, 8), (1, 1), 24, 40, channels_last=False),
    "planar_patches": layer((16, 32), (2, 4), 3, 24, stride=(2, 4), channels_last=False),
    "padded_groups": layer((7, 6), (3, 3), 56, 24, padding=1, groups=2),
    "upsampling": layer((5, 6), (2, 2), 24, 16, stride=2, transposed=True, bias=True),
}
CASES = [*LAYERS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_LAYERS)]
LAYERS |= SLOW_LAYERS


@pytest.fixture(params=["simulator", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    """A device and a target."""
    return ("cpu", "sm_90a") if request.param == "simulator" else ("cuda", "auto")


@pytest.fixture
def gemms(monkeypatch):
    """Collects what is scheduled with a product. Each block gets several tiles, and `knobs` override the rule's."""

    def automatic(fusion, machine):
        if not contractions(fusion.funcs):
            return strategies.automatic(fusion, machine)
        found.append(GemmProblem(fusion))
        machine = replace(machine, sms=4)
        return strategies.recipes(fusion, machine)[0].but(**found.knobs).schedule(fusion, machine)

    found = type("Found", (list,), {"knobs": {}})()
    monkeypatch.setenv("INGOT_CACHE", "0")
    monkeypatch.setattr(compiler, "automatic", automatic)
    return found


def ours(f, target, **keywords):
    return torch.compile(f, backend="ingot", options={"target": target, "convolution": "ingot"}, **keywords)


def without_gradients(case, device):
    return [each.detach() for each in case.arguments(device)]


@pytest.mark.parametrize("name", CASES)
def test_each_kind_runs_on_tensor_cores_fed_by_tma(gpu, gemms, name):
    check(LAYERS[name], *gpu)
    assert len(gemms) >= 3
    assert all(operand.suits_tma for gemm in gemms for operand in gemm.operands)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(gpu, seed):
    check(random_layer(seed), *gpu)


@pytest.mark.slow
def test_an_older_card_copies_the_windows_with_its_threads():
    check(LAYERS["grouped"], "cpu", "sm_80")


def test_a_symbolic_batch_compiles_once(gpu, gemms):
    device, target = gpu
    compiled = ours(LAYERS["grouped"], target)
    for batch in (5, 7):
        x, weight = without_gradients(replace(LAYERS["grouped"], batch=batch), device)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(LAYERS["grouped"], compiled, [x, weight])
    assert [gemm.operands[0].windows is not None for gemm in gemms] == [True]


@pytest.mark.parametrize("name", ["grouped", pytest.param("narrow_groups", marks=pytest.mark.slow)])
def test_a_nan_reaches_only_its_own_windows_and_group(gpu, gemms, name):
    """The splits of K are ragged, so the last runs past the last tap, or past the last image."""
    device, target = gpu
    case = LAYERS[name]
    gemms.knobs = asdict(GemmConfig(64, 64, warp_groups=1, stages=2, split_k=4))
    x, weight = case.arguments(device)
    x = x.detach()
    x[0, case.channels, 2, 0] = torch.nan
    results = []
    for f, kind in ((ours(case, target), case.dtype), (case, torch.float64)):
        y = f(x.to(kind), weight.to(kind))
        results.append([y.isnan(), torch.autograd.grad(y, weight, torch.ones_like(y))[0].isnan()])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("case", "config"),
    [
        (layer((23, 19), (1, 1), 16, 24, batch=9), None),
        (layer((23, 19), (1, 3), 64, 72, padding=(0, 1), batch=4), GemmConfig(64, 64, ping_pong=True, carried=True)),
    ],
    ids=["narrow", "ping_pong"],
)
def test_a_batch_norms_statistics_are_an_epilogue(gpu, gemms, case, config):
    def statistics(x, weight):
        y = case(x, weight) + 8
        variance, mean = torch.var_mean(y.float(), (0, 2, 3), correction=0, keepdim=True)
        return y, variance, mean, ((y - mean) * variance.rsqrt()).to(y.dtype)

    device, target = gpu
    gemms.knobs = asdict(config) if config else {}
    y, *found, _ = ours(statistics, target)(*without_gradients(case, device))
    assert [gemm.can_carry for gemm in gemms] == [True]
    exact = torch.var_mean(y.double(), (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close([each.double() for each in found], list(exact), rtol=1e-5, atol=0)


def test_a_residual_and_an_activation_share_the_kernel(gpu, gemms):
    def block(x, weight):
        return F.relu(F.conv2d(x, weight, padding=1) * 0.5 + x)

    device, target = gpu
    assert_close(block, ours(block, target), without_gradients(layer((13, 11), (3, 3), 64, 64, batch=5), device))
    assert [len(gemm.full_inputs) for gemm in gemms] == [1]


@pytest.mark.parametrize(
    ("case", "calls"),
    [
        (layer((14, 14), (3, 3), 56, 56, padding=1, groups=8, batch=32), 0),
        (layer((64, 64), (16, 16), 3, 256, stride=16, channels_last=False, batch=16), 0),
        (layer((14, 14), (3, 3), 8, 8, padding=1, groups=32, batch=64), 1),
        (layer((14, 14), (3, 3), 256, 256, padding=1, batch=64), 1),
        (layer((14, 14), (3, 3), 56, 56, padding=1, groups=8, batch=32, dtype=torch.float32), 1),
    ],
    ids=["odd_groups", "patches", "narrow_groups", "plain_dense", "float32"],
)
def test_auto_takes_only_what_is_estimated_to_win(case, calls):
    assert len(ingot.explain(case, *without_gradients(case, "cpu"), target="sm_90a").library_calls) == calls


def test_the_library_runs_a_convolutions_matmul_at_any_batch(gpu):
    device, target = gpu
    case = layer((3, 5), (1, 1), 16, 8, batch=3)
    x, weight = case.arguments(device)
    torch._dynamo.mark_dynamic(x, 0)
    assert_close(
        case, torch.compile(case, backend="ingot", options={"target": target, "matmul": "library"}), [x, weight]
    )


def test_a_frozen_norm_takes_its_roots_once_and_is_no_prologue_to_a_short_product():
    def f(x, weight, *statistics):
        def norm(y, variance):
            return F.batch_norm(y, torch.zeros_like(variance), variance)

        return norm(F.conv2d(norm(x, statistics[0]) + x, weight), statistics[1]).relu()

    x, weight = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(8, 16, 56, 56), (64, 16, 1, 1)])
    arguments = x.contiguous(memory_format=torch.channels_last), weight, torch.ones(16), torch.ones(64)
    (product,) = (each for each in ingot.explain(f, *arguments, target="sm_90a").kernels if "wgmma" in each.source)
    assert "sqrt" not in product.source


def test_float32_follows_a_change_of_cudnns_setting():
    """1 + 2**-12 is 1 in TF32."""
    x, weight = torch.full((1, 32, 4, 4), 1 + 2**-12), torch.ones(32, 32, 3, 3)
    convolve = torch.compile(F.conv2d, backend="ingot", options={"target": "sm_90a", "convolution": "ingot"})
    for allow_tf32, element in (True, 1), (False, 1 + 2**-12), (True, 1):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            assert convolve(x, weight).unique().tolist() == [288 * element]
