"""Fusions with no reduction: vectors along the output, and tiles where a tensor is transposed."""

import math

from ingot.index import Var, stride_of
from ingot.machines import CACHE_LINE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split, user_of, without
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.loops import (
    SHORT,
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
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_UNROLLED = 8  # vectors of a row. The code, and the time to build it, grow with them
MOST_TRANSPOSED = 8  # tensors. Each has its own tile on the stack, and its own copy in the code
WIDEST_BYTES = 8  # of an element: a result's tile is in the type that it is computed in


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    streams = traffic.outgrows_cache(problem, cpu) and not _gathers(problem)
    fetches = traffic.outgrows_core(problem, cpu)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    if problem.axes and (streams or problem.cost > cpu.kernels.cheap_ops) and _is_along_memory(problem):
        if streams and len(_row_axes(problem, cpu, 2 * lanes)) > 1:
            lanes = min(2 * lanes, cpu.kernels.vectors.most_lanes)
        else:
            lanes = side_by_side(problem, cpu, problem.axes[-1], lanes, streams)
    best = Recipe(transposed if _crosswise(problem) else flat, lanes=lanes, streams=streams, fetches=fetches)
    return list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False)]))


def _gathers(problem: Problem) -> bool:
    """Whether a large tensor is loaded lane by lane. Such a load waits for the streamed stores before it to drain."""
    inner = innermost(problem.axes) if problem.axes else []
    crosswise = _crosswise(problem)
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
    others = [access for access in problem.heavy if access not in _crosswise(problem)]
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
        if not copies:
            bind(out, tasks(out, [*rows, trip], count([step, lane]), task_size(problem, cpu)))
        bind(out, {step: "unroll", lane: "vector"})
        s.transform_like(out, without(s.stages, copies))
    if streams:
        traffic.stream_outputs(s, problem)
    if fetches:
        traffic.read_on(s.stages, problem, cpu)
    s.inline_most()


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


def _crosswise(problem: Problem) -> list[GlobalAccess]:
    """The large accesses that are contiguous along one and the same outer axis, and far apart along the innermost."""
    if len(problem.axes) < 2 or count(problem.axes[-1:]) <= SHORT:
        return []
    *outer, last = problem.axes
    found = [
        access
        for access in problem.heavy
        if count([access.leading(outer)]) > SHORT and not (access.value and access.value.loaded)
        if (stride := stride_of(access.address, last)) is not None and stride.hi > SHORT
    ]
    return [access for access in found if access.leading(outer) is found[0].leading(outer)][:MOST_TRANSPOSED]


def transposed(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """A crosswise tensor waits in a tile on the stack. Squares of it are transposed in registers as they pass."""
    cpu = cpu_of(s)
    costs = cpu.kernels.pointwise
    crosswise = _crosswise(problem)
    along = problem.axes[-1]
    across = crosswise[0].leading(problem.axes[:-1])
    assert across is not None
    sizes = [access.element_bytes if access.func is None else WIDEST_BYTES for access in crosswise]
    square = min(costs.square_elements, CACHE_LINE // crosswise[0].buffer.dtype.size)
    lanes = clamp(power_of_two_above(count([along])), square, max(square, lanes))
    width = lanes * math.ceil(evenly(along, costs.most_tile_side_elements) / lanes)
    most_squares = costs.tile_bytes // sum(sizes) // width // square
    height = square * math.ceil(evenly(across, most_squares * square) / square)

    def cut(stage: Stage, side: int) -> tuple[dict[Var, str], list[Var], list[Var]]:
        down, rows = split(stage, across, height)
        right, columns = split(stage, along, width)
        others = [axis for axis in problem.axes if axis not in (across, along)]
        outer = tasks(stage, [*others, down, right], height * width, task_size(problem, cpu))
        return outer, split(stage, rows, square), split(stage, columns, side)

    def by_squares(stage: Stage, lanes_across: bool) -> list[int]:
        """Returns the positions of a tile's loops in row-major order."""
        outer, (down, row), (right, column) = cut(stage, square)
        line, lane = (column, row) if lanes_across else (row, column)
        bind(stage, outer | {right: "serial", down: "serial", line: "unroll", lane: "vector"})
        return [stage.loops.index(loop) for loop in (down, row, right, column)]

    for load in (access for access in crosswise if access.value is not None):
        assert load.value is not None
        user = user_of(load.value, s.stages)
        fetched = user.cache(load.value)
        tile = user.cache_read(fetched)
        by_squares(fetched, lanes_across=True)
        tile.order_storage(by_squares(tile, lanes_across=False))
        if fetches and (stride := traffic.constant_stride(load, along)):
            traffic.read_ahead([fetched], load, square * stride)
    for func in dict.fromkeys(access.func for access in crosswise if access.func is not None):
        out = s.stage_of(func)
        by_squares(out.cache_read(out.cache_write()), lanes_across=False)
        by_squares(out, lanes_across=True)
    plain = [stage for stage in s.stages if not stage.history]
    for stage in plain:
        outer, (down, row), (right, lane) = cut(stage, lanes)
        bind(stage, outer | dict.fromkeys([down, row, right], "serial") | {lane: "vector"})
    for load in traffic.large_inputs(problem) if fetches else ():
        if load not in crosswise and (stride := traffic.constant_stride(load, across)):
            traffic.read_ahead(plain, load, cpu.kernels.traffic.prefetched_pages * stride)
    if streams:
        traffic.stream_outputs(s, problem)
    s.inline_most()
