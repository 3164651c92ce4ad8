"""Seeded random programs that write through views, and read the old and the new contents around each write.

All tensors hold small whole numbers, and their sizes are few, so that most views fit some other.
"""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from random_programs import Program

from ingot.compiler import machine_for
from ingot.machines import cpu_table

SHAPES = [(4, 4), (4, 4), (6, 4), (4, 4, 4), (2, 4, 6), (8, 4), (4, 36)]
DEVICE = "device=x0.device"


@contextmanager
def as_if_large():
    """Every write is worth making in place, and every tensor that is kept for too long is too much."""
    costs = cpu_table().frontend
    eager_to_write = replace(costs, in_place=replace(costs.in_place, selects_per_pass=1e-9))

    def short_of_memory(device, options):
        machine = machine_for(device, options)
        memory = replace(machine.planning.memory, free_peak_bytes=0, free_peak_share=-0.9, least_crowding_bytes=1)
        return replace(machine, planning=replace(machine.planning, memory=memory))

    with (
        patch("ingot.frontend.analysis.writes.costs_on", lambda _: eager_to_write),
        patch("ingot.compiler.machine_for", short_of_memory),
    ):
        yield


def generate_writes(seed, differentiates=False):
    return _Generator(random.Random(f"writes {seed}"), differentiates).generate()


