"""Captures CUDA graphs, through PyTorch so that its allocator and its random generator take part."""

from collections.abc import Callable
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import torch

from ingot.collection import collection_paused
from ingot.runtime import host

_recorders: "WeakValueDictionary[tuple[int, int], CudaRecorder]" = WeakValueDictionary()


def current_recorder(device: str) -> Callable[[], "CudaRecorder | None"]:
    index, stream_of = torch.device(device).index or 0, host.current_stream()

    def current() -> CudaRecorder | None:
        if torch.cuda.current_device() != index or torch.cuda.is_current_stream_capturing():
            return None
        key = index, stream_of(index)
        return _recorders.get(key) or _recorders.setdefault(key, CudaRecorder())

    return current


class CudaRecorder:
    """The graphs of one stream. They run one after another, so they can share their memory."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._aside = torch.cuda.Stream()  # the default stream cannot be captured
        self._first: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def record(self, work: Callable[[], list[Any]]) -> tuple[Callable[[], None], list[Any]]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(self._aside), collection_paused():  # destroying another graph would spoil the capture
            with torch.inference_mode(False):  # it makes the generator's state, which every later replay updates
                graph.capture_begin(pool=self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        self._aside.synchronize()
        self._first = self._first or graph
        return graph.replay, results
