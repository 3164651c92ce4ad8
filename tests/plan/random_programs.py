"""Seeded random programs of views, mutations, casts, reductions and concatenations.

Inputs are small whole numbers and the ops keep them whole, so every order of summation gives the same bits, and a
comparison or an argmax may follow anything. An op that rounds, such as a softmax, only ever makes an output.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = ["float32"] * 5 + ["bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool"]
SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 32, 33, 64, 100, 128, 257]
LARGE = [40_000, 1 << 17, 150_001, 270_000]
MOST_ELEMENTS = 20_000
MOST_MAGNITUDE = 200


@dataclass
class Program:
    inputs: list[str]
    lines: list[str]
    outputs: list[str]

    def function(self):
        names = ", ".join(f"x{at}" for at in range(len(self.inputs)))
        namespace = {"torch": torch, "F": F}
        exec("\n    ".join([f"def f({names}):", *self.lines, f"return [{', '.join(self.outputs)}]"]), namespace)
        return namespace["f"]

    def arguments(self, device="cpu"):
        return [_make(text, at, device) for at, text in enumerate(self.inputs)]

    def __str__(self):
        inputs = [f"x{at} = {text}" for at, text in enumerate(self.inputs)]
        return "\n".join([*inputs, *self.lines, f"return {', '.join(self.outputs)}"])


def _make(text, seed, device="cpu"):
    def numbers(shape, dtype):
        values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
        return (values if dtype.is_signed else values.clamp(min=0)).to(device, dtype)

    return eval(text, {"numbers": numbers, "torch": torch})


def generate(seed, large=False, mutates=True):
    """A `large` program has one long dim, so that its reductions are split and rewritten."""
    return _Generator(random.Random(seed), large).program(mutates)


class _Generator:
    def __init__(self, rng, large):
        self.rng, self.values = rng, {}
        self.shape = [0 if rng.random() < 0.02 else rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
        while math.prod(self.shape) > MOST_ELEMENTS:
            self.shape[rng.randrange(len(self.shape))] = rng.choice(SIZES[:8])
        if large:
            at = rng.randrange(len(self.shape))
            self.shape[at] = rng.choice(LARGE) // max(1, math.prod(self.shape[:at] + self.shape[at + 1 :]))

    def program(self, mutates):
        rng = self.rng
        program = Program([self.input() for _ in range(rng.randint(1, 3))], [], [])
        self.values = {f"x{at}": tensor for at, tensor in enumerate(program.arguments())}
        kinds = [self.view] * 5 + [self.pointwise] * 5 + [self.reduction] * 3 + [self.movement] * 2
        kinds += [self.mutation] if mutates else [self.layer] * 4
        for _ in range(rng.randint(3, 16)):
            kind = rng.choice(kinds)
            self.attempt(program, kind, "" if kind == self.mutation else f"v{len(program.lines)}")
        program.outputs = list(dict.fromkeys([list(self.values)[-1], *(self.pick() for _ in range(rng.randint(0, 2)))]))
        if rng.random() < 0.5 and self.attempt(program, self.inexact, "rounded"):
            program.outputs.append("rounded")
        return program

    def attempt(self, program, kind, result):
        """Adds a statement, if eager accepts it and its numbers stay small."""
        name, scope = self.pick(), {"torch": torch, "F": F} | self.values
        try:
            text = kind(name, self.values[name])
            value = eval(text, scope)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return False
        if not result:
            program.lines.append(text)
            return True
        if value.numel() > 3 * max(MOST_ELEMENTS, math.prod(self.shape)) or value.dim() > 5:
            return False
        if result != "rounded" and value.numel() and value.double().abs().max() > MOST_MAGNITUDE:
            text += f".clamp({-5 if value.dtype.is_signed else 0}, 5)"
            value = eval(text, scope)
        program.lines.append(f"{result} = {text}")
        self.values[result] = value
        return True

    def input(self):
        rng, shape = self.rng, list(self.shape)
        dtype, layout = f"torch.{rng.choice(DTYPES)}", rng.randrange(10)
        if rng.random() < 0.2:
            shape = shape[rng.randint(1, len(shape)) :]
        if layout == 0:
            return f"numbers([{math.prod(shape) + 1}], {dtype})[1:].view({shape})"
        if layout == 1:
            return f"numbers({[rng.choice([1, n]) for n in shape]}, {dtype}).expand({shape})"
        if layout == 2 and shape:
            return f"numbers({[*shape[:-1], 2 * shape[-1]]}, {dtype})[..., {rng.choice(['::2', f'{shape[-1]}:'])}]"
        if layout in (3, 4):
            order = rng.sample(range(len(shape)), len(shape))
            return f"numbers({[shape[d] for d in order]}, {dtype}).permute({[order.index(d) for d in sorted(order)]})"
        return f"numbers({shape}, {dtype})"

    def pick(self, fits=lambda tensor: True):
        names = [name for name, tensor in self.values.items() if fits(tensor)]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.6 else names)

    def partner(self, x):
        """A value that broadcasts with `x`."""
        return self.pick(lambda y: all(1 in (a, b) or a == b for a, b in zip(x.shape[::-1], y.shape[::-1])))  # noqa: B905

    def dim(self, x):
        return self.rng.randrange(max(1, x.dim()))

    def dims(self, x):
        return sorted({self.dim(x) for _ in range(self.rng.choice([1, 1, 2, 4]))})

    def slice(self, x):
        dim = self.dim(x)
        start = self.rng.randint(0, x.shape[dim] // 2)
        stop = self.rng.randint(start + 1, x.shape[dim] + 1)
        return f"[{':, ' * dim}{start}:{stop}:{self.rng.choice([1, 1, 2, 3])}]"

    def view(self, name, x):
        rng, dim = self.rng, self.dim(x)
        factor = rng.choice([n for n in range(1, 65) if x.numel() % n == 0])
        return name + rng.choice(
            [
                f".permute({rng.sample(range(x.dim()), x.dim())})",
                f".transpose({dim}, -1)",
                f".reshape({factor}, -1)",
                f".reshape(-1, {factor})",
                f".unflatten({dim}, (-1, {math.gcd(factor, x.shape[dim])}))",
                f".flatten({dim})",
                self.slice(x),
                f".select({dim}, {rng.randrange(x.shape[dim])})",
                f".unsqueeze({dim}).expand({[-1] * dim + [3] + [-1] * (x.dim() - dim)})",
                f".chunk(2, {dim})[-1]",
                ".diagonal()",
                ".contiguous()",
            ]
        )

    def pointwise(self, name, x):
        other, third = self.partner(x), self.partner(x)
        return self.rng.choice(
            [
                *(f"({name} {op} {other})" for op in ("+", "+", "-", "*", "*", "<")),
                f"torch.maximum({name}, {other})",
                f"torch.where({other} > 0, {name}, {third})",
                f"({name} * 2 + 1)",
                f"{name}.abs()",
                f"({name}.detach() // 2)",
                f"{name}.to(torch.{self.rng.choice([dtype for dtype in DTYPES if dtype != 'uint8'])})",
                f"({name} + torch.arange({name}.shape[-1], device={name}.device))",
            ]
        )

    def reduction(self, name, x):
        keep = self.rng.random() < 0.6
        wide = ".float()" * (x.element_size() == 2)  # the CPU's eager sum rounds 16-bit floats on the way
        return self.rng.choice(
            [
                *[f"{name}{wide}.sum({self.dims(x)}, keepdim={keep})"] * 3,
                f"{name}.amax({self.dims(x)}, keepdim={keep})",
                f"({name} - {name}.amin({self.dims(x)}, keepdim=True))",
                f"({name} + {name}{wide}.sum({self.dims(x)}, keepdim=True))",
                f"{name}.argmax({self.dim(x)}, keepdim={keep})",
                f"({name} > 2).any({self.dim(x)}, keepdim={keep})",
                f"({name} * F.one_hot({name}.argmin(-1), {name}.shape[-1])).sum(-1, keepdim={keep})",
            ]
        )

    def movement(self, name, x):
        rng, dim, twin = self.rng, self.dim(x), self.pick(lambda y: y.shape == x.shape)
        return rng.choice(
            [
                f"torch.cat([{name}, {twin}], {dim})",
                f"torch.stack([{twin}, {name}], {dim})",
                f"F.pad({name}, {[rng.randint(-1, 3) for _ in range(rng.choice([2, 4]))]}, value=1)",
                f"{name}.flip({dim})",
                f"{name}.roll({rng.randint(1, 5)}, {dim})",
                f"{name}.repeat_interleave(2, {dim})",
                f"{name}.gather({dim}, {twin}.long() % {x.shape[dim]})",
                f"{name}.cumsum({dim}, dtype=torch.float64)",
                f"{name}.tril()",
            ]
        )

    def layer(self, name, x):
        """A piece of a network, whose backward has a choice between saving and recomputing."""
        mixing = f"torch.eye({name}.shape[-1], dtype=torch.float32, device={name}.device).flip(0)"
        centered = f"({name} - {name}.float().sum({self.dim(x)}, True))"
        inner = self.rng.choice([f"({centered} * {self.partner(x)})", f"({centered} * 2 + 1)", f"{name}.float()"])
        if x.shape[-1] > 300:
            raise ValueError("the matrix would be large")
        return f"({name} + {inner}.relu().float() @ {mixing})"

    def mutation(self, name, x):
        if any(stride == 0 for tensor in self.values.values() for stride in tensor.stride()):
            raise ValueError("what is written through an expanded view is undefined")
        part, twin, dim = self.slice(x), self.pick(lambda y: y.shape == x.shape), self.dim(x)
        other = f"{twin}.clamp(0, 2).to({name}.dtype)"
        at = f"torch.arange({x.shape[dim] // 2}, device={name}.device) * 2"
        return self.rng.choice(
            [
                f"{name}.add_(1)",
                f"{name}.add_({other})",
                f"{name}.copy_({other}.flip(0))",
                f"{name}{part}.zero_()",
                f"{name}{part}.add_({other}{part})",
                f"{name}{part}.copy_({other}.flip({dim}){part})",
                f"{name}.index_copy_({dim}, {at}, {other}.narrow({dim}, 0, {x.shape[dim] // 2}))",
            ]
        )

    def inexact(self, name, x):
        wide, dims = f"{name}.float()", self.dims(x)
        return self.rng.choice(
            [
                f"{wide}.softmax({self.dim(x)})",
                f"{wide}.log_softmax({self.dim(x)})",
                f"{wide}.logsumexp({dims})",
                f"{wide}.var({dims}, correction=0)",
                f"F.layer_norm({wide}, {name}.shape[{self.dim(x)}:], eps=1.0)",
                f"({wide} - {wide}.mean({dims}, True)) / ({wide}.var({dims}, keepdim=True, correction=0) + 1)",
            ]
        )
