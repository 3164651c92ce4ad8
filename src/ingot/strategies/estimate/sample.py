"""What a stage asks of global memory, counted on the first iterations of its first block.

Addresses are arrays over (iteration, thread, lane). A *request* is what one warp asks for with one instruction.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ingot.index import ALWAYS, ZERO, Expr, FloorDiv, Leaf, Loaded, Mod, Predicate, Var, evaluate, holds
from ingot.ir.memory import ALIGNED
from ingot.machines import GPU_LINE, SECTOR, WARP
from ingot.schedule import BLOCK_AXES, THREAD_AXES, Stage
from ingot.schedule.loop_nest import UNROLL, VECTOR
from ingot.schedule.transforms import unwind
from ingot.strategies.orders import variables_of
from ingot.strategies.problem import likely_size

MOST_POINTS = 4096  # of a sample, unless one iteration has more
MASK_POINTS = 64  # at random, on which a mask is tried

Array = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Traffic:
    """Of one access, in a whole launch."""

    sampled: Array  # the distinct sectors of the sample
    scale: float  # from the sample to the launch
    density: float  # the share of those that the sample uses
    bytes: float  # that the threads use
    requests: float
    lines: float  # that the requests touch, each for itself
    sectors: float  # likewise


def threads_of(stages: Iterable[Stage]) -> dict[str, int]:
    """The extent of each thread axis, the fastest first."""
    bound = {axis: int(loop.extent) for stage in stages for loop, axis in stage.bindings.items() if axis in THREAD_AXES}
    return {axis: bound[axis] for axis in THREAD_AXES if axis in bound}


class Sampler:
    def __init__(self, stage: Stage, threads: dict[str, int]) -> None:
        self.stage = stage
        self.values = unwind(stage.history, {loop: loop * 1 for loop in stage.loops})
        self.in_range = ALWAYS
        for transform in stage.history:
            self.in_range &= transform.guard(self.values)
        self.threads = math.prod(threads.values())
        thread = np.arange(-(-self.threads // WARP) * WARP).clip(max=self.threads - 1)[:, None]
        self._coordinates = dict(zip(reversed(threads), np.unravel_index(thread, [*threads.values()][::-1] or 1)))  # noqa: B905

    def loops_of(self, axes: Iterable[object]) -> list[Var]:
        """Those that some axes derive from. What depends on no other loop is done once for all its iterations."""
        used = {leaf for axis in axes if axis in self.values for leaf in self.values[axis].leaves}
        return [loop for loop in self.stage.loops if loop in used]

    def executions(self, axes: Iterable[object]) -> float:
        """How often all the threads together compute a value of these axes, padding included."""
        own = [loop for loop in self.loops_of(axes) if not self.stage.is_parallel(loop)]
        blocks = [loop for loop in self.stage.loops if self.stage.bindings.get(loop) in BLOCK_AXES]
        return self.threads * _points([*own, *blocks])

    def divisions(self, address: Expr) -> int:
        """Those that find it from the counters. One by a power of two is only a shift."""
        divisors = _divisors(address.substitute(self.values))
        return sum(divisor.constant is None or divisor.constant.bit_count() > 1 for _, divisor in divisors)

    def traffic(self, address: Expr, mask: Predicate, size: int, taps: Sequence[int] = (0,)) -> Traffic:
        """`size` is an element's, in bytes. The `taps` are the constants by which a thread's like accesses differ."""
        axes = {leaf for leaf in variables_of(address) if leaf in self.stage.roots}
        at, shape = self._first_iterations(self.loops_of(axes))
        active = np.broadcast_to(holds(self.in_range, _known(self.in_range.leaves, at)), shape)
        roots = {axis: _evaluate(self.values[axis], at) for axis in axes}
        found = np.broadcast_to(_evaluate(address, roots), shape) * size
        width, lanes, shifts = _vectors(found, active.all(-1), np.array(taps) * size, size)
        by_request = ((found[:, :, lanes] + shifts) // width * width).reshape(shape[0], -1, WARP, len(lanes))
        is_active = active[:, :, lanes].reshape(by_request.shape)
        by_request = np.where(is_active, by_request, by_request[:, :, :1])
        is_made = is_active.any(2)
        starts = np.sort(np.moveaxis(by_request, 2, -1)[is_made], -1)

        used = _distinct(starts) * width
        sectors = _distinct(starts // SECTOR)
        lines = np.maximum(_distinct(starts // GPU_LINE), used / GPU_LINE)
        real = _points(self.stage.roots) / _points(self.stage.loops) if len(axes) == len(self.stage.roots) else 1
        scale = self.executions(axes) * min(1, real / active.mean()) / (shape[0] * self.threads * shape[2])
        scale *= self._share(mask) * self._novelty(address, axes, shape[0])
        totals = (float(each.sum()) * scale for each in (used, is_made, lines, sectors))
        vectors = unique(starts)
        sampled = unique(vectors // SECTOR)
        return Traffic(sampled, scale, len(vectors) * width / (len(sampled) * SECTOR), *totals)

    def _first_iterations(self, loops: list[Var]) -> tuple[dict[Leaf, Any], tuple[int, int, int]]:
        bindings = self.stage.bindings
        at: dict[Leaf, Any] = {loop: self._coordinates.get(bindings.get(loop, ""), 0) for loop in self.stage.loops}
        own = [loop for loop in loops if not self.stage.is_parallel(loop)]
        together = [loop for loop in own if bindings.get(loop) == VECTOR or loop in self.stage.jammed]
        own = [loop for loop in own if loop not in together]
        lanes = _points(together)
        lane = np.arange(lanes)
        for loop in reversed(together):
            lane, at[loop] = np.divmod(lane, _points([loop]))
        threads = -(-self.threads // WARP) * WARP
        count = max(1, min(_points(own), MOST_POINTS // (threads * lanes)))
        iteration = np.arange(count)[:, None, None]
        for loop in reversed(own):
            iteration, at[loop] = np.divmod(iteration, _points([loop]))
        return at, (count, threads, lanes)

    def _novelty(self, address: Expr, axes: set[Var], sampled: int) -> float:
        """Unrolled iterations beyond the sample may repeat its addresses, and a thread then loads those once."""
        own = [loop for loop in self.loops_of(axes) if self.stage.bindings.get(loop) == UNROLL]
        if len(axes) == len(self.stage.roots) or not sampled < _points(own) <= MOST_POINTS:
            return 1
        at = dict(zip(own, np.indices([_points([loop]) for loop in own]).reshape(len(own), -1), strict=True))
        found = np.ravel(_evaluate(address, {axis: _evaluate(self.values[axis], at) for axis in axes}))
        return len(unique(found)) / _points(own)

    def _share(self, mask: Predicate) -> float:
        """Of the stage's points, where it holds."""
        if mask is ALWAYS or any(isinstance(leaf, Loaded) for leaf in mask.leaves):
            return 1
        numbers = np.arange(MASK_POINTS)
        points = {axis: _hashed(numbers, at) % _points([axis]) for at, axis in enumerate(self.stage.roots)}
        return float(np.mean(holds(mask, _known(mask.leaves, points))))


