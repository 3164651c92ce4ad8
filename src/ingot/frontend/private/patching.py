"""Stands in for one of PyTorch's private functions for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock


def replaced(owner: Any, name: str, ours: Callable[..., Any]) -> AbstractContextManager[Any]:
    """For this thread only: another may be compiling a backward for Inductor."""
    thread = threading.get_ident()
    theirs = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    return mock.patch.object(owner, name, either)


@contextmanager
def traced_as(op: Any, ours: Callable[..., Any]) -> Iterator[None]:
    """Comes before the decomposition that PyTorch applies to `op` ahead of autograd. It may return NotImplemented."""
    thread = threading.get_ident()

    def either(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = ours(*args) if threading.get_ident() == thread and not kwargs else NotImplemented
        return theirs(*args, **kwargs) if result is NotImplemented else result

    keys = [key for key in op.py_kernels if key.name in ("Autograd", "CompositeImplicitAutograd")]
    try:
        with mock.patch.dict(op.py_kernels, {key: partial(either, op.py_kernels[key]) for key in keys}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()
