"""Chooses among the matmul strategies, and between our kernel and the library's, from estimates of their times."""

from collections.abc import Callable
from dataclasses import asdict

from ingot.ir.contractions import products
from ingot.ir.funcs import Reduce
from ingot.ir.fusion import Fusion, domain
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.strategies.gemm import tiny
from ingot.strategies.gemm.candidates import timed_forms
from ingot.strategies.gemm.config import Form
from ingot.strategies.gemm.persistent import tensor_cores
from ingot.strategies.gemm.problem import Matmuls, prelude_of
from ingot.strategies.gemm.rates import together
from ingot.strategies.gemm.skinny import streamed
from ingot.strategies.gemm.skinny_candidates import MOST_COLUMNS, timed_streams
from ingot.strategies.problem import Problem, count, divide_up
from ingot.strategies.recipe import Recipe

LEAST_GAIN = 1.01  # a tie goes to the library
UNALIGNED_SHARE = 0.25  # of the library's own speed
FOLLOWING_LAUNCH = 1.5  # a kernel of ours starts while its predecessor drains
LIBRARY_GAP = 3.0  # one of the library's does not, and may first clear its workspace
LEAST_GAP_SHARE = 0.025  # of a product's time. Less is lost among the differences between two good kernels
LARGEST_TILE, LEAST_FILLED, LEAST_SUMMED = 128 * 256, 0.93, 512  # with these, our kernel is as fast as the library's
CACHED = 16e6  # bytes of a result that the next kernel finds in L2
SHAPING = "rows", "columns", "ping_pong", "cluster", "warps"  # the knobs whose effect is hardest to foresee
MOST_SHAPES = 8


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    """The most promising first. There are none if the fusion is better off as an ordinary reduction."""
    if not _is_tiled(fusion):
        return tiny.recipes(Problem(fusion), gpu) if products(fusion.funcs) else []
    ranked = [recipe for _, recipe in _ranked(fusion, gpu)]
    shapes = _best_of_each(ranked, _shape)
    strategies = _best_of_each(ranked, lambda recipe: recipe.strategy)
    return list(dict.fromkeys([*ranked[:3], *shapes[:MOST_SHAPES], *strategies]))


def _shape(recipe: Recipe) -> list[object]:
    knobs = dict(recipe.knobs)
    return [bool(knobs.get("deferred")), *(knobs.get(name) for name in SHAPING)]


def _best_of_each(ranked: list[Recipe], kind: Callable[[Recipe], object]) -> list[Recipe]:
    best: dict[str, Recipe] = {}
    for recipe in ranked:
        best.setdefault(str(kind(recipe)), recipe)
    return list(best.values())


def _is_tiled(fusion: Fusion) -> bool:
    """Tensor cores show only the sums, so nothing else may range over K, as a Func that keeps the terms does."""
    found = [each.func for each in products(fusion.funcs)]
    if not found:
        return False
    exempt = (*found, *prelude_of(fusion))
    if any(not set(domain(func)) <= set(found[0].axes) for func in fusion.funcs if func not in exempt):
        return False
    return count(found[0].axes) > tiny.MOST_RESULTS or sum(isinstance(func, Reduce) for func in fusion.funcs) > 1


def beats_library(fusion: Fusion, gpu: Gpu, computed: bool, aligned: bool, fixed: bool) -> bool:
    """`computed` says that the library would need an operand stored first, and `aligned` that they are aligned.

    Unless the sizes are `fixed`, the fusion has those of the traced call.
    """
    problem = Problem(fusion)
    if not products(fusion.funcs):  # one side is a single row, so this is a reduction at the speed of memory
        return bool(problem.columns) and problem.along_rows
    group = Matmuls(fusion)
    aligned &= group.extent(group.n).divisor * group.dtype.size % ALIGNED == 0
    if _streams_siblings(group) or group.prelude:
        return True
    if group.is_plain and aligned and not computed:
        return fixed and _saves_gaps(group, gpu)
    ours = (
        _ranked(fusion, gpu)[0][0]
        if _is_tiled(fusion)
        else gpu.rates.launch_us + 1.5 * group.traffic / gpu.rates.memory_bytes_per_us
    )
    return ours * LEAST_GAIN < _library_time(group, gpu, aligned)


