"""Scans and scatters on the CPU. Tasks and vectors take the axes that need not run in order."""

from ingot.index import Var
from ingot.ir.rewrite import walk
from ingot.machines import Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, hold_elements, split, without
from ingot.strategies.cpu.loops import LANE_BYTES, cpu_of, task_elements, tasks
from ingot.strategies.problem import Problem, clamp, cost_of, count, divide_up, most, power_of_two_above
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    return [Recipe(in_order, lanes=cpu.vector_bytes // LANE_BYTES)]


def in_order(s: Schedule, problem: Problem, lanes: int) -> None:
    """The innermost axis gives the vectors. If it is ordered, only the work around the scan or the store uses them."""
    if not problem.axes:
        return
    lead = s.stage_of(problem.scans[0]) if problem.scans else s.stages[-1]
    ordered = [axis for axis in lead.axes if axis in lead.ordered_axes]
    free = [axis for axis in lead.axes if axis not in ordered]
    inner = (problem.columns if problem.along_rows else problem.rows)[-1] if problem.scans else lead.axes[-1]
    lanes = min(lanes, power_of_two_above(most(inner.extent)))
    if inner in ordered:
        hold_elements(s, problem)
        if problem.scatters and cost_of(walk(lead.bodies[:1])) >= cpu_of(s).kernels.ordered.least_vectorised_ops:
            lead.cache(lead.bodies[0])
    model = next((stage for stage in s.stages if not stage.ordered), lead)
    if inner in ordered:
        loops, lane = _lanes_along(model, problem, free, ordered, inner, lanes)
    else:
        loops, lane = _lanes_across(model, free, ordered, inner, lanes)
    bind(model, loops | {lane: "unroll" if lane in model.ordered else "vector"})
    s.transform_like(model)
    for stage in without(s.stages, [model]):
        stage.compute_with(model, -2)


def _lanes_along(
    model: Stage, problem: Problem, free: list[Var], ordered: list[Var], inner: Var, lanes: int
) -> tuple[dict[Var, str], Var]:
    """Returns the loops around a vector, and its lanes. Long rows of a scan are interleaved, a vector each."""
    cpu = cpu_of(model.schedule)
    costs = cpu.kernels.ordered
    vector, lane = split(model, inner, lanes)
    together: list[Var] = []
    has_many_rows = count(free[-1:]) >= costs.interleaved_rows * cpu.cores
    if problem.scans and has_many_rows and count(ordered) >= costs.least_interleaved_elements:
        groups, *together = split(model, free[-1], costs.interleaved_rows)
        free = [*free[:-1], groups]
    loops = tasks(model, free, count(ordered + together), task_elements(cpu))
    return loops | dict.fromkeys([*ordered[:-1], vector], "serial") | dict.fromkeys(together, "unroll"), lane


def _lanes_across(
    model: Stage, free: list[Var], ordered: list[Var], inner: Var, lanes: int
) -> tuple[dict[Var, str], Var]:
    """The same, where a task takes a strip of vectors down the ordered axes."""
    cpu = cpu_of(model.schedule)
    costs = cpu.kernels.ordered
    vectors = divide_up(most(inner.extent), lanes)
    wanted = divide_up(cpu.cores, count(free[:-1]))
    width = min(vectors, clamp(divide_up(vectors, wanted), costs.least_strip_vectors, costs.most_strip_vectors))
    strip, vector, lane = split(model, inner, width, lanes)
    loops = tasks(model, [*free[:-1], strip], count(ordered) * width * lanes, task_elements(cpu))
    return loops | dict.fromkeys([*ordered, vector], "serial"), lane
