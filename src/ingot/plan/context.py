"""What every pass may consult besides the graph: the machines, the traced sizes and the user's choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from ingot.ir.fusion import Fusion
from ingot.ir.graph import GroupedMatmul, Matmul
from ingot.machines import Machine
from ingot.machines.costs.planning import PlanningCosts
from ingot.options import Options
from ingot.plan.sizes import Sizes


class MatmulBackend(Enum):
    """How a matmul runs. The option `matmul` names three of these, and autotuning can give each matmul any of them."""

    AUTO = "auto"
    INGOT = "ingot"  # our kernel, which computes its operands on the way in and copies none
    STORED = "stored"  # our kernel, on operands that are stored and aligned as they would be under "auto"
    LIBRARY = "library"  # padded if the cost rule says so
    PADDED = "padded"  # the library, padded wherever that aligns it
    UNPADDED = "unpadded"

    @property
    def is_ours(self) -> bool:
        return self in (MatmulBackend.INGOT, MatmulBackend.STORED)


@dataclass(frozen=True)
class Context:
    machine: Callable[[str], Machine]  # what runs the kernels of a device
    sizes: Sizes
    options: Options = field(default_factory=Options)
    backends: Mapping[str, MatmulBackend] = field(default_factory=dict)  # autotuning's choices, by a matmul's name
    is_steered: Callable[[Fusion, str], bool] = lambda *_: False  # a saved schedule fits it on that device

    def costs(self, device: str) -> PlanningCosts:
        return self.machine(device).planning

    def backend(self, matmul: Matmul | GroupedMatmul) -> MatmulBackend:
        return self.backends.get(matmul.name, MatmulBackend(self.options.matmul))
