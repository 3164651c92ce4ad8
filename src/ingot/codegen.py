"""From a schedule to source text. It imports no torch, so a worker process is soon ready to run it."""

from dataclasses import dataclass

from ingot.ir.fusion import Fusion
from ingot.ir.loops import Kernel
from ingot.ir.memory import Buffer
from ingot.lower import lower
from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.strategies import automatic
from ingot.targets.cuda import CudaTarget
from ingot.targets.target import Target


@dataclass(frozen=True)
class Printed:
    kernels: tuple[Kernel, ...]
    sources: tuple[str, ...]
    scratch: tuple[Buffer, ...]
    schedule: str


def printed(schedule: Schedule, target: Target) -> Printed:
    lowered = lower(schedule)
    return Printed(lowered.kernels, tuple(map(target.source, lowered.kernels)), lowered.scratch, str(schedule))


def printed_by_rule(fusion: Fusion, gpu: Gpu) -> Printed:
    """The text depends on the machine alone, and not on the card."""
    return printed(automatic(fusion, gpu), CudaTarget(gpu))
