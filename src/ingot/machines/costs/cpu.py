"""A CPU's measured rates, and the sizes at which its kernels run best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuRates:
    """What every estimate rests on."""


@dataclass(frozen=True)
class CpuKernelCosts:
    """For the strategies in `strategies/cpu`."""
