"""Losses after a projection, in many spellings, and their distances from float64."""

from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from ingot import compiler
from ingot.frontend.backend import compile_traced
from ingot.frontend.losses.loop import LOOP_NAME
from ingot.frontend.trace import trace
from ingot.options import Options

IGNORED = -100
Arguments = namedtuple(
    "Arguments", "x weight bias temperature by_sequence by_class teacher_x teacher_weight labels used"
)


def widened(z):
    return z.to(torch.promote_types(z.dtype, torch.float32))


# What happens to the logits `z` before the loss. `a` has the arguments.
HEADS = {
    "plain": lambda z, a: z,
    "temperature": lambda z, a: z / 0.7,
    "learned_temperature": lambda z, a: z * a.temperature,
    "temperature_by_sequence": lambda z, a: z / a.by_sequence[:, None, None],
    "soft_cap": lambda z, a: 3 * torch.tanh(z / 3),
    "sigmoid_cap": lambda z, a: 6 * torch.sigmoid(z / 1.5),
    "late_bias": lambda z, a: z + a.bias,
    "banned_classes": lambda z, a: z.masked_fill(torch.arange(z.shape[-1], device=z.device) >= a.used, -1e4),
    "padded_classes": lambda z, a: z[..., : a.used],
}


def cross_entropy(z, labels, a, **keywords):
    return F.cross_entropy(z.flatten(0, 1), labels.flatten(), **keywords)


def picked(z, labels):
    return z.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def log_probabilities(z, labels, a):
    return picked(z.log_softmax(-1), labels)


def written_out(z, labels, a):
    counts = labels != IGNORED
    return ((z.logsumexp(-1) - picked(z, labels)) * counts).sum() / counts.sum()


def indexed(z, labels, a):
    rows = z.flatten(0, 1).log_softmax(-1)
    return -rows[torch.arange(len(rows), device=z.device), labels.flatten().clamp(min=-1)].mean()


def one_hot(z, labels, a):
    hot = labels[..., None] == torch.arange(z.shape[-1], device=z.device)
    return -(hot * z.log_softmax(-1)).sum(-1).mean()


def from_exponentials(z, labels, a):
    powers = (z - z.max(-1, keepdim=True).values).exp()
    return -picked(powers / powers.sum(-1, keepdim=True), labels).log().mean()


def focal(z, labels, a):
    each = cross_entropy(z, labels, a, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def with_entropy(z, labels, a):
    return log_probabilities(z, labels, a), z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)


def with_accuracy(z, labels, a):
    return cross_entropy(z, labels, a), (z.amax(-1) == picked(z, labels)).sum() >= 0


def preference(z, labels, a):
    sums = log_probabilities(z, labels, a).sum(-1)
    return -F.logsigmoid(0.1 * (sums[0] - sums[1:])).mean()


def distilled(z, labels, a):
    teacher = (a.teacher_x @ a.teacher_weight.T).to(z.dtype)[:, : z.shape[1], : z.shape[2]]
    return F.kl_div(z.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="batchmean")


# The gradients of these are one number times what the forward knows.
SCALAR_LOSSES = {
    "mean": cross_entropy,
    "sum": partial(cross_entropy, reduction="sum"),
    "smoothed": partial(cross_entropy, label_smoothing=0.1),
    "class_weights": lambda z, labels, a: cross_entropy(z, labels, a, weight=a.by_class[: z.shape[-1]].to(z.dtype)),
    "classes_in_the_middle": lambda z, labels, a: F.cross_entropy(z.transpose(1, 2), labels),
    "gathered": lambda z, labels, a: -log_probabilities(z, labels, a).mean(),
    "z_loss": lambda z, labels, a: cross_entropy(z, labels, a) + 0.01 * z.logsumexp(-1).square().mean(),
    "perplexity": lambda z, labels, a: cross_entropy(z, labels, a).exp(),
    "squared_logits": lambda z, labels, a: cross_entropy(z, labels, a) + 0.01 * z.clamp(-5, 5).square().mean(),
    **{f.__name__: f for f in (written_out, indexed, one_hot, from_exponentials, focal, with_accuracy, distilled)},
}
LOSSES = SCALAR_LOSSES | {
    "per_token": partial(cross_entropy, reduction="none"),
    **{f.__name__: f for f in (log_probabilities, with_entropy, preference)},
}


