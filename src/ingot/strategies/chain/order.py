"""The order of a chain's tiles. They come in *sections* of the batch, and within a section the longest come first.

    section 0:  tile 7 of heads 0 1 2 3,  tile 6 of heads 0 1 2 3,  ...
    section 1:  tile 7 of heads 4 5 6 7,  ...

A small section keeps its streamed operands in the L2 cache. A large one deals uneven tiles out more evenly.
"""

import numpy as np
import numpy.typing as npt

from ingot.index import ALWAYS, Symbol, evaluate
from ingot.machines import Gpu
from ingot.strategies.chain.config import ChainConfig
from ingot.strategies.chain.problem import ChainProblem
from ingot.strategies.problem import count, factor_of, likely_count

MOST_WEIGHED_TILES = 1 << 16  # beyond, any order evens out, and weighing them would cost compile time


def section_size(problem: ChainProblem, config: ChainConfig, gpu: Gpu) -> int | None:
    """How many samples and heads a section has. None is all of them."""
    batch = likely_count(problem.batch)
    common = factor_of(problem.batch)
    sizes = sorted({batch, *(size for size in range(1, min(common, gpu.sms) + 1) if common % size == 0)})
    streamed = _streamed_bytes(problem)
    fitting = [size for size in sizes if streamed * size / batch <= gpu.l2_bytes * gpu.chain.streamed_share_of_l2]
    best = max(fitting, default=1)
    if problem.mask is not ALWAYS and batch * likely_count([problem.rows]) <= MOST_WEIGHED_TILES * config.rows:
        # A section that outgrows the cache is still read from it, if enough blocks stream the same operands at a time.
        streams = likely_count(axis for axis in problem.batch if axis in _streamed_leaves(problem))
        shared = [size for size in sizes if streams * size / batch * gpu.chain.least_sharing_blocks <= gpu.sms]
        steps = _steps(problem, config)
        times = {size: _busiest(steps, batch, size, gpu.sms) for size in {best, *fitting, *shared}}
        best = max(size for size, time in times.items() if time <= min(times.values()) * gpu.chain.most_unevenness)
    return None if best == batch else best


def _streamed_leaves(problem: ChainProblem) -> set[object]:
    return {leaf for operand in problem.operands if problem.is_streamed(operand) for leaf in operand.leaves}


def _streamed_bytes(problem: ChainProblem) -> int:
    axes = (*problem.batch, *problem.streamed)
    return sum(
        likely_count(axis for axis in axes if axis in operand.leaves) * count([product.width]) * operand.dtype.size
        for operand, product in problem.operands.items()
        if problem.is_streamed(operand)
    )


def _steps(problem: ChainProblem, config: ChainConfig) -> npt.NDArray[np.float64]:
    """Of each tile of rows, in their order, and one for its epilogue. A mask that is all data is taken for causal."""
    rows = np.arange(config.rows // 2, likely_count([problem.rows]) + config.rows // 2, config.rows)
    length = likely_count([problem.columns])
    columns = np.linspace(0, length - 1, min(length, 256), dtype=int)
    sides = {problem.rows: rows[:, None], problem.columns: columns}
    known = [margin for margin in problem.mask.margins if margin.leaves <= sides.keys()]
    shares = np.linspace(1, 1 / len(rows), len(rows))
    if known and not any(isinstance(leaf, Symbol) for axis in sides for leaf in axis.extent.leaves):
        seen = np.ones((len(rows), len(columns)), bool)
        for margin in known:
            seen &= evaluate(margin, sides) >= 0
        shares = seen.mean(1)[:: -1 if problem.grows_with_rows else 1]
    return shares * length / config.columns + 1


def _busiest(steps: npt.NDArray[np.float64], batch: int, size: int, blocks: int) -> float:
    """The steps of the block that has the most, when the tiles are dealt out in a zigzag."""
    tiles = np.tile(np.repeat(steps, size), -(-batch // size))
    runs = np.pad(tiles, (0, -len(tiles) % (2 * blocks))).reshape(-1, 2, blocks).sum(0)
    return float((runs[0] + runs[1, ::-1]).max())
