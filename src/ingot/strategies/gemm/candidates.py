"""The configs of the persistent kernel that fit a problem and a card."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ingot.index import ZERO
from ingot.ir.contractions import Contraction, Role
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.strategies.gemm.chains import chain_sums
from ingot.strategies.gemm.config import GemmConfig, Prefetch
from ingot.strategies.gemm.cost import persistent_us
from ingot.strategies.gemm.problem import HALF_BYTES, HALF_LINE, MOST_LANES, GemmProblem
from ingot.strategies.gemm.tiling import ATOM_N, QUAD, WARP_GROUP_M
from ingot.strategies.problem import count

CONSUMER_GROUPS = 2  # with the producer's, they take all of an SM's registers
MBARRIER_BYTES = 256  # of shared memory, for the pipeline's
REDUCING_SUBTILE = 2 * MOST_LANES  # the only one of an epilogue that reduces: a vector in each of a thread's two rows
# Where a symbolic N cuts a tile, each access of the unrolled epilogue is a branch. Hundreds compile for minutes.
MOST_BRANCHES = 256
FEWEST_RESULTS = 32  # for each thread. Some layouts have no config with fewer, so this many always pass


def timed_configs(gemm: GemmProblem, gpu: Gpu) -> Iterator[tuple[float, GemmConfig]]:
    """Each with its estimated time."""
    if gemm.prelude:
        return
    loops = chain_sums(Schedule(gemm.fusion, gpu), gemm)
    absorbed = {access.func for siblings in loops for access in siblings[0].reads}
    products = [[each for each in gemm.products if any(s.func is each.func for s in siblings)] for siblings in loops]
    accumulators = len(gemm.products) - len(absorbed)
    for shape in _tile_shapes(gemm, gpu, accumulators):
        for variant in _variants(shape, gemm, gpu, has_one_k_loop=len(loops) == 1):
            if gemm.is_promoted and not _has_room_to_promote(variant, gemm, gpu, products, accumulators):
                continue
            if (fitted := _with_deepest_pipeline(variant, gemm, gpu, products)) is not None:
                yield from ((persistent_us(config, gemm, gpu), config) for config in _rasters(fitted, gemm, gpu))


def _tile_shapes(gemm: GemmProblem, gpu: Gpu, accumulators: int) -> Iterator[GemmConfig]:
    """So many `accumulators` are live at the end of a tile."""
    tiles = gpu.gemm.tiles
    uses_tma = gpu.features.tma and all(operand.suits_tma for operand in gemm.operands)
    along_k = all(operand.along_k for operand in gemm.operands if operand.role is Role.N)
    # Only a producer that uses TMA can spare its registers, but many products need them anyway.
    is_crowded = accumulators > tiles.most_copying_accumulators
    registers = tiles.accumulator_registers if uses_tma or is_crowded else tiles.copying_accumulator_registers
    heights = [(m, min(CONSUMER_GROUPS, m // WARP_GROUP_M), False) for m in tiles.cooperative_m]
    heights += [(m, CONSUMER_GROUPS, True) for m in tiles.ping_pong_m]
    for (tile_m, warp_groups, ping_pong), tile_n, cluster in product(heights, tiles.n, tiles.clusters):
        config = GemmConfig(tile_m, tile_n, warp_groups, ping_pong, cluster, swap_ab=gemm.swap_ab)
        has_whole_lines = tile_n % HALF_LINE == 0 or along_k
        can_multicast = cluster == 1 or (uses_tma and cluster <= gpu.largest_cluster and tile_n >= ATOM_N * cluster)
        # Ping-pong needs a second tile to overlap with, and an update in place has a barrier for all warp groups.
        can_alternate = not ping_pong or (config.tiles(gemm) > gpu.sms and not gemm.fusion.updated)
        if (
            config.results_per_thread * accumulators <= registers
            and has_whole_lines
            and can_multicast
            and can_alternate
        ):
            yield config


def _variants(shape: GemmConfig, gemm: GemmProblem, gpu: Gpu, has_one_k_loop: bool) -> Iterator[GemmConfig]:
    """The same tile with each kind of epilogue, and with split-K."""
    if _compiles_quickly(shape, gemm):
        prefetches: list[Prefetch] = [None]
        # L2 pays only where an epilogue would otherwise hold up the block's next tile.
        if gemm.full_inputs and not shape.ping_pong and shape.tiles(gemm) > gpu.sms:
            prefetches.append("l2")
        if gemm.prefetchable and has_one_k_loop:
            prefetches.append("shared")
        yield from (replace(shape, prefetch=place, carried=gemm.can_carry) for place in prefetches)
        if _can_stay(shape, gemm, gpu) and has_one_k_loop:
            yield from (replace(shape, prefetch=place, carried=gemm.can_carry, stationary=True) for place in prefetches)
    if has_one_k_loop and not gemm.can_carry:
        if (splits := _splits(shape, gemm, gpu)) > 1:
            yield replace(shape, split_k=splits)
        for results in _subtile_sizes(shape, gemm, gpu):
            yield replace(shape, deferred=results)
            if gemm.full_inputs:
                yield replace(shape, deferred=results, prefetch="l2")


def _can_stay(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> bool:
    """Whether a block's part of the N operand is small enough to keep, and serves enough tiles to be worth that."""
    costs = gpu.gemm.rows
    if config.cluster > 1 or config.ping_pong or gemm.row_group or gemm.k_mask is not None or gemm.is_promoted:
        return False
    if gemm.reductions and not gemm.can_carry:
        return False
    is_known = all(gemm.extent(axes).constant is not None for axes in (gemm.batch, gemm.n, gemm.k))
    if not (is_known and gpu.features.tma and all(operand.suits_tma for operand in gemm.operands)):
        return False
    kept = replace(config, stationary=True)
    fits = _stationary_bytes(kept, gemm) <= costs.most_stationary_bytes and kept.across(gemm) <= gpu.sms
    return fits and kept.waves(gemm, gpu) >= costs.least_stationary_trips


