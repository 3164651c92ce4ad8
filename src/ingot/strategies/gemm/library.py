"""Whether a fused kernel of ours beats the library's GEMM together with the kernels that it would need around it."""

from ingot.ir.contractions import contractions
from ingot.ir.dtypes import DType
from ingot.ir.fusion import Fusion
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.cost import overlapped
from ingot.strategies.gemm.grouped import with_even_groups
from ingot.strategies.gemm.problem import HALF_BYTES, GemmProblem
from ingot.strategies.gemm.rule import ranked, suits_tensor_cores
from ingot.strategies.gpu import tall
from ingot.strategies.problem import Problem, count


def beats_library(fusion: Fusion, gpu: Gpu, has_prologue: bool, is_aligned: bool, is_static: bool) -> bool:
    """With a prologue, the library would need an operand stored first. Unless `is_static`, the sizes are as traced."""
    problem = Problem(fusion)
    if tall.suits(problem, gpu, beside_tensor_cores=True):  # it runs at the speed of memory
        return True
    if not contractions(fusion.funcs):  # one side is a single row, so this is a reduction at the speed of memory
        gathers = has_prologue and any(access.value and access.value.loaded for access in problem.heavy)
        return bool(problem.columns) and (problem.along_rows or gathers)
    gemm = GemmProblem(fusion)
    is_aligned &= gemm.extent(gemm.n).divisor * gemm.dtype.size % ALIGNED == 0
    if _has_skinny_siblings(gemm, gpu) or gemm.prelude:
        return True
    is_aligned |= gemm.dtype.size == 1  # the library takes no other such operands
    if gemm.is_plain and is_aligned and not has_prologue and gemm.dtype.is_float:
        return is_static and (_saves_host(gemm, gpu) or _saves_gaps(gemm, gpu))
    if suits_tensor_cores(gemm, gpu):
        ours, _ = ranked(fusion, gpu)[0]
    else:
        ours = gpu.rates.launch_us + gpu.gemm.tiny.traffic_slowdown * gemm.traffic / gpu.rates.memory_bytes_per_us
    return ours * gpu.gemm.library.least_gain < _library_us(gemm, gpu, is_aligned) + gpu.gemm.library.gap_us


def beats_grouped_library(fusion: Fusion, gpu: Gpu) -> bool:
    """The library's grouped GEMM is slower than its plain one, and has a launch of its own that reads the offsets."""
    even = with_even_groups(GemmProblem(fusion), tile=0)
    speed = gpu.gemm.grouped.library_speed_share
    streaming = even.traffic / gpu.rates.memory_bytes_per_us / speed  # which bounds it where the groups are short
    theirs = max(_library_us(even, gpu, is_aligned=True, speed=speed), streaming) + gpu.gemm.library.gap_us
    ours, _ = ranked(fusion, gpu)[0]
    return ours * gpu.gemm.library.least_gain < theirs


def is_fed_by_tma(fusion: Fusion, gpu: Gpu) -> bool:
    gemm = GemmProblem(fusion)
    return suits_tensor_cores(gemm, gpu) and all(operand.suits_tma for operand in gemm.operands)


def is_on_tensor_cores(fusion: Fusion, gpu: Gpu) -> bool:
    return bool(contractions(fusion.funcs)) and suits_tensor_cores(GemmProblem(fusion), gpu)


def fused_us(fusion: Fusion, gpu: Gpu) -> float:
    return ranked(fusion, gpu)[0][0]


def finishing_us(fusion: Fusion, gpu: Gpu) -> float:
    """What its epilogue would take after the library's convolution. A filter's gradient is too small to count."""
    gemm = GemmProblem(fusion)
    if gemm.only_rounds or gemm.sums_windows:
        return 0
    return _passes_us([_finishing_bytes(gemm, gemm.dtype.size)], gemm, gpu)


def is_short(multiplications: int, gpu: Gpu) -> bool:
    """Whether a 16-bit product is short enough for the gap before it to count."""
    return _multiplying_us(multiplications, gpu) <= gpu.gemm.library.gap_us / gpu.gemm.library.least_gap_share


def _multiplying_us(multiplications: int, gpu: Gpu) -> float:
    return 2 * multiplications / (gpu.rates.tensor_flops_per_us * gpu.sms)


def _has_skinny_siblings(gemm: GemmProblem, gpu: Gpu) -> bool:
    """Skinny products are bound by memory, where a launch for each costs more than any kernel can gain."""
    return len(gemm.products) > 1 and min(count(gemm.m), count(gemm.n)) <= gpu.gemm.skinny.most_n