def shows_gap(multiplications: int, gpu: Gpu) -> bool:
    """Whether a 16-bit product is work for the whole card, and yet short enough for the gap before it to count."""
    return (
        LIBRARY_GAP <= 2 * multiplications / (gpu.rates.tensor_flops_per_us * gpu.sms) <= LIBRARY_GAP / LEAST_GAP_SHARE
    )


def _saves_gaps(group: Matmuls, gpu: Gpu) -> bool:
    """With nothing to fuse, that is all there is to gain. So our kernel must be known to keep up with the library's."""
    summed = [count(each.func.reduced) for each in group.products]
    is_known = group.dtype.is_half and not group.batch and min(summed) >= LEAST_SUMMED and _is_tiled(group.fusion)
    if not (is_known and all(shows_gap(count(group.results) * length, gpu) for length in summed)):
        return False
    time, form = min(timed_forms(group, gpu), key=lambda pair: pair[0])
    is_largest = form.rows * form.columns * len(summed) == LARGEST_TILE and form.pieces == 1
    if is_largest and _filled(form, group, gpu) >= LEAST_FILLED:
        return True
    return len(summed) > 1 and time * LEAST_GAIN < _library_time(group, gpu, aligned=True) + LIBRARY_GAP * len(summed)


def _filled(form: Form, group: Matmuls, gpu: Gpu) -> float:
    """The share of the card's work that goes into results, and not into the edges of tiles or an idle last wave."""
    waves = divide_up(form.tiles(group), form.usable_sms(gpu))
    return count(group.results) / (waves * gpu.sms * form.rows * form.columns)


def _streams_siblings(group: Matmuls) -> bool:
    """Thin products are bound by memory, where a launch for each costs more than any kernel can gain."""
    return len(group.products) > 1 and min(count(group.m), count(group.n)) <= MOST_COLUMNS


def _library_time(group: Matmuls, gpu: Gpu, aligned: bool) -> float:
    """It errs on the library's side: it takes tiles that fit perfectly, and passes that start in the cache."""
    size, results = group.dtype.size, count(group.results)
    rate, total = gpu.rates.tensor_flops_per_us * gpu.sms * 2 / size, 0.0
    for each in group.products:
        moved = (results + count(each.left.leaves) + count(each.right.leaves)) * size
        ideal = together(2 * results * count(each.func.reduced) / rate, moved / gpu.rates.memory_bytes_per_us)
        total += gpu.rates.launch_us + ideal / (1 if aligned else UNALIGNED_SHARE)
    passes = [operand.bytes + count(operand.value.leaves) * size for operand in group.operands if operand.is_computed]
    if not group.is_plain:
        finishing = group.traffic - sum(operand.bytes for operand in group.operands)
        passes.append(max(0, finishing + len(group.products) * results * size))
    return total + sum(
        FOLLOWING_LAUNCH + (moved - min(moved / 3, CACHED)) / gpu.rates.memory_bytes_per_us for moved in passes
    )


def _ranked(fusion: Fusion, gpu: Gpu) -> list[tuple[float, Recipe]]:
    timed: list[tuple[float, Recipe]] = []
    for turned in (False, True):
        group = Matmuls(fusion, turned)
        if turned and count(group.n) > MOST_COLUMNS:
            break  # turning only helps to put a thin side where tiles can be narrow
        timed += [(time, Recipe(tensor_cores, **asdict(form))) for time, form in timed_forms(group, gpu)]
        timed += [(time, Recipe(streamed, **asdict(form))) for time, form in timed_streams(group, gpu)]
    return sorted(timed, key=lambda pair: pair[0])
