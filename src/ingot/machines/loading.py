"""Reads the tables. A table is TOML, with a section for each record; `like` names a table that it only differs from.

A file's name says what it is for: an architecture (`sm_86.toml`), one model of card (`nvidia_h200.toml`), any CPU
(`cpu.toml`) or one model of CPU (`cpu_znver4.toml`). The most specific one is taken.
"""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from ingot.errors import TableError
from ingot.machines.processors import Cpu, Gpu

TABLES = Path(__file__).with_name("tables")


def table_name(model: str) -> str:
    """For an NVIDIA H200, `nvidia_h200`."""
    return "_".join(re.findall("[a-z0-9]+", model.lower()))


@cache
def cpu_table(model: str = "") -> Cpu:
    """`model` is LLVM's name for the CPU. A target puts in the host's own cores, vectors and caches."""
    own = TABLES / f"{table_name(f'cpu {model}')}.toml"
    return read_cpu(own if own.exists() else TABLES / "cpu.toml")


@cache
def gpu_tables() -> Mapping[str, Gpu]:
    """By the names of their files."""
    paths = set(TABLES.glob("[!.]*.toml")) - set(TABLES.glob("cpu*.toml"))
    return {path.stem: read_gpu(path) for path in sorted(paths)}


def gpu_for(major: int, minor: int, model: str = "") -> Gpu:
    return gpu_tables()[nearest_gpu_table(major, minor, model)]


def nearest_gpu_table(major: int, minor: int, model: str = "") -> str:
    """That of the model, or of the compute capability, or else of the latest generation whose code the card runs."""
    own = [table_name(model), f"sm_{major}{minor}a", f"sm_{major}{minor}"]
    generations = [f"sm_{generation}0" for generation in range(major, 0, -1)]
    return next(name for name in own + generations if name in gpu_tables())


def read_cpu(path: Path) -> Cpu:
    return _read(Cpu, path)  # type: ignore[no-any-return]


def read_gpu(path: Path) -> Gpu:
    return _read(Gpu, path)  # type: ignore[no-any-return]


def _read(record: Any, path: Path) -> Any:
    return _filled(record, _entries(path, ()), f"{path.name}: ")


_parsed = cache(tomllib.loads)  # most tables are like the same one


def _entries(path: Path, heirs: tuple[Path, ...]) -> dict[str, Any]:
    if path in heirs:
        raise TableError(f"{path.name} is like itself, through {heirs[-1].name}.")
    try:
        entries = {"name": path.stem} | _parsed(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TableError(f"The table {path.name} cannot be read: {error}") from error
    if "like" not in entries:
        return entries
    base = TABLES / f"{entries.pop('like')}.toml"
    if not base.exists():
        known = ", ".join(sorted(each.stem for each in TABLES.glob("*.toml")))
        raise TableError(f"{path.name} is like {base.stem}, which is no table. The tables are {known}.")
    return _merged(_entries(base, (*heirs, path)), entries)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    sections = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in sections}


def _filled(kind: Any, entry: Any, place: str) -> Any:
    """`entry` as a value of the type `kind`. `place` is where it stands, for errors."""
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(entry, dict):
        kinds = {each.name: each.type for each in fields(kind)}
        if unknown := sorted(entry.keys() - kinds.keys()):
            raise TableError(f"{place}{unknown[0]} is no entry. The entries there are {', '.join(kinds)}.")
        if missing := sorted(kinds.keys() - entry.keys()):
            raise TableError(f"{place}{missing[0]} is missing. Give it, or name another table with `like`.")
        return kind(**{name: _filled(kinds[name], entry[name], f"{place}{name}.") for name in kinds})
    if get_origin(kind) is tuple and isinstance(entry, list):
        items = get_args(kind)[:1] * len(entry) if ... in get_args(kind) else get_args(kind)
        if len(items) != len(entry):
            raise TableError(f"{place.removesuffix('.')} must have {len(items)} items, and is {entry!r}.")
        return tuple(_filled(item, value, place) for item, value in zip(items, entry, strict=True))
    if type(entry) is kind or (kind is float and type(entry) is int):
        return entry
    wanted = "a section" if is_dataclass(kind) else "a list" if get_origin(kind) else f"of the type {kind.__name__}"
    raise TableError(f"{place.removesuffix('.')} must be {wanted}, and is {entry!r}.")
