"""Chooses among the matmul strategies, and between our kernel and the library's, from estimates of their times."""

from dataclasses import asdict

from ingot.ir.funcs import Reduce
from ingot.ir.fusion import Fusion, domain
from ingot.ir.machine import Gpu
from ingot.schedule.roles import products
from ingot.strategies.matmul import tiny
from ingot.strategies.matmul.forms import timed_forms
from ingot.strategies.matmul.group import Matmuls, prelude_of
from ingot.strategies.matmul.rates import LAUNCH, MEMORY_RATE, TENSOR_RATE, overlapped
from ingot.strategies.matmul.scheduler import tensor_cores
from ingot.strategies.matmul.thin import MOST_COLUMNS, streamed, timed_streams
from ingot.strategies.problem import Problem, count
from ingot.strategies.recipe import Recipe

LIBRARY_SHARE = 0.95  # of the tensor cores' rate that the library reaches on aligned shapes
UNALIGNED_SHARE = 0.25  # of its own speed, on others
DOUBT = 0.06  # of what we estimate for our kernel beyond its traffic, which the library has too
MOST_RECIPES = 8


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    """The most promising first. There are none if the fusion is better off as an ordinary reduction."""
    if not _is_tiled(fusion):
        return tiny.recipes(Problem(fusion), gpu) if products(fusion.funcs) else []
    ranked = [recipe for _, recipe in _ranked(fusion, gpu)]
    best_of_each = {recipe.strategy: recipe for recipe in reversed(ranked)}.values()
    return list(dict.fromkeys([*ranked[: MOST_RECIPES - 1], *best_of_each]))


def _is_tiled(fusion: Fusion) -> bool:
    """Tensor cores show only the sums, so nothing else may range over K, as a Func that keeps the terms does."""
    found = [each.func for each in products(fusion.funcs)]
    others = [func for func in fusion.funcs if func not in (*found, *prelude_of(fusion))] if found else []
    if not found or any(not set(domain(func)) <= set(found[0].axes) for func in others):
        return False
    return count(found[0].axes) > tiny.MOST_RESULTS or sum(isinstance(func, Reduce) for func in fusion.funcs) > 1


def beats_library(fusion: Fusion, gpu: Gpu, computed: bool, aligned: bool) -> bool:
    """`computed` says that the library would need an operand stored first, and `aligned` that they are aligned."""
    problem = Problem(fusion)
    if not products(fusion.funcs):  # one side is a single row, so this is a reduction at the speed of memory
        return bool(problem.columns) and problem.along_rows and (computed or not aligned or len(fusion.funcs) > 2)
    group = Matmuls(fusion)
    plain, traffic = group.is_plain and not computed, sum(access.bytes for access in problem.accesses)
    aligned &= group.extent(group.n).divisor * group.dtype.size % 16 == 0
    if plain and aligned:
        return False
    size = group.dtype.size
    rate = TENSOR_RATE * gpu.processors * 2 / size * LIBRARY_SHARE
    results, library = count(group.results), 0.0
    for each in group.products:
        moved = (results + count(each.left.leaves) + count(each.right.leaves)) * size
        ideal = max(2 * results * count(each.func.reduced) / rate, moved / MEMORY_RATE)
        library += LAUNCH + ideal / (1 if aligned else UNALIGNED_SHARE)
    library += sum(
        LAUNCH + (operand.bytes + count(operand.value.leaves) * size) / MEMORY_RATE
        for operand in group.operands
        if operand.is_computed
    )
    if not group.is_plain:
        finishing = traffic - sum(operand.bytes for operand in group.operands) + len(group.products) * results * size
        library += LAUNCH + max(0, finishing) / MEMORY_RATE
    floor = traffic / MEMORY_RATE
    ours = _ranked(fusion, gpu)[0][0] if _is_tiled(fusion) else LAUNCH + 1.5 * floor
    return ours + DOUBT * (ours - floor) < library


def _ranked(fusion: Fusion, gpu: Gpu) -> list[tuple[float, Recipe]]:
    traffic = sum(access.bytes for access in Problem(fusion).accesses) / MEMORY_RATE
    timed: list[tuple[float, Recipe]] = []
    for turned in (False, True):
        group = Matmuls(fusion, turned)
        if turned and count(group.n) > MOST_COLUMNS:
            break  # turning only helps to put a thin side where tiles can be narrow
        timed += [(busy, Recipe(tensor_cores, **asdict(form))) for busy, form in timed_forms(group, gpu)]
        timed += [(busy, Recipe(streamed, **asdict(form))) for busy, form in timed_streams(group, gpu)]
    return sorted(((overlapped(busy, traffic), recipe) for busy, recipe in timed), key=lambda pair: pair[0])
