"""Picks the strategy for a fusion on the CPU. docs/internals/cpu.md gives the reasons."""

from ingot.machines import Cpu
from ingot.strategies.cpu import columns, ordered, pointwise, products, rows
from ingot.strategies.cpu.limits import order_objections
from ingot.strategies.cpu.rows import can_cross
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe

__all__ = ["can_cross", "can_revisit", "order_objections", "recipes"]


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    if problem.scans or problem.scatters:
        return ordered.recipes(problem, cpu)
    if not problem.columns:
        return pointwise.recipes(problem, cpu)
    if tiled := products.recipes(problem, cpu):
        return tiled
    if problem.along_rows or problem.crossing:
        return rows.recipes(problem, cpu)
    return columns.recipes(problem, cpu)


def can_revisit(cpu: Cpu, count: int, length: int, along_rows: bool) -> bool:
    if not along_rows:
        return length <= cpu.kernels.columns.most_revisited_lines
    costs = cpu.kernels.rows
    return length <= (costs.most_revisited_elements if count >= cpu.cores else costs.most_core_elements)
