"""Picks the strategy for a fusion on a GPU."""

from ingot.ir.machine import WARP, Gpu
from ingot.strategies.gpu import columns, pointwise, rows
from ingot.strategies.gpu.rows import can_cross
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe

__all__ = ["can_cross", "can_hold", "can_revisit", "recipes"]

ONE_BLOCK_ELEMENTS = 1 << 15  # a block goes over this many in less time than another launch takes


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if not problem.columns:
        return pointwise.recipes(problem, gpu)
    if problem.along_rows or problem.crossing:
        return list(dict.fromkeys(rows.recipes(problem, gpu)))
    return columns.recipes(problem, gpu)


def can_revisit(gpu: Gpu, rows: int, columns: int, along_rows: bool) -> bool:
    if along_rows and can_hold(gpu, columns, along_rows, at_any_cost=gpu.is_hopper):
        return True
    rows_per_block = 1 if along_rows else min(rows, WARP)
    return rows_per_block * columns <= ONE_BLOCK_ELEMENTS or rows // rows_per_block >= gpu.processors // 2


def can_hold(gpu: Gpu, columns: int, along_rows: bool, at_any_cost: bool) -> bool:
    """Whether a row can stay on the chip between passes. Short of `at_any_cost`, it must leave room for others."""
    if not along_rows:
        return columns * WARP <= ONE_BLOCK_ELEMENTS
    return columns <= rows.ONE_BLOCK_COLUMNS * (1 if not at_any_cost else rows.CLUSTER if gpu.is_hopper else 2)
