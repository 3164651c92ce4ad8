"""Dynamo: compiling beside the user's own compilations, and the streams that it records."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, cast

import torch
import torch._dynamo
import torch._functorch.config

from ingot.frontend.private.autograd import Compiler


@contextmanager
def compiling_aside(backend: Compiler) -> Iterator[Callable[[Callable[..., Any]], Callable[..., Any]]]:
    """A `torch.compile` that compiles each backward at once, and leaves Dynamo's memory of user code as it was."""
    from torch._dynamo import convert_frame, eval_frame, pgo

    def frames() -> list[Any]:
        return [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]

    compiled = {id(code) for code in frames() if eval_frame._debug_get_cache_entry_list(code)}
    # From torch 2.13 on, a compilation can count its recompiles apart from the user's.
    isolation: dict[str, Any] = {"isolate_recompiles": True}
    if not isolation.keys() <= inspect.signature(torch.compile).parameters.keys():
        isolation = {}
    shapes_seen = pgo._CODE_STATE
    pgo._CODE_STATE = None  # or another shape here would make the user's dynamic
    limits = {"recompile_limit": 1 << 16, "accumulated_recompile_limit": 1 << 16, "suppress_errors": False}
    try:
        with torch._dynamo.config.patch(limits), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            yield lambda function: torch.compile(function, backend=backend, **isolation)
    finally:
        pgo._CODE_STATE = shapes_seen
        for code in frames():
            if id(code) not in compiled:
                torch._C._dynamo.eval_frame.reset_code(code)


def uncompiled(function: Any) -> Any:
    """What was given to `torch.compile`, if `function` came from there."""
    if isinstance(function, torch._dynamo.OptimizedModule):
        return function._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(function)


def ends_in_a_break(gm: torch.fx.GraphModule) -> bool:
    """Whether more of the function is still to be compiled."""
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def guard_cudnn_precision() -> None:
    """Has Dynamo compile again when that setting changes, as it does by itself for the matmuls'."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, ImportSource

    if torch._guards.TracingContext.try_get() is not None:
        for path in ("backends.cudnn.enabled", "backends.cudnn.conv.fp32_precision"):
            source = reduce(AttrSource, path.split("."), cast(Any, ImportSource("torch")))
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def stream_number(node: torch.fx.Node) -> int | None:
    """Set on an op that the user put under a stream."""
    return node.meta.get("custom", {}).get("stream")  # type: ignore[no-any-return]


def numbered_stream(number: int) -> torch.Stream:
    """Dynamo registers the streams before each call."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(number)  # type: ignore[no-any-return]
