"""Times the rule that chooses between Ingot's matmul kernels and the library, on the layers of transformers.

`python matmul_shapes.py` compiles each layer with `matmul="auto"` and with `matmul="library"`, and fails if the first
is ever more than 3% slower. `--against auto library ingot` also shows what the rule passed over.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from in_turns import JOBS, card, time_cases

MOST_SLOWDOWN = 1.03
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


def verdict(row):
    if "failure" in row:
        return f"FAILED {row['failure']}"
    if max(row["error"].values()) > MOST_EXCESS_ERROR * row["error"]["library"]:
        return f"WRONG {row['error']}"
    return "SLOWER" if row["us"]["auto"] > MOST_SLOWDOWN * row["us"]["library"] else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=[], choices=["auto", "library", "ingot"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of layers")
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--json", help="append a line per layer to this file")
    options = parser.parse_args()
    choices = list(dict.fromkeys(["auto", "library", *options.against]))
    layers = [layer for layer in LAYERS if any(part in layer.name for part in options.only)]
    if not layers or options.jobs < 1:
        parser.error("--only must match a layer, and --jobs must be at least 1")

    timed = time_cases(layers, {choice: f"ingot:matmul={choice}" for choice in choices}, options.jobs)
    rows = [row | {"mnk": [layer.m, layer.n, layer.k]} for layer, row in zip(layers, timed)]
    print(f"{card()}, torch {torch.__version__}. M, N, K; microseconds of {', '.join(choices)}; the speed-up of auto")
    for row in rows:
        times = "".join(f"{us:10.1f}" for us in row.get("us", {}).values())
        gain = f"{row['us']['library'] / row['us']['auto']:7.2f}" if "us" in row else ""
        print(f"{row['name']:24}{''.join(f'{size:7}' for size in row['mnk'])}{times}{gain} {verdict(row)}".rstrip())
    if gains := [row["us"]["library"] / row["us"]["auto"] for row in rows if "us" in row]:
        print(f"geometric mean {statistics.geometric_mean(gains):.3f}, least {min(gains):.3f}, of {len(gains)} layers")
    if options.json:
        with open(options.json, "a") as file:
            file.writelines(json.dumps(row | {"card": card()}) + "\n" for row in rows)
    return any(map(verdict, rows))


if __name__ == "__main__":
    sys.exit(main())
