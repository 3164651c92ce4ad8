"""Reductions both along the rows and across them, as in a norm's backward, in one pass over memory."""

from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, factored, fixed, merged, split, stages_without_rows, without
from ingot.strategies.gpu.common import (
    MOST_ADDED_IN_TURN,
    SPARE_REGISTERS,
    combine_partials,
    room_for_states,
    through_shared,
)
from ingot.strategies.gpu.persistent_buffers import hold
from ingot.strategies.problem import Problem, clamp, count, divide_up, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_COLUMNS = 8192
MOST_THREADS = 512  # along a row


def can_cross(columns: int) -> bool:
    return WARP <= columns <= MOST_COLUMNS


def recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    """`per_row` threads would share a row if nothing were reduced across them."""
    columns = count(problem.columns)
    if columns > MOST_COLUMNS:
        lanes = lanes if room_for_states(problem.crossing + problem.reductions, gpu) >= gpu.max_threads else 1
        return [Recipe(rows_beside_columns, lanes=lanes, blocks=2 * gpu.sms)]
    per_row = clamp(power_of_two_above(divide_up(columns, lanes) * lanes / 24), min(WARP, per_row), MOST_THREADS)
    found = []
    for width, threads in ((lanes, per_row), (max(1, lanes // 2), per_row * 2), (lanes, per_row * 2)):
        if threads <= MOST_THREADS:
            found += _resident_recipes(problem, gpu, width, threads)
    return found


def _resident_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    """The blocks stay for the whole launch, so there should be as many as the registers have room for."""
    per_block = max(1, 256 // per_row)
    padded = count(problem.columns) + -count(problem.columns) % (per_row * lanes)
    while per_block > 1 and per_block * padded > 0.95 * room_for_states(problem.crossing, gpu):  # rows need the rest
        per_block //= 2
    loaded = sum(access.element_bytes for access in problem.heavy if access.value is not None)
    state = sum(dtype.size for func in problem.crossing for dtype in func.dtypes)
    registers = count(problem.columns) / per_row * (loaded + state) / 4 + SPARE_REGISTERS
    room = gpu.register_file // (per_row * per_block)
    most_resident = clamp(int(room // (registers + problem.cost)), 1, 4)
    groups = divide_up(count(problem.rows), per_block)
    both = Recipe(rows_and_columns, lanes=lanes, per_row=per_row, per_block=per_block)
    counts = [n for n in (most_resident, most_resident + 1, most_resident - 1) if 0 < n <= room // 48]
    return [both.but(blocks=min(gpu.sms * n, groups), resident=n) for n in counts]


def rows_and_columns(
    s: Schedule, problem: Problem, lanes: int, per_row: int, per_block: int, blocks: int, resident: int
) -> None:
    """Each block loops over rows, held in registers, and meanwhile keeps a running result for every column."""
    hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    trip, block, y = split(row, merged(row, problem.rows), blocks, per_block)
    step, x, lane = split(row, merged(row, problem.columns), per_row, lanes)
    step = fixed(row, step)
    crossing, partials = s.stages_of(problem.crossing), []
    for stage in crossing:
        split(stage, merged(stage, problem.rows), blocks, per_block)
        partials.append(factored(stage, [trip, y]))
        partials[-1].store_in("global")
    bind(row, {block: "block.x", trip: "serial", y: "thread.y", step: "unroll", x: "thread.x", lane: "vector"})
    second = stages_without_rows(s, problem)
    summing = partials if 1 < per_block <= MOST_ADDED_IN_TURN else []
    for stage in summing:
        through_shared(stage, y)
        step, across, x = split(stage, merged(stage, problem.columns), per_block, per_row)
        bind(stage, {block: "block.x", fixed(stage, step): "unroll", across: "thread.y", x: "thread.x", y: "unroll"})
    s.transform_like(row, without(s.stages, second + summing))
    combine_partials(s, crossing + without(second, crossing), problem.columns, [block])
    row.occupy(resident)
    s.inline_most(without(s.stages, summing))


def rows_beside_columns(s: Schedule, problem: Problem, lanes: int, blocks: int) -> None:
    """Rows that have turned out too long to hold. Each block streams its share of them, and then of the columns."""
    wide, deep = 16, 32
    across = s.stages_of(problem.crossing) + stages_without_rows(s, problem)
    row = s.stage_of(problem.reductions[0])
    turn, block = split(row, merged(row, problem.rows), blocks)
    trip, step, y, x, lane = split(row, merged(row, problem.columns), 2, deep, wide, lanes)
    inner = {trip: "serial", step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"}
    bind(row, {block: "block.x", turn: "serial"} | inner)
    along_rows = without(s.stages, across)
    s.transform_like(row, along_rows)
    column = across[0]
    turn, block, x, lane = split(column, merged(column, problem.columns), blocks, wide, min(lanes, 4))
    trip, step, y = split(column, merged(column, problem.rows), 4, deep)
    inner = {x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"}
    bind(column, {block: "block.x", turn: "serial"} | inner)
    s.transform_like(column, across)
    s.inline_most(along_rows)
    s.inline_most(across)
