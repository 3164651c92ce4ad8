"""Tensor-core kernels for one matmul or several, with their prologues and epilogues."""

from ingot.strategies.gemm.rule import beats_library, recipes, shows_gap

__all__ = ["beats_library", "recipes", "shows_gap"]
