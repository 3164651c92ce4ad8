"""What the parts of a GEMM kernel cost, ours and the library's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MainLoopCosts:
    """The K loop of the persistent kernel."""

    peak_flops_per_us: float  # of 16 bits, in one SM that nothing else holds up
    overlap_norm: int  # times that overlap add up as a norm of this order
    idle_clock_gain: float  # the clock rises as SMs fall idle
    computed_bytes_per_us: float  # of operands that a producer warp group computes or copies without TMA
    neighbour_traffic_share: float  # of an operand's L2 traffic, if adjacent blocks fetch the same tile
    poor_neighbour_traffic_share: float  # the same, where they drift apart or the operand outgrows L2
    multicast_slowdown: float  # of a tile that a whole cluster gets
    stage_round_trip_us: float  # from a pipeline stage's release until it is full again
    enough_stages: int  # a shallower pipeline stalls
    missing_stage_slowdown: float  # for each stage short of that
    lone_group_slowdown: float  # of one warp group against two, on an operand that is contiguous along N
    l2_prefetch_step_us: float  # what prefetching the epilogue's inputs adds to each K step


@dataclass(frozen=True)
class RowCosts:
    """What TMA takes for each row of a box, where an operand is windows, or has short lines that end raggedly."""

    window_us: tuple[float, ...]  # if its rows start and end on multiples of 16, 32 and 64 bytes
    ragged_us: tuple[float, ...]  # likewise
    whole_us: float  # of the other operands
    empty_us: float  # beyond the tensor's edge
    most_ragged_lines: int  # in a longer row, its end makes no difference
    contended_bytes: int  # a ragged operand so small lies in a few slices of L2, for which all SMs queue
    contended_us: float
    most_stationary_bytes: int  # of an operand that a block keeps in shared memory
    least_stationary_trips: int
    stationary_share: float  # of the time that is left, beyond the loads that it saves


@dataclass(frozen=True)
class EpilogueCosts:
    """Instructions are scalar ones, for each result."""

    start_us: float
    op_instructions: float  # for each unit of an op's cost
    stored_byte_instructions: float
    wide_store_lanes: int  # a store of fewer elements is narrow
    narrow_store_instructions: float
    reduction_instructions: float
    carried_second_launch_us: float  # which merges the statistics of all warps
    further_pass_instructions: float
    load_instructions: float  # for the first input of full size
    l2_prefetched_load_instructions: float
    crowded_slowdown: float  # where the accumulators leave no registers for early loads
    most_crowded_k: int  # with a longer one, the larger tile makes up for that
    gather_instructions: float  # for a load that first waits for its index, and has a sector to itself
    branch_instructions: float  # such as a division's. So few warps cannot hide what it holds up
    further_load_instructions: float  # all blocks ask at once, which no cache hides
    lone_group_slowdown: float  # one warp group hides less latency than two
    ping_pong_exposed_share: float  # the other warp group's wgmma slows down under an epilogue


@dataclass(frozen=True)
class DeferredEpilogueCosts:
    """An epilogue that runs in subtiles, between the K steps of the next tile."""

    stage_accumulators_us: float  # for each tile
    subtile_start_us: float
    subtile_load_us: float
    prefetched_subtile_load_us: float  # from L2
    narrow_store_instructions: float  # for each result
    queued_us: float  # the work that the tensor cores have queued, behind which a subtile can hide
    hidden_exposed_share: float  # of what hides there, since it still slows the tensor cores down
    cluster_wait_share: float  # of a subtile, for which the other blocks of a cluster wait too
    across_load_instructions: float  # for an input of full size that lies along M
    narrow_wgmma_slowdown: float  # at half the greatest width, which leaves less of shared memory's time
    subtile_results: tuple[int, ...]  # the sizes to try, for each thread
    most_fetched_bytes: int  # of a subtile's inputs, which a thread holds beside its accumulators


@dataclass(frozen=True)
class SplitKCosts:
    """Partial sums that go through global memory to a second launch."""

    second_launch_us: float  # what it adds, since it starts while the first drains
    partials_bytes_per_us: float  # written, and then read
    least_steps: int  # along K, in one split


@dataclass(frozen=True)
class TileCosts:
    """The configs that are ranked, and the order in which blocks take tiles."""

    cooperative_m: tuple[int, ...]  # the heights of a tile that all consumer warp groups share
    ping_pong_m: tuple[int, ...]
    n: tuple[int, ...]
    clusters: tuple[int, ...]
    passes: tuple[int, ...]
    most_stages: int
    accumulator_registers: int  # of one thread
    copying_accumulator_registers: int  # the same, where the producer copies without TMA and keeps its own,
    most_copying_accumulators: int  # unless more products than this are live
    cluster_launch_us: float  # what clusters add to a launch
    most_sms_per_gpc: int  # a cluster lies within one GPC. Each has an even number, so pairs leave none idle
    band_elements: int  # the width of the strip of results that is under way at one time
    least_band_share: float  # of that width, for a raster order to be ranked
    tuned_best: int  # autotuning times the first configs of the ranking,
    tuned_shapes: int  # and the best of each of so many tile shapes


@dataclass(frozen=True)
class SkinnyCosts:
    """The kernel that streams weights from global memory into registers."""

    most_n: int  # the skinny side
    m: tuple[int, ...]  # the candidates, the least first: a block's rows of the wide side,
    warps: tuple[int, ...]  # its warps,
    runs: tuple[int, ...]  # and each lane's runs of K in one trip
    most_run_vectors: int  # of the operands' type
    least_vector_share: float  # of a whole load, that a run of packed weights should fill
    most_registers: int  # of one thread
    spare_registers: int  # that it needs for addresses and for the values that it is working on
    most_resident_warps: int  # of one SM
    early_load_share: float  # of a trip's loads, that the assembler issues before any is used
    late_load_us: float  # times the square of a trip's loads, since each further one waits longer
    op_instructions: float  # for each unit of the cost of a prologue's op
    fetch_bytes_per_us: float  # into one SM's registers
    memory_share: float  # of the memory's rate, since a warp reads short runs of eight rows
    most_norm_rows: int  # of a norm that every block repeats
    most_norm_elements: int
    most_norm_weight_bytes: int  # with more, the norm is quicker in a launch of its own


@dataclass(frozen=True)
class TinyCosts:
    """The kernel in which each thread holds all results."""

    most_results: int
    least_trips: int  # of each thread
    threads: tuple[int, ...]  # the candidates, the best first: the size of a block,
    resident_blocks: tuple[int, ...]  # and how many share an SM
    traffic_slowdown: float  # against a plain copy of as many bytes


@dataclass(frozen=True)
class GemmFusionCosts:
    """What pays to share a GEMM's kernel."""

    most_siblings: int  # products, whose accumulators must fit the registers
    most_depth_ratio: float  # of two products' K, beyond which their union is priced
    union_leeway: float  # how many times its parts' estimate such a union's may be. It spares the card's memory
    most_narrow_siblings: int  # if all operands are contiguous along K, so that tiles can be narrow
    most_full_tensors: int  # that an epilogue reads or writes at every point
    least_totalled_results: int  # that an epilogue reduces to one number. Fewer are read again in about a launch's time
    most_prologue_reuse: int  # an operand that meets no more rows is used once, so computing it on the way in is free,
    least_prologue_rows: int  # provided that it has enough rows of its own to fill the card
    least_prologue_depth: int  # and that K fills a step, since the producer's threads take whole ones


