"""A GPU's measured rates, and the sizes at which its memory-bound kernels run best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuRates:
    """What every estimate rests on. `scripts/measure_machine.py` measures them."""

    launch_us: float  # from one kernel's end to the next one's, if that does nothing
    host_launch_us: float  # that the host takes to issue a launch, which a CUDA graph saves
    memory_bytes_per_us: float  # of the whole card
    memory_latency_us: float  # of a load that misses L2
    tensor_flops_per_us: float  # of 16 bits, that one SM sustains over a whole kernel
    scalar_ops_per_us: float  # of float32, on one SM. A fused multiply-add is one
    l2_bytes_per_us: float  # to one SM, while all are busy
    lone_l2_bytes_per_us: float  # to one SM, while the others are idle

    @property
    def launch_bytes(self) -> float:
        """What the card moves in the time of a launch."""
        return self.launch_us * self.memory_bytes_per_us

    @property
    def host_launch_copy_bytes(self) -> float:
        """What the card reads and writes again while the host issues a launch."""
        return self.host_launch_us * self.memory_bytes_per_us / 2


@dataclass(frozen=True)
class PointwiseCosts:
    """Fusions with no reduction. A shape is a block's threads, and the vectors that each takes."""

    threads: int  # of a block, in a kernel of several waves
    bytes_in_flight: int  # of the largest tensor, for each thread. Less leaves latency unhidden, and more gains nothing
    most_unroll: int
    most_unrolled_ops: int  # for one vector. Costlier code hides latency without unrolling
    rival_shapes: tuple[tuple[int, int], ...]
    padded_row_vectors: int  # a row that is not whole vectors is padded to a multiple of so many
    padded_shapes: tuple[tuple[int, int], ...]
    padded_half_vector_shape: tuple[int, int]
    least_branch_ops: int  # that a branch on the pieces of a concatenation must save, on average
    branch_load_ops: int  # what a load counts for there
    most_deinterleaved: int  # elements of a short axis that a thread takes whole
    deinterleave_threads: int
    deinterleave_vector_bytes: int
    long_row_elements: int  # the part of a block that hangs over the end of such a row costs little
    long_row_shapes: tuple[tuple[int, int], ...]
    narrow_long_row_shapes: tuple[tuple[int, int], ...]  # with narrow vectors


@dataclass(frozen=True)
class BroadcastCosts:
    """Pointwise kernels that keep a broadcast operand in registers. A shape is threads, unroll and serial trips."""

    least_repeats: int  # of the operand
    least_traffic_ratio: float  # of its bytes to the largest tensor's, from which this is the rule's choice
    threads: int
    least_threads_x: int
    most_threads: int  # to which a block may grow, to be whole warps
    least_unroll: int
    most_unroll: int
    rival_shapes: tuple[tuple[int, int, int], ...]
    half_vector_shapes: tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class TileCosts:
    """Tiles through shared memory, for tensors that disagree on layout."""

    least_elements: int  # of the whole kernel
    sides: tuple[int, ...]  # how many elements of each tensor lie together in a tile, the best first
    most_odd_sides: int  # an axis that is no whole vectors long is taken whole, if it is no longer than so many sides
    wide_side: int  # for a few tensors of 8 or 16 bits: memory is 1% faster in runs of 256 bytes than of 128
    least_wide_tiles: int
    most_wide_padding_ratio: float  # of an axis in whole wide tiles to the axis itself
    most_wide_tensors: int
    least_tile_elements: int
    most_repeats: int  # the extent of an axis that some tensor lacks, up to which a tile takes all of it
    most_threads: int
    thread_vectors: int  # of the narrowest type, that a thread should take if there is no reduction
    reducing_thread_elements: int  # of a tile, that a thread should take if there are reductions
    most_thread_elements: int
    most_reduced_elements: int  # of a tile that is reduced along several of its axes
    resident_threads: int  # of one SM, at most, in a kernel with reductions


@dataclass(frozen=True)
class ChoiceCosts:
    """When the estimate may overrule the order of a kernel's recipes."""

    least_launches: float  # a reduction whose traffic takes less time than so many launches keeps the rule's choice
    least_tiled_launches: float  # likewise for a kernel that may need tiles. No smaller fusion is priced either
    most_estimates: int
    most_rebuilds: int  # of other recipes, after the first has spilled
    doubling_spill_bytes: int  # a thread that spills so many takes twice as long
    good_floor_ratio: float  # of a recipe's time to its traffic's, at which no later one is tried
    least_gain: float  # over the rule's choice


