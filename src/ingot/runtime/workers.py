"""Processes that call functions for this one, where threads would only take turns at the GIL.

`multiprocessing` would import the user's script again in each, or fork a process that holds a CUDA context.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# It ends when its input does, and so with this process at the latest.
_SERVE = """
import gc, importlib, pickle, sys
gc.disable()
importlib.import_module(sys.argv[1])
while True:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        answer = pickle.dumps(function(*arguments))
    except Exception:
        answer = pickle.dumps(None)
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
"""


def _can_start_python() -> bool:
    """Where Python is frozen or embedded, `sys.executable` may be an application, which would never answer."""
    return Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


class Workers:
    """They only ever save time. Whatever goes wrong, the answer is None, and the caller does the work itself."""

    def __init__(self, count: int, module: str) -> None:
        """Each imports `module` at once, while the caller goes on."""
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._count = 0
        self._calls: list[Future[Any]] = []
        paths = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        with suppress(OSError):
            while self._count < count and _can_start_python():
                worker = subprocess.Popen(
                    [sys.executable, "-S", "-c", _SERVE, module],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"},
                )
                self._idle.put(worker)
                self._count += 1
        self._callers = ThreadPoolExecutor(max(1, self._count), thread_name_prefix="ingot")

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T | None] | None:
        """None if no worker can take it."""
        with suppress(RuntimeError):  # the arguments nest too deeply, or the main thread has ended
            if self._count:
                self._calls.append(call := self._callers.submit(self._call, pickle.dumps((function, arguments))))
                return call
        return None

    def close(self) -> None:
        """They finish what they were given. This does not wait for that."""
        count, self._count = self._count, 0
        for _ in range(count):
            try:
                self._callers.submit(self._retire)
            except RuntimeError:
                self._retire()
        self._callers.shutdown(wait=False)

    def _call(self, request: bytes) -> Any:
        worker = self._idle.get()
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(request)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except Exception:
            worker.kill()  # or the rest of this answer would pass for the next
            worker.stdout.close()
            return None
        finally:
            self._idle.put(worker)

    def _retire(self) -> None:
        wait(self._calls)  # one may have begun, and not yet have taken its worker
        with suppress(OSError), self._idle.get() as worker:
            worker.kill()
