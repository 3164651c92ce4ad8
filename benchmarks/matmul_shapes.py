"""Times the rule that chooses between Ingot's matmul kernels and the library, on the layers of transformers.

`python matmul_shapes.py` compiles each layer with `matmul="auto"` and with `matmul="library"`, and fails if the first
is ever more than 3% slower. `--against auto library ingot` also shows what the rule passed over.
"""

import sys
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from in_turns import compare_choices

MOST_EXCESS_ERROR = 1.25  # as a multiple of the library's distance from float64


def plain(x, w):
    return F.linear(x, w)


def bias(x, w, b):
    return F.linear(x, w, b)


def bias_gelu(x, w, b):
    return F.gelu(F.linear(x, w, b), approximate="tanh")


def bias_residual(x, w, b, residual):
    return F.linear(x, w, b) + residual


def add_residual(x, w, residual):
    return F.linear(x, w) + residual


def swiglu(x, w, up):
    return F.silu(F.linear(x, w)) * F.linear(x, up)


def input_gradient(x, turned):
    return x @ turned


def weight_gradient(x_turned, turned):
    return x_turned.T @ turned


@dataclass(frozen=True)
class Layer:
    name: str
    f: object
    m: int
    n: int
    k: int

    def arguments(self, t):
        """Each parameter's name says what it is."""
        m, n, k, code = t.rows(self.m), self.n, self.k, self.f.__code__
        weight = partial(t, scale=k**-0.5)
        makers = {
            "x": partial(t, m, k),
            "x_turned": partial(t, k, m),
            "w": partial(weight, n, k),
            "up": partial(weight, n, k),
            "turned": partial(weight, k, n),
            "b": partial(t, n),
            "residual": partial(t, m, n),
        }
        return [makers[name]() for name in code.co_varnames[: code.co_argcount]]


def classic(model, tokens, width):
    """A block with biases and a GELU."""
    yield Layer(f"{model}_{tokens}_qkv", bias, tokens, 3 * width, width)
    yield Layer(f"{model}_{tokens}_out", bias_residual, tokens, width, width)
    yield Layer(f"{model}_{tokens}_up", bias_gelu, tokens, 4 * width, width)
    yield Layer(f"{model}_{tokens}_down", bias_residual, tokens, width, 4 * width)


def gated(model, tokens, width, hidden, key_width):
    """A block with grouped queries and a SwiGLU."""
    yield Layer(f"{model}_{tokens}_qkv", plain, tokens, width + 2 * key_width, width)
    yield Layer(f"{model}_{tokens}_out", add_residual, tokens, width, width)
    yield Layer(f"{model}_{tokens}_up", swiglu, tokens, hidden, width)
    yield Layer(f"{model}_{tokens}_down", add_residual, tokens, width, hidden)


LAYERS = [
    *classic("gpt2", 512, 768),
    *classic("gpt2", 8192, 768),
    *classic("vit_b", 64 * 197, 768),
    *classic("bert_large", 4096, 1024),
    *classic("gpt2_xl", 2048, 1600),
    *gated("qwen2_0.5b", 4096, 896, 4864, 128),
    *gated("llama3_1b", 1024, 2048, 8192, 512),
    *gated("llama3_8b", 16, 4096, 14336, 1024),
    *gated("llama3_8b", 256, 4096, 14336, 1024),
    *gated("llama3_8b", 4096, 4096, 14336, 1024),
    Layer("gpt2_2048_head", plain, 2048, 50304, 768),
    Layer("llama3_1b_32_head", plain, 32, 128256, 2048),
    Layer("gpt2_8192_up_dx", input_gradient, 8192, 768, 3072),
    Layer("gpt2_8192_up_dw", weight_gradient, 3072, 768, 8192),
    Layer("gpt2_8192_out_dw", weight_gradient, 768, 768, 8192),
    Layer("llama3_8b_4096_out_dw", weight_gradient, 4096, 4096, 4096),
]


def is_wrong(errors):
    return max(errors.values()) > MOST_EXCESS_ERROR * errors["library"]


if __name__ == "__main__":
    sys.exit(compare_choices(__doc__, "matmul", LAYERS, is_wrong))