@dataclass(frozen=True)
class EstimateCosts:
    """For `strategies/estimate`. They are fitted together, so none is quite the hardware's own."""

    start_us: float
    l2_bytes_per_us: float  # in sectors, to and from all the SMs
    l2_share: float  # of its bytes, that hold what the running blocks will read again
    warm_share: float  # of a kernel's bytes, that its neighbours leave in the L2 cache or write back later
    most_warm_bytes: float
    sm_bytes_per_us: float  # to and from one
    partial_sectors_per_us: float  # that the L2 cache takes from stores which fill little of each
    cached_partial_sectors_per_us: float  # the same, for a tensor that stays in it
    atomic_sectors_per_us: float
    blocks_per_us: float  # that the whole card starts
    round_trip_us: float
    cycles_per_us: float
    line_cycles: float  # of the L1 cache, for each line of a request
    shared_cycles: float  # likewise for a warp's transposed access to shared memory, with its bank conflicts
    op_instructions: float  # for each unit of the costs in `ir/ops.py`
    division_instructions: float  # in an address
    branch_instructions: float  # for an op that branches to a slow path
    condition_instructions: float  # for a margin of a mask, or the check of an index
    exchange_instructions: float  # for each unit of a combiner's cost, where threads combine their results
    shared_instructions: float
    request_instructions: float  # for a load or a store, with its address and its mask
    thread_instructions: float  # that every thread runs once
    spare_registers: float
    loaded_registers: float  # for each byte in flight
    op_registers: float
    overlap_per_warp: float  # Resources that overlap take the p-norm of their times. This is added to p = 1 for each
    overlap_per_block: float  # warp on an SM, and this for each further block


@dataclass(frozen=True)
class RowCosts:
    """Reductions along memory."""

    thread_elements: int  # that a thread takes of a row
    single_pass_vectors: int  # that are enough for a thread, if it reads its row once
    least_coalesced_elements: int  # that a row's threads load side by side,
    coalescing_threads: int  # unless that takes more threads than these
    most_thread_elements: int  # that a thread holds between passes
    most_thread_bytes: int  # likewise
    most_block_elements: int  # likewise for a block. More would leave no room for a second block to overlap with
    register_share: float  # of an SM's registers, that a held row may take
    streamed_threads: int  # along a row, if there are many rows
    most_streamed_threads: int  # that autotuning tries
    many_rows_per_sm: int
    unroll: int
    narrow_unroll: int  # narrow loads need more of them in flight
    split_threads: int
    split_blocks_per_sm: int
    least_splits: int
    least_split_elements: int  # that a block of a split reduction takes
    least_gathered_elements: int  # the same, if they lie far apart


@dataclass(frozen=True)
class LongRowCosts:
    """Rows that the blocks of a cluster hold together. A shape is a block's threads, and how far they unroll."""

    block_shared_bytes: int  # for a block's part of a row
    shared_shapes: tuple[tuple[int, int], ...]
    half_cluster_shapes: tuple[tuple[int, int], ...]  # with half as many blocks
    block_register_elements: int  # of a block's part, if that is in registers
    register_threads: tuple[int, ...]  # the least for a block, in each candidate
    thread_elements: int
    narrow_thread_elements: int  # with narrow vectors


@dataclass(frozen=True)
class UnalignedRowCosts:
    """Short rows of odd lengths, which pass through shared memory."""

    most_row_elements: int
    most_threads: int
    least_blocks_per_sm: int  # that shared memory must have room for


@dataclass(frozen=True)
class InterleavedCosts:
    """Rows whose runs alternate in memory, as the groups of a channels-last image do."""

    least_line_bytes: int  # of a tile, where there are enough rows
    enough_blocks_per_sm: int  # a tile that is smaller than this needs gains nothing
    threads: int
    unrolls: tuple[int, ...]
    unrolled_elements: int  # that a thread reduces in one trip


@dataclass(frozen=True)
class InnerOuterCosts:
    """Reductions along the rows and across them in one pass."""

    most_row_elements: int  # that a block holds. A longer row is streamed
    thread_elements: int
    most_threads_per_row: int
    least_threads: int  # of a block
    column_shared_share: float  # of shared memory, for the columns' partial results. The rows need the rest
    most_blocks_per_sm: int
    least_thread_registers: int
    streamed_blocks_per_sm: int
    streamed_threads_x: int
    streamed_threads_y: int
    streamed_row_unroll: int
    streamed_column_unroll: int
    most_streamed_column_lanes: int


