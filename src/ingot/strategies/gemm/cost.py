"""How long a config of the persistent kernel takes, in microseconds."""

import math

from ingot.index import ONE, Var, stride_of
from ingot.ir.contractions import Role
from ingot.ir.dtypes import DType
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP
from ingot.ir.memory import ALIGNED
from ingot.machines import WARP, Gpu
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.problem import GemmOperand, GemmProblem
from ingot.strategies.gemm.tiling import WARP_GROUP_M
from ingot.strategies.problem import count

WIDEST_N = 256  # of one wgmma
QUEUED_STEPS = 2  # along K: one that runs, and one that waits


def overlapped(gpu: Gpu, *times: float) -> float:
    """How long work takes that overlaps, given how long each part would take alone. Parts that are alike interfere."""
    norm = gpu.gemm.main_loop.overlap_norm
    return float(sum(time**norm for time in times) ** (1 / norm))


def persistent_us(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> float:
    costs = gpu.gemm
    waves = config.waves(gemm, gpu)
    main = _main_loop_us(config, gemm, gpu, busy=config.tiles(gemm) / waves / gpu.sms)
    fixed = gpu.rates.launch_us + costs.tiles.cluster_launch_us * (config.cluster > 1)
    if config.carried:
        fixed += costs.epilogue.carried_second_launch_us
    else:
        fixed += _partial_result_bytes(config, gemm) / costs.split_k.partials_bytes_per_us
    if config.split_k > 1:
        busy = waves * main
        partials = DType.F32.size * config.split_k * len(gemm.products) * count(gemm.results)
        fixed += costs.split_k.second_launch_us + partials / costs.split_k.partials_bytes_per_us
    elif config.deferred:
        busy = _deferred_us(config, gemm, gpu, main, waves)
    elif config.ping_pong:
        epilogue = _epilogue_us(config, gemm, gpu)
        waves += waves % config.cluster
        steady = max(main, epilogue) + costs.epilogue.ping_pong_exposed_share * min(main, epilogue)
        busy = main + epilogue + (waves - 1) * steady
    else:
        busy = waves * (main + _epilogue_us(config, gemm, gpu))
    whole = overlapped(gpu, busy, gemm.traffic / gpu.rates.memory_bytes_per_us)
    return fixed + whole * (costs.rows.stationary_share if config.stationary else 1)


def _main_loop_us(config: GemmConfig, gemm: GemmProblem, gpu: Gpu, busy: float) -> float:
    """For one tile, while a share `busy` of the SMs is at work. Five resources each bound it.

    They are the tensor cores, L2 as all SMs share it, one SM's own port to L2, the producer, and the loads' latency.
    """
    costs = gpu.gemm.main_loop

    def steps(summed: tuple[Var, ...]) -> int:
        return math.ceil(count(summed) / (gemm.tile_k * config.split_k))

    # An instruction also reads its rows of the M operand from shared memory, which holds up a narrow one.
    width = config.tile_n * (len(gemm.products) if gemm.shares_operands else 1)
    narrowness = max(1, (WARP_GROUP_M + width) / (2 * width))
    # In 16-bit flops: a step has 2 * tile_k = SWIZZLE_BYTES for each result, and takes as long in any other type.
    flops = sum(config.tile_m * config.tile_n * SWIZZLE_BYTES * steps(each.roles.k) for each in gemm.products)
    tensor_cores = flops / costs.peak_flops_per_us * narrowness * (1 - costs.idle_clock_gain * (1 - busy))
    if gemm.is_promoted:
        promotions = sum(steps(each.roles.k) for each in gemm.products)
        tensor_cores = _with_promotion_us(tensor_cores, promotions, config, gemm, gpu)

    shared = Role.N if config.cluster > 1 else config.shared_by_neighbours(gemm, gpu)
    l2 = own_port = producer = 0.0
    for operand in _streamed(config, gemm):
        side = config.tile_m if operand.role is Role.M else config.tile_n
        row_bytes = steps(operand.k) * SWIZZLE_BYTES
        share = _share_of_traffic(config, gemm, operand, gpu) if operand.role is shared else 1
        l2 += min(side, count(gemm.axes_of(operand.role))) * row_bytes * share * busy / gpu.rates.l2_bytes_per_us
        own_port += side * row_bytes / gpu.rates.lone_l2_bytes_per_us
        if not (operand.suits_tma and gpu.features.tma):
            producer += side * row_bytes / costs.computed_bytes_per_us
    if any(operand.is_computed for operand in gemm.operands):  # the producer waits for each step's loads
        producer += max(steps(operand.k) for operand in gemm.operands) * gpu.rates.memory_latency_us
    all_steps = sum(map(steps, {operand.k for operand in gemm.operands}))
    latency = all_steps * costs.stage_round_trip_us / config.stages

    along_n = any(operand.role is Role.N and not operand.along_k for operand in gemm.operands)
    slowdown = costs.lone_group_slowdown if along_n and config.warp_groups == config.cluster == 1 else 1
    slowdown *= 1 + costs.missing_stage_slowdown * max(0, costs.enough_stages - config.stages)
    prefetching = costs.l2_prefetch_step_us * steps(gemm.k) if config.prefetch == "l2" else 0
    rows = [each * steps(gemm.k) for each in _rows_us(config, gemm, gpu, busy)]
    return overlapped(gpu, tensor_cores, l2, own_port, producer, latency, *rows) * slowdown + prefetching


def _streamed(config: GemmConfig, gemm: GemmProblem) -> list[GemmOperand]:
    """The operands that are fetched for each tile."""
    return [each for each in gemm.operands if not (config.stationary and each.role is Role.N)]


def _rows_us(config: GemmConfig, gemm: GemmProblem, gpu: Gpu, busy: float) -> list[float]:
    """For one step: TMA's walk over the rows, and the queue for a small operand. Whole lines wait for neither."""
    costs = gpu.gemm.rows
    walking = queueing = 0.0
    lines = {each: count(each.k if each.along_k else gemm.axes_of(each.role)) for each in gemm.operands}
    ragged = [each for each, n in lines.items() if n % gemm.tile_k and n < costs.most_ragged_lines * gemm.tile_k]
    if not (gpu.features.tma and any(each.windows or (each.suits_tma and each in ragged) for each in lines)):
        return []
    is_one_wave = config.waves(gemm, gpu) == 1
    for operand in (each for each in _streamed(config, gemm) if each.suits_tma):
        side = config.tile_m if operand.role is Role.M else config.tile_n
        extent = count(gemm.axes_of(operand.role))
        filled = extent if operand.along_k else math.ceil(extent / gemm.tile_k) * gemm.tile_k
        share = filled / (math.ceil(extent / side) * side)
        if is_one_wave and not operand.along_k:  # the last tile's empty boxes hold up the kernel
            share = ((filled - 1) % side + 1) / side
        rows = side / (config.cluster if operand.role is Role.N else 1) * count(operand.k) / count(gemm.k)
        if operand.windows:
            each = row_us(costs.window_us, operand.windows.granule)
        else:
            each = row_us(costs.ragged_us, lines[operand] * gemm.dtype.size) if operand in ragged else costs.whole_us
        walking += rows * (share * each + (1 - share) * max(each, costs.empty_us))
        if operand in ragged and operand.bytes <= costs.contended_bytes:
            queueing += rows * share * busy * costs.contended_us
    return [walking, queueing]


def row_us(times: tuple[float, ...], granule: int) -> float:
    """Of the `times` for each alignment, that of rows which start and end on multiples of so many bytes."""
    return times[sum(granule % (ALIGNED << doublings) == 0 for doublings in range(1, len(times)))]


def _with_promotion_us(multiplying: float, steps: int, config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> float:
    """A warp group waits for its wgmmas and then adds their sums. Only another group can use the tensor cores then."""
    costs = gpu.gemm.eight_bit
    rows = config.tile_m // config.groups_per_tile
    instructions = costs.promotion_instructions + costs.column_scale_instructions * gemm.column_scales
    waits = rows // WARP_GROUP_M / (len(gemm.products) if gemm.shares_operands else 1)
    adding = steps * (rows * config.tile_n * instructions / gpu.rates.scalar_ops_per_us + waits * costs.drain_us)
    if config.groups_per_tile == 1:
        return (multiplying + adding) * costs.promoted_slowdown
    return costs.promoted_slowdown * overlapped(gpu, multiplying, multiplying / config.groups_per_tile + adding)


def _share_of_traffic(config: GemmConfig, gemm: GemmProblem, operand: GemmOperand, gpu: Gpu) -> float:
    """What is left of the L2 traffic of the operand that adjacent blocks have in common."""
    costs = gpu.gemm.main_loop
    if config.cluster > 1:
        return costs.multicast_slowdown / config.cluster
    drifts = config.ping_pong and len(gemm.full_inputs) > 1  # out of step, as each block waits for its own loads
    is_interrupted = not (operand.along_k or config.deferred)  # by epilogues, in lines that run along M or N
    # The taps of a filter's gradient all move through the image in step.
    is_poor = not gemm.sums_windows and (drifts or is_interrupted or operand.bytes > gpu.l2_bytes)
    return costs.poor_neighbour_traffic_share if is_poor else costs.neighbour_traffic_share


def _epilogue_us(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> float:
    costs = gpu.gemm.epilogue
    staged = [output for output in gemm.outputs if gemm.is_staged(output)]
    narrow = sum(gemm.lanes(output.buffer, output.address) < costs.wide_store_lanes for output in staged)
    instructions = _instructions(gemm, gpu) + costs.narrow_store_instructions * narrow
    instructions += costs.further_pass_instructions * (config.passes - 1)
    if gemm.full_inputs:
        first = costs.l2_prefetched_load_instructions if config.prefetch == "l2" else costs.load_instructions
        further = 0 if config.ping_pong else len(gemm.full_inputs) - 1  # in ping-pong, the waits overlap
        instructions += first + costs.further_load_instructions * further
    slowdown = costs.lone_group_slowdown if config.groups_per_tile == 1 else 1
    is_crowded = config.results_per_thread * len(gemm.products) >= gpu.gemm.tiles.accumulator_registers
    if is_crowded and not gemm.is_plain and not gemm.reductions:  # a reduction gains as much from the larger tile
        slowdown *= costs.crowded_slowdown if count(gemm.k) <= costs.most_crowded_k else 1
    return costs.start_us + config.tile_m * config.tile_n * instructions / gpu.rates.scalar_ops_per_us * slowdown


def _deferred_us(config: GemmConfig, gemm: GemmProblem, gpu: Gpu, main: float, waves: int) -> float:
    """For all of a block's tiles. Only the last one's epilogue runs by itself."""
    costs = gpu.gemm.deferred
    main *= 1 + costs.narrow_wgmma_slowdown * (WIDEST_N / (config.tile_n * len(gemm.products)) - 1)
    subtiles = config.results_per_thread / config.deferred
    is_narrow = gemm.epilogue_lanes < gpu.gemm.epilogue.wide_store_lanes
    instructions = _instructions(gemm, gpu) + costs.narrow_store_instructions * len(gemm.outputs) * is_narrow
    across = (load for load in gemm.full_inputs if any(stride_of(load.index, axis) is ONE for axis in gemm.m))
    instructions += costs.across_load_instructions * sum(not gemm.lies_along_n(load.index) for load in across)
    work = config.tile_m * config.tile_n * instructions / gpu.rates.scalar_ops_per_us
    queued = costs.queued_us * min(subtiles, count(gemm.k) / gemm.tile_k / QUEUED_STEPS)
    hidden = min(work, queued) * (1 - costs.hidden_exposed_share)
    exposed = work * (1 + costs.cluster_wait_share * (config.cluster > 1)) - hidden
    load_us = costs.prefetched_subtile_load_us if config.prefetch else costs.subtile_load_us
    loading = subtiles * load_us if gemm.full_inputs else 0
    steady = overlapped(gpu, main, loading) + exposed + subtiles * costs.subtile_start_us
    return main + (waves - 1) * steady + work + loading + waves * costs.stage_accumulators_us


def _instructions(gemm: GemmProblem, gpu: Gpu) -> float:
    """What each result costs, however the epilogue is arranged."""
    costs = gpu.gemm.epilogue
    stored = sum(output.buffer.dtype.size for output in gemm.outputs)
    return (
        costs.op_instructions * gemm.epilogue_cost
        + costs.stored_byte_instructions * stored
        + costs.reduction_instructions * len(gemm.reductions)
        + costs.branch_instructions * gemm.epilogue_branches
        + costs.gather_instructions * len(gemm.gathers)
    )


def _partial_result_bytes(config: GemmConfig, gemm: GemmProblem) -> float:
    """What an epilogue's reductions leave for a second launch. Each warp reduces its part of a pass."""
    warps = WARP_GROUP // WARP * config.groups_per_tile
    spans = {gemm.m: config.tile_m // warps, gemm.n: config.tile_n // config.passes}
    total = 0.0
    for func in gemm.reductions:
        folded = math.prod(span for axes, span in spans.items() if axes[-1] in func.reduced)
        total += DType.F32.size * count(gemm.results) * len(func.bodies) / folded
    return total
