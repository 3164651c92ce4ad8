"""Automatic schedules: short recipes over the public steps, chosen by rule."""

from ingot.ir.fusion import Fusion
from ingot.machines import Cpu, Machine
from ingot.schedule import Schedule
from ingot.strategies import cpu, gemm, gpu
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe

__all__ = ["Recipe", "automatic", "can_cross", "can_revisit", "recipes"]


def recipes(fusion: Fusion, machine: Machine) -> list[Recipe]:
    """The ways to schedule a fusion that are worth timing. The first is the rule's choice."""
    if not isinstance(machine, Cpu) and (tiled := gemm.recipes(fusion, machine)):
        return tiled
    problem = Problem(fusion)
    return cpu.recipes(problem, machine) if isinstance(machine, Cpu) else gpu.recipes(problem, machine)


def automatic(fusion: Fusion, machine: Machine) -> Schedule:
    return recipes(fusion, machine)[0].schedule(fusion, machine)


def can_revisit(machine: Machine, rows: int, columns: int, along_rows: bool) -> bool:
    """Whether one kernel can reduce each row and then go over it again, and still keep the machine busy."""
    if isinstance(machine, Cpu):
        return cpu.can_revisit(machine, rows, columns, along_rows)
    return gpu.can_revisit(machine, rows, columns, along_rows)


def can_cross(machine: Machine, columns: int) -> bool:
    """Whether one kernel can reduce along the rows and across them in the same pass."""
    return cpu.can_cross(machine, columns) if isinstance(machine, Cpu) else gpu.can_cross(machine, columns)
