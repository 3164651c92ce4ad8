"""Runs a user's script unchanged, with a tool between `torch.compile` and Ingot."""

import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ingot.errors import Error
from ingot.frontend.analysis.nodes import Runner
from ingot.frontend.diagnostics.faults import FaultHandler, reported
from ingot.frontend.runtime_checks import guard_forward
from ingot.frontend.trace import Traced, trace
from ingot.options import Options

Tool = Callable[[Traced, Options], Runner]


def run_script(
    script: Path, arguments: Sequence[str], tool: Tool, target: str | None, report: FaultHandler = reported
) -> None:
    """The script's errors pass through."""
    with (
        intercepted(tool, target, report) as compiled,
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise
    if not compiled:
        raise Error(f'{script} compiled nothing. Call your model through torch.compile(model, backend="ingot").')


@contextmanager
def intercepted(tool: Tool, target: str | None = None, report: FaultHandler = reported) -> Iterator[list[Options]]:
    """Gives `tool` what is compiled with Ingot or with PyTorch's default backend. Lists the options of each graph."""
    forced = {} if target is None else {"target": target}
    compiled = []
    Options.resolve(given=forced)  # a bad target is reported before the script runs

    def backend(gm: Any, inputs: Any, mode: str | None = None, options: Mapping[str, Any] | None = None) -> Any:
        compiled.append(resolved := Options.resolve(mode, {**(options or {}), **forced}))
        run = trace(gm, inputs, lambda traced: tool(traced, resolved), options=resolved, report=report)
        return guard_forward(gm, inputs, run)

    def compile(*model: Any, **settings: Any) -> Any:
        asked = settings.get("backend") or "inductor"
        if asked == "inductor":
            settings["options"] = None  # they are Inductor's
        return original(*model, **settings | ({"backend": backend} if asked in ("ingot", "inductor") else {}))

    original: Any = torch.compile
    with patch.object(torch, "compile", compile):
        yield compiled
