"""A plan made runnable."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from ingot.index import Expr
from ingot.ir.combiners import TapSum
from ingot.ir.contractions import contractions
from ingot.ir.funcs import Origin, Reduce
from ingot.ir.fusion import Fusion
from ingot.ir.graph import Call, Handle, operands_in
from ingot.ir.memory import Memory
from ingot.ir.plan import Batch, Launch, Plan, Tensor, owner
from ingot.machines import Gpu
from ingot.runtime import host, warming
from ingot.runtime.compiled import Compiled
from ingot.runtime.multi_tensor import BatchVariants
from ingot.runtime.reach import Span
from ingot.runtime.recorder import current_recorder
from ingot.runtime.replay import Replayer, device_to_replay
from ingot.runtime.script import write_script, write_watched_script
from ingot.runtime.variants import Variants
from ingot.runtime.watching import ProfilerRanges, Watcher
from ingot.targets.target import Target

TILE_REPEATS = 16


@dataclass(frozen=True)
class KernelInfo:
    name: str
    source: str
    schedule: str
    ops: tuple[str, ...]
    origins: tuple[Origin, ...]
    saved_in: str


@dataclass(frozen=True)
class BufferInfo:
    """A size that is symbolic is given as text."""

    name: str
    shape: tuple[int | str, ...]
    strides: tuple[int | str, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Description:
    kernels: list[KernelInfo]  # one for each launch, in order
    library_calls: list[str]
    buffers: list[BufferInfo]  # the intermediates


class Program:
    """Call it with a list of arguments, which it clears so that each can be freed at its last use."""

    def __init__(
        self, plan: Plan, target_of: Callable[[str], Target], compile: Callable[[Target, Fusion], "Future[Compiled]"]
    ) -> None:
        self.plan = plan
        self._target_of = target_of
        self.variants: dict[Launch, Variants] = {}
        self.spans: list[Span] = []
        distinct: dict[object, Variants] = {}
        for launch in (step for step in plan.steps if isinstance(step, Launch)):
            fusion = launch.fusion
            target = target_of(launch.device)
            foreign = [b for b, held, _ in launch.bound if b.memory is Memory.GLOBAL and not isinstance(held, Tensor)]
            checked = frozenset(foreign if isinstance(target.machine, Gpu) else ())  # only a GPU needs alignment
            key = fusion.text, checked, launch.device, launch.lengths if isinstance(launch, Batch) else ()
            if key not in distinct:
                distinct[key] = (
                    BatchVariants(launch, checked, target, partial(compile, target))
                    if isinstance(launch, Batch)
                    else Variants(fusion, checked, target, launch.device, partial(compile, target))
                )
            self.variants[launch] = distinct[key]
        # Those that take longest to build go first, and are built while Python prints the others.
        for variants in sorted(distinct.values(), key=lambda each: -_effort(each.fusion)):
            variants.start(variants.expected(plan.hints))
        self.run = write_script(plan, self.variants)
        self._on_cpu = any(launch.device == "cpu" for launch in self.variants)

    def use_cuda_graphs(self) -> None:
        """Has calls replay a CUDA graph from now on, if the plan allows it."""
        if (device := device_to_replay(self.plan)) is not None:
            gpu = self._target_of(device).machine
            assert isinstance(gpu, Gpu)
            self.run = Replayer(self.run, self.run_watched, self.plan, device, gpu.rates, current_recorder(device))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if warming.observers:
            warming.observe(self, arguments)
        if self._on_cpu and host.is_profiling():
            return self.run_watched(arguments, ProfilerRanges())
        return self.run(arguments)

    @cached_property
    def run_watched(self) -> Callable[[list[Any], Watcher], list[Any]]:
        """Runs step by step, and never as a CUDA graph."""
        return write_watched_script(self.plan, self.variants)

    def compiled(self, launch: Launch) -> Compiled:
        """The variant for the call that was traced."""
        variants = self.variants[launch]
        return variants.start(variants.expected(self.plan.hints)).result()

    def describe(self) -> Description:
        kernels = []
        for launch in self.variants:
            compiled = self.compiled(launch)
            ops = tuple(origin.op for origin in launch.origins)
            for kernel, source in zip(compiled.kernels, compiled.sources, strict=True):
                kernels.append(
                    KernelInfo(kernel.name, source, compiled.schedule, ops, launch.origins, compiled.saved_in)
                )
        calls = [step for step in self.plan.steps if isinstance(step, Call) and step.is_library]
        returned = set(map(owner, operands_in(self.plan.outputs, Handle)))
        buffers = [
            BufferInfo(step.name, _plain(step.shape), _plain(step.strides), host.torch_dtype(step.dtype))
            for step in self.plan.steps
            if isinstance(step, Tensor) and step not in returned
        ]
        names = [call.origin.op if call.origin else str(call.target) for call in calls]
        return Description(kernels, names, buffers)


def _effort(fusion: Fusion) -> int:
    """Roughly, since tiles and patches repeat each value many times."""
    has_taps = any(isinstance(func, Reduce) and isinstance(func.combiner, TapSum) for func in fusion.funcs)
    is_tiled = has_taps or bool(contractions(fusion.funcs))
    return len(fusion.values) * (TILE_REPEATS if is_tiled else 1)


def _plain(sizes: tuple[Expr, ...]) -> tuple[int | str, ...]:
    return tuple(str(size) if size.constant is None else size.constant for size in sizes)
