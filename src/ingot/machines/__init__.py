"""Machines as data: what a processor offers, and what things cost on it. Each has one table, in `tables/`."""

from ingot.machines.loading import cpu_table, gpu_for, gpu_tables, read_cpu, read_gpu
from ingot.machines.processors import (
    BANK_ROW,
    CACHE_LINE,
    GPU_LINE,
    MOST_BLOCKS,
    PAGE,
    REGISTER_BYTES,
    RESERVED_BYTES,
    SECTOR,
    WARP,
    Cpu,
    Features,
    Gpu,
    Machine,
)

__all__ = [
    "BANK_ROW",
    "CACHE_LINE",
    "GPU_LINE",
    "MOST_BLOCKS",
    "PAGE",
    "REGISTER_BYTES",
    "RESERVED_BYTES",
    "SECTOR",
    "WARP",
    "Cpu",
    "Features",
    "Gpu",
    "Machine",
    "cpu_table",
    "gpu_for",
    "gpu_tables",
    "read_cpu",
    "read_gpu",
]
