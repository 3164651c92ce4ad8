"""What the user sees of tuning: a bar on a terminal, and reasons in the log."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")

log = logging.getLogger("ingot.tuning")


def progress(items: Sequence[Item], doing: str) -> Iterable[Item]:
    if not items or sys.stderr is None or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, f"Ingot is {doing}", console=Console(stderr=True), transient=True, auto_refresh=False)


@contextmanager
def skipping(what: str) -> Iterator[None]:
    """Tuning only ever saves time, so its failures are logged. A fault in a default still raises when that is run."""
    try:
        yield
    except Exception as error:
        log.info("Skipped %s: %s: %s", what, type(error).__name__, error)
