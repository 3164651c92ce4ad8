"""What a *patch* of neighbouring results touches of a tensor. The windows of a stencil overlap, so it is less than all.

Addresses are tried out at a point in the middle of the results, which sees through clamps and floor divisions.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ingot.index import ALWAYS, Binary, Expr, FloorDiv, Mod, Var, as_expr, evaluate, holds
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.ir.values import Load
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count

Patch = Mapping[Var, int]  # its extent along some of the axes
TRIAL_SIZE = 211  # for a symbol. A prime shows no alignment that other sizes would lack
MOST_PERIOD = 8  # steps along an axis, after which an upsampled window has moved on


class Footprint(NamedTuple):
    elements: int
    vectors: int  # aligned ones, that hold them
    stride: int  # in bytes, from one patch to the next along memory


@dataclass(frozen=True)
class Taps:
    """All of a kernel's loads from one buffer, or its stores there."""

    problem: Problem
    accesses: tuple[GlobalAccess, ...]

    @property
    def count(self) -> int:
        """For each result."""
        columns = self.problem.columns
        return sum(count(axis for axis in columns if axis in access.address.leaves) for access in self.accesses)

    @cached_property
    def _loaded(self) -> list[Any]:
        return [leaf for access in self.accesses if access.value for leaf in access.value.loaded]

    @cached_property
    def overlap(self) -> bool:
        """Whether one result's tap is another tap of its neighbour. Indices that floats compute are taken to do so."""
        if self.count < 2 or self.accesses[0].value is None:
            return False
        if self._loaded:
            return not any(isinstance(value, Load) for value in walk(leaf.source for leaf in self._loaded))
        for axis in self.problem.rows:
            addresses, used = self._addresses({axis: MOST_PERIOD + 1}, {})
            here, there = addresses[0], addresses[1:]
            moved = used[1:] & (there != here)
            if np.isin(there[moved], here[used[0]]).any():
                return True
        return False

    def footprint(self, patch: Patch, along: Var) -> Footprint:
        size = self.accesses[0].element_bytes
        leaves = frozenset().union(*(access.address.leaves for access in self.accesses))
        if self._loaded:  # nothing is shared, but an axis may still run along memory
            lanes = patch[along] if all(access.leading([along]) for access in self.accesses) else 1
            elements = self.count * math.prod(patch.values())
            return Footprint(elements, elements // lanes, lanes * size)
        patch = {axis: extent for axis, extent in patch.items() if axis in leaves}
        addresses, used = self._addresses(patch, {})
        width = min(ALIGNED, self.accesses[0].buffer.alignment) // size
        stride = 0
        is_regular = True  # every patch lies alike among its taps, so that the compiler can tell which coincide
        for axis in (axis for axis in self.problem.rows if axis in leaves):
            if (step := patch.get(axis, 1)) < self.extent(axis):
                moves = (self._addresses(patch, {axis: step})[0] - addresses)[used]
                move = int(np.median(moves)) if moves.size else 0
                width = math.gcd(width, move)
                stride = abs(move) * size if axis is along else stride
                is_regular &= axis not in patch or step == 1 or self._repeats(axis, step)
        touched = addresses[used]
        if not is_regular:
            lanes = math.gcd(width, patch.get(along, 1)) if self.accesses[0].leading([along]) else 1
            return Footprint(touched.size, touched.size // lanes, stride)
        return Footprint(len(np.unique(touched)), len(np.unique(touched // max(1, width))), stride)

    def _repeats(self, axis: Var, step: int) -> bool:
        """Whether no floor division mixes a patch's place with the place inside it."""
        outer, inner = Var("patch", axis.extent), Var("inside", as_expr(step))
        address = self.accesses[0].address.substitute({axis: outer * step + inner})
        return not any({outer, inner} <= division.leaves for division in _divisions(address))

    def extent(self, axis: Var) -> int:
        return int(evaluate(axis.extent, self._sizes))

    @cached_property
    def _sizes(self) -> dict[Any, int]:
        symbols = self.problem.fusion.symbols
        return {each: clamp(TRIAL_SIZE, int(max(each.lo, 1)), int(min(each.hi, 2**62))) for each in symbols}

    def _addresses(self, patch: Patch, shift: Patch) -> tuple[np.ndarray, np.ndarray]:
        """For each point of a patch and each tap, the address, and whether its mask holds."""
        columns = self.problem.columns
        shape = [*patch.values(), *map(self.extent, columns)]
        steps = dict(zip([*patch, *columns], np.indices(shape, sparse=True), strict=True))
        values: dict[Any, Any] = self._sizes | steps
        for axis in self.problem.rows:
            extent = patch.get(axis, 1)
            values[axis] = (self.extent(axis) - 1) // 2 // extent * extent + shift.get(axis, 0) + steps.get(axis, 0)
        whole = np.zeros(shape, np.int64)
        points = math.prod(patch.values())
        addresses = [whole + evaluate(access.address, values) for access in self.accesses]
        used = [whole + holds(access.value.mask if access.value else ALWAYS, values) > 0 for access in self.accesses]
        return np.stack(addresses, -1).reshape(points, -1), np.stack(used, -1).reshape(points, -1)


def _divisions(e: Expr) -> Iterator[Expr]:
    for monomial, _ in e.terms:
        for atom in (atom for atom in monomial if isinstance(atom, Binary)):
            if isinstance(atom, FloorDiv | Mod):
                yield atom
            yield from (*_divisions(atom.left), *_divisions(atom.right))


def taps_of(problem: Problem) -> list[Taps]:
    """Of each tensor that decides the speed."""
    groups: dict[object, list[GlobalAccess]] = {}
    for access in problem.accesses:
        groups.setdefault((access.buffer, access.value is None), []).append(access)
    heavy = {access.buffer for access in problem.heavy} | {output.buffer for output in problem.fusion.outputs}
    return [Taps(problem, tuple(accesses)) for accesses in groups.values() if accesses[0].buffer in heavy]
