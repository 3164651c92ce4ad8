"""Runs GPU kernels of the loop IR on CPU memory, and reports what a card would get wrong in silence.

All threads of many blocks take each statement together, as NumPy arrays. A race is found from the history of each
element, so it is reported whichever order the statements happened to run in.

A kernel with roles, mbarriers or clusters runs one cluster at a time. Its warp groups interleave in a seeded random
order, its asynchronous copies land early or late, and vector clocks decide which accesses are ordered.
"""

from ingot.targets.simulator.launch import simulate

__all__ = ["simulate"]
