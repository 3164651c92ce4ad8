"""Where ATen's own kernel beats a lowering, and what the report takes for the cause of a slow step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoweringCosts:
    """An op beyond one of these limits is left to ATen."""

    most_concatenated: int  # operands of a `cat` or a `stack`; every element tests which one it comes from
    most_isin_candidates: int  # we compare with each, where ATen sorts them
    most_serial_scan_elements: int  # of a scan on the CPU that selects along memory
    # A scatter into a narrow type accumulates in a wide copy of its result. Either limit admits that copy.
    most_widened_elements: int
    most_widened_per_update: int
    # Updates that stay within so many rows, of at most this length, need only a wide copy of each row, on the chip.
    most_widened_row_elements: int
    least_widened_rows: int
    sparse_rows_per_token: int  # a larger embedding table, if too large to widen, gets a gradient of its used rows only
    most_flex_scores: int  # that flex attention stores at a time, where it is not a chained kernel


@dataclass(frozen=True)
class InPlaceCosts:
    """Writes to parts of a tensor are either selects over the whole, which fuse, or kernels that store in place."""

    selects_per_pass: int  # so many take as long as a pass through memory
    launch_elements: int  # a pass over so many takes as long as a launch
    line_elements: int  # a write to fewer neighbours costs as much. Less than a line, since columns often fuse
    extra_passes: int  # over a part, whose value may have to be computed aside


@dataclass(frozen=True)
class PlainKeys:
    """They are fewer in training, since the library's backward has five products to our seven."""

    full: int
    causal: int
    full_trained: int
    causal_trained: int


@dataclass(frozen=True)
class AttentionCosts:
    """Of a GPU."""

    most_plain_width: int  # SDPA with no mask, or a causal one, is the library's beyond this
    most_plain_keys: PlainKeys  # and beyond these
    most_folded_scores: int  # a larger mask is not evaluated while compiling, if our kernel can take it as it is


@dataclass(frozen=True)
class LossCosts:
    """When a projection before a loss works through chunks of rows. That saves memory, and costs a little time."""

    least_logit_bytes: int
    least_recomputed_bytes: int  # where the backward would have to repeat the projection
    chunk_bytes: int  # of logits
    least_chunk_rows: int  # their matmuls must outweigh a pass over the weights' gradient
    least_chunks: int  # fewer would save little, since the loop also holds that gradient in float32


@dataclass(frozen=True)
class ReportCosts:
    busy_ops_per_byte: float  # from here on, scalar arithmetic cannot hide behind memory
    least_flops_per_op: float  # with fewer matmul FLOPs for each scalar op, the epilogue takes a quarter of the time


@dataclass(frozen=True)
class FrontendCosts:
    """For `frontend`, and for the report in `tools`."""

    lowering: LoweringCosts
    in_place: InPlaceCosts
    loss: LossCosts
    report: ReportCosts
