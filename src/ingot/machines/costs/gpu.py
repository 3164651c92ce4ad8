"""A GPU's measured rates, and the sizes at which its memory-bound kernels run best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuRates:
    """What every estimate rests on."""

    launch_us: float  # from one kernel's end to the next one's, if that does nothing
    memory_bytes_per_us: float  # of the whole card
    memory_latency_us: float
    tensor_flops_per_us: float  # of 16 bits, that one SM sustains over a whole kernel
    scalar_ops_per_us: float  # of one SM
    l2_bytes_per_us: float  # to one SM, while all are busy
    lone_l2_bytes_per_us: float  # to one SM, while the others are idle

    @property
    def launch_bytes(self) -> float:
        """What the card moves in the time of a launch."""
        return self.launch_us * self.memory_bytes_per_us


@dataclass(frozen=True)
class GpuKernelCosts:
    """For the strategies in `strategies/gpu`."""
