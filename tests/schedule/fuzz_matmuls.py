"""Draws programs of one to three matmuls. Their numbers are small and whole, so any order of summation is exact."""

from dataclasses import dataclass

import torch

DTYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]
ROWS = [9, 40, 64, 70, 128, 141, 192]
COLUMNS = [8, 24, 64, 72, 75, 128, 136, 192]
DEPTHS = [8, 24, 64, 72, 75, 128, 136, 200]

PRODUCTS = ["{a} @ {b}"] * 5 + [
    "({a} @ {b}).relu() * ({a} @ {sibling})",
    "{a} @ {b} - {a} @ {sibling}",
    "{a} @ {b} + c @ d",
    "{a} @ {b} + c @ d",
    "({a} @ {b}).clamp(-2, 2) * ({a} @ {sibling}) + c @ d",
]
# A prologue that is not zero at zero shows whether the tail of K is masked after it.
LEFT_PROLOGUES = ["{}"] * 5 + ["({} + 1)"]
RIGHT_PROLOGUES = ["{}"] * 5 + ["(1 - 2 * {}.abs())"]
EPILOGUES = [
    "y",
    "(y + row).relu()",
    "y.relu() + full",
    "y * column + full",
    "y + row, (y + row).relu()",
    "y.float() * 3",
    "(y + full).mT.contiguous()",
    "full.add_(y)",
    "y * full, (y * full).float().sum(-2)",
    "(y + row).float().sum(-1)",
    "y.relu(), y.float().amax(-1)",
]


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    layout: str  # "dense", "padded" or "transposed"

    def make(self, dtype, generator, device):
        """The lines of a padded or transposed matrix are aligned, and NaN lies beyond each of its edges."""
        values = torch.randint(-1, 2, self.shape, generator=generator).to(device, dtype)
        if self.layout == "dense":
            return values
        return _padded(values) if self.layout == "padded" else _padded(values.mT).mT


def _padded(values):
    *batch, rows, columns = values.shape
    room = values.new_full((*batch, rows + 1, columns // 8 * 8 + 8), torch.nan)
    return room[..., :rows, :columns].copy_(values)


@dataclass(frozen=True)
class Program:
    dtype: torch.dtype
    operands: tuple[Operand, ...]
    product: str
    epilogue: str
    dynamic: dict  # as `Schedule` takes it

    @property
    def source(self):
        names = ", ".join(operand.name for operand in self.operands)
        return f"def f({names}):\n    y = {self.product}\n    return [{self.epilogue}]"

    @property
    def function(self):
        return self.defined()

    @property
    def reference(self):
        """What eager runs on the CPU."""
        return self.function

    def defined(self, **namespace):
        exec(self.source, namespace)
        return namespace["f"]

    def arguments(self, seed, device="cpu"):
        generator = torch.Generator().manual_seed(seed)
        return [operand.make(self.dtype, generator, device) for operand in self.operands]

    def __str__(self):
        return "\n".join(map(str, [self.dtype, *self.operands, f"dynamic: {self.dynamic}", self.source]))


def draw_program(rng):
    sizes = {"m": rng.choice(ROWS), "n": rng.choice(COLUMNS), "k": rng.choice(DEPTHS), "l": rng.choice(DEPTHS[:4])}
    sizes |= {"1": 1, "b": rng.choice([2, 3])}
    batch = "b" * (rng.random() < 0.15)
    if batch:
        sizes["m"] = min(sizes["m"], 70)
    right = rng.choice(RIGHT_PROLOGUES)
    product = rng.choice(PRODUCTS).format(
        a=rng.choice(LEFT_PROLOGUES).format("a"), b=right.format("b"), sibling=right.format("sibling")
    )
    epilogue = rng.choice(EPILOGUES)
    used = compile(f"{product}, {epilogue}", "", "eval").co_names
    matrices = {"a": "mk", "b": "kn", "sibling": "kn", "c": "ml", "d": "ln"}
    axes = {name: batch + own for name, own in matrices.items()} | {"row": "n", "column": "m1", "full": batch + "mn"}
    axes = {name: own for name, own in axes.items() if name in used}

    varying = rng.choice("mmkn") if rng.random() < 0.1 else None
    layouts = ["dense"] if varying else ["dense", "padded", "padded", "transposed", "transposed"]
    operands, dynamic = [], {}
    for at, (name, own) in enumerate(axes.items()):
        layout = rng.choice(layouts) if name in matrices else "dense"
        operands.append(Operand(name, tuple(sizes[axis] for axis in own), layout))
        dynamic |= {(at, dim): 256 for dim, axis in enumerate(own) if axis == varying}
    return Program(rng.choice(DTYPES), tuple(operands), product, epilogue, dynamic)
