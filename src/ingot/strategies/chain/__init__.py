"""Chained GEMMs: the results of some products are, after elementwise work, an operand of others. Attention is one.

problem.py     which Funcs are which part of a chain, and what each axis is for
config.py      the sizes of the tiles, from the registers and the shared memory that they need
order.py       the order of the tiles, for the L2 cache and for an even load
scheduler.py   the strategy
"""

from ingot.index import Expr
from ingot.ir.fusion import Fusion
from ingot.machines import Gpu
from ingot.strategies.chain.config import configs
from ingot.strategies.chain.problem import GROUP_ROWS, ChainProblem
from ingot.strategies.chain.scheduler import chained
from ingot.strategies.recipe import Recipe

__all__ = ["GROUP_ROWS", "recipes", "takes_width", "tile_of"]

WIDTHS = range(8, 257, 8)  # whole vectors of 16 bits, up to the widest wgmma


def takes_width(extent: Expr) -> bool:
    return extent.constant in WIDTHS


def tile_of(fusion: Fusion, gpu: Gpu) -> tuple[int, int] | None:
    """The rows and the columns of a chain's tiles, if it fits the machine. Its mask has no say in them."""
    return next(((config.rows, config.columns) for config in configs(ChainProblem(fusion), gpu)), None)


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    """None, unless the fusion is a chain."""
    if fusion.tile is None:
        return []
    return [Recipe(chained, config=config) for config in configs(ChainProblem(fusion), gpu)]
