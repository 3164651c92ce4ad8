"""Automatic schedules: short recipes over the public steps, chosen by rule.

`recipes` schedules a fusion. `objections` tells the planner beforehand which fusions that can be done for, so a
strategy that learns a new shape of kernel lifts an objection here, and the planner then fuses it.
"""

from collections.abc import Callable, Iterator, Sequence

from ingot.ir.fusion import Fusion
from ingot.machines import Cpu, Gpu, Machine
from ingot.schedule import Schedule
from ingot.strategies import chain, cpu, depthwise, gemm, gpu, limits
from ingot.strategies.gpu.choice import moving_us, recipe_us
from ingot.strategies.gpu.spills import B, fastest_as_built, slowdown
from ingot.strategies.limits import can_revisit
from ingot.strategies.orders import disagree
from ingot.strategies.problem import Problem
from ingot.strategies.proposal import Objection, Placed, Proposal
from ingot.strategies.recipe import Recipe

__all__ = [
    "Recipe",
    "automatic",
    "can_revisit",
    "doubt",
    "floor_us",
    "is_gemm",
    "least_us",
    "objections",
    "recipes",
    "unless_it_spills",
]


def recipes(fusion: Fusion, machine: Machine, enough_us: float = 0) -> list[Recipe]:
    """The schedules of a fusion that are worth timing. The first is the rule's choice."""
    if not isinstance(machine, Cpu) and (tiled := chain.recipes(fusion, machine) or gemm.recipes(fusion, machine)):
        return tiled
    if not isinstance(machine, Cpu) and (patches := depthwise.recipes(fusion, machine)):
        return patches
    problem = Problem(fusion)
    return cpu.recipes(problem, machine) if isinstance(machine, Cpu) else gpu.recipes(problem, machine, enough_us)


def automatic(fusion: Fusion, machine: Machine) -> Schedule:
    return recipes(fusion, machine)[0].schedule(fusion, machine)


def unless_it_spills(first: B, fusion: Fusion, machine: Machine, build: Callable[[Schedule], B]) -> B:
    """`first` is the automatic schedule, built. GEMMs and chains count their registers themselves."""
    if not isinstance(machine, Gpu) or slowdown(first, machine) < machine.kernels.choice.least_gain:
        return first
    if chain.recipes(fusion, machine) or gemm.recipes(fusion, machine):
        return first
    estimates = depthwise.estimates(fusion, machine) or {
        recipe: recipe_us(fusion, recipe, machine)
        for recipe in recipes(fusion, machine)[: machine.kernels.choice.most_estimates]
    }
    return fastest_as_built(first, estimates, machine, lambda recipe: build(recipe.schedule(fusion, machine)))


def least_us(fusion: Fusion, machine: Gpu, enough_us: float = 0) -> float:
    """How long the rule's choice takes, by estimate. The search may end at any time within `enough_us`."""
    if depthwise.is_stencil(fusion):
        return depthwise.least_us(fusion, machine)
    if gemm.is_on_tensor_cores(fusion, machine):
        return gemm.fused_us(fusion, machine)
    return recipe_us(fusion, recipes(fusion, machine, enough_us)[0], machine)


def floor_us(fusion: Fusion, machine: Gpu) -> float:
    """No estimate of it is less."""
    costs = machine.kernels.estimate
    return costs.start_us + (1 - costs.warm_share) * moving_us(Problem(fusion), machine)


def doubt(proposal: Proposal, machine: Gpu) -> str | None:
    """Why a kernel that saves traffic might still be slower than its parts."""
    members = proposal.members
    if is_gemm(members, machine):
        return gemm.doubt(members, machine)  # otherwise it is weighed against the library once it is whole
    if depthwise.has_taps(members):
        return "a convolution is short of registers and instructions"
    frame = proposal.frame
    if limits.reduces_in_tiles(proposal, machine):
        return "they reduce along different axes"
    accesses = {access for member in members for access in (*member.reads, member.write)}
    most_bytes = frame.row_count * frame.column_count * sum(access.size for access in accesses)
    if most_bytes < machine.kernels.choice.least_tiled_launches * machine.rates.launch_bytes:
        return None
    if disagree(access.address for access in accesses):
        return "their tensors lie in different orders in memory"
    is_crossed = frame.leading not in frame.columns and any(member.kept == frame.columns for member in members)
    return "they reduce along different axes" if frame.columns and is_crossed else None


def is_gemm(members: Sequence[Placed], machine: Machine) -> bool:
    """Whether the GEMM strategies would get their kernel. A CPU's products fuse as ordinary reductions."""
    return isinstance(machine, Gpu) and any(member.contraction for member in members)


def objections(proposal: Proposal, machine: Machine) -> Iterator[Objection]:
    """Why no strategy could give a proposed kernel a good schedule. Only the first is sure to be meaningful."""
    yield from limits.state_objections(proposal)
    if isinstance(machine, Gpu) and depthwise.has_taps(proposal.members):
        yield from depthwise.objections(proposal.members)
    elif any(member.scanned is not None for member in proposal.members):
        yield from limits.scan_objections(proposal, machine)
    elif isinstance(machine, Gpu) and is_gemm(proposal.members, machine):
        yield from gemm.objections(proposal.members, machine)
    elif not limits.reduces_in_tiles(proposal, machine):
        yield from limits.row_objections(proposal, machine)
    if isinstance(machine, Cpu):  # a GPU's are priced
        yield from cpu.depthwise.objections(proposal)
        yield from cpu.order_objections(proposal, machine)