@dataclass(frozen=True)
class ByAlignment:
    """How many times slower, by the widest access that an operand's alignment allows."""

    at_2_bytes: float
    at_4_bytes: float
    at_8_bytes: float

    def at(self, alignment: int) -> float:
        return {2: self.at_2_bytes, 4: self.at_4_bytes, 8: self.at_8_bytes}[alignment]


@dataclass(frozen=True)
class LibraryCosts:
    """The library's GEMM, against which ours and padding are weighed."""

    least_gain: float  # that our kernel must promise, so a tie goes to the library
    least_padding_gain: float
    unaligned_speed_share: float  # of its own speed, where it is weighed against our kernel
    unaligned_math: ByAlignment  # where it is weighed against padding
    unaligned_traffic: ByAlignment
    tensor_rate_share: float  # of `rates.tensor_flops_per_us`, likewise
    slow_on_odd_n: bool  # in bfloat16 with a very long K, which the option `k_threshold_to_pad` then pads
    gap_us: float  # before its kernel, which waits for its predecessor to end and may clear a workspace
    host_us: float  # that one call takes
    least_gap_share: float  # of a product's time. Less is lost among the differences between two good kernels
    following_launch_us: float  # what a kernel of ours adds after it
    cached_bytes: float  # the most of such a kernel's traffic that it finds in L2,
    cached_one_in: int  # and one byte in so many at most
    matched_tile_elements: int  # our kernel is as fast with tiles of this size,
    matched_fill_share: float  # waves that are this full,
    matched_k: int  # and a K this long