def _divisors(e: Expr) -> set[tuple[Expr, Expr]]:
    atoms = [atom for monomial, _ in e.terms for atom in monomial if isinstance(atom, FloorDiv | Mod)]
    return {(atom.left, atom.right) for atom in atoms}.union(*(_divisors(atom.left) for atom in atoms))


def _points(axes: Iterable[Var]) -> int:
    return math.prod(likely_size(axis.extent) for axis in axes)


def _evaluate(e: Expr, at: dict[Any, Any]) -> Any:
    return evaluate(e, _known(e.leaves, at))


def _known(leaves: Iterable[Leaf], at: dict[Any, Any]) -> dict[Leaf, Any]:
    """An index that comes from data is taken to be random."""

    def value(leaf: Leaf) -> Any:
        if not isinstance(leaf, Loaded):
            return at.get(leaf, 0) if isinstance(leaf, Var) else likely_size(ZERO + leaf)
        mixed: Any = np.int64(0)
        for axis in sorted(variables_of(leaf), key=str):
            mixed = _hashed(mixed + at.get(axis, 0), 1)
        return mixed % likely_size(leaf.extent)

    return {leaf: value(leaf) for leaf in leaves}


def _hashed(x: Any, seed: int) -> Any:
    """Below 2**31, and with no pattern that addresses could fall into step with."""
    for _ in range(2):
        x = ((x ^ (x >> 15)) + seed + 1) * 0x2C1B3C6D % 2**31
    return x >> 4


def _vectors(addresses: Array, is_whole: Any, taps: Array, size: int) -> tuple[int, Array, Array]:
    """The bytes that a thread moves at a time, and for each such vector a lane and a tap that lie in it.

    Every thread must have its elements at the same places within its vectors, and those may be half unused.
    """
    whole = addresses[is_whole] if is_whole.any() else addresses[0, :1]
    first = (whole[0, :, None] + taps).ravel()
    is_alike = (whole - whole[:, :1] == whole[0] - whole[0, 0]).all()
    width = max(size, ALIGNED if is_alike else size)
    while width > size:
        is_dense = len(set((first // width).tolist())) * width <= 2 * len(set(first.tolist())) * size
        if is_dense and not ((whole[:, 0] - whole[0, 0]) % width).any():
            break
        width //= 2
    lanes, tap = np.divmod(
        np.unique(first // width, return_index=True)[1] if is_alike else np.arange(len(first)), len(taps)
    )
    return width, lanes, taps[tap]


def _distinct(ordered: Array) -> Array:
    """In each row."""
    counts: Array = (ordered[..., 1:] != ordered[..., :-1]).sum(-1) + 1
    return counts


def unique(numbers: Array) -> Array:
    """NumPy's own hashes them, which takes longer for so few."""
    ordered = np.sort(numbers, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
