"""How all the CPU's strategies cut up loops: into lanes, into tasks, and into levels of a sum."""

import math
from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.rewrite import walk
from ingot.machines import CACHE_LINE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, factored, merged, split
from ingot.strategies.problem import Problem, count, divide_up, most, power_of_two_above, powers_of_two

LANE_BYTES = 4  # float32, in which narrower floats are computed too
SHORT = 4  # the lanes of the narrowest vector that a CPU has. An axis no longer than this would leave most lanes idle
MOST_ADDED = 32  # to one accumulator, so that the error grows with the logarithm of a sum's length
MOST_ADDED_UNSPLIT = 2 * MOST_ADDED  # a loop that is barely longer is not worth another level of code
MOST_ADDED_SYMBOLIC = 8 * MOST_ADDED  # its last level runs masked to the end, which must stay a small part of it
LEAST_EVEN = 5 / 8  # of a wanted factor, that one which leaves no masked remainder may be


def cpu_of(s: Schedule) -> Cpu:
    assert isinstance(s.machine, Cpu)
    return s.machine


def native_lanes(problem: Problem, cpu: Cpu) -> int:
    """How many of the widest numbers fill a register. Indices and what is computed once for a row do not count."""
    gathers = [access.value for access in problem.accesses if access.value is not None and access.value.loaded]
    indices = set(walk(gathers)).difference(gathers)
    moving = {access.element_bytes for access in problem.heavy if access.value not in indices} or {LANE_BYTES}
    floats = {value.dtype.size for value in problem.fusion.values if value.dtype.is_float and value.leaves}
    states = {min(LANE_BYTES, dtype.size) for func in problem.reductions for dtype in func.dtypes}
    return cpu.vector_bytes // max(moving | floats | states)


def line_lanes(problem: Problem) -> int:
    """How many lanes fill a cache line of each large output."""
    return max((CACHE_LINE // a.element_bytes for a in problem.heavy if a.func is not None), default=1)


def side_by_side(problem: Problem, cpu: Cpu, row: Var, lanes: int, streams: bool) -> int:
    """The lanes of several vectors, which hide each other's latency, if a row has room for them.

    They also put more loads before each streamed store. A load waits for such a store to the same place in another
    page, and tensors often lie just a line or two apart.
    """
    costs = cpu.kernels.vectors
    if problem.cost > costs.most_ops:
        return lanes
    length = row.extent.constant or int(max(0, row.extent.lo)) | 1  # a symbolic one counts as short and odd
    unit = max(lanes, CACHE_LINE // LANE_BYTES) if streams else lanes
    if problem.cost > cpu.kernels.cheap_ops:  # more vectors would spill
        unit = native_lanes(problem, cpu)
    longest = min(costs.together * unit, costs.most_lanes)
    widths = (lanes * vectors for vectors in powers_of_two(2 * costs.together))
    fitting = [n for n in widths if n <= longest and -length % n <= length / costs.least_elements_per_idle_lane]
    return max(fitting, default=lanes)


def has_few_states(problem: Problem, cpu: Cpu) -> bool:
    """Whether the registers hold several vectors of each accumulator."""
    return sum(len(func.dtypes) for func in problem.reductions) <= cpu.kernels.vectors.most_states


def evenly(loop: Var, longest: int) -> int:
    """A factor of at most `longest` that divides a loop, if one is nearly as long. Else it leaves little over."""
    length = most(loop.extent)
    factor = math.ceil(length / math.ceil(length / max(1, longest)))
    return next((n for n in range(factor, int(factor * LEAST_EVEN), -1) if length % n == 0), factor)


def vector_loops(stage: Stage, axes: Sequence[Var], lanes: int) -> tuple[list[Var], Var]:
    """Splits lanes off the innermost of `axes`, taking in outer ones while that is short."""
    inner = innermost(axes)
    trip, lane = split(stage, merged(stage, inner), min(lanes, power_of_two_above(count(inner))))
    return [*axes[: -len(inner)], trip], lane


def innermost(axes: Sequence[Var]) -> list[Var]:
    outer = list(axes[:-1])
    inner = [axes[-1]]
    while outer and count(inner) <= SHORT and inner[0].extent.constant is not None:
        inner.insert(0, outer.pop())
    return inner


def task_elements(cpu: Cpu) -> int:
    """How many elements of a cheap kernel pay for a thread."""
    return power_of_two_above(cpu.kernels.task_launches * cpu.rates.launch_us * cpu.rates.core_elements_per_us)


def task_size(problem: Problem, cpu: Cpu) -> int:
    """The same for this fusion, whose points may have more arithmetic, more tensors or more passes."""
    cheap = cpu.kernels.cheap_ops
    traffic = max(1, len(problem.heavy) // 2, len(problem.passes))
    return task_elements(cpu) * cheap // max(cheap, 2 * problem.cost) // traffic


def tasks(stage: Stage, loops: Sequence[Var], work: int, size: int) -> dict[Var, str]:
    """Cuts `loops` into tasks of `size` points, if one iteration has `work`. The innermost stay plain loops."""
    outer = list(loops)
    serial: list[Var] = []
    while outer and work * most(outer[-1].extent) <= size:
        work *= most(outer[-1].extent)
        serial.insert(0, outer.pop())
    if not outer:
        return dict.fromkeys(serial, "serial")
    last = outer.pop()
    chunk, inside = split(stage, last, evenly(last, size // work))
    return {merged(stage, [*outer, chunk]): "block.x"} | dict.fromkeys([inside, *serial], "serial")


def bundles(stage: Stage, problem: Problem, rows: Sequence[Var], bundle: int) -> tuple[dict[Var, str], Var]:
    """Shares out rows so many at a time. Returns the loops over bundles, and the one within a bundle."""
    outer, inside = split(stage, merged(stage, rows), bundle)
    work = bundle * count(problem.axes) // count(rows)
    return tasks(stage, [outer], work, task_size(problem, cpu_of(stage.schedule))), inside


def levels(stage: Stage, loop: Var, problem: Problem) -> list[Var]:
    """Cuts a long loop of a floating-point sum into nested short ones, outermost first."""
    rounds = any(
        func.combiner.name in ("add", "moments", "pivoted_moments") and func.dtypes[0].is_float
        for func in problem.reductions
    )
    longest = MOST_ADDED_UNSPLIT if loop.extent.constant is not None else MOST_ADDED_SYMBOLIC
    inner: list[Var] = []
    left = most(loop.extent)  # counted apart, since an extent with no known maximum has none after a split either
    while rounds and left > longest:
        loop, level = split(stage, loop, evenly(loop, MOST_ADDED))
        left = min(most(loop.extent), divide_up(left, most(level.extent)))
        inner.insert(0, level)
    return [loop, *inner]


def factor_out(stage: Stage, loops: Sequence[Var]) -> list[Stage]:
    """Gives each of these nested reduction loops an accumulator of its own. Returns their stages, innermost first."""
    return [factored(stage, [loop]) for loop in reversed(loops)]


def fold_lanes(stage: Stage, lane: Var) -> list[Stage]:
    """Combines the lanes four to one until few are left, which is quicker and more exact than one by one."""
    folds = []
    while most(lane.extent) > SHORT:
        quarter, lane = split(stage, lane, max(SHORT, most(lane.extent) // 4))
        folds.append(factored(stage, [quarter]))
        bind(folds[-1], {quarter: "unroll", lane: "vector"})
    bind(stage, {lane: "unroll"})
    return folds