@dataclass(frozen=True)
class EightBitCosts:
    """Products of int8 or float8 operands. A step along K takes the tensor cores as long as one of 16 bits does."""

    automatic: tuple[str, ...]  # what `matmul="auto"` may take, of "int8", "fast", "promoted" and "block_scaled"
    least_copy_reuse: int  # the rows that an operand must meet, if it first has to be copied to lie along K
    promoting_registers: int  # of one thread, for its totals, partial sums and scales together
    block_scale_registers: int  # for the scales of its rows, and their addresses
    promotion_instructions: float  # for each result in each step
    column_scale_instructions: float  # what a block scale for each column adds to that
    drain_us: float  # from the end of a warp group's wgmmas until its next could start
    promoted_slowdown: float  # of the K loop, as measured, beyond those
    library_int8_share: float  # of the tensor cores' rate, that the library reaches
    library_promoted_share: float


@dataclass(frozen=True)
class GroupedCosts:
    is_automatic: bool  # whether `matmul="auto"` weighs our grouped matmuls at all
    library_speed_share: float  # of the library's plain GEMM


@dataclass(frozen=True)
class ConvolutionCosts:
    """The library's convolutions, against which our matmuls and implicit GEMMs are weighed."""

    automatic: tuple[str, ...]  # what `convolution="auto"` may take, of "matmul" and "implicit"
    least_gain: float  # that an implicit GEMM must promise
    least_us: float  # of the library's, however small
    flops_per_us: float  # of one SM, as the other rates are
    dilated_slowdown: float  # of a filter's gradient
    window_bytes_per_us: float  # at which it gathers windows
    widest_slow_group: int  # in channels. Up to there, it gathers more slowly
    most_fast_taps: int  # if the windows are longer than this,
    long_window_bytes_per_us: float
    odd_group_bytes_per_us: float  # or if the groups' widths are not powers of two
    group_us: float  # for each of those
    most_stem_channels: int  # it pads so few to a vector first
    stem_pixel_us: float
    stem_tap_us: float


@dataclass(frozen=True)
class SplittingCosts:
    """For `plan/matmul/splitting.py`. Rates are of one SM."""

    most_short_k: int  # up to which both factors are split
    least_gain: float
    flops_per_us: float  # of 16-bit products that are promoted
    library_flops_per_us: float  # in float32, without tensor cores
    library_waste: int  # it takes as long as if M, K and N were each so much longer


@dataclass(frozen=True)
class GemmCosts:
    """A GPU's, for `strategies/gemm` and `plan/matmul`."""

    main_loop: MainLoopCosts
    rows: RowCosts
    epilogue: EpilogueCosts
    deferred: DeferredEpilogueCosts
    split_k: SplitKCosts
    tiles: TileCosts
    skinny: SkinnyCosts
    tiny: TinyCosts
    splitting: SplittingCosts
    grouped: GroupedCosts
    convolution: ConvolutionCosts
    fusion: GemmFusionCosts
    library: LibraryCosts
    eight_bit: EightBitCosts


@dataclass(frozen=True)
class CpuGemmCosts:
    """A CPU's, where our kernels are for products that are bound by reading one operand."""

    most_skinny_rows: int  # the most results along the skinny side that a task takes
    least_k: int  # a shorter sum is mostly its ends
    least_computed_k: int  # if the wide operand is computed, and so need not be stored
    least_wide_elements: int  # the library is as quick with fewer, and takes no compiling
    most_products: int  # whose accumulators fit the stack
    chunk_bytes: int  # of the skinny side, which stay in L1 while a panel of the wide side goes by
    most_chunk_vectors: int
    panel_bytes: int  # of a panel's accumulators
    least_packed_tiles: int  # of a panel, for packing the skinny side to pay
    lines: int  # of the wide side, that are added up in registers
    narrow_lines: int  # the same, if a line is at most one vector
    most_tile_width: int  # along the wide side
    ragged_tile_heights: tuple[int, ...]  # where no height is sure to divide the skinny side
    least_tile_registers: int
    most_prologue_registers: int  # that a tile leaves to the prologue,
    prologue_ops_per_register: int  # which takes one for so many ops
    least_panels_per_core: int  # with fewer, K is split
    least_split_chunks: int
    tuned_tiles: int  # that autotuning times
