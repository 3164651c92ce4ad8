"""Tensor-core kernels for one matmul or several, with their prologues and epilogues."""

from ingot.strategies.matmul.rule import beats_library, recipes, shows_gap

__all__ = ["beats_library", "recipes", "shows_gap"]