def _saves_host(gemm: GemmProblem, gpu: Gpu) -> bool:
    """Whether the library would take the host longer than it takes the card, and ours is about as fast."""
    library = gpu.gemm.library
    if not gemm.dtype.is_half or not suits_tensor_cores(gemm, gpu):
        return False
    theirs = _library_us(gemm, gpu, is_aligned=True)
    longest = min(theirs + library.gap_us, library.host_us)
    return theirs < library.host_us and fused_us(gemm.fusion, gpu) * library.least_gain < longest


def _saves_gaps(gemm: GemmProblem, gpu: Gpu) -> bool:
    """With nothing to fuse, that is all there is to gain. So our kernel must be known to keep up with the library's."""
    library = gpu.gemm.library
    depths = [count(each.roles.k) for each in gemm.products]
    if not gemm.dtype.is_half or gemm.batch or min(depths) < library.matched_k or not suits_tensor_cores(gemm, gpu):
        return False
    sizes = [count(gemm.results) * k for k in depths]
    if not all(is_short(size, gpu) and _multiplying_us(size, gpu) >= library.gap_us for size in sizes):
        return False
    time, config = next((us, each) for us, each in ranked(gemm.fusion, gpu) if isinstance(each, GemmConfig))
    is_largest = config.tile_m * config.tile_n * len(depths) == library.matched_tile_elements and config.split_k == 1
    if is_largest and _fill(config, gemm, gpu) >= library.matched_fill_share:
        return True
    theirs = _library_us(gemm, gpu, is_aligned=True) + library.gap_us * len(depths)
    return len(depths) > 1 and time * library.least_gain < theirs


def _fill(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> float:
    """The share of the card's work that goes into results, and not into the edges of tiles or an idle last wave."""
    return count(gemm.results) / (config.waves(gemm, gpu) * gpu.sms * config.tile_m * config.tile_n)


def _rate_share(gemm: GemmProblem, gpu: Gpu) -> float:
    """Of the tensor cores' rate for the operands' size, what the library reaches."""
    costs = gpu.gemm.eight_bit
    if gemm.dtype.is_integer:
        return costs.library_int8_share
    return costs.library_promoted_share if gemm.is_promoted else 1


def _library_us(gemm: GemmProblem, gpu: Gpu, is_aligned: bool, speed: float = 1) -> float:
    """It errs on the library's side: it takes tiles that fit perfectly, and passes that start in the cache."""
    library = gpu.gemm.library
    rates = gpu.rates
    size = gemm.dtype.size
    results = count(gemm.results)
    flops_per_us = rates.tensor_flops_per_us * gpu.sms * HALF_BYTES / size * _rate_share(gemm, gpu)
    result_size = size if size > 1 else HALF_BYTES if gemm.dtype.is_float else DType.I32.size
    total = 0.0
    for each in gemm.products:
        moved = results * result_size + (count(each.lhs.leaves) + count(each.rhs.leaves)) * size
        ideal = overlapped(gpu, 2 * results * count(each.roles.k) / flops_per_us, moved / rates.memory_bytes_per_us)
        total += rates.launch_us + ideal / (speed if is_aligned else library.unaligned_speed_share)

    # The bytes of each kernel that stores a computed operand, and of one for the epilogue.
    stored = (each for each in gemm.operands if each.is_computed or any(load.loaded for load in each.loads))
    passes = [operand.bytes + count(operand.value.leaves) * size for operand in stored]
    if not gemm.is_plain:
        passes.append(_finishing_bytes(gemm, result_size))
    # Only the library would write such a product, and hold it.
    if not gemm.outputs and results * result_size > gpu.l2_bytes:
        passes.append(results * result_size)
    return total + _passes_us(passes, gemm, gpu)


def _finishing_bytes(gemm: GemmProblem, result_size: int) -> int:
    """Of a kernel that does the epilogue. One that only takes the results' statistics writes nothing."""
    results = len(gemm.products) * count(gemm.results) * result_size
    if gemm.can_carry and all(out.func.bodies[0] in gemm.roundings for out in gemm.outputs):
        return results
    return max(0, results + gemm.traffic - sum(operand.bytes for operand in gemm.operands))


def _passes_us(passes: list[int], gemm: GemmProblem, gpu: Gpu) -> float:
    library = gpu.gemm.library
    rates = gpu.rates
    total = gpu.gemm.epilogue.carried_second_launch_us * gemm.can_carry
    uncached = [moved - min(moved / library.cached_one_in, library.cached_bytes) for moved in passes]
    return total + sum(library.following_launch_us + moved / rates.memory_bytes_per_us for moved in uncached)
