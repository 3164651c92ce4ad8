"""Elementwise fusions in which a tensor is transposed."""

import math
from collections.abc import Sequence

from ingot.index import Var, stride_of
from ingot.ir.rewrite import walk
from ingot.machines import CACHE_LINE
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, split, user_of
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.loops import SHORT, cpu_of, evenly, task_size, tasks
from ingot.strategies.orders import fastest_axis, strides_of
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, power_of_two_above

MOST_TRANSPOSED = 8  # tensors. Each has its own tile on the stack, and its own copy in the code
WIDEST_BYTES = 8  # of an element: a result's tile is in the type that it is computed in


def crosswise(problem: Problem) -> list[GlobalAccess]:
    """The large accesses that run along one and the same outer axis, and are far apart along the innermost."""
    if len(problem.axes) < 2 or count(problem.axes[-1:]) <= SHORT:
        return []
    *outer, last = problem.axes
    found = [access for access in problem.heavy if count([_across(access, outer)]) > SHORT and _is_apart(access, last)]
    found = [access for access in found if _across(access, outer) is _across(found[0], outer)]
    # A gather's indices are loaded in the gather's own order.
    indices = {part for a in found if a.value is not None for part in walk([a.value]) if part is not a.value}
    return [access for access in found if access.value not in indices][:MOST_TRANSPOSED]


def _across(access: GlobalAccess, outer: Sequence[Var]) -> Var | None:
    """The axis that it runs along, though it may wrap. A gather runs along the one that moves it within a row."""
    axis = fastest_axis(access.address)
    if axis is not None and axis in outer and (_is_gather(access) or stride_of(access.address, axis) is None):
        return axis
    return None if _is_gather(access) else access.leading(outer)


def _is_apart(access: GlobalAccess, last: Var) -> bool:
    stride = stride_of(access.address, last)
    if stride is None or _is_gather(access):
        return strides_of(access.address).get(last, 0) > SHORT
    return max(stride.hi, -stride.lo) > SHORT


def _is_gather(access: GlobalAccess) -> bool:
    return access.value is not None and bool(access.value.loaded)


def transposed(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """A crosswise tensor waits in a tile on the stack. Squares of it are transposed in registers as they pass."""
    cpu = cpu_of(s)
    costs = cpu.kernels.pointwise
    found = crosswise(problem)
    along = problem.axes[-1]
    across = _across(found[0], problem.axes[:-1])
    assert across is not None
    sizes = [access.element_bytes if access.func is None else WIDEST_BYTES for access in found]
    square = min(costs.square_elements, CACHE_LINE // found[0].buffer.dtype.size)
    if all(access.func is None for access in found):  # a store needs whole lines, to be streamed
        while square**2 * found[0].element_bytes > cpu.registers * cpu.vector_bytes:
            square //= 2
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

    for load in (access for access in found if access.value is not None):
        assert load.value is not None
        user = user_of(load.value, s.stages)
        fetched = user.cache(load.value)
        tile = user.cache_read(fetched)
        by_squares(fetched, lanes_across=True)
        tile.order_storage(by_squares(tile, lanes_across=False))
        if fetches and (stride := traffic.constant_stride(load, along)):
            traffic.read_ahead([fetched], load, square * stride)
    for func in dict.fromkeys(access.func for access in found if access.func is not None):
        out = s.stage_of(func)
        by_squares(out.cache_read(out.cache_write()), lanes_across=False)
        by_squares(out, lanes_across=True)
    plain = [stage for stage in s.stages if not stage.history]
    for stage in plain:
        outer, (down, row), (right, lane) = cut(stage, lanes)
        bind(stage, outer | dict.fromkeys([down, row, right], "serial") | {lane: "vector"})
    for load in traffic.large_inputs(problem) if fetches else ():
        if load not in found and (stride := traffic.constant_stride(load, across)):
            traffic.read_ahead(plain, load, cpu.kernels.traffic.prefetched_pages * stride)
    if streams:
        traffic.stream_outputs(s, problem)
    s.inline_most()
