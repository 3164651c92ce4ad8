"""Reads the tables. A table is TOML, with a section for each record; `like` names a table that it only differs from."""

import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from ingot.errors import TableError
from ingot.machines.processors import Cpu, Gpu

TABLES = Path(__file__).with_name("tables")


@cache
def cpu_table() -> Cpu:
    """A target puts in the host's own cores and vectors."""
    return _read(Cpu, TABLES / "cpu.toml")  # type: ignore[no-any-return]


@cache
def gpu_tables() -> Mapping[str, Gpu]:
    """By the architecture that each file is named after."""
    return {path.stem: read_gpu(path) for path in sorted(TABLES.glob("sm_*.toml"), key=lambda p: _capability(p.stem))}


def read_gpu(path: Path) -> Gpu:
    return _read(Gpu, path)  # type: ignore[no-any-return]


def gpu_for(major: int, minor: int) -> Gpu:
    """The table of a compute capability. Without one, that of the latest generation whose code the card runs."""
    tables, wanted = gpu_tables(), major * 10 + minor
    own = [name for name in tables if _capability(name) == wanted]
    generations = [name for name in tables if name.endswith("0") and _capability(name) <= wanted]
    return tables[(own or generations)[-1]]


def _capability(architecture: str) -> int:
    """90 for "sm_90a". With that suffix, code runs on no later card."""
    return int(architecture.removeprefix("sm_").removesuffix("a"))


def _read(record: Any, path: Path) -> Any:
    return _filled(record, _entries(path, ()), f"{path.name}: ")


def _entries(path: Path, heirs: tuple[Path, ...]) -> dict[str, Any]:
    if path in heirs:
        raise TableError(f"{path.name} is like itself, through {heirs[-1].name}.")
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TableError(f"The table {path.name} cannot be read: {error}") from error
    model = entries.pop("like", None)
    inherited = _entries(TABLES / f"{model}.toml", (*heirs, path)) if model else {}
    return _merged(inherited, {"name": path.stem} | entries)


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
        return tuple(_filled(get_args(kind)[0], item, place) for item in entry)
    if type(entry) is kind or (kind is float and type(entry) is int):
        return entry
    wanted = "a section" if is_dataclass(kind) else "a list" if get_origin(kind) else f"of the type {kind.__name__}"
    raise TableError(f"{place.removesuffix('.')} must be {wanted}, and is {entry!r}.")
