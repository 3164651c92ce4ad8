"""Picks the strategy for a fusion on a GPU."""

from ingot.machines import WARP, Gpu
from ingot.strategies.estimate import estimate_us
from ingot.strategies.gpu import (
    columns,
    interleaved,
    patches,
    pointwise,
    row_scatters,
    rows,
    scan,
    scatter,
    tall,
    tile_shapes,
)
from ingot.strategies.gpu.common import busy_sms, launch_elements
from ingot.strategies.gpu.inner_outer import can_cross
from ingot.strategies.gpu.patches import can_hold_patch
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import FEW_RIVALS, Recipe

__all__ = ["can_cross", "can_hold_patch", "can_revisit", "fits_a_block", "recipes"]


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if problem.scans:
        return scan.recipes(problem, gpu)
    if problem.scatters:
        return scatter.recipes(problem, gpu)
    if fitted := row_scatters.recipes(problem, gpu) or tall.recipes(problem, gpu):
        return fitted
    if any(func.reduced != problem.rows for func in problem.crossing):
        return patches.recipes(problem, gpu)
    plain = _plain_recipes(problem, gpu)
    tiles = tile_shapes.recipes(problem, gpu)
    if not tiles:
        return plain
    distinct = {dict(recipe.knobs)["lengths"]: recipe for recipe in reversed(tiles)}
    rivals = [plain[0], *[recipe for recipe in tiles if recipe in distinct.values()][: gpu.kernels.tiles.most_rivals]]
    return list(dict.fromkeys([_fastest(rivals, problem, gpu), *rivals, *tiles, *plain[:FEW_RIVALS]]))


def _fastest(rivals: list[Recipe], problem: Problem, gpu: Gpu) -> Recipe:
    """The first that no other is clearly faster than. The launch is left out, so that small kernels differ too."""
    times = [estimate_us(recipe.schedule(problem.fusion, gpu)) - gpu.rates.launch_us for recipe in rivals]
    return next(each for each, us in zip(rivals, times, strict=True) if us <= min(times) * gpu.kernels.tiles.least_gain)


def _plain_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """Those that walk all the tensors in one order."""
    if not problem.columns:
        return pointwise.recipes(problem, gpu)
    if problem.along_rows or problem.crossing:
        return list(dict.fromkeys(interleaved.recipes(problem, gpu) or rows.recipes(problem, gpu)))
    return columns.recipes(problem, gpu)


def can_revisit(gpu: Gpu, rows: int, columns: int, along_rows: bool) -> bool:
    if along_rows and columns <= gpu.kernels.rows.most_block_elements * gpu.largest_cluster:
        return True
    rows_per_block = 1 if along_rows else min(rows, WARP)
    return rows_per_block * columns <= launch_elements(gpu) or rows // rows_per_block >= busy_sms(gpu)


def fits_a_block(gpu: Gpu, columns: int, along_rows: bool) -> bool:
    """Whether a row can stay in one block's registers between passes, and leave room for other blocks."""
    rows_per_block = 1 if along_rows else WARP
    return rows_per_block * columns <= gpu.kernels.rows.most_block_elements