@dataclass(frozen=True)
class ColumnCosts:
    """Reductions across memory. A shape is the blocks on each SM, and how far they unroll."""

    threads: int
    most_threads: int
    blocks_per_sm: int
    unroll: int
    least_block_results: int
    least_folded_lines: int  # from which unaligned lines are joined into whole vectors
    least_split_launches: int  # the work from which a second launch pays, in what a block does in a launch's time
    least_split_trips: int  # that a thread of a split reduction makes
    registers_per_op: float
    narrow_shapes: tuple[tuple[int, int], ...]  # where a point loads less than a register. The first that fits is taken
    wide_shapes: tuple[tuple[int, int], ...]  # elsewhere
    crowded_shape: tuple[int, int]  # if none of those fits
    rival_shapes: tuple[tuple[int, int], ...]
    half_vector_shapes: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class TallCosts:
    """Long reductions of narrow operands into a tile of results. A line is what one step of K takes of them all."""

    most_line_elements: int
    most_results: int
    least_depth: int  # of K
    least_lines: int  # of all the batches together
    most_results_per_byte: float  # of a line. Beyond that, a matmul needs tensor cores or the library
    most_unroll: int
    # A thread's bytes of results, a block's threads, the bytes that it copies in a trip, and the blocks on each SM.
    shapes: tuple[tuple[int, int, int, int], ...]


@dataclass(frozen=True)
class SlabCosts:
    """Gathers and scatters of rows, a few columns at a time."""

    least_visits: float  # of each row of the tables
    least_bytes: int  # of one row in a slab
    good_l2_share: float  # that a slab of the tables should take at most
    most_l2_share: float  # beyond which even the narrowest is no help


@dataclass(frozen=True)
class SecondLaunchCosts:
    """The kernel that combines the partial results of a split reduction."""

    threads: int
    thread_partials: int  # that a thread loads, all at once
    trip_partials: int  # likewise, in each trip of a thread that has many
    most_threads_per_result: int


@dataclass(frozen=True)
class ScanCosts:
    """Scans. A thread takes a run of consecutive elements."""

    most_threads: int  # each reads the total of every warp in its block
    row_run_elements: int  # over which the cost of an exchange is spread
    column_run_elements: int
    unshared_run_elements: int  # of a column that one thread scans alone
    unroll: int
    warp_unroll: int  # if a warp has a row to itself
    block_bytes_per_us: float  # that a block loads and stores, as it waits for each trip's loads
    part_threads: int  # of a block that has only a part of its rows
    part_unroll: int
    cluster_blocks_per_sm: int  # for which clusters grow
    parts_per_sm: int  # where launches share out the rows


@dataclass(frozen=True)
class StencilCosts:
    """Overlapping windows, of which a thread computes a patch."""

    threads: int
    rival_threads: int
    resident: int  # blocks on an SM, whose share of the registers the assembler may spend on early loads
    most_resident_partials: int  # with more partial results, a patch would spill from that share
    bytes_ahead: int  # that a thread has asked for and not yet used
    most_taps: int  # of a window that is written out
    most_phases: int  # an axis this short counts the results that upsampling makes of one element
    most_side: int  # of a patch, across memory
    most_symbolic_side: int  # along a symbolic size, whose masks take long to compile
    most_results: int  # of a patch, for all its reductions together, which bounds its registers
    most_instructions: int  # of a patch, which bounds the time to compile it
    doubling_instructions: int  # in a patch this long, each instruction would cost twice as much
    thread_instructions: int  # that find a patch's place
    access_instructions: int  # of a load or a store, with its mask and address
    line_instructions: int  # that could issue while the L1 cache serves one line


@dataclass(frozen=True)
class ProductRates:
    """Multiply-adds in a microsecond, by the tensor that a convolution computes."""

    features: float
    image: float
    filter: float


@dataclass(frozen=True)
class DepthwiseLibraryCosts:
    """The library's time at its best is the sum of its start, of moving its tensors once, and of its arithmetic."""

    start_us: float
    channels_last: ProductRates
    planar_float16: ProductRates
    planar: ProductRates  # of other types, which ATen runs itself