def _stationary_bytes(config: GemmConfig, gemm: GemmProblem) -> int:
    steps = sum(math.ceil(count(each.k) / gemm.tile_k) for each in gemm.operands if each.role is Role.N)
    return SWIZZLE_BYTES * config.tile_n * steps * config.stationary


def _has_room_to_promote(
    config: GemmConfig, gemm: GemmProblem, gpu: Gpu, loops: list[list[Contraction]], accumulators: int
) -> bool:
    """Beside its totals, a thread holds the partial sums of two rows, and any block scales."""
    if (config.tile_m, config.tile_n) == (WARP_GROUP_M, min(gpu.gemm.tiles.n)):  # so that there always is a config
        return True
    costs = gpu.gemm.eight_bit
    totals = config.results_per_thread * accumulators
    partials = config.tile_n // 2 * max(map(len, loops))
    scales = costs.block_scale_registers * bool(gemm.scales_of(gemm.products))
    scales += config.tile_n // QUAD * gemm.column_scales
    return totals + totals // 2 * bool(config.deferred) + partials + scales <= costs.promoting_registers


def _compiles_quickly(config: GemmConfig, gemm: GemmProblem) -> bool:
    length = gemm.extent(gemm.n)
    if length.constant is not None or length % config.tile_n is ZERO:
        return True
    accesses = len(gemm.full_inputs) + len(gemm.outputs) + len(gemm.reductions)
    return config.results_per_thread <= FEWEST_RESULTS or config.results_per_thread * accesses <= MOST_BRANCHES


def _splits(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> int:
    """As many as there are idle SMs for, and none of them empty."""
    if config.ping_pong or gemm.reductions or gemm.extent(gemm.k).constant is None:
        return 1
    steps = math.ceil(count(gemm.k) / gemm.tile_k)
    wanted = max(1, min(config.usable_sms(gpu) // config.tiles(gemm), steps // gpu.gemm.split_k.least_steps))
    return math.ceil(steps / math.ceil(steps / wanted))


def _subtile_sizes(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> list[int]:
    """For a deferred epilogue, whose rounded sums take the producer's spare registers."""
    has_registers = gpu.features.register_reallocation and all(operand.suits_tma for operand in gemm.operands)
    is_wide = config.groups_per_tile == CONSUMER_GROUPS and config.tile_n % HALF_LINE == 0
    if not (has_registers and is_wide and gemm.can_defer and config.waves(gemm, gpu) > 1) or gemm.sums_windows:
        return []
    costs = gpu.gemm.deferred
    sizes = costs.subtile_results
    if gemm.reductions:
        sizes = (REDUCING_SUBTILE,) if config.tile_m == CONSUMER_GROUPS * WARP_GROUP_M else ()
    fetched = sum(load.dtype.size for load in gemm.full_inputs)
    return [results for results in sizes if results * fetched <= costs.most_fetched_bytes]


def _with_deepest_pipeline(
    config: GemmConfig, gemm: GemmProblem, gpu: Gpu, loops: list[list[Contraction]]
) -> GemmConfig | None:
    """The epilogue takes more passes through less shared memory, until the pipeline has enough stages."""
    lines = {Role.M: config.tile_m, Role.N: 0 if config.stationary else config.tile_n}
    stage_bytes = SWIZZLE_BYTES * max(sum(lines[each.role] for each in gemm.operands_of(loop)) for loop in loops)
    tile_bytes = HALF_BYTES * config.tile_m * config.tile_n * config.warp_groups // config.groups_per_tile
    if config.deferred:
        staged = len(gemm.roundings)
    else:
        sizes = (output.buffer.dtype.size for output in gemm.outputs if gemm.is_staged(output))
        staged = sum(sizes) // HALF_BYTES if config.split_k == 1 else 0
    fetched = len(gemm.prefetchable) if config.prefetch == "shared" else 0
    choices = [n for n in gpu.gemm.tiles.passes if n == 1 or config.tile_n % (HALF_LINE * n) == 0]
    for least_stages, passes in product(range(gpu.gemm.main_loop.enough_stages, 1, -1), choices):
        room = gpu.shared_bytes - MBARRIER_BYTES - tile_bytes * staged // passes - tile_bytes * fetched
        room -= _stationary_bytes(config, gemm)
        if room // stage_bytes >= least_stages:
            return replace(config, stages=min(room // stage_bytes, gpu.gemm.tiles.most_stages), passes=passes)
    return None


def _rasters(config: GemmConfig, gemm: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    """The config in each raster order that suits L2: its bands are wide, or all that there is."""
    if config.keeps_columns:
        return [replace(config, raster_m=False)]
    tiles = gpu.gemm.tiles
    shares = {}
    for each, axes in ((config, gemm.m), (replace(config, raster_m=False), gemm.n)):
        shares[each] = min(1, each.band(gemm, gpu) * each.raster_span / min(tiles.band_elements, count(axes)))
    wide = [each for each, share in shares.items() if share >= min(tiles.least_band_share, max(shares.values()))]
    if config.cluster > 1:
        return wide[:1]
    return list({each.shared_by_neighbours(gemm, gpu): each for each in wide}.values())
