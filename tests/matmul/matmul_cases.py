"""Programs of one to three matmuls, with a prologue and an epilogue, on operands of every layout."""

import itertools
import random
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ingot.strategies.gemm.candidates import timed_configs
from ingot.strategies.gemm.problem import GemmProblem

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float32}
EPSILON = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-10}
LAYOUTS = ("kk", "kn", "mk", "mn")  # the axis along which the left operand, and then the right, is contiguous

# Each takes the operands' own prologues, and pairs of operands.
GROUPS = {
    "one": (1, lambda p, q, a, b: p(a[0]) @ q(b[0])),
    "gated": (2, lambda p, q, a, b: F.silu(p(a[0]) @ q(b[0])) * (p(a[0]) @ q(b[1]))),
    "summed": (2, lambda p, q, a, b: p(a[0]) @ q(b[0]) + p(a[1]) @ q(b[2])),
    "three": (3, lambda p, q, a, b: (p(a[0]) @ q(b[0])).tanh() * (p(a[0]) @ q(b[1])) + p(a[1]) @ q(b[2])),
}


def same(x):
    return x


# A prologue that is not zero at zero shows whether the tail of K is masked after it.
PROLOGUES = {
    "plain": (same, same),
    "left": (torch.cos, same),
    "right": (same, lambda b: b + 2**-5),
    "both": (lambda a: a + 0.5, lambda b: b * 0.5 + 2**-5),
}

EPILOGUES = {
    "none": lambda y, row, column, full: y,
    "bias_gelu": lambda y, row, column, full: F.gelu(y + row),
    "residual": lambda y, row, column, full: y * column + full,
    "saved": lambda y, row, column, full: (y + row, torch.relu(y + row)),
    "widened": lambda y, row, column, full: y.to(torch.promote_types(y.dtype, torch.float32)) * 3,
    "turned": lambda y, row, column, full: (y + full).T.contiguous(),
}


def matrix(rows, columns, dtype, device, turned=False, scale=1.0):
    """Its lines are aligned, and NaN lies beyond each of its edges."""
    if turned:
        return matrix(columns, rows, dtype, device, scale=scale).T
    padded = torch.full((rows + 1, columns // 8 * 8 + 8), torch.nan, dtype=dtype, device=device)
    return padded[:rows, :columns].copy_(torch.randn(rows, columns) * scale)


@dataclass(frozen=True)
class Case:
    layout: str = "kk"
    dtype: str = "bf16"
    group: str = "one"
    prologue: str = "plain"
    epilogue: str = "none"
    sizes: tuple = (141, 136, 75)

    @property
    def matmuls(self):
        return GROUPS[self.group][0]

    @property
    def function(self):
        products, (p, q), finish = GROUPS[self.group][1], PROLOGUES[self.prologue], EPILOGUES[self.epilogue]
        return lambda a0, a1, b0, b1, b2, *extras: finish(products(p, q, (a0, a1), (b0, b1, b2)), *extras)

    def arguments(self, device="cpu"):
        torch.manual_seed(0)
        (m, n, k), dtype = self.sizes, DTYPES[self.dtype]
        other_k = k // 2 + 4
        left = [matrix(m, depth, dtype, device, self.layout[0] == "m") for depth in (k, other_k)]
        right = [matrix(depth, n, dtype, device, self.layout[1] == "k", depth**-0.5) for depth in (k, k, other_k)]
        return *left, *right, *(torch.randn(shape).to(device, dtype) for shape in ((n,), (m, 1), (m, n)))

    def __str__(self):
        sizes = "x".join(map(str, self.sizes))
        return "-".join((self.layout, self.dtype, self.group, self.prologue, self.epilogue, sizes))


def covering(dimensions, count, seed=0):
    """So many points of a product, each chosen to show the most pairs of values that are still rare."""
    rng, seen, points = random.Random(seed), {}, []
    for _ in range(count):
        drawn = [tuple(map(rng.choice, dimensions)) for _ in range(30)]
        best = max(drawn, key=lambda point: sum(8.0 ** -seen.get(pair, 0) for pair in pairs_of(point)))
        seen |= {pair: seen.get(pair, 0) + 1 for pair in pairs_of(best)}
        points.append(best)
    return points


def pairs_of(point):
    return list(itertools.combinations(enumerate(point), 2))


@contextmanager
def precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def assert_right(results, f, args):
    """Each result has eager's type and strides, and is within a few roundings of float64 in every element."""
    exact = f(*(a.double() if a.is_floating_point() else a for a in args))
    epsilon = max(EPSILON[a.dtype] for a in args if a.is_floating_point())
    for got, eager, want in zip(*map(tree_leaves, (results, f(*args), exact)), strict=True):
        assert (got.dtype, got.shape, got.squeeze().stride()) == (eager.dtype, eager.shape, eager.squeeze().stride())
        error = got.double() - want
        assert error.abs().max() <= 2 * epsilon * want.abs().max()
        assert error.norm() <= epsilon * want.norm()


def form(tile_m, tile_n, warp_groups, ping_pong=False, cluster=1, stages=3, passes=1, split_k=1, prefetch=None):
    return dict(locals(), swap_ab=False, deferred=0, stationary=False)


# Each has room for three accumulators and their operands.
FORMS = {
    "rule": {"split_k": 1},
    "one_group": form(64, 64, 1, stages=2),
    "cooperative": form(128, 64, 2, prefetch="shared"),
    "ping_pong": form(64, 64, 2, ping_pong=True, stages=4, prefetch="shared"),
    "two_passes": form(64, 128, 1, stages=2, passes=2, prefetch="l2"),
    "cluster": form(128, 128, 2, cluster=2, stages=2),
    "cluster_of_four": form(64, 64, 1, cluster=4, stages=2),
}


def whole_forms(fusion, machine):
    timed = [pair for turned in (False, True) for pair in timed_configs(GemmProblem(fusion, turned), machine)]
    return [form for _, form in sorted(timed, key=lambda pair: pair[0]) if form.split_k == 1]


def forms_of(target):
    return [name for name, knobs in FORMS.items() if target != "sm_80" or knobs.get("cluster", 1) == 1]


def sample(target, sizes, count):
    """Pairs of a form and a case."""
    dimensions = [forms_of(target), LAYOUTS, *map(list, (DTYPES, GROUPS, PROLOGUES, EPILOGUES)), sizes]
    return [(name, Case(*rest)) for name, *rest in covering(dimensions, count)]


def product_stages(schedule):
    return [stage for stage in schedule.stages if stage.tensorized and stage.combiner]
