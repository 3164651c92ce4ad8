"""What a processor offers to a schedule. The records here are filled from a table, field by field."""

from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256

from ingot.ir.dtypes import DType
from ingot.machines.costs.chain import ChainCosts
from ingot.machines.costs.cpu import CpuKernelCosts, CpuRates
from ingot.machines.costs.frontend import AttentionCosts, FrontendCosts
from ingot.machines.costs.gemm import CpuGemmCosts, GemmCosts
from ingot.machines.costs.gpu import GpuKernelCosts, GpuRates
from ingot.machines.costs.planning import PlanningCosts

WARP = 32
REGISTER_BYTES = 4  # a GPU's
MOST_BLOCKS = 2**31 - 1  # of one launch
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
SECTOR = 32  # bytes: the least that a GPU's L2 cache moves
GPU_LINE = 128  # bytes: what a GPU's caches look up at a time
BANK_ROW = 128  # bytes: one word from each bank of shared memory
CACHE_LINE = 64  # a CPU's, in bytes
PAGE = 4096  # likewise


@dataclass(frozen=True, eq=False, repr=False)
class _Processor:
    """It has hundreds of entries and is in the key of every kernel, so it compares and prints by a digest of them."""

    name: str  # what the option `target` and saved schedules call it

    @cached_property
    def _digest(self) -> str:
        entries = [getattr(self, each.name) for each in fields(self)]
        return sha256(repr(entries).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Processor) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self._digest}>"


@dataclass(frozen=True, eq=False, repr=False)
class Cpu(_Processor):
    cores: int
    vector_bytes: int
    registers: int  # vector registers
    l1_bytes: int  # of one core's data cache
    l2_bytes: int  # of one core
    l3_bytes: int  # one core's share
    private_bytes: int  # what one kernel may keep on a worker's stack
    rates: CpuRates
    kernels: CpuKernelCosts
    gemm: CpuGemmCosts
    planning: PlanningCosts
    frontend: FrontendCosts

    @property
    def processors(self) -> int:
        return self.cores


@dataclass(frozen=True)
class Features:
    """The instructions that not every GPU has."""

    matrix_instructions: tuple[str, ...]  # their families, as `tensorize` names them. The first is the fastest
    tma: bool  # bulk copies of a tensor's tiles, and the proxy fences that order them
    mbarrier_try_wait: bool  # a thread can sleep on an mbarrier, where otherwise it polls
    dependent_launch: bool  # a kernel may start while its predecessor drains
    register_reallocation: bool  # setmaxnreg: a producer warp group gives registers to the consumers
    vector_atomics: bool  # one instruction adds several float32 elements


@dataclass(frozen=True, eq=False, repr=False)
class Gpu(_Processor):
    architecture: str  # what NVRTC compiles for, such as "sm_80". Code for one that ends in "a" runs on no other
    sms: int
    l2_bytes: int
    shared_bytes: int  # the most that one block can have
    register_file: int  # the 32-bit registers of one SM
    max_threads: int  # of one block
    largest_cluster: int  # in blocks; 1 where there are no clusters
    vector_bytes: int
    private_bytes: int  # what one thread may hold; beyond its registers, that spills
    features: Features
    rates: GpuRates
    kernels: GpuKernelCosts
    gemm: GemmCosts
    chain: ChainCosts
    attention: AttentionCosts
    planning: PlanningCosts
    frontend: FrontendCosts

    @property
    def processors(self) -> int:
        return self.sms

    @property
    def has_clusters(self) -> bool:
        return self.largest_cluster > 1

    @property
    def has_wgmma(self) -> bool:
        return "wgmma" in self.features.matrix_instructions

    def adds_vectors(self, op: str, dtype: DType) -> bool:
        """Whether one atomic instruction can apply `op` to several elements."""
        return self.features.vector_atomics and op == "add" and dtype is DType.F32


Machine = Cpu | Gpu
