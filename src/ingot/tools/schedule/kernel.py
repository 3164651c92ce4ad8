"""What `Schedule.compile` returns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ingot.errors import Error
from ingot.ir.printer import kernel_text
from ingot.machines import Gpu, Machine
from ingot.runtime.compiled import Compiled
from ingot.runtime.program import Program
from ingot.tools.schedule.function import Function

ROUNDS = 9
ROUND_SECONDS = 0.01  # far above either clock's resolution
MOST_CALLS = 200  # in a round, which bounds the size of its CUDA graph


class ScheduledKernel:
    """Call it as the function was called. `source` is its CUDA C++ or LLVM IR, and `loops` the same for people."""

    def __init__(self, function: Function, program: Program, compiled: Compiled, machine: Machine, device: str) -> None:
        self._function = function
        self._program = program
        self._machine = machine
        self._device = torch.device(device)
        self.source = "\n".join(compiled.sources)
        self.loops = "\n".join(map(kernel_text, compiled.kernels))

    def __call__(self, *args: Any) -> Any:
        return self._function.unflatten(self._program(self._function.checked(args)))

    def time(self, *args: Any) -> float:
        """The median seconds of a call, with caches warm. On a GPU, a CUDA graph leaves out the host's share."""
        if isinstance(self._machine, Gpu) and self._device.type == "cpu":
            raise Error(f"The simulator's time says nothing about {self._machine.name}. Time it on CUDA tensors.")
        tensors = self._function.checked(args)
        for at in self._program.plan.mutated:
            tensors[at] = tensors[at].new_empty_strided(tensors[at].shape, tensors[at].stride()).copy_(tensors[at])

        def run(calls: int) -> None:
            for _ in range(calls):
                self._program(list(tensors))

        if self._device.type == "cpu":
            return _median_seconds(lambda calls: _cpu_clock(run, calls))
        with torch.cuda.device(self._device):
            return _median_seconds(lambda calls: _gpu_clock(run, calls))


Clock = Callable[[], float]  # runs a round of calls, and returns its seconds


def _median_seconds(clock_for: Callable[[int], Clock]) -> float:
    calls = max(1, min(MOST_CALLS, int(ROUND_SECONDS / max(clock_for(1)(), 1e-7))))
    clock = clock_for(calls)
    return statistics.median(clock() for _ in range(ROUNDS)) / calls


def _cpu_clock(run: Callable[[int], None], calls: int) -> Clock:
    def clock() -> float:
        start = time.perf_counter()
        run(calls)
        return time.perf_counter() - start

    run(1)
    return clock


def _gpu_clock(run: Callable[[int], None], calls: int) -> Clock:
    run(1)
    graph = torch.cuda.CUDAGraph()
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    with torch.cuda.graph(graph):
        run(calls)

    def clock() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return clock
