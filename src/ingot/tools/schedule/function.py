"""Traces a function by itself, and afterwards checks that arguments are like those that it was traced with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.errors import Error, ScheduleError
from ingot.frontend import private
from ingot.frontend.attention.rewrite import mark_attention
from ingot.frontend.decompositions import decompositions
from ingot.frontend.decompositions.interpolation import whole_interpolation
from ingot.frontend.fx_passes.attention import Simplifier
from ingot.frontend.translate import translate
from ingot.ir.funcs import Input
from ingot.ir.graph import Constant
from ingot.options import Options

Dynamic = Mapping[tuple[int, int], int]  # an argument's position and a dim, to the largest size it will have


@dataclass(frozen=True)
class Example:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    most: dict[int, int]  # for each dynamic dim

    @staticmethod
    def of(x: Tensor, most: dict[int, int]) -> "Example":
        return Example(tuple(x.shape), x.stride(), x.dtype, x.device, most)

    def strides_for(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The dims that lie packed in the example stay packed at any size. The other strides stay as they are."""
        strides: list[Any] = list(self.strides)
        packed = 1
        stride = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], self.shape[dim])):
            if self.strides[dim] == packed:
                strides[dim] = stride
                packed = packed * self.shape[dim]
                stride = stride * shape[dim]
        return tuple(strides)

    def misfit(self, x: Any) -> str | None:
        if not isinstance(x, Tensor) or not _is_plain(x):
            return f"is {_kind(x)}, not a plain tensor"
        for name, found, expected in (("dtype", x.dtype, self.dtype), ("device", x.device, self.device)):
            if found != expected:
                return f"has {name} {found}, not {expected}"
        allowed = [range(2, self.most[d] + 1) if d in self.most else range(n, n + 1) for d, n in enumerate(self.shape)]
        if x.dim() != len(allowed) or any(n not in sizes for n, sizes in zip(x.shape, allowed, strict=True)):
            spelt = [f"2 to {self.most[dim]}" if dim in self.most else str(n) for dim, n in enumerate(self.shape)]
            return f"has shape {tuple(x.shape)}, not ({', '.join(spelt)}{',' * (len(spelt) == 1)})"
        strides = self.strides_for(x.shape)
        if any(n > 1 and a != b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
            return f"has strides {x.stride()}, not {strides}"
        return None


class Function:
    """`graph` takes the tensors among the arguments, and gives a flat list. The other arguments are constants.

    With `options`, attention takes the form that `torch.compile` would give it under those.
    """

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], dynamic: Dynamic, options: Options | None) -> None:
        if not callable(f):
            raise ScheduleError(f"A schedule is for a function or a module, not {_kind(f)}.")
        self.args = [_example(at, arg, dynamic) for at, arg in enumerate(args)]
        self.tensors = {at: arg for at, arg in enumerate(self.args) if isinstance(arg, Example)}
        for at, _ in dynamic:
            if at not in self.tensors:
                raise ScheduleError(f"`dynamic` names argument {at!r}, and the tensors are {list(self.tensors)}.")
        self._tracer = private.Tracer()
        self._accepted: set[tuple[int, ...]] = set()
        fakes = [self._fake(at, example) for at, example in self.tensors.items()]

        def flat(*tensors: Tensor) -> list[Any]:
            given = dict(zip(self.tensors, tensors, strict=True))
            results, self.unflatten = private.flatten(f(*(given.get(at, arg) for at, arg in enumerate(self.args))))
            return results

        f = private.uncompiled(f)
        try:
            with nullcontext() if options is None else Simplifier(options).intercepting(), whole_interpolation():
                module = self._tracer.trace(flat, fakes, decompositions())
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise ScheduleError(f"The function cannot be traced as one graph of these arguments ({reason})") from error
        for (at, example), fake in zip(self.tensors.items(), fakes, strict=True):
            for dim in example.most:
                if isinstance(fake.shape[dim], int) or private.expression(fake.shape[dim]).is_Integer:
                    raise ScheduleError(
                        f"Dim {dim} of argument {at} cannot be dynamic: the function needs it to be "
                        f"{example.shape[dim]}. Make the dims that it must match dynamic too."
                    )
        if options is not None:
            mark_attention(module, options)
        self.graph = translate(module, fakes, in_place=options is not None)
        handles = [node.handle for node in self.graph.nodes if isinstance(node, Input)]
        self._captured = [(h.value, Example.of(h.value, {})) for h in handles if isinstance(h, Constant)]

    def _fake(self, at: int, example: Example) -> Any:
        shape = [
            self._tracer.size(f"args[{at}].shape[{dim}]", n, example.most[dim]) if dim in example.most else n
            for dim, n in enumerate(example.shape)
        ]
        return self._tracer.tensor(shape, example.strides_for(shape), example.dtype, example.device)

    def checked(self, args: Sequence[Any]) -> list[Tensor]:
        """The tensors among `args`."""
        if len(args) != len(self.args):
            raise Error(f"The kernel takes {len(self.args)} argument{'s' * (len(self.args) != 1)}, not {len(args)}.")
        for at, (arg, traced) in enumerate(zip(args, self.args, strict=True)):
            if isinstance(traced, Example):
                misfit = traced.misfit(arg)
                if not misfit and arg.requires_grad and torch.is_grad_enabled():
                    misfit = "requires grad, and a scheduled kernel has no backward: detach it, or use torch.no_grad()"
            else:
                misfit = None if repr(arg) == repr(traced) else f"is {arg!r}, not the constant {traced!r}"
            if misfit:
                raise Error(f"Argument {at} does not fit the schedule: it {misfit}.")
        for tensor, traced in self._captured:  # `module.half()` changes a parameter under the kernel
            if misfit := traced.misfit(tensor):
                raise Error(f"A tensor that the function captured no longer fits the schedule: it {misfit}.")
        sizes = tuple(args[at].shape[dim] for at, example in self.tensors.items() for dim in sorted(example.most))
        if sizes not in self._accepted:
            if broken := self._tracer.broken_assumption(sizes):
                shapes = ", ".join(str(tuple(args[at].shape)) for at in self.tensors)
                raise Error(f"The shapes {shapes} do not fit the schedule: its function needs {broken}.")
            self._accepted.add(sizes)
        return [args[at] for at in self.tensors]


def _example(at: int, arg: Any, dynamic: Dynamic) -> Any:
    if isinstance(arg, bool | int | float | str | torch.dtype | None):
        return arg
    if not isinstance(arg, Tensor) or not _is_plain(arg):
        raise ScheduleError(f"Argument {at} is {_kind(arg)}. Pass plain tensors and numbers, each by itself.")
    if not arg.numel():
        raise ScheduleError(f"Argument {at} is empty, so there is nothing to schedule. Give an example with elements.")
    most: dict[int, int] = {}
    for (position, dim), largest in dynamic.items():
        if position == at:
            is_dim = dim in range(-arg.dim(), arg.dim())
            if not (is_dim and type(largest) is int and 2 <= arg.shape[dim] <= largest):
                raise ScheduleError(
                    f"Dim {dim!r} of argument {at}, of shape {tuple(arg.shape)}, cannot be dynamic up to {largest!r}. "
                    "Give an example whose size there is between 2 and that int."
                )
            if largest > 2:  # from 2 to 2 is a fixed size
                most[dim % arg.dim()] = largest
    return Example.of(arg, most)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and private.is_plain(x)


def _kind(x: Any) -> str:
    return "a sparse, nested, negated or subclassed tensor" if isinstance(x, Tensor) else f"a {type(x).__name__}"
