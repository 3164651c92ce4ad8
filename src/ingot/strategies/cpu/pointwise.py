"""Fusions with no reduction: vectors along the output."""

import math

from ingot.index import Var, stride_of
from ingot.machines import CACHE_LINE, Cpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, merged, split, without
from ingot.strategies.cpu import tiles, traffic
from ingot.strategies.cpu.loops import (
    bundles,
    cpu_of,
    evenly,
    innermost,
    line_lanes,
    native_lanes,
    side_by_side,
    task_size,
    tasks,
)
from ingot.strategies.problem import GlobalAccess, Problem, count, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_UNROLLED = 8  # vectors of a row. The code, and the time to build it, grow with them


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    streams = traffic.outgrows_cache(problem, cpu) and not _gathers(problem)
    fetches = traffic.outgrows_core(problem, cpu)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    if problem.axes and (streams or problem.cost > cpu.kernels.cheap_ops) and _is_along_memory(problem):
        if streams and len(_row_axes(problem, cpu, 2 * lanes)) > 1:
            lanes = min(2 * lanes, cpu.kernels.vectors.most_lanes)
        else:
            lanes = side_by_side(problem, cpu, problem.axes[-1], lanes, streams)
    strategy = tiles.transposed if tiles.crosswise(problem) else blocked if _scattered_runs(problem, cpu) else flat
    best = Recipe(strategy, lanes=lanes, streams=streams, fetches=fetches)
    return list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False)]))


def _gathers(problem: Problem) -> bool:
    """Whether a large tensor is loaded lane by lane. Such a load waits for the streamed stores before it to drain."""
    inner = innermost(problem.axes) if problem.axes else []
    crosswise = tiles.crosswise(problem)
    for access in problem.heavy:
        if access.value is None or access in crosswise:
            continue
        strides = [stride_of(access.address, axis) for axis in inner]
        is_looked_up = any(axis in index.source.leaves for index in access.value.loaded for axis in inner)  # type: ignore[attr-defined]
        is_cut_up = len(inner) > 1 and not access.value.mask.leaves.isdisjoint(inner)
        if is_looked_up or is_cut_up or any(stride is None or stride.lo > CACHE_LINE for stride in strides):
            return True
    return False


def _is_along_memory(problem: Problem) -> bool:
    """Whether long vectors of each large tensor are plain loads and stores, or come from a tile."""
    others = [access for access in problem.heavy if access not in tiles.crosswise(problem)]
    return all(a.leading([last]) is last for last in problem.axes[-1:] for a in others if last in a.address.leaves)


def _row_axes(problem: Problem, cpu: Cpu, lanes: int) -> list[Var]:
    """Runs that leave lanes idle, as the channels of a group do, join up if they fall on vectors again soon."""
    inner = innermost(problem.axes)
    pair = problem.axes[-2:]
    run = problem.axes[-1].extent.constant or lanes
    is_ragged = (
        run < cpu.kernels.vectors.most_lanes and run % lanes != 0 and run // math.gcd(run, lanes) <= MOST_UNROLLED
    )
    can_join = len(inner) == 1 and all(traffic.is_contiguous(access, pair) for access in problem.heavy)
    is_joined = is_ragged and can_join and problem.cost <= cpu.kernels.pointwise.most_joined_ops
    return list(pair) if is_joined else inner


def flat(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """Each task is one stretch of the output."""
    cpu = cpu_of(s)
    if problem.axes:
        out = s.stages[-1]
        inner = _row_axes(problem, cpu, lanes)
        rows = problem.axes[: -len(inner)]
        lanes = min(lanes, power_of_two_above(count(inner)))
        bundle = line_lanes(problem)
        copies = traffic.odd_dense_outputs(s, problem, inner[0], bundle) if streams and len(inner) == 1 else []
        for copy in copies:
            outer, inside = bundles(copy, problem, rows, bundle)
            out = traffic.gather_on_stack(copy, outer, [inside, *inner], bundle)
        row = traffic.aligned(out, problem, inner[0], lanes) if streams and len(inner) == 1 else merged(out, inner)
        trip, step, lane = split(out, row, _period(problem, cpu, inner, lanes), lanes)
        burst: list[Var] = []
        if streams and len(s.stages) == 1 and (trips := _burst_trips(problem, cpu, trip, count([step, lane]))) > 1:
            trip, *burst = split(out, trip, trips)
        if not copies:
            bind(out, tasks(out, [*rows, trip], count([*burst, step, lane]), task_size(problem, cpu)))
        bind(out, {step: "unroll", lane: "vector"})
        s.transform_like(out, without(s.stages, copies))
        if burst:
            out.cache_write().compute_at(out, out.loops.index(burst[0]) - 1)
    if streams:
        traffic.stream_outputs(s, problem)
    if fetches:
        traffic.read_on(s.stages, problem, cpu)
    s.inline_most()


def _burst_trips(problem: Problem, cpu: Cpu, trip: Var, elements: int) -> int:
    """How many trips' results wait on the stack, to be streamed together.

    A load waits for a streamed store to the same place in another page, and tensors often lie just a line or two
    apart. Costly arithmetic would then start anew after each store.
    """
    if problem.cost <= cpu.kernels.cheap_ops or trip.extent.constant is None:
        return 1
    return evenly(trip, cpu.kernels.pointwise.burst_elements // elements)


def _period(problem: Problem, cpu: Cpu, inner: list[Var], lanes: int) -> int:
    """After how many vectors the shuffles and masks repeat. Unrolled that far, they are constants."""
    last = problem.axes[-1]
    if len(inner) > 1:
        return count([last]) // math.gcd(count([last]), lanes)
    is_masked = any(last in a.value.mask.leaves for a in problem.heavy if a.value is not None)
    vectors = math.ceil(count(inner) / lanes)
    is_short = last.extent.constant is not None and vectors <= MOST_UNROLLED
    is_cheap = problem.cost <= cpu.kernels.pointwise.most_unrolled_ops
    return vectors if is_masked and is_short and is_cheap else 1


def _scattered_runs(problem: Problem, cpu: Cpu) -> list[tuple[GlobalAccess, Var]]:
    """The large accesses whose short runs follow each other in memory along an outer axis, each with that axis."""
    if len(problem.axes) < 3 or problem.axes[-1].extent.constant is None:
        return []
    *outer, along, run = problem.axes
    return [
        (access, across)
        for access in problem.heavy
        if count([run]) * access.element_bytes < CACHE_LINE and count([along]) > cpu.kernels.pointwise.block_lines
        for across in outer
        if traffic.is_contiguous(access, [across, run]) and along in access.address.leaves
    ]


def blocked(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """Transposes short runs, such as pairs. Within a block, the lines that one row loads serve the next rows too."""
    cpu = cpu_of(s)
    costs = cpu.kernels.pointwise
    access, across = _scattered_runs(problem, cpu)[0]
    *outer, along, run = problem.axes
    others = [axis for axis in outer if axis is not across]
    out = s.stages[-1]
    period = count([run]) // math.gcd(count([run]), lanes)
    trips = max(1, costs.block_lines * count([run]) // (period * lanes))
    down, row = split(out, across, evenly(across, costs.block_line_bytes // (count([run]) * access.element_bytes)))
    right, trip, step, lane = split(out, merged(out, [along, run]), trips, period, lanes)
    loops = tasks(out, [*others, down, right], count([row, trip, step, lane]), task_size(problem, cpu))
    bind(out, loops | {row: "serial", trip: "serial", step: "unroll", lane: "vector"})
    s.transform_like(out)
    if streams:
        traffic.stream_outputs(s, problem)
    s.inline_most()
