"""Hash-consing: equal immutable nodes are one object, so comparing and hashing them is free."""

from dataclasses import dataclass, fields
from functools import lru_cache
from threading import RLock
from typing import Any, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

T = TypeVar("T")

_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = RLock()

# For a pure function of nodes. A model's layers ask the same few thousand questions again and again.
remembered = lru_cache(maxsize=1 << 14)


class _Interning(type):
    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        node = _nodes.get(key)
        if node is None:
            fresh = super().__call__(*arguments)
            with _lock:
                node = _nodes.setdefault(key, fresh)
        return node


class Interned(metaclass=_Interning):
    """The base of interned nodes. Every field is passed by position, so that a node has one key."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[T]) -> type[T]:
    """Declares an immutable record that compares by identity."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)
