"""Picks the strategy for a fusion on a GPU."""

from ingot.machines import WARP, Gpu
from ingot.strategies.gpu import (
    columns,
    interleaved,
    nested_rows,
    pointwise,
    row_scatters,
    rows,
    scan,
    scatter,
    short_reductions,
    stencils,
    tall,
    tile_recipes,
)
from ingot.strategies.gpu.choice import fastest_first
from ingot.strategies.gpu.common import busy_sms, launch_elements
from ingot.strategies.gpu.inner_outer import can_cross
from ingot.strategies.gpu.short_reductions import fits_a_tile
from ingot.strategies.gpu.slabs import slab_points
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import FEW_RIVALS, Recipe

__all__ = ["can_cross", "can_revisit", "fits_a_block", "fits_a_tile", "recipes"]


def recipes(problem: Problem, gpu: Gpu, enough_us: float = 0) -> list[Recipe]:
    """The first is the fastest, or one that takes at most `enough_us`."""
    found = _recipes(problem, gpu, enough_us)
    if found[0].strategy in (pointwise.flat, rows.rows_in_registers) and (slab := slab_points(problem, gpu)):
        return [found[0].but(slab=slab), *found]  # the estimate does not know what L2 keeps
    return found


def _recipes(problem: Problem, gpu: Gpu, enough_us: float) -> list[Recipe]:
    if problem.scans:
        return scan.recipes(problem, gpu)
    if problem.scatters:
        return scatter.recipes(problem, gpu)
    costs = gpu.kernels.choice
    launches = sum(access.bytes for access in problem.heavy) / gpu.rates.launch_bytes
    is_long = launches >= costs.least_launches
    if fitted := row_scatters.recipes(problem, gpu):
        return fastest_first(fitted, problem, gpu, enough_us) if is_long else fitted
    if fitted := tall.recipes(problem, gpu):
        return fitted
    if any(func.reduced != problem.rows for func in problem.crossing):
        nested = nested_rows.recipes(problem, gpu) + short_reductions.recipes(problem, gpu)
        return fastest_first(nested, problem, gpu, enough_us)
    first, *others = _plain_recipes(problem, gpu)
    if patches := stencils.recipes(problem, gpu):
        return [*patches, first]
    tiles = tile_recipes.recipes(problem, gpu)
    narrower = _narrower_recipes(first, problem, gpu) if is_long else []
    found = list(dict.fromkeys([first, *narrower, *tiles, *others[: FEW_RIVALS if tiles else None]]))
    is_in_doubt = launches >= costs.least_tiled_launches if tiles else is_long and bool(problem.columns or narrower)
    return fastest_first(found, problem, gpu, enough_us) if is_in_doubt else found


def _narrower_recipes(first: Recipe, problem: Problem, gpu: Gpu) -> list[Recipe]:
    """A load that is no vector touches more cache lines, the further apart the threads of a warp are."""
    lanes = dict(first.knobs).get("lanes", 1)
    narrow = gpu.kernels.most_narrow_lanes
    if lanes <= narrow or not problem.loads_lane_by_lane(lanes):
        return []
    return _plain_recipes(Problem(problem.fusion, narrow), gpu)[:1]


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
