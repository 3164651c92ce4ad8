"""The sizes at which chained GEMMs, such as attention, run best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChainCosts:
    """For `strategies/chain` and `plan/chain`."""

    columns: tuple[int, ...]  # of a tile, the best first
    most_accumulators: int  # of a thread, which leaves it registers for the work between the products
    most_accumulators_in_pairs: tuple[int, int]  # with a softmax and without, where two lone warp groups share an SM
    most_stages: int  # of the pipeline
    streamed_share_of_l2: float  # that the streamed operands of the tiles under way may take
    least_sharing_blocks: int  # that stream the same operands at one time, where those outgrow the share
    most_unevenness: float  # of the busiest block's steps over the least possible, at which two orders tie
    least_sorted_tiles: int  # of one head's rows, for a sort on the device to pay for its two launches
    most_sorted_tiles_per_sm: int  # with more, any order evens out
    most_mask_cost: int  # the ops, as `ir.ops` counts them, of a term that is recomputed for each batch and head
    least_rows_per_sm: int  # that must be left if a kernel also sums over the heads that share a key
    least_tiles_per_sm: float  # with fewer, the keys are split
    split_tiles_per_sm: int  # that a split aims at, so that uneven ones even out
    most_parts_of_symbolic: int  # of a split, where the keys may turn out to be few
    least_split_blocks: int  # of columns, in each part of a split
