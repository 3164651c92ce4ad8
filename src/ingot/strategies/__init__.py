"""Automatic schedules: short recipes over the public steps, chosen by rule.

`recipes` schedules a fusion. `objections` tells the planner beforehand which fusions that can be done for, so a
strategy that learns a new shape of kernel lifts an objection here, and the planner then fuses it.
"""

from collections.abc import Iterator, Sequence

from ingot.ir.fusion import Fusion
from ingot.machines import Cpu, Gpu, Machine
from ingot.schedule import Schedule
from ingot.strategies import chain, cpu, gemm, gpu, limits
from ingot.strategies.gpu.row_scatters import can_scatter_rows
from ingot.strategies.limits import can_revisit
from ingot.strategies.problem import Problem
from ingot.strategies.proposal import Objection, Placed, Proposal
from ingot.strategies.recipe import Recipe

__all__ = ["Recipe", "automatic", "can_revisit", "can_scatter_rows", "is_gemm", "objections", "recipes"]


def recipes(fusion: Fusion, machine: Machine) -> list[Recipe]:
    """The schedules of a fusion that are worth timing. The first is the rule's choice."""
    if not isinstance(machine, Cpu) and (tiled := chain.recipes(fusion, machine) or gemm.recipes(fusion, machine)):
        return tiled
    problem = Problem(fusion)
    return cpu.recipes(problem, machine) if isinstance(machine, Cpu) else gpu.recipes(problem, machine)


def automatic(fusion: Fusion, machine: Machine) -> Schedule:
    return recipes(fusion, machine)[0].schedule(fusion, machine)


def is_gemm(members: Sequence[Placed], machine: Machine) -> bool:
    """Whether the GEMM strategies would get their kernel. A CPU's products fuse as ordinary reductions."""
    return isinstance(machine, Gpu) and any(member.contraction for member in members)


def objections(proposal: Proposal, machine: Machine) -> Iterator[Objection]:
    """Why no strategy could give a proposed kernel a good schedule. Only the first is sure to be meaningful."""
    yield from limits.state_objections(proposal)
    if any(member.scanned is not None for member in proposal.members):
        yield from limits.scan_objections(proposal, machine)
    elif isinstance(machine, Gpu) and is_gemm(proposal.members, machine):
        yield from gemm.objections(proposal.members, machine)
    else:
        yield from limits.row_objections(proposal, machine)
