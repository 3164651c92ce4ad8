"""Picks the strategy for a fusion on a GPU."""

from ingot.machines import WARP, Gpu
from ingot.strategies.gpu import columns, interleaved, ordered, pointwise, rows
from ingot.strategies.gpu.inner_outer import can_cross
from ingot.strategies.gpu.long_rows import ONE_BLOCK_COLUMNS
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe

__all__ = ["can_cross", "can_revisit", "fits_a_block", "recipes"]

ONE_BLOCK_ELEMENTS = 1 << 15  # a block goes over this many in less time than another launch takes


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if problem.scans:
        return ordered.scan_recipes(problem, gpu)
    if problem.scatters:
        return ordered.scatter_recipes(problem, gpu)
    if not problem.columns:
        return pointwise.recipes(problem, gpu)
    if problem.along_rows or problem.crossing:
        return list(dict.fromkeys(interleaved.recipes(problem, gpu) or rows.recipes(problem, gpu)))
    return columns.recipes(problem, gpu)


def can_revisit(gpu: Gpu, rows: int, columns: int, along_rows: bool) -> bool:
    if along_rows and columns <= ONE_BLOCK_COLUMNS * gpu.largest_cluster:
        return True
    rows_per_block = 1 if along_rows else min(rows, WARP)
    return rows_per_block * columns <= ONE_BLOCK_ELEMENTS or rows // rows_per_block >= gpu.sms // 2


def fits_a_block(columns: int, along_rows: bool) -> bool:
    """Whether a row can stay in one block's registers between passes, and leave room for other blocks."""
    return columns <= ONE_BLOCK_COLUMNS if along_rows else columns * WARP <= ONE_BLOCK_ELEMENTS
