"""Compiles a graph only as far as it takes to show a crash. Most need no machine code, no data and no launch."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from ingot.compiler import compile_fusion, compile_plan, plan_graph
from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner
from ingot.frontend.backend import compile_traced
from ingot.frontend.trace import Traced
from ingot.ir.fusion import Fusion
from ingot.options import Options
from ingot.runtime.compiled import Compiled
from ingot.targets.target import Target
from ingot.tools.scripts import Tool


@dataclass(frozen=True)
class Depth:
    """How far a trial goes."""

    tool: Tool
    tensors: Callable[[], AbstractContextManager[Any]]


def depths() -> list[Depth]:
    """From the cheapest to the whole of a call."""
    lowered: set[tuple[Target, str]] = set()
    return [
        Depth(partial(_without_building, _skip), private.fake_tensors),
        Depth(partial(_without_building, partial(_lower_once, lowered)), private.fake_tensors),
        Depth(_build, private.fake_tensors),
        Depth(_build, nullcontext),
        Depth(compile_traced, nullcontext),
    ]


def _without_building(
    compile: Callable[[Options, Target, Fusion], "Future[Compiled]"], traced: Traced, options: Options
) -> Runner:
    compile_plan(traced.graph, plan_graph(traced.graph, options), options, partial(compile, options))
    return _in_eager(traced)


def _build(traced: Traced, options: Options) -> Runner:
    compile_traced(traced, options).describe()  # which waits for every kernel
    return _in_eager(traced)


def _in_eager(traced: Traced) -> Runner:
    """Running a forward leads on to its backward."""
    return lambda arguments: traced.module(*arguments)


def _skip(options: Options, target: Target, fusion: Fusion) -> "Future[Compiled]":
    return Future()


def _lower_once(
    lowered: set[tuple[Target, str]], options: Options, target: Target, fusion: Fusion
) -> "Future[Compiled]":
    """Trials share most of their fusions, and one that has been `lowered` will not crash the next time."""
    if (target, fusion.text) not in lowered:
        compile_fusion(replace(options, cache=False), cast(Target, _PrintOnlyTarget(target)), fusion)
        lowered.add((target, fusion.text))
    return Future()


class _PrintOnlyTarget:
    """A target that prints its kernels, and builds none."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def build(self, source: str) -> bytes:
        return b""
