"""Draws small programs at awkward sizes. Their data are small integers, so that a sum is exact in any order."""

import math
from dataclasses import dataclass, field

import torch

SIZES = [1, 2, 3, 3, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129]
CASTS = ["float()", "int()", "double()", "to(torch.float8_e5m2).float()", "clamp(0, 99).to(torch.float8_e4m3fn).half()"]
DTYPES = ["float32"] * 5 + ["bfloat16", "float16", "float64", "int32", "int64", "int16", "uint8"]
MOST_ELEMENTS = 1200


@dataclass(frozen=True)
class Operand:
    shape: tuple
    dtype: str
    order: tuple  # of the dims in memory, outermost first
    offset: int = 0
    below: int = 0  # makes it an index into this many elements

    def make(self, generator, resize=lambda n: n, device="cpu"):
        shape = [resize(self.shape[dim]) for dim in self.order]
        low, high = (0, resize(self.below)) if self.below else (0 if self.dtype == "uint8" else -4, 5)
        data = torch.randint(low, high, (self.offset + math.prod(shape),), generator=generator)
        data = data.to(device, getattr(torch, self.dtype))[self.offset :].view(shape)
        return data.permute([self.order.index(dim) for dim in range(len(shape))])


@dataclass
class Program:
    operands: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    is_exact: bool = True
    mutates: bool = False

    @property
    def source(self):
        head = f"def f({', '.join(f'x{at}' for at in range(len(self.operands)))}):"
        return "\n    ".join([head, *self.lines])

    @property
    def function(self):
        namespace = {"torch": torch}
        exec(self.source, namespace)
        return namespace["f"]

    def arguments(self, seed, **how):
        generator = torch.Generator().manual_seed(seed)
        return [operand.make(generator, **how) for operand in self.operands]


def draw_program(rng, may_mutate):
    program, values, dtype = Program(), {}, rng.choice(DTYPES)

    def operand(shape, kind=dtype, below=0):
        order = list(range(len(shape)))
        if rng.random() < 0.2:
            rng.shuffle(order)
        program.operands.append(Operand(tuple(shape), kind, tuple(order), rng.choice([0] * 7 + [1]), below))
        name = f"x{len(program.operands) - 1}"
        values[name] = program.operands[-1].make(torch.Generator().manual_seed(0))
        return name

    def define(text):
        try:
            value = eval(text, {"torch": torch}, values)
        except (RuntimeError, IndexError):  # the op does not take these operands
            return None
        if not 0 < value.numel() <= 2 * MOST_ELEMENTS or value.dim() > 4 or value.double().abs().max() > 2000:
            return None
        values[name := f"v{len(program.lines)}"] = value
        program.lines.append(f"{name} = {text}")
        return name

    most = rng.choice([40, 100, 300, 600, MOST_ELEMENTS])
    while math.prod(shape := [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 2, 3]))]) > most:
        pass
    chain = [operand(shape)]
    for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 5])):
        v = chain[-1] if rng.random() < 0.8 else rng.choice(chain)
        if name := define(_draw_op(rng, v, list(values[v].shape), chain, operand)):
            chain.append(name)
    last, rank = chain[-1], values[chain[-1]].dim()
    if rng.random() < 0.12 and rank and values[last].dtype in (torch.float32, torch.float64):
        text = rng.choice(["{}.softmax({})", "{}.mean({})", "{}.log_softmax({})", "{}.var({}, correction=0)"])
        last, program.is_exact = define(text.format(last, rng.randrange(rank))) or last, False
    else:
        last = define(f"{last} + 1") if rng.random() < 0.5 or len(chain) == 1 else last
    results = [last or chain[-1], *(name for name in chain[1:-1] if rng.random() < 0.15)]
    alike = [(x, v) for x in values if x[0] == "x" for v in values if v[0] == "v" and _is_like(values[x], values[v])]
    if may_mutate and alike and rng.random() < 0.5:
        program.lines.append("{}.copy_({})".format(*rng.choice(alike)))
        program.mutates = True
    program.lines.append(f"return {', '.join(results)},")
    return program


def _is_like(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _draw_op(rng, v, shape, earlier, operand):
    dim = rng.randrange(len(shape) or 1)
    n, keep = shape[dim] if shape else 1, rng.random() < 0.5
    before = ":, " * dim

    def partner():
        return operand([size if rng.random() < 0.7 else 1 for size in shape][rng.choice([0, 0, 1]) :])

    choices = [
        (3, lambda: rng.choice([f"{v} + 1", f"{v} * 2", f"{v}.abs()", f"{v}.clamp(0, 3)"])),
        (3, lambda: f"{v} {rng.choice('+*')} {partner()}"),
        (2, lambda: f"{v} + {rng.choice(earlier)}"),
        (1, lambda: f"torch.where({v} > 1, {v}, {partner()})"),
        (5, lambda: f"{v}.{rng.choice(['sum', 'sum', 'sum', 'amax', 'amin', 'argmax'])}({dim}, {keep})"),
        (1, lambda: rng.choice([f"{v}.sum()", f"{v}.amax()", f"{v}.sum((0, -1))", f"({v} > 2).any({dim}).int()"])),
        (0.5, lambda: f"sum({v}.min({dim}))"),
        (2, lambda: f"{v} + {v}.{rng.choice(['amax', 'sum'])}({dim}, True)"),
        (1.5, lambda: f"{v}.transpose({dim}, -1){'.contiguous()' * keep}"),
        (0.5, lambda: f"{v}[:{min(shape or [1])}, :{min(shape or [1])}].transpose(0, 1) + {v}[:{n}, :{n}]"),
        (1, lambda: f"{v}.reshape(-1, {rng.choice([d for d in range(1, 17) if math.prod(shape) % d == 0])}) + 1"),
        (1, lambda: f"{v}[{before}{rng.choice(['1:', ':-1', '::2', '1::2', '0'])}] + 1"),
        (0.7, lambda: f"{v}[{before}1:] + {v}[{before}:-1]"),
        (0.7, lambda: rng.choice([f"{v}.flip({dim})", f"{v}.roll({rng.randint(1, 5)}, {dim})"])),
        (1, lambda: f"torch.{rng.choice(['cat', 'stack'])}([{v}, {rng.choice([v + ' * 2', *earlier])}], {dim})"),
        (0.7, lambda: f"torch.nn.functional.pad({v}, ({rng.randint(0, 3)}, {rng.randint(0, 4)}), value=2)"),
        (0.7, lambda: f"{v}.index_select({dim}, {operand([rng.choice(SIZES[:14])], 'int64', n)})"),
        (0.4, lambda: f"{v}.gather({dim}, {operand(shape, 'int64', n)})"),
        (0.3, lambda: f"{v}.gather({dim}, {v}.argmax({dim}, True))"),
        (0.5, lambda: f"{v}.{rng.choice(CASTS)}"),
    ]
    return rng.choices([make for _, make in choices], [weight for weight, _ in choices])[0]()
