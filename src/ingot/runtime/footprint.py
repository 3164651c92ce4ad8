"""Measures the memory that one call of a program allocates."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ingot.ir.graph import Call, Handle, operands_in
from ingot.ir.plan import Launch
from ingot.runtime.watching import Watcher

WatchedRun = Callable[[list[Any], Watcher], list[Any]]


@dataclass(frozen=True)
class Footprint:
    """In bytes. The arguments do not count, nor does a library's workspace."""

    peak: int
    results: int


def measured(run: WatchedRun, arguments: list[Any]) -> tuple[list[Any], Footprint]:
    meter = _Meter(weakref.WeakSet(_storages(arguments)))
    results = run(arguments, meter)
    made = {storage for storage in _storages(results) if storage not in meter.given}
    return results, Footprint(meter.peak, sum(storage.nbytes() for storage in made))


class _Meter:
    def __init__(self, given: "weakref.WeakSet[torch.UntypedStorage]") -> None:
        self.given = given
        self.peak = 0
        self._live = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def before(self, step: Launch | Call) -> None:
        pass

    def after(self, step: Launch | Call, values: Mapping[Handle, Any]) -> None:
        for storage in _storages(list(values.values())):
            if storage not in self.given and storage not in self._counted:
                self._counted.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self._live)

    def _freed(self, size: int) -> None:
        self._live -= size


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in operands_in(tree, torch.Tensor) if tensor.layout is torch.strided)
