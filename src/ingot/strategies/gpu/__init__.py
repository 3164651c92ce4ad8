"""Picks the strategy for a fusion on a GPU."""

from ingot.machines import WARP, Gpu
from ingot.strategies.gpu import columns, interleaved, pointwise, row_scatters, rows, scan, scatter, tall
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
    if within_rows := row_scatters.recipes(problem, gpu):
        return within_rows
    if not problem.columns:
        return pointwise.recipes(problem, gpu)
    if tiled := tall.recipes(problem, gpu):
        return tiled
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
