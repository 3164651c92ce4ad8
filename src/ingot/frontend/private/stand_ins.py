"""Has CPU tensors without memory stand in for meta and fake CUDA ones.

Without a card, PyTorch can neither index a fake CUDA tensor nor take its gradient.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor

_CPU = torch.device("cpu")


@contextmanager
def fakes_on_the_cpu(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Inside, the mode of the fakes among `tensors` is on, and all its tensors, weights too, are on the CPU."""
    mode = next((each.fake_mode for each in tensors if isinstance(each, FakeTensor)), None)
    alive = gc.get_objects() if mode else []
    moved = [(x, x.fake_device) for x in alive if type(x) is FakeTensor and getattr(x, "fake_mode", None) is mode]
    del alive
    try:
        for tensor, _ in moved:
            tensor.fake_device = _CPU
        with mode or nullcontext():
            yield
    finally:
        for tensor, device in moved:
            tensor.fake_device = device


@contextmanager
def meta_on_the_cpu(gm: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Inside, Dynamo's graph has the CPU wherever it had the meta device. Gives the inputs to trace it with."""

    def moved(argument: Any) -> Any:
        return _CPU if isinstance(argument, torch.device | str) and str(argument) == "meta" else argument

    def fake(node: fx.Node, given: Any) -> Any:
        if not (isinstance(given, torch.Tensor) and given.is_meta):
            return given
        like = node.meta["example_value"]
        like = like if like.dim() == given.dim() and any(isinstance(n, torch.SymInt) for n in like.shape) else given
        with TracingContext.get().fake_mode or nullcontext():
            twin = torch.empty_strided(like.shape, like.stride(), dtype=given.dtype, device=_CPU)
            twin.requires_grad_(given.requires_grad)
            return twin if given.is_leaf else twin.clone()  # only a result may be updated in place

    modules = [module for module in gm.modules() if isinstance(module, fx.GraphModule)]
    before = {node: (node.target, node.args, node.kwargs) for module in modules for node in module.graph.nodes}
    after = {
        node: (_histc if target is torch.histc else target, *fx.node.map_aggregate(arguments, moved))
        for node, (target, *arguments) in before.items()
    }

    def adopt(arguments: dict[fx.Node, Any]) -> None:
        for node, (target, args, kwargs) in arguments.items():
            node.target, node.args, node.kwargs = target, args, kwargs
        for module in modules:
            module.recompile()

    adopt(after)
    try:
        yield list(map(fake, gm.graph.find_nodes(op="placeholder"), inputs))
    finally:
        adopt(before)


def _histc(input: torch.Tensor, *rest: Any, **named: Any) -> torch.Tensor:
    """Only a GPU's takes integers, and a mixture of experts counts its tokens so."""
    return torch.histc(input if input.is_floating_point() else input.float(), *rest, **named).to(input.dtype)


def needed_values(error: Exception) -> bool:
    """Whether it comes from reading a tensor that has no memory."""
    text = str(error).lower()
    is_fake = isinstance(error, DataDependentOutputException | DynamicOutputShapeException)
    is_meta = isinstance(error, RuntimeError) and ("meta tensor" in text or "data-independent" in text)
    return is_fake or is_meta or type(error).__name__ == "GuardOnDataDependentSymNode"


def compiling_backward_at_once() -> Any:
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
