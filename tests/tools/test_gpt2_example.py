import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2_generate.py")))


def test_a_tiny_gpt2_gives_eagers_tokens_with_only_matmuls_and_attention_in_the_library(example):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 211, "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None)).eval()
    prompt = torch.randint(1, 211, (1, 5))
    expected = example.greedy(model, prompt, 12)
    assert len(expected[0, 5:].unique()) > 3

    calls = example.library_calls(model, prompt)
    assert calls
    assert example.unfused(calls) == []
    example.compile_in_place(model)
    assert torch.equal(example.greedy(model, prompt, 12), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(example.greedy(model, prompt, 20)[:, :17], expected)


def test_any_other_library_call_is_noticed(example):
    others = ["aten._softmax.default", "aten.native_layer_norm.default", "aten.tanh.default"]
    allowed = ["aten.addmm.default", "aten._scaled_dot_product_flash_attention_for_cpu.default"]
    assert example.unfused(allowed + others) == others


@pytest.mark.slow
def test_pretrained_gpt2(example, capsys):
    assert example.main(["--tokens", "16"]) == 0
    assert "The tokens are eager's" in capsys.readouterr().out
