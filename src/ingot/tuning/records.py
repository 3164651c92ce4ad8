"""What timing has decided, as JSON in the disk cache. A record that cannot be read is a miss."""

import json
from collections.abc import Mapping, Sequence

import torch

from ingot.runtime.cache import DiskCache, source_fingerprint
from ingot.targets.target import Target
from ingot.tuning.timing import Timer

FORMAT = "ingot-tuning"
VERSION = 1


def record_key(subject: str, target: Target, timer: Timer) -> str:
    """`subject` spells what is computed, with its sizes and layouts."""
    versions = source_fingerprint(), torch.__version__, target.toolchain
    return "\n".join((FORMAT, *versions, timer.card, repr(target.machine), subject))


def read(disk: DiskCache, key: str) -> list[str] | None:
    """The choice, which is empty if the default stays."""
    try:
        record = json.loads(disk.get(key) or b"null")
    except ValueError:
        return None
    if not isinstance(record, dict) or (record.get("format"), record.get("version")) != (FORMAT, VERSION):
        return None
    choice = record.get("choice")
    return choice if isinstance(choice, list) and all(isinstance(line, str) for line in choice) else None


def write(disk: DiskCache, key: str, choice: Sequence[str], seconds: Mapping[str, float]) -> None:
    record = {"format": FORMAT, "version": VERSION, "choice": list(choice), "seconds": dict(seconds)}
    disk.put(key, json.dumps(record, indent=2).encode())
