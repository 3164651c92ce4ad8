"""Seeded random programs of several matmuls, as layers of models have them. Each has a real size and a small one.

A program is Python text over matrices that all have the same rows. Sizes come from a small pool, so kernels repeat.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# Each real size has a small twin, with the same alignment.
TOKENS = {(4096,): (264,), (4, 1024): (2, 136), (16384,): (392,), (4099,): (259,), (3, 500): (3, 68), (256,): (72,)}
DECODED = {(1,): (1,), (4, 1): (4, 1), (8,): (8,), (13,): (13,), (64,): (64,)}
ALIGNED_WIDTHS = {512: 32, 768: 48, 2048: 128, 8192: 256}
ODD_WIDTHS = {253: 29, 1000: 72, 1490: 74, 50257: 137}
NARROW_WIDTHS = {1: 1, 3: 3, 16: 16, 64: 24}
SMALL_WIDTHS = ALIGNED_WIDTHS | ODD_WIDTHS | NARROW_WIDTHS
HEADS = 4
TABLE_ROWS = 50
INTEGERS = {"codes": (torch.int8, -8, 8), "ids": (torch.int64, 0, TABLE_ROWS)}
INTEGERS |= {"e4m3": (torch.float8_e4m3fn, -8, 8), "e5m2": (torch.float8_e5m2, -8, 8)}  # which hold these exactly

ACTIVATIONS = ("F.gelu({})", "F.silu({})", "{}.relu()", "{}.tanh()", "{} * 0.5", "{}.to(wide).sigmoid().to(dtype)")
ENDINGS = (
    "{}.to(wide)",
    "{}.to(wide).square().mean()",
    "{}.flatten(0, -2).sum(0)",
    "{}.square().sum(-1)",
    "{}.to(wide).logsumexp(-1)",
    "{}.transpose(0, -1).contiguous()",
)


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple
    dtype: str  # "dtype", "wide", or one of INTEGERS
    scale: float
    learns: bool
    has_rows: bool

    def __str__(self):
        return f"{self.name}: {self.dtype}{list(self.shape)}" + " with a gradient" * self.learns


@dataclass(frozen=True)
class Program:
    inputs: list
    source: str
    dtype: torch.dtype  # float32 stands for TF32

    def types(self, exact):
        return {"dtype": torch.float64 if exact else self.dtype, "wide": torch.float64 if exact else torch.float32}

    def function(self, exact=False):
        """With `exact`, it computes in float64."""
        namespace = {"torch": torch, "F": F} | self.types(exact)
        exec(compile(self.source, "program.py", "exec"), namespace)
        return namespace["f"]

    def arguments(self, device="cpu", exact=False):
        torch.manual_seed(0)
        return [self._tensor(each, device, exact) for each in self.inputs]

    def _tensor(self, spec, device, exact):
        if spec.dtype in INTEGERS:
            dtype, least, end = INTEGERS[spec.dtype]
            return torch.randint(least, end, spec.shape, dtype=torch.int8).to(device, dtype)
        rounded = (torch.randn(spec.shape) * spec.scale).to(self.types(exact=False)[spec.dtype])
        return rounded.to(device, self.types(exact)[spec.dtype]).requires_grad_(spec.learns)

    def __str__(self):
        return "\n".join([f"# dtype = {self.dtype}", *(f"# {each}" for each in self.inputs), self.source])


@dataclass(frozen=True)
class Matrix:
    text: str
    width: int  # at the real size

    def __str__(self):
        return self.text


def generate(seed, small=False):
    """The same seed gives the same program at both sizes."""
    return _Writer(random.Random(seed), small).program()


class _Writer:
    def __init__(self, rng, small):
        self.rng, self.small = rng, small
        self.inputs = []
        self.lines = []
        self.matrices = []
        self.outputs = []
        self.weights = {}  # the latest of each shape
        pool = DECODED if self.chance(0.25) else TOKENS
        rows = rng.choice(list(pool))
        self.rows = pool[rows] if small else rows
        self.dtype = rng.choices([torch.bfloat16, torch.float16, torch.float32], [8, 1, 1])[0]
        self.trains = self.chance(0.4 if pool is TOKENS else 0.1)
        self.frozen = rng.choice([0, 0.5, 1])  # the share of the weights, adapters apart
        self.odd = rng.choice([0, 0, 0.4])  # the share of the widths

    def program(self):
        blocks = [self.projection, self.siblings, self.gated, self.summed, self.chunked, self.heads, self.scores]
        x = self.activation(self.width())
        for _ in range(1 if self.trains and self.chance(0.7) else self.rng.randint(1, 2)):
            (block,) = self.rng.choices(blocks, [4, 4, 2, 4, 1, 1, 1])
            x = self.epilogue(block(self.prologue(x)))
        self.finish(x)
        lines = [f"def f({', '.join(each.name for each in self.inputs)}):", *self.lines]
        return Program(self.inputs, "\n    ".join([*lines, f"return [{', '.join(self.outputs)}]"]), self.dtype)

    def chance(self, share):
        return self.rng.random() < share

    def width(self):
        pool = ODD_WIDTHS if self.chance(self.odd) else NARROW_WIDTHS if self.chance(0.08) else ALIGNED_WIDTHS
        return self.rng.choice(list(pool))

    def size(self, width):
        return SMALL_WIDTHS[width] if self.small else width

    def let(self, text, width):
        self.matrices.append(Matrix(f"t{len(self.lines)}", width))
        self.lines.append(f"{self.matrices[-1]} = {text}")
        return self.matrices[-1]

    # Inputs

    def input(self, shape, dtype="dtype", scale=1.0, learns=False, has_rows=False):
        self.inputs.append(Input(f"x{len(self.inputs)}", shape, dtype, scale, learns and self.trains, has_rows))
        return self.inputs[-1].name

    def parameter(self, *shape, dtype="dtype", scale=1.0):
        return self.input(shape, dtype, scale, learns=not self.chance(self.frozen))

    def activation(self, width):
        size, learns = self.size(width), self.chance(0.8)
        (layout,) = self.rng.choices(["dense", "sliced", "transposed"], [8, 1, 1])
        if layout == "transposed":
            return self.let(f"{self.input((size, *self.rows), learns=learns)}.movedim(0, -1)", width)
        start = self.rng.choice([1, 8]) if layout == "sliced" else 0
        name = self.input((*self.rows, start + size), learns=learns, has_rows=True)
        return self.let(f"{name}[..., {start}:]" if start else name, width)

    def like(self, width):
        """A matrix of this width, which other ops may read too."""
        known = [each for each in self.matrices[:-1] if each.width == width]
        return self.rng.choice(known) if known and self.chance(0.5) else self.activation(width)

    def weight(self, n, k):
        """The text of a matrix of `n` by `k`."""
        scale = k**-0.5
        match self.rng.choices(["dense", "transposed", "sliced", "master", "quantised"], [10, 3, 1, 1, 1])[0]:
            case "transposed":
                return f"{self.parameter(k, n, scale=scale)}.t()"
            case "sliced":
                return f"{self.parameter(n + 8, k + 8, scale=scale)}[8:, :{k}]"
            case "master":
                return f"{self.parameter(n, k, dtype='wide', scale=scale)}.to(dtype)"
            case "quantised":
                codes = ("codes", "e4m3", "e5m2")[len(self.inputs) % 3]
                return f"({self.input((n, k), codes)}.to(dtype) * {self.input((n, 1), scale=scale / 4)})"
        return self.parameter(n, k, scale=scale)

    # Products

    def linear(self, x, width, copies=1):
        n = self.size(width) * copies
        bias = f", {self.parameter(n)}" if self.chance(0.25) else ""
        shape = width, copies, x.width
        is_tied = shape in self.weights and self.chance(0.1)
        if not is_tied:
            self.weights[shape] = self.weight(n, self.size(x.width))
        return f"F.linear({x}, {self.weights[shape]}{bias})"

    def adapted(self, x, width, dtype):
        """LoRA. peft keeps the adapters in float32."""
        n, k, rank = self.size(width), self.size(x.width), 16
        down, up = (self.input(shape, dtype, shape[1] ** -0.5, learns=True) for shape in ((rank, k), (n, rank)))
        return f"({self.linear(x, width)} + F.linear(F.linear({x}.to({dtype}), {down}), {up}) * 0.5).to(dtype)"

    def projections(self, x, widths):
        adapters = self.rng.choices([None, "wide", "dtype"], [6, 2, 1])[0]
        return [self.let(self.adapted(x, n, adapters) if adapters else self.linear(x, n), n) for n in widths]

    def projection(self, x):
        return self.projections(x, [self.width()])[0]

    def siblings(self, x):
        first, rest = self.width(), self.width()
        *others, last = self.projections(x, [first] + [rest] * self.rng.choice([1, 2, 2, 4]))
        if self.chance(0.15):
            self.outputs.append(f"torch.cat([{', '.join(map(str, others))}], -1)")
            return last
        for other in others:
            self.finish(self.epilogue(other) if self.chance(0.3) else other)
        return last

    def gated(self, x):
        gate, up = self.projections(x, [self.width()] * 2)
        return self.let(f"F.silu({gate}) * {up}", up.width)

    def chunked(self, x):
        width, count = self.width(), self.rng.choice([2, 3])
        chunks = f"chunks{len(self.lines)}"
        self.lines.append(f"{chunks} = {self.linear(x, width, count)}.chunk({count}, -1)")
        if count == 3:
            self.finish(self.let(f"{chunks}[2] * 2", width))
        return self.let(f"F.silu({chunks}[0]) * {chunks}[1]", width)

    def summed(self, x):
        """Products and whole matrices in any order, as the gradient of a matrix with several readers is."""
        width = self.width()
        operands = [x]
        for _ in range(self.rng.randint(1, 3)):
            operands.append(self.rng.choice(self.matrices) if self.chance(0.3) else self.activation(self.width()))
        terms = [self.linear(operand, width) for operand in operands]
        terms += [self.whole(width) for _ in range(self.rng.randint(0, 2))]
        self.rng.shuffle(terms)
        return self.let(terms[0] + "".join(self.rng.choice([" + "] * 5 + [" - "]) + term for term in terms[1:]), width)

    def whole(self, width):
        if self.chance(0.3):
            return f"{self.input((*self.rows, self.size(width)), 'wide', has_rows=True)}.to(dtype)"
        if self.chance(0.1):
            ids = self.input(self.rows, "ids")
            return f"F.embedding({ids}, {self.parameter(TABLE_ROWS, self.size(width))})"
        return self.like(width).text

    def heads(self, x):
        """A batch of products, one for each head."""
        if x.width not in ALIGNED_WIDTHS:
            return self.projection(x)
        depth = self.size(x.width) // HEADS
        weight = self.parameter(HEADS, depth, depth, scale=depth**-0.5)
        heads = f"{x}.unflatten(-1, ({HEADS}, -1))"
        return self.let(f"torch.einsum('...hd,hde->...he', {heads}, {weight}).flatten(-2)", x.width)

    def scores(self, x):
        """A chain of two products of activations: over the rows, or over the widths."""
        keys, values = self.like(x.width), self.like(self.width())
        if self.chance(0.5):
            return self.let(f"({x} @ {keys}.mT * {self.size(x.width) ** -0.5:.3}).softmax(-1) @ {values}", values.width)
        scale = 1 / math.sqrt(self.rows[-1] * self.size(x.width))
        return self.let(f"{x} @ ({keys}.mT @ {values} * {scale:.3})", values.width)

    # What lies between them

    def prologue(self, x):
        if self.chance(0.25) and x.width > 3:  # a shorter row can have no variance to speak of
            return self.norm(x)
        return self.let(self.rng.choice(ACTIVATIONS).format(x), x.width) if self.chance(0.15) else x

    def norm(self, x):
        size = self.size(x.width)
        if self.chance(0.4):
            return self.let(f"F.layer_norm({x}, [{size}], {self.parameter(size)}, {self.parameter(size)})", x.width)
        return self.let(f"F.rms_norm({x}.to(wide), [{size}], eps=1e-5).to(dtype) * {self.parameter(size)}", x.width)

    def epilogue(self, x):
        for _ in range(self.rng.choice([0, 0, 1, 1, 2, 3])):
            x = self.let(self.elementwise(x), x.width)
            if self.chance(0.1):
                self.finish(x)
        return x

    def elementwise(self, x):
        kinds = {"activation": 5, "residual": 4, "gate": 1, "columns": 1, "rows": 1, "mask": 1, "rotary": 1}
        match self.rng.choices(list(kinds), kinds.values())[0]:
            case "rotary" if x.width in ALIGNED_WIDTHS:
                half = self.size(x.width) // 2
                return f"{x} + torch.cat([-{x}[..., {half}:], {x}[..., :{half}]], -1) * {self.parameter(2 * half)}"
            case "residual":
                return f"{x} + {self.whole(x.width)}"
            case "gate":
                return f"{x} * {self.whole(x.width)}"
            case "columns":
                return f"{x} * {self.parameter(self.size(x.width))}"
            case "rows":
                return f"{x} * {self.input((*self.rows, 1), learns=self.chance(0.5), has_rows=True)}"
            case "mask":
                return f"{x}.masked_fill({self.input((*self.rows, self.size(x.width)), has_rows=True)} > 1, 0)"
        return self.rng.choice(ACTIVATIONS).format(x)

    def finish(self, x):
        if not self.trains and self.chance(0.08):
            total = self.input((*self.rows, self.size(x.width)), self.rng.choice(["dtype", "wide"]), has_rows=True)
            self.lines.append(f"{total}.add_({x})")
        else:
            self.outputs.append(self.rng.choice(ENDINGS).format(x) if self.chance(0.3) else x.text)
