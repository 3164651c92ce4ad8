"""Instruction sets: what LLVM is asked to compile for, and what the printer may count on."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache, cached_property

import llvmlite.binding as llvm
import torch

from ingot.ir.dtypes import DType


@dataclass(frozen=True)
class Isa:
    triple: str
    cpu: str
    features: str  # as LLVM spells them, "+avx2,-avx512f". The printer uses only those that are listed.

    @staticmethod
    @cache
    def host() -> Isa:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
            features = ""
        return Isa(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    @staticmethod
    def usual() -> Isa:
        """The host's, but without AVX-512 if eager is held to AVX2, as `ATEN_CPU_CAPABILITY=avx2` does."""
        host = Isa.host()
        return host.without_avx512() if torch.backends.cpu.get_cpu_capability() == "AVX2" else host

    def without_avx512(self) -> Isa:
        """The CPU's name implies features, so they are turned off and not just left out."""
        return replace(self, features=re.sub(r"\+(?=avx512|avx10|evex512)", "-", self.features))

    @cached_property
    def enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def has_avx512(self) -> bool:
        return self.enabled >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.enabled

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.enabled else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    def masks(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores consecutive elements under a mask."""
        return self.has_avx512 or ("avx2" in self.enabled and dtype.size >= 4)

    def runs_on(self, host: Isa) -> bool:
        return self.architecture == host.architecture and self.enabled <= host.enabled


SSE2 = Isa("x86_64-unknown-linux-gnu", "x86-64", "+sse2")
AVX2 = Isa(SSE2.triple, "x86-64-v3", "+avx2,+fma,+f16c")
AVX512 = Isa(SSE2.triple, "x86-64-v4", f"{AVX2.features},+avx512f,+avx512bw,+avx512dq,+avx512vl")
NEON = Isa("aarch64-unknown-linux-gnu", "generic", "+neon")
