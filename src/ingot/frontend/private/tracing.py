"""Tracing to ATen ops without Dynamo."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ingot.frontend.private.tensors import without_autocast

stock_attention = torch._C._nn.scaled_dot_product_attention  # whatever has replaced it in `torch.nn.functional`


class _Traced(Exception):
    """Stops AOTAutograd once it has handed over its graph."""


class Tracer:
    """Gives the ATen graph that inference under `torch.compile` would, for tensors that it makes up."""

    def __init__(self) -> None:
        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True, static_shapes=True)
        self._names: dict[Any, str] = {}

    def size(self, name: str, example: int, most: int) -> Any:
        symbol = self._sizes.create_symbol(example, ConstantSource(f"size{len(self._names)}"), DimDynamic.DYNAMIC)
        self._names[symbol] = name
        size = self._sizes.create_symintnode(symbol, hint=example)
        torch._check(size <= most)
        return size

    def tensor(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        with self._mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def trace(
        self, f: Callable[..., Any], tensors: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
    ) -> torch.fx.GraphModule:
        modules = []

        def keep(gm: torch.fx.GraphModule, example_inputs: Any) -> None:
            modules.append(gm)
            raise _Traced

        with suppress(_Traced), torch.no_grad(), torch.fx.traceback.preserve_node_meta():
            aot_function(f, keep, decompositions=dict(decompositions), keep_inference_input_mutations=True)(*tensors)
        return modules[0]

    def broken_assumption(self, sizes: Sequence[int]) -> str | None:
        """Something that tracing took for granted, if it fails for these values of what `size` gave out."""
        values = dict(zip(self._names, sizes, strict=True))
        for guard in self._sizes.guards:
            if not guard.expr.subs(values):
                names = {str(symbol): name for symbol, name in self._names.items()}
                return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard.expr))  # noqa: B023
        return None


def trace_aten(
    f: Callable[..., Any], traced: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> torch.fx.GraphModule:
    """The functional graph of `f`, for arguments from a graph that is being compiled."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = next(each.fake_mode for each in traced if hasattr(each, "fake_mode"))
    with _disable_current_modes(), mode, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        module = make_fx(dispatch_functionalize(f, FunctionalTensorMode()), decompositions)(*traced)
    module.graph.eliminate_dead_code()
    return module


def fake_result(example: Any, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What tracing would find for a call, in the fake mode of `example`."""
    from torch._dispatch.python import enable_python_dispatcher

    with _disable_current_modes(), example.fake_mode, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        return op(*args, **kwargs)


def traced_node(tensor: torch.Tensor) -> torch.fx.Node | None:
    """While AOTAutograd records a graph, the node that holds what a plain tensor now holds."""
    if (mode := get_proxy_mode()) is None or not isinstance(tensor, FunctionalTensor):
        return None
    inner: Any = from_fun(tensor)
    slot = get_proxy_slot(inner, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def traced_constant(node: torch.fx.Node) -> torch.Tensor | None:
    """While a graph is being recorded, the tensor that the program spells out at a `get_attr` node."""
    mode: Any = get_proxy_mode()
    found = getattr(mode.tracer.root, str(node.target), None) if mode and node.op == "get_attr" else None
    is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    return found if type(found) is torch.Tensor and is_literal else None


def untraced_result(f: Callable[..., torch.Tensor], given: Mapping[str, Any]) -> torch.Tensor:
    """A fake tensor like `f(**given)`, which leaves no trace in the graph that is being recorded."""
    fakes: dict[str, Any] = {name: from_fun(each) for name, each in given.items() if isinstance(each, torch.Tensor)}
    with _disable_current_modes(), next(iter(fakes.values())).fake_mode:
        for name, fake in fakes.items():
            fakes[name] = fake.detach().requires_grad_(given[name].requires_grad)
        return f(**{**given, **fakes})
