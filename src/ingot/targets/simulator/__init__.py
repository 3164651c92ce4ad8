"""Runs GPU kernels of the loop IR on CPU memory, and reports what a card would get wrong in silence.

All threads of many blocks take each statement together, as NumPy arrays. A race is found from the history of each
element, so it is reported whichever order the statements happened to run in.
"""

from ingot.targets.simulator.launch import simulate

__all__ = ["simulate"]
