"""Strategies for the CPU: vectors along memory, and tasks large enough to pay for a thread."""

from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.machine import Cpu
from ingot.ir.rewrite import walk
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, merged, split, whole_stages
from ingot.strategies.problem import Problem, cost_of, count, most, power_of_two_above
from ingot.strategies.recipe import Recipe

TASK = 1 << 14  # elements
LONGEST_SUM = 1 << 16  # elements added in one run; longer ones are cut up, which also keeps the error small
LONGEST_COLUMN = 1 << 10  # the same across memory, where one accumulator takes them all
WORTH_KEEPING = 10  # the cost above which a value is kept for the next pass rather than recomputed


def can_revisit(cpu: Cpu, rows: int, columns: int, along_rows: bool) -> bool:
    if not along_rows:
        return columns <= LONGEST_COLUMN
    return columns <= LONGEST_SUM * (4 if rows >= cpu.processors else 1)


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    lanes = cpu.vector_bytes // 4
    if not problem.columns:
        return [Recipe(pointwise, lanes=lanes)]
    is_long = len(problem.passes) == 1 and count(problem.columns) > (
        LONGEST_SUM if problem.along_rows else LONGEST_COLUMN
    )
    if problem.along_rows:
        return [Recipe(rows, lanes=2 * lanes, piece=LONGEST_SUM // 4 if is_long else 0)]
    return [Recipe(columns, lanes=lanes, piece=256 if is_long else 0)]


def _vector(stage: Stage, axes: Sequence[Var], lanes: int) -> tuple[list[Var], Var]:
    """Splits lanes off the innermost of `axes`, taking in outer ones while that would leave most lanes idle."""
    outer, inner = list(axes[:-1]), [axes[-1]]
    while outer and count(inner) <= 4 and inner[0].extent.constant is not None:
        inner.insert(0, outer.pop())
    trip, lane = split(stage, merged(stage, inner), min(lanes, power_of_two_above(count(inner))))
    return [*outer, trip], lane


def _tasks(stage: Stage, loops: Sequence[Var], work: int) -> dict[Var, str]:
    """Shares out `loops`, of which one iteration handles `work` elements. The innermost stay plain loops."""
    outer = list(loops)
    serial: list[Var] = []
    while outer and work * most(outer[-1].extent) <= TASK:
        work *= most(outer[-1].extent)
        serial.insert(0, outer.pop())
    if not outer:
        return dict.fromkeys(serial, "serial")
    length = most(outer[-1].extent)
    chunks = -(-length * work // TASK)
    chunk, inside = split(stage, outer.pop(), -(-length // chunks))
    return {merged(stage, [*outer, chunk]): "block.x"} | dict.fromkeys([inside, *serial], "serial")


def pointwise(s: Schedule, problem: Problem, lanes: int) -> None:
    if problem.axes:
        out = s.stages[-1]
        loops, lane = _vector(out, problem.axes, lanes)
        bind(out, _tasks(out, loops, most(lane.extent)) | {lane: "vector"})
        s.transform_like(out)
    s.inline_most()


def rows(s: Schedule, problem: Problem, lanes: int, piece: int) -> None:
    """Each lane has its own accumulator. A row stays in the cache between passes, and costly values are kept."""
    room = s.machine.private_bytes // 2
    for value in problem.carried:
        room -= count(problem.columns) * value.dtype.size
        if room > 0 and cost_of(walk([value])) > WORTH_KEEPING:
            next(st for st in s.stages if len(st.roots) == len(problem.axes) and st.uses(value)).cache(value)
    row, reductions = s.stage_of(problem.reductions[0]), [s.stage_of(func) for func in problem.reductions]
    trips, lane = _vector(row, problem.columns, lanes)
    whole = [stage for stage in s.stages if len(stage.roots) == len(problem.axes)]
    outer, first = list(problem.rows), list(s.stages)
    if piece:
        part, trip = split(row, merged(row, trips), piece // most(lane.extent))
        trips, outer = [trip], [*outer, part]
        s.transform_like(row, whole)
        first, second = finish_in_second_launch(s, reductions, [part])
        reductions = first[: len(reductions)]
        bind(row, _tasks(row, problem.rows, most(part.extent)) | {part: "serial"})
        s.transform_like(row, second)
    else:
        s.transform_like(row, whole)
    by_lane = [stage.rfactor([stage.loops.index(trip) for trip in trips]) for stage in reductions]
    tasks = _tasks(by_lane[0], outer, count([*trips, lane]))
    bind(by_lane[0], tasks | dict.fromkeys(trips, "serial") | {lane: "vector"})
    for stage in reductions:
        first += _fold_lanes(stage, lane)
    s.transform_like(by_lane[0], by_lane + first)
    s.inline_most()


def _fold_lanes(stage: Stage, lane: Var) -> list[Stage]:
    """Combines the lanes four to one until few are left, which is quicker and more exact than one by one."""
    folds = []
    while most(lane.extent) > 4:
        quarter, lane = split(stage, lane, max(4, most(lane.extent) // 4))
        folds.append(stage.rfactor([stage.loops.index(quarter)]))
        bind(folds[-1], {quarter: "unroll", lane: "vector"})
    bind(stage, {lane: "unroll"})
    return folds


def columns(s: Schedule, problem: Problem, lanes: int, piece: int) -> None:
    """A strip of results is accumulated line by line, so that memory is walked in order."""
    total, reductions = s.stage_of(problem.reductions[0]), [s.stage_of(func) for func in problem.reductions]
    lines, parts, first = list(problem.columns), [], list(s.stages)
    if piece:
        part, line = split(total, merged(total, lines), piece)
        lines, parts = [line], [part]
        s.transform_like(total, whole_stages(s, problem))
        first, second = finish_in_second_launch(s, reductions, parts)
        _strips(total, problem.rows, [], parts, lanes)
        s.transform_like(total, second)
        total = first[0]
    _strips(total, problem.rows, parts, lines, lanes)
    s.transform_like(total, first)
    s.inline_most()


def _strips(stage: Stage, results: Sequence[Var], parts: list[Var], lines: list[Var], lanes: int) -> None:
    (*outer, trips), lane = _vector(stage, results, lanes)
    strips = -(-most(trips.extent) // 128)
    strip, step = split(stage, trips, -(-most(trips.extent) // strips))
    tasks = _tasks(stage, [*parts, *outer, strip], count([*lines, step, lane]))
    bind(stage, tasks | dict.fromkeys([*lines, step], "serial") | {lane: "vector"})
