"""Draws programs of 8-bit matmuls. Factors and scales are small whole numbers, so even 14 bits sum them exactly."""

from dataclasses import dataclass

import torch
from fuzz_matmuls import EPILOGUES, Operand, Program

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK = 128
ROWS = [24, 40, 64, 70, 141]
COLUMNS = [16, 48, 64, 80, 144, 256]
DEPTHS = [16, 48, 144, 256, 272, 400]
PRODUCTS = ["{ab}"] * 3 + ["{ab}.relu() * {sibling}", "{ab} - {sibling}", "{ab} + {cd}"]
# A prologue that is not zero at zero shows whether the tail of K is masked after it.
PROLOGUE = "(1 - 2 * {0}.float().abs()).to({0}.dtype)"
# The rows and the K that share a scale, in the left factor and in the right. None stands for all.
SCALINGS = [
    ((None, None), (None, None)),
    ((1, None), (1, None)),
    ((1, BLOCK), (1, BLOCK)),
    ((1, BLOCK), (BLOCK, BLOCK)),
    ((BLOCK, BLOCK), (1, BLOCK)),
]


@dataclass(frozen=True)
class Factor(Operand):
    """As [rows, K]."""

    dtype: torch.dtype

    def make(self, dtype, generator, device):
        values = torch.randint(-1, 2, self.shape, generator=generator).to(device, self.dtype)
        return values.T.contiguous().T if self.layout == "transposed" else values


@dataclass(frozen=True)
class Scales(Operand):
    choices: tuple

    def make(self, dtype, generator, device):
        values = torch.tensor(self.choices)[torch.randint(2, self.shape, generator=generator)].to(device)
        return values.T.contiguous().T if self.layout == "transposed" else values


@dataclass(frozen=True)
class EightBitProgram(Program):
    scaling: tuple | None  # of floats
    is_fast: bool

    @property
    def function(self):
        def mm(a, b, a_scales, b_scales):
            if self.scaling is None:
                return (torch._int_mm(a, b.T) * a_scales * b_scales.T).to(self.dtype)
            return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=self.dtype, use_fast_accum=self.is_fast)

        return self.defined(mm=mm)

    @property
    def reference(self):
        """Eager has no block scales on the CPU."""

        def scaled(x, scales, block):
            rows, depth = (size or whole for size, whole in zip(block, x.shape, strict=True))
            return x.float() * scales.repeat_interleave(rows, 0).repeat_interleave(depth, 1)[: len(x), : x.shape[1]]

        def mm(a, b, a_scales, b_scales):
            left, right = self.scaling or SCALINGS[1]
            return (scaled(a, a_scales, left) @ scaled(b, b_scales, right).T).to(self.dtype)

        return self.defined(mm=mm)

    def __str__(self):
        return f"scaling {self.scaling}, fast {self.is_fast}\n{super().__str__()}"


def draw_eight_bit_program(rng):
    m, n, k, other_k = (rng.choice(sizes) for sizes in (ROWS, COLUMNS, DEPTHS, DEPTHS))
    scaling = rng.choice([None, None, *SCALINGS, *SCALINGS[:2]])
    blocks = scaling or SCALINGS[1]
    types = rng.choice([(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]) if scaling else (torch.int8, torch.int8)
    computed = rng.choice([(), (), (), ("a",), ("b", "sibling")])

    def mm(*names):
        factors = (PROLOGUE.format(name) if name in computed else name for name in names)
        return f"mm({', '.join([*factors, *(f'{name}_scales' for name in names)])})"

    product = rng.choice(PRODUCTS).format(ab=mm("a", "b"), sibling=mm("a", "sibling"), cd=mm("c", "d"))
    epilogue = rng.choice(EPILOGUES)
    operands = [Operand("row", (n,), "dense"), Operand("column", (m, 1), "dense"), Operand("full", (m, n), "dense")]
    for name, side, depth in (("a", 0, k), ("b", 1, k), ("sibling", 1, k), ("c", 0, other_k), ("d", 1, other_k)):
        shape = (n if side else m, depth)
        layout = "transposed" if scaling is None and rng.random() < 0.3 else "dense"
        operands.append(Factor(name, shape, layout, types[side]))
        counts = tuple(-(-size // (block or size)) for size, block in zip(shape, blocks[side], strict=True))
        layout = "transposed" if blocks[side] == (1, BLOCK) else "dense"
        operands.append(Scales(f"{name}_scales", counts, layout, (1.0, -1.0 if side else 2.0)))
    used = compile(f"{product}, {epilogue}", "", "eval").co_names
    operands = tuple(operand for operand in operands if operand.name in used)
    is_fast = scaling in SCALINGS[:2] and rng.random() < 0.5
    return EightBitProgram(
        rng.choice([torch.bfloat16, torch.float16]), operands, product, epilogue, {}, scaling, is_fast
    )
