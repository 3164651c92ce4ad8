"""Reductions both along the rows and across them, as in a norm's backward, in one pass over memory."""

from ingot.machines import REGISTER_BYTES, WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, factored, fixed, merged, split, stages_without_rows, without
from ingot.strategies.gpu.common import combine_partials, gpu_of, room_for_states, through_shared
from ingot.strategies.gpu.persistent_buffers import hold
from ingot.strategies.problem import Problem, clamp, count, divide_up, power_of_two_above
from ingot.strategies.recipe import Recipe


def can_cross(gpu: Gpu, columns: int) -> bool:
    return WARP <= columns <= gpu.kernels.inner_outer.most_row_elements


def recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    """`per_row` threads would share a row if nothing were reduced across them."""
    costs = gpu.kernels.inner_outer
    columns = count(problem.columns)
    if columns > costs.most_row_elements:
        lanes = lanes if room_for_states(problem.crossing + problem.reductions, gpu) >= gpu.max_threads else 1
        return [Recipe(rows_beside_columns, lanes=lanes, blocks=costs.streamed_blocks_per_sm * gpu.sms)]
    wanted = power_of_two_above(divide_up(columns, lanes) * lanes / costs.thread_elements)
    per_row = clamp(wanted, min(WARP, per_row), costs.most_threads_per_row)
    found = []
    for width, threads in ((lanes, per_row), (max(1, lanes // 2), per_row * 2), (lanes, per_row * 2)):
        if threads <= costs.most_threads_per_row:
            found += _persistent_recipes(problem, gpu, width, threads)
    return found


def _persistent_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    """The blocks stay for the whole launch, so there should be as many as the registers have room for."""
    costs = gpu.kernels.inner_outer
    columns = count(problem.columns)
    padded = columns + -columns % (per_row * lanes)
    per_block = max(1, costs.least_threads // per_row)
    while per_block > 1 and per_block * padded > costs.column_shared_share * room_for_states(problem.crossing, gpu):
        per_block //= 2

    loaded = sum(access.element_bytes for access in problem.heavy if access.value is not None)
    state = sum(dtype.size for func in problem.crossing for dtype in func.dtypes)
    needed = columns / per_row * (loaded + state) / REGISTER_BYTES + gpu.kernels.spare_registers + problem.cost
    registers = gpu.register_file // (per_row * per_block)  # for each thread, if a block had its SM to itself
    fitting = clamp(int(registers // needed), 1, costs.most_blocks_per_sm)
    residents = [n for n in (fitting, fitting + 1, fitting - 1) if 0 < n <= registers // costs.least_thread_registers]

    most_blocks = divide_up(count(problem.rows), per_block)
    both = Recipe(rows_and_columns, lanes=lanes, per_row=per_row, per_block=per_block)
    return [both.but(blocks=min(gpu.sms * n, most_blocks), resident=n) for n in residents]


def rows_and_columns(
    s: Schedule, problem: Problem, lanes: int, per_row: int, per_block: int, blocks: int, resident: int
) -> None:
    """Each block loops over rows, held in registers, and meanwhile keeps a running result for every column."""
    hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    trip, block, y = split(row, merged(row, problem.rows), blocks, per_block)
    step, x, lane = split(row, merged(row, problem.columns), per_row, lanes)
    step = fixed(row, step)
    crossing = s.stages_of(problem.crossing)
    partials = []
    for stage in crossing:
        split(stage, merged(stage, problem.rows), blocks, per_block)
        partials.append(factored(stage, [trip, y]))
        partials[-1].store_in("global")
    bind(row, {block: "block.x", trip: "serial", y: "thread.y", step: "unroll", x: "thread.x", lane: "vector"})
    second = stages_without_rows(s, problem)
    summing = partials if 1 < per_block <= gpu_of(s).kernels.most_serial_partials else []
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
    costs = gpu_of(s).kernels.inner_outer
    threads_x = costs.streamed_threads_x
    threads_y = costs.streamed_threads_y
    across = s.stages_of(problem.crossing) + stages_without_rows(s, problem)
    row = s.stage_of(problem.reductions[0])
    wave, block = split(row, merged(row, problem.rows), blocks)
    trip, step, y, x, lane = split(
        row, merged(row, problem.columns), costs.streamed_row_unroll, threads_y, threads_x, lanes
    )
    inner = {trip: "serial", step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"}
    bind(row, {block: "block.x", wave: "serial"} | inner)
    along_rows = without(s.stages, across)
    s.transform_like(row, along_rows)

    column = across[0]
    lanes = min(lanes, costs.most_streamed_column_lanes)
    wave, block, x, lane = split(column, merged(column, problem.columns), blocks, threads_x, lanes)
    trip, step, y = split(column, merged(column, problem.rows), costs.streamed_column_unroll, threads_y)
    inner = {x: "thread.x", trip: "serial", step: "unroll", y: "thread.y", lane: "vector"}
    bind(column, {block: "block.x", wave: "serial"} | inner)
    s.transform_like(column, across)
    s.inline_most(along_rows)
    s.inline_most(across)
