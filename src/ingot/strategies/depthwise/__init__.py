"""Depthwise and other few-channel convolutions on a GPU, with both gradients, as patches in registers.

problem       a fusion as points, taps and accesses
limits        what the planner may put into such a kernel
candidates    the shapes of patches and blocks that fit, fastest first
cost          the estimate of each
scheduler     the steps
"""

from ingot.ir.fusion import Fusion
from ingot.machines import Gpu
from ingot.strategies.by_text import by_text
from ingot.strategies.depthwise.candidates import configs
from ingot.strategies.depthwise.limits import has_taps, objections
from ingot.strategies.depthwise.problem import is_stencil
from ingot.strategies.depthwise.scheduler import convolution_patches
from ingot.strategies.recipe import FEW_RIVALS, Recipe

__all__ = ["estimates", "has_taps", "is_stencil", "least_us", "objections", "recipes"]


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    return list(estimates(fusion, gpu))


def estimates(fusion: Fusion, gpu: Gpu) -> dict[Recipe, float]:
    """In microseconds, least first."""
    return _estimates(fusion, gpu) if is_stencil(fusion) else {}


@by_text(1024)
def _estimates(fusion: Fusion, gpu: Gpu) -> dict[Recipe, float]:
    found = configs(fusion, gpu)[: 1 + 2 * FEW_RIVALS]
    return {Recipe(convolution_patches, **config.knobs): config.us for config in found}


def least_us(fusion: Fusion, gpu: Gpu) -> float:
    return next(iter(_estimates(fusion, gpu).values()))
