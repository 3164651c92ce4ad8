"""Whether an implicit GEMM, as fused, beats the library's convolution and the kernels that it would need around it."""

from collections.abc import Sequence

from ingot.index import ONE, product
from ingot.ir.contractions import contractions
from ingot.ir.convolution import Convolution
from ingot.ir.funcs import View
from ingot.ir.plan import Launch
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.convolution.definition import FEATURES, FILTER, IMAGE
from ingot.plan.layout.strides import strides_of
from ingot.plan.sizes import Sizes
from ingot.strategies import gemm


def is_worth_a_try(convolution: Convolution, gpu: Gpu) -> bool:
    """The filter's gradient needs split-K, and so a known number of windows."""
    is_known = convolution.computes is not FILTER or product(convolution.geometry.features).constant is not None
    return "implicit" in gpu.gemm.convolution.automatic and convolution.dtype.is_half and is_known


def beats_library(
    convolution: Convolution, launches: Sequence[Launch], passes: Sequence[int], context: Context
) -> bool:
    """`passes` has the bytes that each of our copies moves."""
    gpu = context.machine(convolution.device)
    assert isinstance(gpu, Gpu)
    fusions = [launch.fusion for launch in launches if contractions(launch.fusion.funcs)]
    if not fusions or not all(gemm.is_fed_by_tma(fusion, gpu) for fusion in fusions):
        return False
    ours = sum(gpu.gemm.library.following_launch_us + moved / gpu.rates.memory_bytes_per_us for moved in passes)
    theirs = library_us(convolution, gpu, context.sizes)
    for fusion in fusions:
        traced = context.sizes.traced(fusion)
        ours += gemm.fused_us(traced, gpu)
        theirs += gemm.finishing_us(traced, gpu)
    return ours * gpu.gemm.convolution.least_gain < theirs


def library_us(convolution: Convolution, gpu: Gpu, sizes: Sizes) -> float:
    """The least that it takes, when it has timed its own kernels and picked the best."""
    geometry = convolution.geometry
    costs = gpu.gemm.convolution
    size = convolution.dtype.size
    tensors = {arg: size * sizes.elements(geometry.shape(arg)) for arg in (IMAGE, FEATURES)}
    taps, groups = sizes.elements(geometry.taps), sizes.of(geometry.groups)
    widths = sizes.of(geometry.group_channels), sizes.of(geometry.group_features)
    windows = sizes.elements(geometry.features) // (groups * widths[1])
    memory = sum(tensors.values()) / gpu.rates.memory_bytes_per_us
    if groups == 1 and widths[0] <= costs.most_stem_channels and convolution.computes is not IMAGE:
        pixels = sizes.elements(geometry.image) / widths[0]
        return memory + (pixels * costs.stem_pixel_us + windows * taps * costs.stem_tap_us) / gpu.sms

    start, rate = gpu.rates.launch_us, costs.window_bytes_per_us
    if groups > 1 and max(widths) <= costs.widest_slow_group:
        if taps > costs.most_fast_taps:
            rate = costs.long_window_bytes_per_us
        elif any(width.bit_count() > 1 for width in widths):  # it has no kernel for them, and takes a group at a time
            start, rate = groups * costs.group_us, costs.odd_group_bytes_per_us
    gathered = size * windows * taps * groups * widths[convolution.computes is IMAGE]
    arithmetic = 2 * sizes.of(geometry.multiplications) / costs.flops_per_us
    if convolution.computes is FILTER and max(geometry.dilation) > 1:
        arithmetic *= costs.dilated_slowdown
    least = max(costs.least_us, start + max(memory, max(arithmetic, gathered / rate) / gpu.sms))
    views = convolution.operands | {convolution.computes: View.of(convolution.result)}
    planar = [moved for arg, moved in tensors.items() if strides_of(views[arg])[1] is not ONE]
    if taps == 1 and len(planar) == len(tensors):
        return least
    return least + 2 * sum(planar) / gpu.rates.memory_bytes_per_us  # it transposes those
