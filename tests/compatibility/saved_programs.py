"""The programs that the files in `first_release/` were saved for. A file names its sizes, so none may change."""

import torch
import torch.nn.functional as F


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def row_sum():
    return lambda x: (x + 1).sum(1), [randn(16, 1000)]


def softmax():
    return lambda x: x.softmax(1), [randn(5, 200, dtype=torch.bfloat16)]


def broadcast_matmul():
    def f(a, b):
        return (a[:, None, :] * b[None]).sum(-1, dtype=torch.float32).relu()

    return f, [randn(rows, 80, dtype=torch.bfloat16, scale=0.3) for rows in (72, 128)]


def memory_bound():
    """A norm, a sum across memory, a transpose and a scan."""

    def f(x, weight, y, z, steps):
        return F.rms_norm(x, x.shape[1:], weight), y.square().sum(0), z.t().contiguous() + 1, steps.cumsum(1)

    return f, [randn(24, 768), randn(768), randn(300, 128), randn(96, 160), randn(12, 520)]


def layer_norm(dtype=torch.bfloat16):
    return lambda x, weight: F.layer_norm(x, x.shape[1:], weight), [
        randn(24, 768, dtype=dtype),
        randn(768, dtype=dtype),
    ]


def wide_layer_norm():
    return layer_norm(torch.float32)


def layer():
    """Two GEMMs with epilogues, the first of siblings, and then a norm."""

    def f(x, gate, up, down):
        hidden = F.silu(x @ gate.t()) * (x @ up.t())
        return F.rms_norm(hidden @ down.t() + x, x.shape[1:])

    weights = [randn(*shape, dtype=torch.bfloat16, scale=0.08) for shape in ((256, 128), (256, 128), (128, 256))]
    return f, [randn(256, 128, dtype=torch.bfloat16), *weights]


def linear_gelu():
    def f(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    shapes = (300, 256), (136, 256), (136,)
    return f, [randn(*shape, dtype=torch.bfloat16, scale=0.25) for shape in shapes]


def decode():
    """A skinny GEMM."""
    return lambda x, weight: (x @ weight.t()).relu(), [
        randn(rows, 512, dtype=torch.bfloat16, scale=0.2) for rows in (4, 256)
    ]
