"""Programs of 8-bit matmuls in every spelling, each with its meaning in float64."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType
from torch.utils._pytree import tree_leaves

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK = 128
TYPES = {"e4m3": (E4M3, E4M3), "e5m2_e4m3": (E5M2, E4M3), "e4m3_e5m2": (E4M3, E5M2)}
# As numbers, since torch 2.11 breaks the graph where it compares members of this enum.
TENSOR, ROW = ScalingType.TensorWise.value, ScalingType.RowWise.value
RUN, SQUARE = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value
# The recipes of the two factors, and whether the sum is fast.
KINDS = {
    "int8": (None, None, False),
    "tensor": (TENSOR, TENSOR, False),
    "tensor_fast": (TENSOR, TENSOR, True),
    "row": (ROW, ROW, False),
    "row_fast": (ROW, ROW, True),
    "run_run": (RUN, RUN, False),
    "run_square": (RUN, SQUARE, False),
    "square_run": (SQUARE, RUN, False),
}

# Each takes a function that multiplies the left operand of one number by the right one of another.
GROUPS = {
    "one": (1, lambda mm: mm(0, 0)),
    "gated": (2, lambda mm: F.silu(mm(0, 0)) * mm(0, 1)),
    "summed": (2, lambda mm: mm(0, 0) + mm(1, 2)),
}

EPILOGUES = {
    "none": lambda y, row, full: y,
    "gelu": lambda y, row, full: F.gelu(y * row),
    "residual": lambda y, row, full: y + full,
    "saved": lambda y, row, full: (y, y.relu()),
    "turned": lambda y, row, full: (y + full).T.contiguous(),
    "column_sums": lambda y, row, full: (y * full, y.abs().sum(0)),
}


def factor(rows, depth, dtype, device):
    """Contiguous along K and aligned. Beyond each edge lies NaN, or the greatest integer."""
    room = torch.full((rows + 1, depth // 16 * 16 + 16), 0x7F, dtype=torch.int8, device=device).view(dtype)
    drawn = torch.randint(-128, 128, (rows, depth)) if dtype is torch.int8 else torch.randn(rows, depth)
    return room[:rows, :depth].copy_(drawn.to(dtype))


def scales_for(recipe, rows, depth, device):
    """As [rows, K] of blocks. Neighbours differ by far more than any tolerance."""
    height = 1 if recipe == TENSOR else -(-rows // BLOCK) if recipe == SQUARE else rows
    width = -(-depth // BLOCK) if recipe in (RUN, SQUARE) else 1
    scales = (0.5 + torch.rand(height, width)).to(device) * depth**-0.25
    return scales.T.contiguous().T if recipe == RUN else scales


def dequantised(x, scales, recipe):
    if recipe in (RUN, SQUARE):
        scales = scales.repeat_interleave(BLOCK if recipe == SQUARE else 1, 0).repeat_interleave(BLOCK, 1)
    return x.double() * scales[: x.shape[0], : x.shape[1]].double()


def for_second_version(scales, recipe, is_right):
    if recipe == SQUARE:
        return F.pad(scales, (0, -scales.shape[1] % 4), value=torch.nan).T
    return scales.T if is_right and recipe == ROW else scales


@dataclass(frozen=True)
class Case:
    kind: str = "row"
    types: str = "e4m3"
    group: str = "one"
    epilogue: str = "none"
    sizes: tuple = (141, 144, 304)
    result: torch.dtype = torch.bfloat16
    bias: bool = False
    version: int = 1

    @property
    def matmuls(self):
        return GROUPS[self.group][0]

    def product(self, a, a_scales, b, b_scales, bias):
        left, right, is_fast = KINDS[self.kind]
        if left is None:
            return (torch._int_mm(a, b.T) * a_scales * b_scales.T + (bias if self.bias else 0)).to(self.result)
        bias = bias if self.bias else None
        if self.version == 1:
            return torch._scaled_mm(a, b.T, a_scales, b_scales.T, bias, None, self.result, is_fast)
        a_scales, b_scales = for_second_version(a_scales, left, False), for_second_version(b_scales, right, True)
        rest = bias, self.result, [], is_fast
        return torch.ops.aten._scaled_mm_v2(a, b.T, [a_scales], [left], [], [b_scales], [right], [], *rest)

    def exact_product(self, a, a_scales, b, b_scales, bias):
        left, right, _ = KINDS[self.kind]
        return dequantised(a, a_scales, left) @ dequantised(b, b_scales, right).T + (bias if self.bias else 0)

    def program(self, product):
        def f(lefts, rights, bias, row, full):
            y = GROUPS[self.group][1](lambda i, j: product(*lefts[i], *rights[j], bias))
            return EPILOGUES[self.epilogue](y, row, full)

        return f

    @property
    def function(self):
        return self.program(self.product)

    def arguments(self, device="cpu"):
        torch.manual_seed(0)
        (m, n, k), (left, right, _) = self.sizes, KINDS[self.kind]
        types = (torch.int8,) * 2 if left is None else TYPES[self.types]
        shrink = 2**-6 if left is None else 1

        def operand(rows, depth, dtype, recipe):
            return factor(rows, depth, dtype, device), scales_for(
                ROW if recipe is None else recipe, rows, depth, device
            ) * shrink

        lefts = [operand(m, depth, types[0], left) for depth in (k, k + BLOCK)]
        rights = [operand(n, depth, types[1], right) for depth in (k, k, k + BLOCK)]
        return lefts, rights, *(torch.randn(shape).to(device, self.result) for shape in ((n,), (n,), (m, n)))

    def check(self, results, args):
        """Each result is within a few roundings of float64: of its own type, and of the tensor cores' 14 bits."""
        steps = self.sizes[2] / 32 if KINDS[self.kind][2] else 4
        epsilon = torch.finfo(self.result).eps + (2**-22 if self.kind == "int8" else 2**-13 * (steps + 4))
        exact = self.program(self.exact_product)(*args)
        for got, want in zip(tree_leaves(results), tree_leaves(exact), strict=True):
            assert (got.dtype, got.shape) == (self.result, want.shape)
            error = got.double() - want
            assert error.abs().max() <= 2 * epsilon * want.abs().max()
            assert error.norm() <= epsilon * want.norm()

    def as_the_library_takes_it(self):
        """The nearest case that eager accepts on a card."""
        (m, n, k), (left, right, _) = self.sizes, KINDS[self.kind]
        if left is None:
            return replace(self, sizes=(max(m, 17), n, k), types="e4m3", version=1)
        if self.version == 2 and left in (RUN, SQUARE):
            m, n, k = (
                -(-size // BLOCK) * BLOCK if is_whole else size
                for size, is_whole in ((m, left == SQUARE), (n, right == SQUARE), (k, True))
            )
        return replace(self, sizes=(m, n, k), bias=self.bias and self.result is not torch.float32)

    def __str__(self):
        result = str(self.result).removeprefix("torch.") + "_bias" * self.bias
        sizes = "x".join(map(str, self.sizes))
        return "-".join((self.kind, self.types, self.group, self.epilogue, sizes, result, f"v{self.version}"))
