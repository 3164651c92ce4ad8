"""Hash-consing: equal immutable nodes are one object, so comparing and hashing them is free."""

from dataclasses import dataclass
from functools import lru_cache
from threading import RLock
from typing import Any, TypeVar, dataclass_transform
from weakref import ref

T = TypeVar("T")
Key = tuple[Any, ...]

# For a pure function of nodes. A model's layers ask the same few thousand questions again and again.
remembered = lru_cache(maxsize=1 << 14)


class _Reference(ref[Any]):
    __slots__ = ("key",)
    key: Key


_nodes: dict[Key, _Reference] = {}  # as a WeakValueDictionary would, in half the time
_lock = RLock()


def _forget(reference: _Reference, nodes: dict[Key, _Reference] = _nodes, lock: Any = _lock) -> None:
    """The defaults outlive this module's globals when Python exits."""
    with lock:
        if nodes.get(reference.key) is reference:
            del nodes[reference.key]


class _Interning(type):
    def __call__(*key: Any) -> Any:
        if (known := _nodes.get(key)) is not None and (node := known()) is not None:
            return node
        fresh = type.__call__(*key)
        reference = _Reference(fresh, _forget)
        fresh.__dict__["key"] = reference.key = key
        with _lock:
            if (known := _nodes.get(key)) is not None and (node := known()) is not None:
                return node
            _nodes[key] = reference
        return fresh


class Interned(metaclass=_Interning):
    """The base of interned nodes. Every field is passed by position, so that a node has one key."""

    key: Key  # its class, and then its fields

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.key[1:]


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[T]) -> type[T]:
    """Declares an immutable record that compares by identity."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)
