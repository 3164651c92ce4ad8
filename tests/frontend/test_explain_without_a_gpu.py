"""`ingot.explain` shows what a GPU would run, also for tensors without memory."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import ingot


def kernels_of_attention(report):
    return [call.split("_product_")[1].removesuffix(".default") for call in report.library_calls if "_product_" in call]


@pytest.mark.parametrize(
    ("target", "dtype", "keywords", "expected"),
    [
        ("sm_80", torch.bfloat16, {"is_causal": True}, "flash_attention"),
        ("sm_80", torch.float16, {"attn_mask": torch.rand(16, 16) > 0.5}, "efficient_attention"),
        ("sm_90a", torch.bfloat16, {"dropout_p": 0.1}, "cudnn_attention"),
        ("sm_90a", torch.float32, {}, "efficient_attention"),
        ("cpu", torch.float32, {}, "flash_attention_for_cpu"),
    ],
)
def test_attention_is_the_targets_and_keywords_reach_the_function(target, dtype, keywords, expected):
    q = torch.randn(1, 2, 16, 64, dtype=dtype, requires_grad=True)
    report = ingot.explain(F.scaled_dot_product_attention, q, q, value=q, target=target, **keywords)
    assert kernels_of_attention(report) == [expected, f"{expected}_backward"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_card_takes_the_attention_that_is_shown_without_it(dtype, is_masked):
    def kernels(device):
        q = torch.ones(2, 4, 128, 64, dtype=dtype, device=device, requires_grad=True)
        mask = torch.ones(128, 128, dtype=torch.bool, device=device) if is_masked else None
        report = ingot.explain(F.scaled_dot_product_attention, q, q, q, mask, options={"attention": "library"})
        return kernels_of_attention(report)

    assert kernels("meta") == kernels("cuda")


class Block(torch.nn.Module):
    def __init__(self, width, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, width, dtype=torch.bfloat16, device=device))

    def forward(self, x):
        heads = (x @ self.weight)[:, 1:].unflatten(-1, (-1, 64)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads) + torch.arange(64, device=x.device)
        torch._dynamo.graph_break()
        return y.exp()


@cache
def explained(device, width):
    with FakeTensorMode() if device == "cuda" else nullcontext():
        block, x = Block(width, device), torch.empty(2, 33, width, dtype=torch.bfloat16, device=device)
    report = ingot.explain(lambda x: block(x), x, target="sm_80")
    assert x.device.type == block.weight.device.type == device
    return report


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_tensors_without_memory_get_the_report_of_real_ones(device):
    real, report = explained("cpu", 128), explained(device, 128)
    assert [kernel.source for kernel in report.kernels] == [kernel.source for kernel in real.kernels] != []
    assert report.library_calls == real.library_calls and len(report.sections) == 4


@pytest.mark.slow
def test_a_weight_of_two_terabytes_can_be_explained():
    assert kernels_of_attention(explained("meta", 2**20)) == ["flash_attention", "flash_attention_backward"]


def test_fake_cuda_tensors_mean_a_gpu_and_a_meta_module_takes_real_arguments():
    with FakeTensorMode():
        report = ingot.explain(torch.sin, torch.empty(8, device="cuda"))
    assert report.target.startswith("sm_") and "__global__" in report.kernels[0].source
    assert len(ingot.explain(torch.nn.LayerNorm(8, device="meta"), torch.ones(2, 8), target="sm_80").sections) == 2


def test_what_cannot_be_explained_says_why():
    with pytest.raises(ingot.Error, match=r"reads a tensor's values.*x\.sum\(\) > 0"):
        ingot.explain(lambda x: x + 1 if x.sum() > 0 else x, torch.empty(4, device="meta"))
    with pytest.raises(ingot.Error, match="`target` is explain's own"):
        ingot.explain(F.mse_loss, torch.ones(2), target=torch.ones(2))


def test_meta_integers_are_counted_as_on_a_gpu():
    def ends_of_groups(experts):
        return torch.histc(experts.int(), bins=8, min=0, max=7).cumsum(0)

    report = ingot.explain(ends_of_groups, torch.empty(64, dtype=torch.int64, device="meta"), target="sm_90a")
    assert report.library_calls == ["aten.histc.default"]
