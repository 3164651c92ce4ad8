"""Where fusing, recomputing and copying start to pay."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RewriteCosts:
    """For `plan/rewrites`."""

    least_two_step_elements: int  # a smaller reduction is in the cache, and not worth a second launch
    most_window_elements: int  # larger windows that overlap are reduced one axis at a time, through memory
    least_two_step_lines: int  # so that the partial results are a small part of the traffic
    least_reduced_share: float  # of a projection's result. A slice that is so large is reduced with the rest


@dataclass(frozen=True)
class LayoutCosts:
    """For `plan/layout`."""

    line_bytes: tuple[int, ...]  # what rows are padded to, the best first: a GPU's cache line, and its sectors
    most_pad_share: float  # of a row
    least_reordered_elements: int  # a smaller tensor is not worth transposing in tiles


@dataclass(frozen=True)
class InliningCosts:
    """When a Func is recomputed rather than stored. A cost is a sum over `ir.ops`."""

    most_shared_cost: int  # of what is recomputed for several readers
    reread_cost: int  # of a load that a kernel repeats
    most_reread_ratio: float  # what that may read, as a multiple of its own bytes,
    free_reread_bytes: int  # and a few scalars besides
    most_broadcast_cost: int  # of what is recomputed along a broadcast: less than one call of a math function
    most_broadcast_reads: int
    free_broadcast_elements: int  # over so few points, recomputing anything beats a kernel of its own
    free_epilogue_elements: int  # results of a matmul, for which to repeat a division costs less than a launch
    most_unrolled_elements: int  # of a reduction that is written out as a Map


@dataclass(frozen=True)
class FusionCosts:
    """For `plan/fusion`."""

    least_shared_share: float  # of the smaller sibling's domain, that two siblings must both read
    most_horizontal_tensors: int  # of unrelated small groups in one kernel: a thread holds an element of each
    most_merged_elements: int  # of a launch that may share a kernel with its neighbours of other shapes
    most_scans: int  # each holds a run of elements in registers
    most_matmul_chunks: int  # equal parts of a result, each of which may become a product of its own


@dataclass(frozen=True)
class MemoryCosts:
    """For `plan/memory`."""

    least_batch_rows: int  # fewer launches keep the kernels that are made for their own sizes
    length_class_bits: int  # reductions share a batch if their lengths' bit counts, divided by this, are equal
    short_length_bits: int  # a shorter length counts as having so many
    most_held_bytes: int  # of intermediates, which batching keeps alive all at once
    small_tensor_bytes: int  # a smaller one is not worth an allocation, nor aligned vectors
    least_donated_bytes: int
    least_donated_share: float  # of the saved bytes. A smaller tensor hardly moves the peak
    # A plan's peak may be above that of the program as written by the larger of these two.
    free_peak_bytes: int
    free_peak_share: float
    least_crowding_bytes: int  # in a plan that is over that limit, holding fewer is not worth a kernel


@dataclass(frozen=True)
class PlanningCosts:
    """For the passes in `plan`."""

    rewrites: RewriteCosts
    layout: LayoutCosts
    inlining: InliningCosts
    fusion: FusionCosts
    memory: MemoryCosts
