"""Picks the strategy for a fusion on a GPU."""

from ingot.machines import WARP, Gpu
from ingot.strategies.gpu import columns, interleaved, pointwise, rows, scan, scatter, stencils
from ingot.strategies.gpu.common import busy_sms, launch_elements
from ingot.strategies.gpu.inner_outer import can_cross
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe

__all__ = ["can_cross", "can_revisit", "fits_a_block", "recipes"]


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if problem.scans:
        return scan.recipes(problem, gpu)
    if problem.scatters:
        return scatter.recipes(problem, gpu)
    plain = _by_shape(problem, gpu)
    return [*patched, plain[0]] if (patched := stencils.recipes(problem, gpu)) else plain


def _by_shape(problem: Problem, gpu: Gpu) -> list[Recipe]:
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
