"""Plans in the disk cache, so that a warm start does not plan again.

The key is the graph itself, pickled. What only PyTorch understands, such as an op or a constant tensor, is opaque to
the planner too. It stands in both pickles by its number, and a loaded plan gets the objects of the graph at hand.
"""

import io
import pickle
from collections.abc import Callable
from hashlib import sha256
from numbers import Number
from typing import Any

from ingot.ir.graph import BackwardInfo, Graph
from ingot.ir.plan import Plan
from ingot.runtime.cache import DiskCache, source_fingerprint

LEAST_NODES = 100  # the compiler plans a smaller graph as quickly as it looks one up
_PLAIN = {type(None), str, bytes, tuple, list, dict, slice, frozenset, set}


def cached_plan(graph: Graph, settings: str, disk: DiskCache, make: Callable[[], Plan]) -> Plan:
    """`settings` spells all else that `make` depends on."""
    if disk.folder is None or len(graph.nodes) < LEAST_NODES:
        return make()
    opaque: dict[int, tuple[int, Any]] = {}
    if (pickled := _pickled(graph, opaque)) is None:
        return make()
    key = "\n".join(("plan", source_fingerprint(), settings, sha256(pickled).hexdigest()))
    objects = [each for _, each in opaque.values()]
    if (entry := disk.get(key)) is not None:
        return _PlanUnpickler(entry, objects).load()  # type: ignore[no-any-return]
    plan = make()
    if (entry := _pickled(plan, opaque)) is not None and len(opaque) == len(objects):
        disk.put(key, entry)
    return plan


def _pickled(tree: Graph | Plan, opaque: dict[int, tuple[int, Any]]) -> bytes | None:
    try:
        _PlanPickler(file := io.BytesIO(), opaque).dump(tree)
    except RecursionError:  # pickle recurses along a body, which may be a long chain
        return None
    return file.getvalue()


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("ingot.")


class _PlanPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, opaque: dict[int, tuple[int, Any]]) -> None:
        super().__init__(file)
        self.opaque = opaque

    def persistent_id(self, thing: Any) -> tuple[int, str] | None:
        kind = type(thing)
        if kind in _PLAIN or _is_ours(kind) or isinstance(thing, type | Number):
            return None
        number, _ = self.opaque.setdefault(id(thing), (len(self.opaque), thing))
        return number, _description(thing)

    def reducer_override(self, thing: Any) -> Any:
        return (tuple, ([thing.positions, thing.text()],)) if isinstance(thing, BackwardInfo) else NotImplemented


def _description(thing: Any) -> str:
    """All that the planner could learn of it."""
    return f"{type(thing).__name__} {getattr(thing, '__name__', '')}"


class _PlanUnpickler(pickle.Unpickler):
    def __init__(self, entry: bytes, objects: list[Any]) -> None:
        super().__init__(io.BytesIO(entry))
        self.objects = objects

    def persistent_load(self, name: tuple[int, str]) -> Any:
        return self.objects[name[0]]
