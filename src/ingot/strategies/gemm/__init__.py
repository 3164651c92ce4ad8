"""Tensor-core kernels for one matmul or several, with their prologues and epilogues.

A fusion becomes a `GemmProblem`. Each config that fits it gets an estimate of its time, and the fastest is scheduled.

    limits        what the planner may fuse with a product
    problem       the operands, the epilogue and the outputs, by M, N, K and Batch
    rule          takes the tiny kernel, or ranks the configs of the other two
    library       weighs the best of them against the library's GEMM, for the planner

    persistent    the general kernel: warp-specialised, with a pipeline of TMA loads, and optionally split-K
      config        its knobs; `candidates` lists those that fit, and `cost` estimates their times
      cuts          its loops over tiles, warps and K
      chains        which products share an accumulator or a K loop
      promotion     sums that move to float32 accumulators in each step
      copies        operands, inputs and results on their way through shared memory, and the results' statistics
      tiling        the accumulators' layout, and an epilogue that works in it
      subtiles      an epilogue that overlaps the next tile's K loop
      grouped       its configs and their times, where M or K comes in groups; `groups` recognises those
    skinny        for a short M or N: weights go straight into registers; `skinny_cost` ranks its configs
    tiny          for a handful of results and a very long K, without tensor cores

Start at `rule.recipes`, and go on to `persistent.tensor_cores`. docs/internals/gemm.md defines the words: trip, pass,
line, band, prelude and full input. Tuned numbers are in `machines/costs/gemm.py`, beside the machine's `rates`.
"""

from ingot.strategies.gemm.grouped import is_grouped_gemm
from ingot.strategies.gemm.library import (
    beats_grouped_library,
    beats_library,
    finishing_us,
    fused_us,
    is_fed_by_tma,
    is_on_tensor_cores,
    is_short,
)
from ingot.strategies.gemm.limits import doubt, objections
from ingot.strategies.gemm.rule import recipes
from ingot.strategies.gemm.tiny import is_tiny

__all__ = [
    "beats_grouped_library",
    "beats_library",
    "doubt",
    "finishing_us",
    "fused_us",
    "is_fed_by_tma",
    "is_grouped_gemm",
    "is_on_tensor_cores",
    "is_short",
    "is_tiny",
    "objections",
    "recipes",
]
