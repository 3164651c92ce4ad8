"""What the parts of a GEMM kernel cost, ours and the library's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmCosts:
    """For the strategies in `strategies/gemm`."""

    library_has_wgmma: bool
