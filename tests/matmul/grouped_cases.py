"""Grouped matmuls with their epilogues, whole expert layers, and a fuzzer: `python grouped_cases.py FIRST LAST`."""

import itertools
import random
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from matmul_cases import assert_right, form, matrix


def grouped_mm(a, b, ends):
    """ATen's, or in float64 a loop. The rows after the last group are NaN there."""
    if a.dtype != torch.float64:
        return torch._grouped_mm(a, b, offs=ends)
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    rest = a.new_full((len(a) - spans[-1].stop, b.shape[-1]), torch.nan)
    return torch.cat([*(a[span] @ each for span, each in zip(spans, b, strict=True)), rest])


def defined(y, ends):
    """As a program must treat the rows after the last group, which eager leaves unwritten."""
    return y if y.dim() == 3 else torch.where(torch.arange(len(y), device=y.device)[:, None] < ends[-1], y, 1)


def gated(y):
    gate, value = y.chunk(2, -1)
    return F.silu(gate) * value


# Each takes the product, a vector along its rows, and a tensor of its shape.
EPILOGUES = {
    "none": lambda y, row, full: y,
    "bias_gelu": lambda y, row, full: F.gelu(y + row),
    "residual": lambda y, row, full: y + full,
    "two_results": lambda y, row, full: (y * full, (y + row).to(torch.promote_types(y.dtype, torch.float32))),
    "gate_backward": lambda y, row, full: torch.cat([y * full, y * full.sigmoid()], -1),
    "transposed": lambda y, row, full: (y + row).mT.contiguous(),
    "column_sums": lambda y, row, full: (y, y.sum(-2)),
}
PROLOGUES = {
    "plain": lambda a, order: a,
    "cosine": lambda a, order: a.cos(),  # not zero at zero, so it shows a mask that comes too early
    "gather": lambda a, order: a[order],
}

# The lengths of the groups, and how many rows follow them.
LENGTHS = {
    "uneven": ((70, 0, 1, 131, 0, 17), 0),
    "one_has_all": ((0, 0, 200, 0), 0),
    "whole_tiles": ((64, 128, 64), 0),
    "rows_left_over": ((3, 90, 0), 150),
    "all_empty": ((0, 0), 70),
    "one_group": ((77,), 0),
    "fewer_rows_than_groups": ((0, 1, 0, 0, 2, 0), 0),
    "many_small": ((2, 1, 0, 3) * 5, 4),
}

ALONG_M = {
    "rule": {},
    "one_group": form(64, 64, 1, stages=2),
    "cooperative": form(128, 64, 2, prefetch="shared"),
    "ping_pong": form(64, 64, 2, ping_pong=True, stages=4),
    "ping_pong_cluster": form(64, 64, 2, ping_pong=True, cluster=2, stages=3),
    "two_passes": form(64, 128, 1, stages=2, passes=2, prefetch="l2"),
    "cluster": form(128, 128, 2, cluster=2, stages=2),
    "deferred": form(128, 64, 2) | {"deferred": 16},
    "deferred_cluster": form(128, 64, 2, cluster=2) | {"deferred": 8},
}
ALONG_K = {name: knobs for name, knobs in ALONG_M.items() if not (knobs.get("ping_pong") or knobs.get("deferred"))}


@dataclass(frozen=True)
class Case:
    kind: str = "forward"  # or "transposed", as the input's gradient has its weights, or "weights", for their gradient
    lengths: tuple = LENGTHS["uneven"]
    widths: tuple = (72, 136)
    prologue: str = "plain"
    epilogue: str = "none"

    @property
    def function(self):
        before, after = PROLOGUES[self.prologue], EPILOGUES[self.epilogue]

        def f(a, b, ends, order, row, full):
            a = before(a, order)
            return after(defined(grouped_mm(a.T if self.kind == "weights" else a, b, ends), ends), row, full)

        return f

    def arguments(self, device="cpu"):
        """NaN lies beyond each edge of an operand, and in the rows that no group has."""
        (lengths, spare), (k, n), dtype = self.lengths, self.widths, torch.bfloat16
        ends = torch.tensor(lengths).cumsum(0).int()
        used = sum(lengths)
        rows = used + spare
        a = matrix(rows, k, dtype, device)
        a[used:] = torch.nan
        order = torch.cat([torch.randperm(used), torch.arange(used, rows)])
        if self.kind == "weights":
            b, shape = matrix(rows, n, dtype, device, scale=0.1), (len(lengths), k, n)
            b[used:] = torch.nan
        else:
            sides = (n, k) if self.kind == "forward" else (k, n)
            b = matrix(len(lengths) * sides[0], sides[1], dtype, device, scale=k**-0.5).unflatten(0, (len(lengths), -1))
            b, shape = b.mT if self.kind == "forward" else b, (rows, n)
        extras = (torch.randn(each).to(device, dtype) for each in ((n,), shape))
        return a, b, ends.to(device), order.to(device), *extras

    def check(self, options, device="cpu"):
        args = self.arguments(device)
        assert_right(torch.compile(self.function, backend="ingot", options=options)(*args), self.function, args)

    def __str__(self):
        lengths = next((name for name, each in LENGTHS.items() if each == self.lengths), self.lengths)
        return f"{self.kind}-{lengths}-{'x'.join(map(str, self.widths))}-{self.prologue}-{self.epilogue}"


def draw(seed, scale=1):
    rng = random.Random(seed)
    sizes = (0, 0, 1, 15, 63, 64, 65, 128, 129, rng.randrange(200), rng.randrange(200 * scale))
    lengths = tuple(rng.choice(sizes) for _ in range(rng.randint(1, 5 * scale)))
    spare = max(2 - sum(lengths), rng.choice((0, 0, 1, 70)))
    widths = tuple(8 * rng.randint(2, 20 * scale) for _ in range(2))
    kind = rng.choice(("forward", "transposed", "weights"))
    return Case(kind, (lengths, spare), widths, rng.choice(["plain", *PROLOGUES]), rng.choice(list(EPILOGUES)))


def expert_layer(x, picks, shares, up, down):
    chosen = picks.shape[1]
    expert, order = picks.flatten().sort(stable=True)
    ends = (expert <= torch.arange(len(up), device=x.device)[:, None]).sum(1).int()
    y = grouped_mm(gated(grouped_mm(x[order // chosen], up.mT, ends)), down.mT, ends) * shares.flatten()[order, None]
    return torch.empty_like(y).index_copy(0, order, y).unflatten(0, (-1, chosen)).sum(1)


def layer_arguments(tokens, width, inner, experts, chosen, device="cpu"):
    """The first expert gets no token, and the last the most."""
    scores = torch.randn(tokens, experts) + torch.linspace(0, 2, experts)
    scores[:, 0] = -torch.inf
    shapes = (tokens, width), (tokens, chosen), (experts, 2 * inner, width), (experts, width, inner)
    scales = 1, 1, width**-0.5, inner**-0.5
    x, *rest = (
        (torch.randn(shape) * scale).to(device, torch.bfloat16).requires_grad_()
        for shape, scale in zip(shapes, scales, strict=True)
    )
    return x, scores.topk(chosen).indices.to(device), *rest


if __name__ == "__main__":
    place = "cuda" if torch.cuda.is_available() else "cpu"
    for number in range(*map(int, sys.argv[1:3])):
        print(number, case := draw(number, scale=8 if place == "cuda" else 1), flush=True)
        torch.compiler.reset()
        case.check({"target": "auto" if place == "cuda" else "sm_90a", "matmul": "ingot"}, place)
