"""Fusions with no reduction: vectors along the output, and tiles where a tensor lies the other way."""

import math

from ingot.index import Var, stride_of
from ingot.machines import CACHE_LINE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split, user_of, without
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.loops import (
    CHEAP,
    MOST_LANES,
    SHORT,
    bundles,
    evenly,
    innermost,
    line_lanes,
    native_lanes,
    side_by_side,
    task_size,
    tasks,
)
from ingot.strategies.problem import Access, Problem, clamp, count, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_UNROLLED = 8  # vectors of a row
SQUARE = 16  # the side of a tile that is transposed in registers
TILE_BYTES = 128 << 10  # of the tiles that wait on the stack
LONGEST_RUN = 128  # elements along a tile's side


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    streams, fetches = traffic.outgrows_cache(problem, cpu), traffic.outgrows_core(problem, cpu)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    if problem.axes and (streams or problem.cost > CHEAP) and _is_along_memory(problem):
        is_joined = streams and len(_row_axes(problem, 2 * lanes)) > 1
        lanes = min(2 * lanes, MOST_LANES) if is_joined else side_by_side(problem, problem.axes[-1], lanes, streams)
    best = Recipe(transposed if _crosswise(problem) else flat, lanes=lanes, streams=streams, fetches=fetches)
    return list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False)]))


def _is_along_memory(problem: Problem) -> bool:
    """Whether long vectors of each large tensor are plain loads and stores, or come from a tile."""
    others = [access for access in problem.heavy if access not in _crosswise(problem)]
    return all(a.leading([last]) is last for last in problem.axes[-1:] for a in others if last in a.address.leaves)


def _row_axes(problem: Problem, lanes: int) -> list[Var]:
    """Runs that leave lanes idle, as the channels of a group do, join up if they fall on vectors again soon."""
    inner, pair = innermost(problem.axes), problem.axes[-2:]
    run = problem.axes[-1].extent.constant or lanes
    is_ragged = run < MOST_LANES and run % lanes != 0 and run // math.gcd(run, lanes) <= MOST_UNROLLED
    can_join = len(inner) == 1 and all(traffic.is_contiguous(access, pair) for access in problem.heavy)
    is_joined = is_ragged and can_join and problem.cost <= 4 * CHEAP
    return list(pair) if is_joined else inner


def flat(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """Each task is one stretch of the output."""
    if problem.axes:
        out, inner, bundle = s.stages[-1], _row_axes(problem, lanes), line_lanes(problem)
        lanes, rows = min(lanes, power_of_two_above(count(inner))), problem.axes[: -len(inner)]
        copies = traffic.odd_dense_outputs(s, problem, inner[0], bundle) if streams and len(inner) == 1 else []
        for copy in copies:
            outer, inside = bundles(copy, problem, rows, bundle)
            out = traffic.gather_on_stack(copy, outer, [inside, *inner], bundle)
        row = traffic.aligned(out, problem, inner[0], lanes) if streams and len(inner) == 1 else merged(out, inner)
        trip, step, lane = split(out, row, _period(problem, inner, lanes), lanes)
        if not copies:
            bind(out, tasks(out, [*rows, trip], count([step, lane]), task_size(problem)))
        bind(out, {step: "unroll", lane: "vector"})
        s.transform_like(out, without(s.stages, copies))
    if streams:
        traffic.stream_outputs(s, problem)
    if fetches:
        traffic.read_on(s.stages, problem, problem.axes)
    s.inline_most()


def _period(problem: Problem, inner: list[Var], lanes: int) -> int:
    """After how many vectors the shuffles and masks repeat. Unrolled that far, they are constants."""
    last = problem.axes[-1]
    if len(inner) > 1:
        return count([last]) // math.gcd(count([last]), lanes)
    is_masked = any(last in a.value.mask.leaves for a in problem.heavy if a.value is not None)
    vectors = math.ceil(count(inner) / lanes)
    is_short = last.extent.constant is not None and vectors <= MOST_UNROLLED and problem.cost <= 32
    return vectors if is_masked and is_short else 1


def _crosswise(problem: Problem) -> list[Access]:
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
    return [access for access in found if access.leading(outer) is found[0].leading(outer)][:8]


def transposed(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """A crosswise tensor waits in a tile on the stack. Squares of it turn in registers on their way in or out."""
    crosswise, along = _crosswise(problem), problem.axes[-1]
    across = crosswise[0].leading(problem.axes[:-1])
    assert across is not None
    sizes = [access.element_bytes if access.func is None else 8 for access in crosswise]
    square = min(SQUARE, CACHE_LINE // crosswise[0].buffer.dtype.size)
    lanes = clamp(power_of_two_above(count([along])), square, max(square, lanes))
    width = lanes * math.ceil(evenly(along, LONGEST_RUN) / lanes)
    height = square * math.ceil(evenly(across, TILE_BYTES // sum(sizes) // width // square * square) / square)

    def cut(stage: Stage, side: int) -> tuple[dict[Var, str], list[Var], list[Var]]:
        (down, rows), (right, columns) = split(stage, across, height), split(stage, along, width)
        others = [axis for axis in problem.axes if axis not in (across, along)]
        outer = tasks(stage, [*others, down, right], height * width, task_size(problem))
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
        turned = user.cache_read(fetched)
        by_squares(fetched, lanes_across=True)
        turned.order_storage(by_squares(turned, lanes_across=False))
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
            traffic.read_ahead(plain, load, traffic.PAGES * stride)
    if streams:
        traffic.stream_outputs(s, problem)
    s.inline_most()