class _Generator:
    def __init__(self, rng, differentiates):
        self.rng = rng
        self.program = Program([], [], [], differentiates=differentiates)
        self.values = {}

    def generate(self):
        rng, program = self.rng, self.program
        dtype = rng.choice(["float32"] * 3 + ["float64"] + ["int64", "bfloat16"] * (not program.differentiates))
        for _ in range(rng.randint(1, 3)):
            layout = rng.choice(["", "", "", ".transpose(0, -1)", "[1:]", "[..., ::2]"])
            program.inputs.append(f"whole({rng.choice(SHAPES)}, torch.{dtype}){layout}")
        self.values = {f"x{at}": x.detach() for at, x in enumerate(program.arguments())}
        if program.differentiates:  # a leaf cannot be written to
            for name in list(self.values):
                self.define(f"{name} * 1")
                del self.values[name]
        steps = [self.write] * 6 + [self.compute] * 3 + [self.view, self.loop, self.changed_copy, self.accumulate]
        for _ in range(rng.randint(3, 9)):
            rng.choice(steps)(self.pick())
        program.outputs = rng.sample(list(self.values), rng.randint(1, min(3, len(self.values))))
        program.drop_dead_lines()
        return program

    def pick(self):
        names = list(self.values)
        return self.rng.choice(names + names[:1] * 2 + names[-1:] * 2)

    def value_of(self, text):
        return eval(text, {"torch": torch, "x0": torch.empty(0)} | self.values)

    def run(self, line):
        """Keeps the line if eager accepts it."""
        if self.program.differentiates:  # autograd refuses a write to what an op has saved
            if "scatter_reduce" in line:
                return
            line = line.replace(".amax(", ".clone().amax(")
        try:
            exec(line, {"torch": torch, "x0": torch.empty(0)}, self.values)
        except (RuntimeError, IndexError):
            return
        self.program.lines.append(line)

    def define(self, text):
        name = f"v{len(self.program.lines)}"
        self.run(f"{name} = {text}")
        return name if name in self.values else None

    def viewed(self, text, most=3):
        rng = self.rng
        for _ in range(rng.randint(0, most)):
            x = self.value_of(text)
            if not x.dim():
                break
            dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
            size = x.shape[dim]
            start = rng.randrange(size)
            views = [
                f".select({dim}, {start - rng.choice([0, size])})",
                f".narrow({dim}, {start}, {rng.randint(1, size - start)})",
                f"[{':, ' * dim}{start}::{rng.randint(1, 2)}]",
                f".transpose({dim}, {other})",
                f".unsqueeze({dim})",
            ]
            views += [f".unbind({dim})[{start}]", f".chunk(2, {dim})[-1]"] * (not self.program.differentiates)
            views += [".view(-1)", f".view(-1, {size})"] * x.is_contiguous()
            views += [f".diagonal(0, {dim}, {other})"] * (dim != other)
            text += rng.choice(views)
        return text

    def of_shape(self, shape, near):
        """An expression in memory of its own, which often reads the tensor `near`."""
        rng = self.rng
        for _ in range(30):
            text = self.viewed(rng.choice([near, self.pick()]))
            if (x := self.value_of(text)).shape == shape and x.dim():
                forms = [
                    "{}.clone()",
                    "({} + 1)",
                    "{}.flip(0)",
                    "({0} - {0}.amax(-1, keepdim=True))",
                    "({}.cumsum(-1) % 5)",
                ]
                return rng.choice(forms[:4] if x.dtype is torch.bfloat16 else forms).format(text)
        ramp = f"torch.arange({shape.numel()}, {DEVICE}).view({tuple(shape)})"
        return f"({ramp} % 3 + {self.viewed(near)}.amax()).to({near}.dtype)"

    def places(self, size):
        """Distinct ones, which the compiler cannot foresee."""
        count = self.rng.randint(1, min(size, 3))
        return f"(torch.arange({count}, {DEVICE}) + {self.pick()}.amax().long()) % {size}", count

    def view(self, name):
        self.define(self.viewed(name))

    def compute(self, name):
        part = self.viewed(name)
        forms = [
            "{} * 2",
            "{}.clone()",
            "{}.amax(0)",
            "{0}.sign() @ {0}.sign().mT % 5",
            "{}.sort(0)[0]",
            "{}.flip(0) - 1",
        ]
        self.define(self.rng.choice([*forms, "torch.zeros_like({})"]).format(part))

    def update(self, part, near):
        """A method's name and its arguments, for a write to positions from data."""
        x = self.value_of(part)
        dim = self.rng.randrange(x.dim())
        index, count = self.places(x.shape[dim])
        shape = torch.Size([*x.shape[:dim], count, *x.shape[dim + 1 :]])
        value = self.of_shape(shape, near)
        spread = f"({index}).view({[count if d == dim else 1 for d in range(x.dim())]}).expand({tuple(shape)})"
        forms = [
            ("index_copy", f"{dim}, {index}, {value}"),
            ("index_add", f"{dim}, {index}, {value}"),
            ("index_fill", f"{dim}, {index}, 2"),
            ("scatter", f"{dim}, {spread}, {value}"),
            ("scatter_reduce", f"{dim}, {spread}, {value}, 'amax', include_self=False"),
        ]
        return self.rng.choice(forms + [("index_put", f"({index},), {value}")] * 3 * (dim == 0))

    def write(self, name):
        rng, part = self.rng, self.viewed(name)
        x = self.value_of(part)
        if x.dim() and rng.random() < 0.4:
            self.run("{}.{}_({})".format(part, *self.update(part, name)))
            return
        value = self.of_shape(x.shape, name)
        forms = ["{}.copy_({})", "{}[...] = {}", "{}[...] += {}", "{}.sub_({})", "{}.masked_fill_({} > 0, 1)"]
        self.run(
            rng.choice([*forms, "{0}.index_put_(({1} > 0,), {0}.new_full((), 3))", "{}.zero_()", "{}.neg_()"]).format(
                part, value
            )
        )

    def changed_copy(self, name):
        """The old contents and the new both go on, and the new may be copied back later."""
        part = self.viewed(name, most=1)
        if self.value_of(part).dim() and (new := self.define("{}.{}({})".format(part, *self.update(part, name)))):
            self.rng.choice([self.compute, self.write])(self.rng.choice([name, new]))
            if self.rng.random() < 0.6:
                self.run(f"{part}.copy_({new})")

    def loop(self, name):
        rng = self.rng
        if not self.value_of(name).dim():
            return
        dim = rng.randrange(self.value_of(name).dim())
        start = rng.choice([None, "zeros_like", "empty_like"])
        out = self.define(f"torch.{start}({name})") if start else name
        size = self.value_of(name).shape[dim]
        width = max(rng.choice([1, 1, 2]), -(-size // 4))
        form = rng.choice(["{new} + 1", "{new} - {old}", "{old}.flip(0) + {new}", "{new} + {old}.amax()"])
        sign = rng.choice(["=", "=" if start == "empty_like" else "+="])

        def block(at):
            return f"[{':, ' * dim}{at if width == 1 else f'{at}:{at + width}'}]"

        for at in range(0, size, width):
            is_alike = at and at + width <= size and self.value_of(name + block(at)).dim()
            value = (form if is_alike else "{new} + 2").format(new=name + block(at), old=out + block(at - width))
            self.run(f"{out}{block(at)} {sign} {value}")

    def accumulate(self, name):
        """Results of library calls that a single kernel could sum."""
        shape = self.value_of(name).shape
        for _ in range(3):
            self.run(f"{name}.add_({self.of_shape(shape, self.pick())}.sort(-1)[0] % 3)")
