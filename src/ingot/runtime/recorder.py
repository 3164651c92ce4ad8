"""Captures CUDA graphs, through PyTorch so that its allocator and its random generator take part."""

import warnings
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any
from weakref import WeakSet

import torch

from ingot.gc import collection_paused
from ingot.runtime import host
from ingot.targets.cuda import driver

LARGE = 64 << 20  # bytes. A graph that needs so many frees the allocator's idle blocks, to keep the peak down

_capturing = Lock()  # PyTorch's generator knows of one capture at a time


def current_recorder(device: str) -> Callable[[], "CudaRecorder | None"]:
    index = torch.device(device).index or 0
    stream_of = host.current_stream()

    def current() -> CudaRecorder | None:
        if torch.cuda.current_device() != index or torch.cuda.is_current_stream_capturing():
            return None
        key = index, stream_of(index)
        return _recorders.get(key) or _recorders.setdefault(key, CudaRecorder(*key))

    return current


_recorders: dict[tuple[int, int], "CudaRecorder"] = {}


@cache
def _stream_beside(device: int, stream: int) -> torch.cuda.ExternalStream:
    """The default stream cannot be captured. Each has its own stand-in, since cuBLAS keeps a workspace for each."""
    return torch.cuda.ExternalStream(driver.new_stream(device), device)


class CudaRecorder:
    """The graphs of one stream. They run one after another, so they can share their memory."""

    def __init__(self, device: int, stream: int) -> None:
        self.lock = Lock()
        self._device = device
        self._stream = stream
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # their pool lives for as long as one of them does

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._device)

    def record(self, work: Callable[[], list[Any]], needs: int) -> tuple[Callable[[], None], list[Any]]:
        with _capturing, collection_paused():  # destroying another graph would spoil the capture
            torch.cuda.current_stream().synchronize()
            if needs > min(LARGE, torch.cuda.mem_get_info(self._device)[0] // 2):
                torch.cuda.empty_cache()  # a capture can neither use those blocks nor free them
            sharer = next(iter(self._graphs), None)
            with torch.cuda.stream(aside := _stream_beside(self._device, self._stream)):
                graph, results = self._captured(work, sharer.pool() if sharer else torch.cuda.graph_pool_handle())
            aside.synchronize()
            self._graphs.add(graph)
        return graph.replay, results

    def _captured(self, work: Callable[[], list[Any]], pool: Any) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        graph = _begun(pool)
        try:
            results = work()
        finally:
            self._end(graph)
        return graph, results

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """PyTorch cannot end a spoilt capture: its allocators and its generator would stay in it for good."""
        if not driver.restart_spoilt_capture(self._device, torch.cuda.current_stream().cuda_stream):
            graph.capture_end()
            return
        with warnings.catch_warnings(action="ignore"):  # that the graph is empty
            graph.capture_end()
        raise RuntimeError("It made a call that CUDA forbids during a capture.")


def _begun(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(False):  # it makes the generator's state, which every later replay updates
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    return graph
