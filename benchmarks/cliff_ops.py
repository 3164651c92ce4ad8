"""The ops that `cliff_programs.py` draws. Each writes its line of source, and says what shape that gives."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass
class Draft:
    """A program so far. Each op takes the latest value, `y`, and makes the next."""

    random: random.Random
    family: str
    shape: list[int]
    dtype: str
    trains: bool
    inputs: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    earlier: list[tuple[str, list[int]]] = field(default_factory=list)
    y: str = "x"
    largest_input: int = 0  # in bytes

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def axis(self) -> int:
        return len(self.shape) - 1 if self.chance(0.3) else self.random.randrange(len(self.shape))

    def axes(self) -> tuple[int, ...]:
        return tuple(sorted({self.axis() for _ in range(self.pick(1, 1, 2, 3))}))

    def resized(self, axis: int, size: int) -> list[int]:
        return [size if at == axis else own for at, own in enumerate(self.shape)]

    def given(self, stem: str, source: str) -> str:
        name = f"{stem}{len(self.inputs) or ''}"
        self.inputs[name] = source
        return name

    def floats(self, stem: str, shape: Sequence[int], view: str = "") -> str:
        self.largest_input = max(self.largest_input, math.prod(shape) * ITEM_BYTES[self.dtype])
        source = f"torch.randn({tuple(shape)}, dtype=torch.{self.dtype}){view}"
        return self.given(stem, source + ".detach().requires_grad_()" * self.trains)

    def indices(self, high: int, shape: Sequence[int]) -> str:
        self.largest_input = max(self.largest_input, math.prod(shape) * 8)
        return self.given("index", f"torch.randint({high}, {tuple(shape)})")

    def operand(self, shape: Sequence[int]) -> str:
        """A new input, which may lie in memory in another order, or be a slice of a larger one."""
        layout, order = self.pick("dense", "dense", "dense", "permuted", "permuted", "sliced"), [*range(len(shape))]
        if layout == "dense" or len(shape) < 2:
            return self.floats("x", shape)
        if layout == "sliced":
            width = shape[-1]
            wider, part = self.pick((2 * width, f"{width}:"), (3 * width, f":{width}"), (width + 1, "1:"))
            return self.floats("x", [*shape[:-1], wider], f"[..., {part}]")
        if self.family == "images" and len(shape) == 4:
            return self.floats("x", shape, ".contiguous(memory_format=torch.channels_last)")
        at = self.random.randrange(len(shape) - 1)
        order[at : at + 2] = at + 1, at
        return self.floats("x", [shape[axis] for axis in order], f".transpose({at}, {at + 1})")

    def broadcast_shape(self) -> list[int]:
        kept = self.axes()
        return [size if at in kept else 1 for at, size in enumerate(self.shape)][kept[0] :]

    def partner(self) -> str:
        """A tensor of the same shape: an earlier value, as in a residual connection, or a new input."""
        alike = [name for name, shape in self.earlier if shape == self.shape]
        return self.pick(*alike) if alike and self.chance(0.4) else self.operand(self.shape)

    def let(self, expression: str, shape: Sequence[int] | None = None) -> bool:
        self.earlier.append((self.y, self.shape))
        self.y, self.shape = f"y{len(self.earlier)}", list(self.shape if shape is None else shape)
        self.lines.append(f"{self.y} = {expression}")
        return True

    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def is_image(self) -> bool:
        return self.family == "images" and len(self.shape) == 4 and min(self.shape[2:]) >= 6


Op = Callable[[Draft], bool]  # false if it does not apply
OPS: dict[Op, int] = {}


def op(weight: int) -> Callable[[Op], Op]:
    def register(apply: Op) -> Op:
        OPS[apply] = weight
        return apply

    return register


@op(8)
def activation(d: Draft) -> bool:
    forms = ("F.relu({})", "F.gelu({})", "F.silu({})", "torch.tanh({})", "torch.sigmoid({})", "F.softplus({})")
    forms += ("F.leaky_relu({}, 0.2)", "{}.clamp(-1, 1)", "{}.square()", "{} * 0.125", "torch.log1p({}.abs())")
    return d.let(d.pick(*forms).format(d.y))


@op(9)
def binary(d: Draft) -> bool:
    forms = ("{} + {}", "{} + {}", "{} * {}", "{} - 0.5 * {}", "F.silu({}) * {}", "{} * torch.sigmoid({})")
    return d.let(d.pick(*forms, "torch.maximum({}, {})").format(d.y, d.partner()))


@op(7)
def broadcast(d: Draft) -> bool:
    shape = d.broadcast_shape()
    if d.chance(0.4):
        return d.let(f"{d.y} * (1 + {d.floats('scale', shape)}) + {d.floats('shift', shape)}")
    return d.let(f"{d.y} {d.pick('+', '*')} {d.floats('w', shape)}")


@op(2)
def mask(d: Draft) -> bool:
    hidden = d.given("mask", f"torch.rand({tuple(d.broadcast_shape())}) < 0.2")
    return d.let(f"{d.y}.masked_fill({hidden}, 0)" if d.chance(0.6) else f"torch.where({hidden}, {d.partner()}, {d.y})")


@op(2)
def cast(d: Draft) -> bool:
    d.dtype = "bfloat16" if d.dtype == "float32" else "float32"
    d.let(f"{d.y}.to(torch.{d.dtype})")
    d.earlier = [(name, []) for name, _ in d.earlier]  # as partners they would change the type again
    return True


def reduced(d: Draft, axes: tuple[int, ...], keep: bool = False) -> str:
    form = d.pick("{}.sum({})", "{}.mean({})", "{}.amax({})", "{}.var({})", "{}.logsumexp({})", "{}.norm(2, {})")
    return form.format(d.y, f"{axes if len(axes) > 1 else axes[0]}{', keepdim=True' * keep}")


@op(12)
def reduction(d: Draft) -> bool:
    axes = d.axes()
    rest = [size for at, size in enumerate(d.shape) if at not in axes]
    return math.prod(d.shape) > math.prod(rest) and d.let(reduced(d, axes), rest)


@op(3)
def statistic(d: Draft) -> bool:
    """A reduction that is returned, beside the result."""
    axes = d.axes()
    d.outputs.append(f"statistic{len(d.lines)}")
    d.lines.append(f"{d.outputs[-1]} = {reduced(d, axes)}")
    return any(d.shape[at] > 1 for at in axes)


@op(4)
def written_norm(d: Draft) -> bool:
    y, axes = d.y, d.axes()
    over = f"{axes if len(axes) > 1 else axes[0]}, keepdim=True"
    forms = (
        f"{y} - {y}.mean({over})",
        f"({y} - {y}.mean({over})) / ({y}.std({over}) + 1e-3)",
        f"{y} / {y}.abs().amax({over}).clamp(min=1e-3)",
        f"({y}.float() * torch.rsqrt({y}.float().pow(2).mean({over}) + 1e-6)).to({y}.dtype)",
        f"F.normalize({y}, dim={axes[0]}, eps=1e-3)",
    )
    return math.prod(d.shape[at] for at in axes) > 2 and d.let(d.pick(*forms))


@op(7)
def norm(d: Draft) -> bool:
    if d.is_image() or (len(d.shape) == 3 and d.chance(0.15)):
        channels = d.shape[1]
        affine = f"{d.floats('weight', [channels])}, {d.floats('bias', [channels])}"
        if d.chance(0.4):
            return d.let(f"F.batch_norm({d.y}, None, None, {affine}, training=True)")
        return d.let(
            f"F.group_norm({d.y}, {d.pick(math.gcd(channels, 32), math.gcd(channels, 8), channels)}, {affine})"
        )
    row = (d.shape[-1],)
    if d.chance(0.4):
        return d.let(f"F.rms_norm({d.y}, {row}, {d.floats('weight', row)}, 1e-6)")
    return d.let(f"F.layer_norm({d.y}, {row}, {d.floats('weight', row)}, {d.floats('bias', row)})")


@op(5)
def softmax(d: Draft) -> bool:
    axis = d.axis()
    return d.shape[axis] > 1 and d.let(f"{d.y}.{d.pick('softmax', 'softmax', 'log_softmax')}({axis})")


@op(2)
def cumsum(d: Draft) -> bool:
    axis = d.axis()
    return 1 < d.shape[axis] <= 65536 and d.let(f"{d.y}.cumsum({axis})")  # eager walks a longer one for seconds


@op(4)
def cat(d: Draft) -> bool:
    axis = d.axis()
    size = d.pick(d.shape[axis], d.shape[axis], max(1, d.shape[axis] // 4), 1)
    pieces = [d.y, d.partner() if size == d.shape[axis] else d.operand(d.resized(axis, size))]
    d.random.shuffle(pieces)
    return d.let(f"torch.cat([{', '.join(pieces)}], {axis})", d.resized(axis, d.shape[axis] + size))


@op(2)
def stack(d: Draft) -> bool:
    axis, pieces = d.axis(), [d.y, *(d.partner() for _ in range(d.pick(1, 1, 2)))]
    stacked = f"torch.stack([{', '.join(pieces)}], {axis + 1}).flatten({axis}, {axis + 1})"
    return d.let(stacked, d.resized(axis, d.shape[axis] * len(pieces)))


@op(4)
def chunk(d: Draft) -> bool:
    axis, a, b = d.axis(), f"a{len(d.lines)}", f"b{len(d.lines)}"
    if d.shape[axis] % 2:
        return False
    d.lines.append(f"{a}, {b} = {d.y}.chunk(2, {axis})")
    if d.chance(0.3):
        return d.let(f"torch.cat([-{b}, {a}], {axis})")
    return d.let(f"F.{d.pick('silu', 'gelu')}({a}) * {b}", d.resized(axis, d.shape[axis] // 2))


@op(3)
def pad(d: Draft) -> bool:
    if d.is_image():
        margin, mode = d.pick(1, 2, 3), d.pick("constant", "reflect", "replicate")
        shape = [*d.shape[:2], *(side + 2 * margin for side in d.shape[2:])]
        return d.let(f'F.pad({d.y}, {(margin,) * 4}, mode="{mode}")', shape)
    axis, margins = d.axis(), d.pick((1, 0), (0, 1), (3, 0), (2, 2), (0, 8))
    widths = (0, 0) * (len(d.shape) - 1 - axis) + margins
    return d.let(f"F.pad({d.y}, {widths})", d.resized(axis, d.shape[axis] + sum(margins)))


@op(3)
def roll_or_flip(d: Draft) -> bool:
    axes = d.axes()[:2]
    return d.let(d.pick(f"{d.y}.roll({(d.pick(1, -1, -3, 4),) * len(axes)}, {axes})", f"{d.y}.flip({axes})"))


@op(3)
def slices(d: Draft) -> bool:
    axis = d.axis()
    size, before = d.shape[axis], ":, " * axis
    forms = (
        (f"{d.y}[{before}1:] - {d.y}[{before}:-1]", size - 1),
        (f"{d.y}[{before}::2] + {d.y}[{before}1::2]", size // 2 * (size % 2 == 0)),
        (f"{d.y}[{before}1:-1]", size - 2),
    )
    expression, left = d.pick(*forms)
    return left > 1 and d.let(expression, d.resized(axis, left))


@op(4)
def gather(d: Draft) -> bool:
    axis = d.axis()
    size, count = d.shape[axis], d.pick(d.shape[axis], d.shape[axis] * 3 // 4 + 1)
    shape = d.resized(axis, count)
    if d.chance(0.25):
        return d.let(f"{d.y}.gather({axis}, {d.indices(size, shape)})", shape)
    index = d.indices(size, [count])
    return d.let(d.pick(f"{d.y}.index_select({axis}, {index})", f"{d.y}[{':, ' * axis}{index}]"), shape)


@op(2)
def embedding(d: Draft) -> bool:
    if d.family == "images" or d.shape[-1] < 16:
        return False
    rows = min(d.pick(512, 2048, 32000, 50257), math.prod(d.shape[:-1]))
    return d.let(f"{d.y} + F.embedding({d.indices(rows, d.shape[:-1])}, {d.floats('table', [rows, d.shape[-1]])})")


@op(10)
def pool(d: Draft) -> bool:
    if not d.is_image():
        return False
    if d.chance(0.2):
        side = d.pick(1, 1, 6)
        return d.let(f"F.adaptive_avg_pool2d({d.y}, {side})", [*d.shape[:2], side, side])
    window, stride, margin = d.pick((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2))
    shape = [*d.shape[:2], *((side + 2 * margin - window) // stride + 1 for side in d.shape[2:])]
    return d.let(f"F.{d.pick('max', 'avg')}_pool2d({d.y}, {window}, {stride}, {margin})", shape)


@op(8)
def interpolate(d: Draft) -> bool:
    if not d.is_image():
        return False
    factor, mode = d.pick(2, 2, 0.5, 1.5), d.pick("nearest", "nearest", "bilinear", "bilinear", "bicubic")
    sides = tuple(int(side * factor) for side in d.shape[2:])
    how = "scale_factor=2" if factor == 2 else f"size={sides}"
    return d.let(f'F.interpolate({d.y}, {how}, mode="{mode}")', [*d.shape[:2], *sides])


@op(7)
def permute(d: Draft) -> bool:
    copied = d.pick("", "", ".contiguous()")
    if d.is_image():
        n, c, h, w = d.shape
        if d.chance(0.3):
            return d.let(f"{d.y}.contiguous({d.pick('', 'memory_format=torch.channels_last')})")
        d.family = "tokens"
        view, shape = d.pick(("permute(0, 2, 3, 1)", [n, h, w, c]), ("flatten(2).transpose(1, 2)", [n, h * w, c]))
        return d.let(f"{d.y}.{view}{copied}", shape)
    at, shape = d.random.randrange(len(d.shape) - 1), list(d.shape)
    shape[at : at + 2] = shape[at + 1], shape[at]
    return d.let(f"{d.y}.transpose({at}, {at + 1}){copied}", shape)


@op(2)
def reshape(d: Draft) -> bool:
    if d.is_image():
        n, c, h, w = d.shape
        return c % 4 == 0 and d.let(f"F.pixel_shuffle({d.y}, 2)", [n, c // 4, 2 * h, 2 * w])
    *outer, width = d.shape
    if len(outer) == 3:
        return d.let(f"{d.y}.flatten(2)", [*outer[:2], outer[2] * width])
    group = d.pick(32, 64, 128)
    return (
        width > group
        and width % group == 0
        and d.let(f"{d.y}.unflatten(-1, (-1, {group}))", [*outer, width // group, group])
    )


MAY_ONLY_VIEW = (permute, reshape, slices, statistic)  # a program of these alone might launch nothing
