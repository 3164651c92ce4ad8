"""Fewer allocations and launches, once the kernels are settled."""
