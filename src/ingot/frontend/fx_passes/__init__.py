"""Passes over PyTorch's graphs, before those become Funcs. `trace` has their order."""
