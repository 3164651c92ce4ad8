"""What `ingot.explain` returns, as data, as text and as a page."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
pre { background: #8881; padding: 0.75rem; overflow-x: auto; }
summary { cursor: pointer; }
"""


@dataclass(frozen=True)
class Section:
    """One compiled graph. Training has a forward and a backward one, and each graph break adds more."""

    phase: str
    kernels: Sequence[Any]
    library_calls: Sequence[str]
    buffers: Sequence[Any]
    refusals: Sequence[str]

    def listings(self) -> Iterator[tuple[str, Sequence[str]]]:
        """All but the kernels: each heading that has any lines, and its lines."""
        buffers = [f"{b.name}: {b.dtype} {_tuple(b.shape)}, strides {_tuple(b.strides)}" for b in self.buffers]
        listed = {"Library calls": _tally(self.library_calls), "Buffers": buffers, "Not fused": self.refusals}
        return ((heading, lines) for heading, lines in listed.items() if lines)


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    target: str
    sections: list[Section]

    @property
    def kernels(self) -> list[Any]:
        """Each has a `name`, its `source`, its `schedule` and the `ops` that it computes."""
        return [kernel for section in self.sections for kernel in section.kernels]

    @property
    def library_calls(self) -> list[str]:
        """The names of the ATen ops that are called as they stand, once for each call."""
        return [call for section in self.sections for call in section.library_calls]

    @property
    def buffers(self) -> list[Any]:
        """The intermediates. Each has a `name`, a `shape`, `strides` and a `dtype`."""
        return [buffer for section in self.sections for buffer in section.buffers]

    def __repr__(self) -> str:
        counts = {"graph": self.sections, "kernel": self.kernels, "library call": self.library_calls}
        counted = (f"{len(items)} {noun}{'s' * (len(items) != 1)}" for noun, items in counts.items())
        return f"{self.name}, for target {self.target}: {', '.join(counted)}"

    def __str__(self) -> str:
        lines = [repr(self)]
        for number, section in enumerate(self.sections, 1):
            lines += ["", f"Graph {number}, {section.phase}"]
            for kernel in section.kernels:
                lines.append(f"  Kernel {kernel.name}: {', '.join(_tally(kernel.ops))}")
                lines += [f"    {step}" for step in kernel.schedule.splitlines()]
            for heading, items in section.listings():
                lines += [f"  {heading}", *(f"    {item}" for item in items)]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no other file."""
        Path(path).write_text("\n".join(self._page()), encoding="utf-8")

    def _page(self) -> Iterator[str]:
        yield '<!doctype html><html lang="en"><meta charset="utf-8">'
        yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
        yield f"{_tag('title', f'Ingot: {self.name}')}<style>{_STYLE}</style>{_tag('h1', repr(self))}"
        for number, section in enumerate(self.sections, 1):
            yield _tag("h2", f"Graph {number}, {section.phase}")
            for kernel in section.kernels:
                yield _tag("h3", f"Kernel {kernel.name}") + _tag("p", ", ".join(_tally(kernel.ops)))
                traces = dict.fromkeys(origin.source.rstrip() for origin in kernel.origins if origin.source)
                texts = {"Your code": "\n\n".join(traces), "Schedule": kernel.schedule, "Source": kernel.source}
                for title, text in texts.items():
                    if text:
                        yield f"<details>{_tag('summary', title)}{_tag('pre', text)}</details>"
            for heading, items in section.listings():
                yield f"{_tag('h3', heading)}<ul>{''.join(_tag('li', item) for item in items)}</ul>"
        yield "</html>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _tally(names: Iterable[str]) -> list[str]:
    return [name if count == 1 else f"{name} ({count} times)" for name, count in Counter(names).items()]


def _tuple(sizes: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
