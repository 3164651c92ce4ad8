"""Stands in for one of PyTorch's private functions for a while."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def replaced(owner: Any, name: str, ours: Callable[..., Any]) -> AbstractContextManager[Any]:
    """For this thread only: another may be compiling a backward for Inductor."""
    thread = threading.get_ident()
    theirs = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    return mock.patch.object(owner, name, either)