@dataclass(frozen=True)
class DepthwiseCosts:
    """Convolutions with few channels in a group. The entries from `spare_registers` on are their estimate's."""

    is_automatic: bool  # they have been timed on this kind of card
    most_library_share: float  # of the library's estimated time, that ours may be estimated at
    most_repeated_taps: int  # of a 1-D filter that a backward applies again, so as not to save its result
    most_taps: int  # of a filter, for all the channels of a group
    most_uncopied_taps: int  # a longer filter is first copied, with its channels innermost
    threads: int
    most_resident: int  # blocks on an SM
    waves: tuple[int, ...]  # of blocks, that a kernel with totals may take
    most_points: int  # of a patch
    most_side: int
    ragged_sides: tuple[int, ...]  # that are tried where no side near them divides the image
    most_instructions: int  # of a patch, which bounds the time to compile it
    most_estimates: int  # patches for which blocks are tried
    least_us_per_instruction: float  # that a longer patch must save, to be worth its time to compile
    spare_registers: int  # for addresses and for the loads in flight
    thread_instructions: float  # that find a patch's place
    symbol_instructions: float  # more, for each size that is not known
    access_instructions: float  # of a load or a store, with its mask
    op_instructions: float  # for each unit of an op's cost
    cell_instructions: float  # that take one of a thread's totals through shared memory
    shuffled_cell_instructions: float  # or through shuffles
    ragged_share: float  # more, that a total costs where each term has a guard
    doubling_instructions: float  # in a patch this long, each instruction would cost twice as much
    line_cycles: float  # of the L1 cache
    missed_halo_share: float  # of a patch's loads, that go on to the L2 cache
    patch_latency_us: float  # that a thread waits for a patch's first loads
    byte_latency_us: float  # and for each further byte
    overlap: float  # the p of the norm in which the resources' times add up
    start_us: float
    second_launch_us: float
    library: DepthwiseLibraryCosts


@dataclass(frozen=True)
class ScatterCosts:
    """Scatters. All but the first two entries are for those that keep a tile of rows in shared memory."""

    threads: int
    thread_elements: int
    most_places_per_update: int  # with more, a base that a kernel stores anyway is updated where it lies
    most_updates_per_place: int  # of rows that lie side by side
    most_lone_updates: int  # of a tile, if there are too few tiles to fill the machine
    tile_elements: int
    tile_bytes: int  # up to which a tile grows, to use whole lines of memory
    least_blocks_per_sm: int  # for which tiles shrink
    tile_thread_elements: int
    most_tile_threads: int  # unless the tile leaves no room for a second block
    most_held_places: int  # that a thread keeps in registers, for rows that share an index
    trips: int  # rows that share an index, and that a block takes one after another
    most_staged_loads: int  # that are all issued before the first atomic
    most_staged_bytes: int  # of those, for each thread


@dataclass(frozen=True)
class GpuKernelCosts:
    """For the strategies in `strategies/gpu`. Of a list of shapes, autotuning tries all."""

    least_threads: int  # of a block
    least_block_bytes: int  # that a block moves, or the card could not start blocks fast enough
    least_threads_x: int  # side by side across memory, so that their loads still coalesce
    wave_threads_per_sm: int  # that are resident at once
    busy_threads_per_sm: int  # that keep the memory busy
    busy_sm_share: float  # of the SMs, that must have a block to keep the memory busy
    block_elements_per_us: float  # that one block reduces and goes over again
    block_shared_share: float  # of shared memory, that a block can take and leave room for a second
    spare_registers: int  # that a thread needs for addresses and for the values in flight
    most_narrow_lanes: int  # a vector of so few lanes counts as narrow
    least_aligned_elements: int  # of a row that may start early to be aligned. A shorter one would be mostly ends
    short_run_elements: int  # a warp that walks runs this short wastes much of each memory transaction
    most_early_bytes: int  # that a thread loads before work that branches
    most_serial_partials: int  # that one thread combines
    pointwise: PointwiseCosts
    broadcast: BroadcastCosts
    tiles: TileCosts
    rows: RowCosts
    long_rows: LongRowCosts
    unaligned_rows: UnalignedRowCosts
    interleaved: InterleavedCosts
    inner_outer: InnerOuterCosts
    columns: ColumnCosts
    tall: TallCosts
    slabs: SlabCosts
    second_launch: SecondLaunchCosts
    scan: ScanCosts
    stencil: StencilCosts
    depthwise: DepthwiseCosts
    scatter: ScatterCosts
    choice: ChoiceCosts
    estimate: EstimateCosts
