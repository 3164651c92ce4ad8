"""The CPU target: kernels become LLVM IR, are compiled in process, and run on PyTorch's OpenMP threads."""

from ingot.targets.cpu.isa import AVX2, AVX512, NEON, SSE2, Isa
from ingot.targets.cpu.target import CpuTarget

__all__ = ["AVX2", "AVX512", "NEON", "SSE2", "CpuTarget", "Isa"]
