"""Which target compiles for a device, and for what machine: a table, with the counts that the driver knows."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ingot.errors import OptionError, ToolchainError
from ingot.machines import Gpu, gpu_for, gpu_tables
from ingot.runtime import host
from ingot.targets.cuda import Card, CudaTarget, driver, nvrtc
from ingot.targets.target import Target


@cache
def target_for(device: str, name: str) -> Target:
    """`name` is the option `target`."""
    place = torch.device(device)
    if place.type == "cpu" and name in ("auto", "cpu"):
        from ingot.targets.cpu import CpuTarget

        return CpuTarget()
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
    own = gpu_for(card.major, card.minor, card.name)
    table = own if name == "auto" else gpu_tables()[name]
    plain = f"sm_{card.major}{card.minor}"
    native = own.architecture if own.architecture == f"{plain}a" else plain
    if table.architecture.endswith("a") and table.architecture != native:
        raise OptionError(
            f"The target {name!r} runs only on {table.architecture}, and {device} is {card.name}, which is {native}. "
            f"Use 'auto' or {own.name!r}."
        )
    index = place.index or 0
    checked = Card(index, native, host.current_stream())
    machine = with_counts(table, card)
    if table.has_clusters and machine.sms < table.sms:  # asking builds a kernel, and a whole card has what is portable
        machine = replace(machine, largest_cluster=largest_cluster(machine, index, native))
    return CudaTarget(machine, checked)


def with_counts(table: Gpu, card: Any) -> Gpu:
    """`card` is what PyTorch has read from the driver. On a MIG slice, those are the slice's own figures."""
    return replace(
        table,
        sms=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        shared_bytes=min(table.shared_bytes, card.shared_memory_per_block_optin),
        register_file=card.regs_per_multiprocessor,
    )


def largest_cluster(machine: Gpu, index: int, architecture: str) -> int:
    """The driver tells that only for a given kernel. So it is asked about one whose blocks each fill an SM."""
    binary = nvrtc.compile_source('extern "C" __global__ void probe() {}', architecture).binary
    fitting = driver.largest_cluster("probe", binary, index, machine.max_threads, machine.shared_bytes)
    blocks = max(1, min(fitting, machine.largest_cluster, driver.PORTABLE_CLUSTER))
    return 1 << (blocks.bit_length() - 1)  # schedules halve and double it
