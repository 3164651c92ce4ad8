"""Which target compiles for a device."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ingot.errors import OptionError, ToolchainError
from ingot.machines import gpu_for, gpu_tables
from ingot.runtime import host
from ingot.targets.target import Target


@cache
def target_for(device: str, name: str) -> Target:
    """`name` is the option `target`."""
    place = torch.device(device)
    if place.type == "cpu" and name in ("auto", "cpu"):
        from ingot.targets.cpu import CpuTarget

        return CpuTarget()
    from ingot.targets.cuda import Card, CudaTarget

    if place.type == "cpu":
        return CudaTarget(gpu_tables()[name])
    if torch.version.hip:
        raise ToolchainError("Ingot makes GPU kernels for NVIDIA cards only. With ROCm, use another backend for them.")
    if place.type != "cuda" or name == "cpu":
        raise OptionError(f"The target {name!r} cannot run on tensors that are on {device}. Use the target 'auto'.")
    card: Any = torch.cuda.get_device_properties(place)
    if card.major < 8:
        raise ToolchainError(
            f"{card.name} has compute capability {card.major}.{card.minor}, and Ingot needs 8.0 or later. "
            "Use another card, or another backend for this one."
        )
    native = "sm_90a" if (card.major, card.minor) == (9, 0) else f"sm_{card.major}{card.minor}"
    if name == "sm_90a" and native != "sm_90a":
        raise OptionError(
            f"The target 'sm_90a' needs a Hopper card, and {device} is {card.name}. Use 'auto' or 'sm_80'."
        )
    machine = gpu_for(card.major, card.minor) if name == "auto" else gpu_tables()[name]
    shared_bytes = min(machine.shared_bytes, card.shared_memory_per_block_optin)
    machine = replace(machine, sms=card.multi_processor_count, shared_bytes=shared_bytes)
    return CudaTarget(machine, Card(place.index or 0, native, host.current_stream()))