@dataclass(frozen=True)
class Case:
    loss: str = "mean"
    head: str = "plain"
    batch: int = 3
    length: int = 16
    width: int = 24
    classes: int = 203
    dtype: torch.dtype = torch.float32
    widens: bool = True  # the logits go to float32 first
    has_bias: bool = False
    shifts: bool = False  # each token's logits meet the next one's label
    trained: tuple = ("x", "weight", "bias", "temperature")
    scale: float = 0.37  # of the outputs' gradients
    dynamic: bool = False

    def f(self, **arguments):
        a = Arguments(**arguments, used=self.classes - 3)
        z = F.linear(a.x, a.weight, a.bias if self.has_bias else None)
        z = HEADS[self.head](widened(z) if self.widens else z, a)
        z, labels = (z[:, :-1], a.labels[:, 1:]) if self.shifts else (z, a.labels)
        results = LOSSES[self.loss](z, labels, a)
        return results if isinstance(results, tuple) else (results,)

    def arguments(self, device, seed=0):
        generator = torch.Generator().manual_seed(seed)
        normal = partial(torch.randn, generator=generator)
        tokens = self.batch, self.length
        labels = torch.randint(self.classes - 3, tokens, generator=generator)
        floats = {
            "x": normal(*tokens, self.width),
            "weight": normal(self.classes, self.width) * 1.5 / self.width**0.5,
            "bias": normal(self.classes),
            "temperature": torch.tensor(1.25),
            "by_sequence": normal(self.batch).abs() + 0.5,
            "by_class": normal(self.classes).abs() + 0.5,
            "teacher_x": normal(*tokens, 8),
            "teacher_weight": normal(self.classes, 8) / 2,
        }
        made = {name: x.to(device, self.dtype).requires_grad_(name in self.trained) for name, x in floats.items()}
        return made | {"labels": labels.masked_fill(normal(tokens) > 1, IGNORED).to(device)}

    def results(self, f, arguments):
        """The outputs, and then the gradients."""
        outputs = f(**arguments)
        if not (ends := [each for each in outputs if each.requires_grad]):
            return list(outputs)
        tangents = [(torch.arange(each.numel()) % 3 + 1).view(each.shape) * self.scale for each in ends]
        tangents = [tangent.to(self.dtype).to(each) for tangent, each in zip(tangents, ends, strict=True)]
        leaves = [x for x in arguments.values() if x.requires_grad]
        gradients = torch.autograd.grad(ends, leaves, tangents, allow_unused=True)
        return [*outputs, *(each for each in gradients if each is not None)]

    def errors(self, compiled, device="cpu", seed=0):
        """For each result, the errors of `compiled` and of eager, relative to its norm, and its size."""
        arguments = self.arguments(device, seed)
        wide = {k: x.detach().double().requires_grad_(x.requires_grad) for k, x in arguments.items() if k != "labels"}
        exact = self.results(self.f, arguments | wide)
        eager = self.results(self.f, arguments)
        if self.dynamic:
            for name in ("x", "labels", "teacher_x"):
                torch._dynamo.maybe_mark_dynamic(arguments[name], 1)
        ours = self.results(compiled, arguments)
        assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in eager]
        return [(_distance(a, e), _distance(b, e), e.numel()) for a, b, e in zip(ours, eager, exact, strict=True)]

    def check(self, compiled, device="cpu", seed=0, margin=1.1):
        """Gradients may have eager's roundings for a scale of 1. One number's error may be a few roundings."""
        floor = 1e-13 if self.dtype is torch.float64 else 1e-6
        found = self.errors(compiled, device, seed)
        unscaled = replace(self, scale=1.0, dynamic=False).errors(self.f, device, seed)
        for (ours, eager, count), (_, other, _) in zip(found, unscaled, strict=True):
            slack = floor if count > 1 else 4 * max(floor, torch.finfo(self.dtype).eps)
            assert ours <= margin * max(eager, other) + slack, (found, unscaled)


def _distance(x, exact):
    return ((x.double() - exact.double()).norm() / exact.double().norm().clamp(min=1e-300)).item()


@contextmanager
def long_rows():
    """On a GPU, no row fits a block and no logits fit the cache. So small cases get the rewrites of large ones."""

    def machine_for(device, options, stock=compiler.machine_for):
        return replace(stock(device, options), l2_bytes=0)

    with (
        patch.object(compiler, "machine_for", machine_for),
        patch("ingot.plan.rewrites.single_pass.fits_a_block", lambda *_: False),
    ):
        yield


class Watched:
    """A compiled function, the phases of its graphs that have a loop, and their plans."""

    def __init__(self, f, is_interpreted=False, **options):
        """An interpreted one runs the rewritten graphs on ATen's kernels, which is quicker."""
        resolved = Options.resolve(given=options)
        self.loops = []
        self.plans = []

        def build(traced):
            calls = (getattr(node.target, "__name__", "") for node in traced.module.graph.nodes)
            self.loops += [traced.phase for name in calls if name == LOOP_NAME]
            if is_interpreted:
                return lambda arguments: traced.module(*arguments)
            self.plans.append((program := compile_traced(traced, resolved)).plan)
            return program

        backend = partial(trace, build=build, options=resolved, report=lambda fault: fault.error)
        self._run = torch.compile(f, backend=backend, fullgraph=True)

    def __call__(self, *args, **kwargs):
        return self._run(*args, **kwargs)
