"""A tile of a fusion: a box along its axes, and the order in which the work walks it. `tiled` is the strategy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ingot.index import Expr, Var, as_expr
from ingot.ir.funcs import Reduce
from ingot.ir.rewrite import walk
from ingot.machines import SECTOR, WARP
from ingot.strategies.orders import fastest_axis, strides_of
from ingot.strategies.problem import GlobalAccess, Problem, divide_up, most, power_of_two_above, powers_of_two


class BlockShape(NamedTuple):
    lanes: int
    x: int  # threads along a tile's fast axes
    y: int  # and along its slow ones


@dataclass(frozen=True)
class Tile:
    problem: Problem
    lengths: dict[Var, int]  # along each axis. An axis that is not here is one element long
    order: tuple[Var, ...]  # in which the work walks those, outermost first

    def is_whole(self, axis: Var) -> bool:
        return self.lengths.get(axis, 1) == axis.extent.constant

    def size(self, axes: Sequence[Var]) -> int:
        return math.prod(self.lengths.get(axis, 1) for axis in axes)

    def count(self, axes: Sequence[Var]) -> int:
        """Of the tiles along some axes."""
        return math.prod(divide_up(most(axis.extent), self.lengths.get(axis, 1)) for axis in axes)

    @property
    def unfinished(self) -> list[Reduce]:
        """The reductions that go beyond a tile."""
        problem = self.problem
        return problem.crossing or ([] if all(map(self.is_whole, problem.columns)) else problem.reductions)

    @property
    def summed(self) -> tuple[Var, ...]:
        return self.unfinished[0].reduced if self.unfinished else ()

    @property
    def fast(self) -> list[Var]:
        """What thread.x walks. Rows and columns are never mixed, since threads combine only along the columns."""
        is_column = self.order[-1] in self.problem.columns
        return [axis for axis in self.order if (axis in self.problem.columns) == is_column]

    @property
    def slow(self) -> list[Var]:
        return [axis for axis in self.order if axis not in self.fast]

    def walk_of(self, access: GlobalAccess) -> list[Var]:
        """The tile's axes as they lie in its memory, outermost first."""
        return [axis for axis in reversed(strides_of(access.address)) if axis in self.lengths]

    def is_direct(self, access: GlobalAccess) -> bool:
        """Whether the work's own walk uses whole sectors of it, or no walk would."""
        own = self.walk_of(access)
        if len(own) < 2 or fastest_axis(access.address) is None or self.order[-1] not in own:
            return True
        walked = [axis for axis in self.fast if axis in own]
        common = [axis for at, axis in enumerate(reversed(walked), 1) if walked[-at:] == own[-at:]]
        return len(common) == len(own) or self.size(common) * access.element_bytes >= SECTOR

    @cached_property
    def staged(self) -> list[GlobalAccess]:
        """What goes through shared memory. A table of indices goes along with its gather."""
        problem = self.problem
        whole = [func for funcs in problem.passes for func in funcs]
        indices = set(walk(leaf.source for value in problem.fusion.values for leaf in value.loaded))  # type: ignore[misc]
        loads = set(walk(body for func in whole for body in func.bodies)) - indices
        found = (each for each in problem.accesses if (each.value in loads or each.func in whole))
        return list({each.value or each.func: each for each in found if not self.is_direct(each)}.values())

    def copied_along(self, access: GlobalAccess) -> list[Var]:
        """The axes of its copy in shared memory, outermost first. A load has none along which it is all the same."""
        walked = self.walk_of(access)
        varying = self.order if access.value is None else access.value.leaves
        return [axis for axis in self.order if axis not in walked and axis in varying] + walked

    @property
    def shared_bytes(self) -> int:
        funcs = [each.func for each in self.staged if each.func is not None]
        stored = sum(dtype.size for func in funcs for dtype in func.dtypes) * self.size(self.order)
        loads = (each for each in self.staged if each.value is not None)
        return stored + sum(self.size(self.copied_along(each)) * each.element_bytes for each in loads)

    def lanes(self, axes: Sequence[Var], accesses: Sequence[GlobalAccess]) -> int:
        """The longest vector along these axes of the tile, merged, that each of the accesses moves at once."""
        inner = {axis: Var(f"{axis}_inside", as_expr(length)) for axis, length in self.lengths.items()}
        places: dict[Var, Expr] = {
            axis: each * 1 if self.is_whole(axis) else axis * each.extent + each for axis, each in inner.items()
        }
        moved = (replace(each, address=each.address.substitute(places)) for each in accesses)
        walked = [inner[axis] for axis in axes]
        return min((each.longest_vector(walked) for each in moved), default=1)

    def block(self, threads: int, most_lanes: int) -> BlockShape:
        """The shape that leaves the fewest threads idle."""
        direct = [each for each in self.problem.heavy if self.is_direct(each) and self.order[-1] in self.walk_of(each)]
        lanes = min(most_lanes, self.lanes(self.fast, direct), power_of_two_above(self.size(self.order) // threads))
        vectors = divide_up(self.size(self.fast), lanes)
        lines = self.size(self.slow)

        def steps(x: int) -> tuple[int, int]:
            is_short = x * lanes < min(self.size(self.fast), SECTOR)
            return divide_up(vectors, x) * divide_up(lines, threads // x) * (1 + is_short), x

        x = min(powers_of_two(threads), key=steps) if self.slow else threads
        return BlockShape(lanes, x, threads // x)

    def exchanged_bytes(self, block: BlockShape) -> int:
        """The most that the warps hand each other through shared memory, to combine their partial results."""
        total = 0
        for func in self.problem.reductions + self.problem.crossing:
            if self.order[-1] in func.reduced:
                partials = (self.size(self.slow) + block.y) * divide_up(block.x, WARP)
            else:
                partials = (self.size(self.fast) + block.x * block.lanes) * min(block.y, block.x * block.y // WARP)
            total += partials * sum(dtype.size for dtype in func.dtypes)
        return total
