"""The threads that build kernels while Python goes on."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

MOST_THREADS = 16  # the kernels are not printed fast enough to keep more of them busy

_unfinished: set[Future[Any]] = set()


def in_background(work: Callable[[], T]) -> Future[T]:
    try:
        future = _pool().submit(work)
    except RuntimeError:  # pools close when the main thread ends, though others may go on calling
        future = Future()
        future.set_result(work())
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(MOST_THREADS, usable_cores()), thread_name_prefix="ingot")


# Threads do not survive a fork, so a child would wait for ever on a build under way, or on a lock that it held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: wait(list(_unfinished)), after_in_child=_pool.cache_clear)
