"""The sizes of a chain's tiles: the largest that the registers and shared memory have room for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ingot.index import Loaded, Var
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP
from ingot.ir.values import Load
from ingot.machines import RESERVED_BYTES, Gpu
from ingot.strategies.chain.problem import GROUP_ROWS, Addend, ChainProblem
from ingot.strategies.problem import most

MBARRIER_BYTES = 512  # the room that a kernel's mbarriers take, with their padding


@dataclass(frozen=True)
class ChainConfig:
    groups: int  # consumer warp groups, each with rows of its own
    columns: int
    stages: int  # of the streamed operands' pipeline
    resident_stages: int  # with two, a persistent block fetches its next tile's rows early
    stores_by_tma: bool
    fetches_addends: bool = False  # through the pipeline, so that no step waits for global memory
    is_staggered: bool = False
    blocks_per_sm: int = 1  # that each take every so many tiles. With 0, each tile has a block of its own

    @property
    def rows(self) -> int:
        return self.groups * GROUP_ROWS

    def length(self, side: Var, problem: ChainProblem) -> int:
        return self.columns if side is problem.columns else self.rows

    def addends(self, problem: ChainProblem) -> dict[Load, Addend]:
        """Those that it fetches. A tile of them must be whole swizzled lines."""
        return {
            load: addend
            for load, addend in (problem.addends.items() if self.fetches_addends else ())
            if len(addend.sides) == 1 or self.length(addend.sides[1], problem) * load.dtype.size % SWIZZLE_BYTES == 0
        }


def configs(problem: ChainProblem, gpu: Gpu) -> list[ChainConfig]:
    """The rule's choice, and then those of its tile that are worth timing. There is none if no tile fits."""
    fitting = (config for config in _preferred(problem, gpu) if _fits(config, problem, gpu))
    if (plain := next(fitting, None)) is None:
        return []
    # The planner has classified tiles of this size, and addends may have come or gone since.
    alike = (each for each in _preferred(problem, gpu) if (each.groups, each.columns) == (plain.groups, plain.columns))
    fetching = (replace(each, fetches_addends=True) for each in alike if each.stages >= min(2, plain.stages))
    best = next((each for each in fetching if gpu.features.tma and _fits(each, problem, gpu)), plain)
    is_staggered = best.groups > 1 and best.stages > 1 and bool(problem.second)
    persistent = _sharing_an_sm(replace(best, is_staggered=is_staggered), problem, gpu)
    by_tile = replace(persistent, blocks_per_sm=0, resident_stages=1)
    # Decoding is bound by memory, and only the hardware can deal out evenly what data has cut short.
    is_uneven = any(isinstance(leaf, Loaded) for leaf in problem.mask.leaves)
    is_decoding = best.groups == 1 and most(problem.columns.extent) > gpu.chain.least_split_blocks * best.columns
    return [by_tile, persistent] if is_uneven and is_decoding and gpu.has_wgmma else [persistent, by_tile]


def _sharing_an_sm(config: ChainConfig, problem: ChainProblem, gpu: Gpu) -> ChainConfig:
    """A lone warp group waits for each of its products, so it takes a second block to keep an SM busy."""
    stages = min(config.stages, 2)
    paired = replace(config, stages=stages, blocks_per_sm=2)
    forward, backward = gpu.chain.most_accumulators_in_pairs
    has_registers = accumulators(config, problem) <= (backward if problem.maximum is None else forward)
    has_room = 2 * (_shared_bytes(paired, problem) + RESERVED_BYTES) <= gpu.shared_bytes
    return paired if config.groups == 1 and has_registers and has_room else config


def _preferred(problem: ChainProblem, gpu: Gpu) -> Iterator[ChainConfig]:
    """Two warp groups share each streamed tile, and one's products run beside the other's elementwise work."""
    costs = gpu.chain
    can_pair = gpu.features.register_reallocation and most(problem.rows.extent) > GROUP_ROWS
    widths = [width for width in costs.columns if width // 2 < most(problem.columns.extent)] or [min(costs.columns)]
    for least_stages in (2, 1):
        for groups in (2, 1) if can_pair else (1,):
            for columns in widths:
                for stores_by_tma in (True, False) if gpu.features.tma else (False,):
                    for stages in range(costs.most_stages, least_stages - 1, -1):
                        for resident_stages in (2, 1):
                            yield ChainConfig(groups, columns, stages, resident_stages, stores_by_tma)


def _fits(config: ChainConfig, problem: ChainProblem, gpu: Gpu) -> bool:
    has_registers = accumulators(config, problem) <= gpu.chain.most_accumulators
    return has_registers and _shared_bytes(config, problem) <= gpu.shared_bytes


def accumulators(config: ChainConfig, problem: ChainProblem) -> int:
    """Of one thread."""
    widths = [config.columns] * (len(problem.first) + len(problem.tile_sums))
    widths += [int(product.width.extent) for product in problem.second]
    return sum(widths) * GROUP_ROWS // WARP_GROUP


def _shared_bytes(config: ChainConfig, problem: ChainProblem) -> int:
    def line_bytes(axis: Var, size: int) -> int:
        length = config.columns if axis is problem.columns else int(axis.extent)
        return _rounded(length * size, SWIZZLE_BYTES)

    total = MBARRIER_BYTES
    for operand, product in problem.operands.items():
        lines = config.rows if operand is product.lhs else config.columns
        stages = config.stages if problem.is_streamed(operand) else config.resident_stages
        total += stages * lines * line_bytes(product.width, operand.dtype.size)
    addends = config.addends(problem)
    swizzled = {load.dtype for load in (*problem.operands, *(each for each in addends if len(addends[each].sides) > 1))}
    for load, addend in addends.items():
        size = math.prod(config.length(side, problem) for side in addend.sides) * load.dtype.size
        total += config.stages * _rounded(size, SWIZZLE_BYTES * (8 if load.dtype in swizzled else 1))  # as its ring is
    for output in problem.tiled_outputs if config.stores_by_tma else ():
        total += config.rows * line_bytes(output.func.axes[-1], output.buffer.dtype.size)
    return total


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
