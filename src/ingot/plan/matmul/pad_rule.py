"""Chooses which of the library's matmuls are padded, and to what sizes."""

from collections.abc import Mapping

from ingot.index import ONE
from ingot.ir.contractions import Role
from ingot.ir.dtypes import DType
from ingot.ir.graph import FACTORS, Graph, Matmul
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.layout.strides import contiguous_extents, library_alignment, padded_extent
from ingot.plan.matmul.definition import fits_tensor_cores
from ingot.plan.matmul.padding import Extents, Padder, padded_result_shape, padded_shapes
from ingot.plan.matmul.selection import candidates, is_tiny


def forced_padding(graph: Graph, context: Context) -> dict[Matmul, Extents]:
    """What the options pad without an estimate."""
    if context.options.force_shape_pad:
        found = {
            matmul: _aligned_at_every_size(matmul, context) for matmul in graph.matmuls() if matmul.takes_any_strides
        }
    else:
        slow = [matmul for matmul in graph.matmuls() if _is_known_slow(matmul, context)]
        ours = candidates(graph, context) if slow else set()
        # A tiny one of ours is an ordinary reduction, which no padding helps.
        found = {each: _needed(each, context) for each in slow if not (each in ours and is_tiny(each, context))}
    return {matmul: extents for matmul, extents in found.items() if extents}


def padding_gains(padder: Padder, context: Context) -> dict[Matmul, float]:
    """How many times as fast each unaligned library call would be with its pads."""
    return {
        matmul: _gain(matmul, alignment, padder, gpu, context)
        for matmul in padder.results
        if isinstance(gpu := context.machine(matmul.device), Gpu) and fits_tensor_cores(matmul)
        if (alignment := library_alignment(matmul, context.sizes)) < ALIGNED
    }


def worthwhile_padding(gains: Mapping[Matmul, float], context: Context) -> dict[Matmul, Extents]:
    """No extent needs to grow where an aligned copy is enough."""
    return {
        matmul: _needed(matmul, context)
        for matmul, gain in gains.items()
        if (backend := context.backend(matmul)) is not MatmulBackend.UNPADDED
        if backend is MatmulBackend.PADDED or gain >= least_gain(matmul, context)
    }


def least_gain(matmul: Matmul, context: Context) -> float:
    gpu = context.machine(matmul.device)
    assert isinstance(gpu, Gpu)
    return gpu.gemm.library.least_padding_gain


def _is_known_slow(matmul: Matmul, context: Context) -> bool:
    machine = context.machine(matmul.device)
    if not (isinstance(machine, Gpu) and machine.gemm.library.slow_on_odd_n and matmul.dtype is DType.BF16):
        return False
    m, n, k = (context.sizes.of(matmul.extents[role]) for role in (Role.M, Role.N, Role.K))
    return n % 2 == 1 and k > max(m, n) and k >= context.options.k_threshold_to_pad


def _needed(matmul: Matmul, context: Context) -> Extents:
    """The contiguous extents in whole vectors. A symbolic one is judged by its traced value."""
    return {
        role: padded_extent(extent, matmul.dtype, context.costs(matmul.device).layout)
        for role, extent in contiguous_extents(matmul).items()
        if context.sizes.of(extent) * matmul.dtype.size % ALIGNED
    }


def _aligned_at_every_size(matmul: Matmul, context: Context) -> Extents:
    return {
        role: padded_extent(extent, matmul.dtype, context.costs(matmul.device).layout)
        for role, extent in matmul.extents.items()
        if extent is not ONE and extent.divisor * matmul.dtype.size % ALIGNED
    }


def _gain(matmul: Matmul, alignment: int, padder: Padder, gpu: Gpu, context: Context) -> float:
    sizes = context.sizes
    rates = gpu.rates
    library = gpu.gemm.library
    size = matmul.dtype.size
    flops_per_us = rates.tensor_flops_per_us * gpu.sms * 2 / size * library.tensor_rate_share

    def full_speed_us(grown: Extents) -> tuple[float, float]:
        """Of its arithmetic, and of its traffic."""
        shapes = padded_shapes(matmul, grown)
        results = sizes.elements(padded_result_shape(matmul, grown))
        moved = results + sum(sizes.elements(shapes[arg]) for arg in FACTORS)
        k = sizes.of((matmul.extents | grown)[Role.K])
        return 2 * results * k / flops_per_us, moved * size / rates.memory_bytes_per_us

    math, traffic = full_speed_us({})
    unpadded = max(math * library.unaligned_math.at(alignment), traffic * library.unaligned_traffic.at(alignment))
    extents = _needed(matmul, context)
    copying = sum(
        (rates.launch_us + 2 * sizes.elements(shape) * size / rates.memory_bytes_per_us) / sharers
        for shape, sharers in padder.copies(matmul, extents)
    )
    return (rates.launch_us + unpadded) / (rates.launch_us + max(full_speed_us(extents)) + copying)
