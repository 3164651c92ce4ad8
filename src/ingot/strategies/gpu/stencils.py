"""Results whose windows overlap, as those of a pool, a blur, an interpolation or a depthwise convolution do.

A thread computes a patch of results with every window written out. What they have in common is then loaded once, in
aligned vectors, and combined once. A 9 by 9 sum in patches of 8 by 4 takes 1.5 loads and 18 additions for each result.
"""

import itertools
import math

from ingot.index import Var
from ingot.ir.contractions import factors
from ingot.ir.funcs import Reduce
from ingot.ir.rewrite import walk
from ingot.machines import CACHE_LINE, REGISTER_BYTES, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import arrange, bind, merged, split
from ingot.strategies.footprints import Patch, Taps, taps_of
from ingot.strategies.gpu.common import busy_threads, whole_warps
from ingot.strategies.problem import Problem, cost_of, count, divide_up, likely_count, most, powers_of_two
from ingot.strategies.recipe import FEW_RIVALS, Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    costs = gpu.kernels.stencil
    if not _can_write_out(problem, gpu):
        return []
    tensors = taps_of(problem)
    windows = [taps for taps in tensors if taps.overlap]
    if not windows or (not problem.columns and _is_transposed(problem, tensors, gpu)):
        return []
    vector = _vector(problem, tensors, gpu)
    timed = [(_cost(problem, tensors, patch, gpu), patch) for patch in _patches(problem, windows, vector, gpu)]
    found = []
    for cost, patch in sorted(timed, key=lambda pair: pair[0])[: 1 + FEW_RIVALS]:
        if math.isfinite(cost):
            threads = whole_warps(divide_up(count(problem.rows), math.prod(patch.values())), costs.threads)
            shape = tuple(patch.get(axis, 1) for axis in problem.rows)
            found.append(Recipe(in_patches, shape=shape, vector_axes=len(vector), threads=threads))
    return found + [best.but(threads=costs.rival_threads) for best in found[:1]]


def in_patches(s: Schedule, problem: Problem, shape: tuple[int, ...], vector_axes: int, threads: int) -> None:
    """`shape` is a patch's extent along each axis of the results. The last `vector_axes` of them are its lanes."""
    for window in s.stages_of(problem.reductions):
        window.inline()
    out = s.stages[-1]
    outer, inner = zip(*(split(out, axis, extent) for axis, extent in zip(problem.rows, shape, strict=True)), strict=True)
    arrange(out, [*outer, *inner])
    block, thread = split(out, merged(out, outer), threads)
    lane = merged(out, inner[-vector_axes:])
    rows = merged(out, inner[:-vector_axes]) if inner[:-vector_axes] else split(out, lane, int(lane.extent))[0]
    bind(out, {block: "block.x", thread: "thread.x", out.loops[-1]: "vector"})
    out.jam(out.loops.index(rows))
    s.transform_like(out)
    s.inline_most()


def _can_write_out(problem: Problem, gpu: Gpu) -> bool:
    """Every stored value must be one for each result, and each window of a constant size."""
    is_constant = all(axis.extent.constant for axis in problem.columns)
    if not (problem.rows and is_constant) or count(problem.columns) > gpu.kernels.stencil.most_taps:
        return False
    outputs = problem.fusion.outputs
    return not problem.crossing and all(o.func.axes == problem.rows and not isinstance(o.func, Reduce) for o in outputs)


def _lane_axis(problem: Problem, gpu: Gpu) -> Var:
    """The last axis, unless that only counts the few results which upsampling makes of one element."""
    *outer, last = problem.rows
    is_short = last.extent.constant is not None and count([last]) <= gpu.kernels.stencil.most_phases
    return outer[-1] if outer and is_short else last


def _is_transposed(problem: Problem, tensors: list[Taps], gpu: Gpu) -> bool:
    along = _lane_axis(problem, gpu)
    others = [axis for axis in problem.rows[: problem.rows.index(along)] if count([axis]) > gpu.kernels.stencil.most_phases]
    return any(along in a.address.leaves and a.leading(others) for taps in tensors for a in taps.accesses)


def _vector(problem: Problem, tensors: list[Taps], gpu: Gpu) -> dict[Var, int]:
    """The part of a patch that lies along memory."""
    along = _lane_axis(problem, gpu)
    phases = {axis: count([axis]) for axis in problem.rows[problem.rows.index(along) + 1 :]}
    widest = gpu.vector_bytes // min(taps.accesses[0].element_bytes for taps in tensors)
    vectors = [{along: lanes} | phases for lanes in powers_of_two(widest)]
    return min(vectors, key=lambda vector: _cost(problem, tensors, vector, gpu))


def _patches(problem: Problem, windows: list[Taps], vector: dict[Var, int], gpu: Gpu) -> list[Patch]:
    """They extend along the axes in which windows overlap, and along the next one, which shares index arithmetic."""
    costs = gpu.kernels.stencil
    along = _lane_axis(problem, gpu)
    outer = problem.rows[: problem.rows.index(along)]

    def shares(axis: Var) -> bool:
        alone, double = ({axis: extent} | vector for extent in (1, min(costs.most_phases, most(axis.extent))))
        return any(
            taps.footprint(double, along).elements < double[axis] * taps.footprint(alone, along).elements
            for taps in windows
        )

    def extents(axis: Var) -> list[int]:
        """A short axis is taken whole. Others are ragged only by a power of two."""
        if 0 < (axis.extent.constant or 0) <= costs.most_phases:
            return [1, count([axis])]
        longest = min(costs.most_side, most(axis.extent))
        return [n for n in range(1, longest + 1) if n.bit_count() == 1 or axis.extent.divisor % n == 0]

    sliding = [axis for axis in outer if shares(axis)] or list(outer[-1:])
    room = max(1, costs.most_results // math.prod(vector.values()))
    shapes = (shape for shape in itertools.product(*map(extents, sliding)) if math.prod(shape) <= room)
    return [dict(zip(sliding, shape, strict=True)) | vector for shape in shapes]


def _cost(problem: Problem, tensors: list[Taps], patch: Patch, gpu: Gpu) -> float:
    """The instructions for each result, where an access counts once more for each line that its warp touches."""
    costs = gpu.kernels.stencil
    results = math.prod(patch.values())
    along = _lane_axis(problem, gpu)
    spent: float = costs.thread_instructions
    held = 0
    for taps in tensors:
        elements, vectors, stride = taps.footprint(patch, along)
        lines = min(max(stride, REGISTER_BYTES), CACHE_LINE) / REGISTER_BYTES
        spent += vectors * (costs.access_instructions + costs.line_instructions * lines) + elements
        held += elements * taps.accesses[0].element_bytes * (taps.accesses[0].value is not None)
    if results > 1 and (held > costs.most_loaded_bytes or results * _operations(problem) > costs.most_operations):
        return math.inf
    patches = math.prod(divide_up(tensors[0].extent(axis), extent) for axis, extent in patch.items())
    wanted = math.prod(tensors[0].extent(axis) for axis in patch)
    idle = max(1.0, busy_threads(gpu) * results / likely_count(problem.rows))
    return spent * patches / wanted * idle


def _operations(problem: Problem) -> int:
    """For each result, in the code. Neighbours share the sums along all but one axis, unless taps have weights."""
    sides = [count([axis]) for axis in problem.columns]
    return problem.cost + sum(
        math.prod(sides) if factors(each.combiner, each.elements) else sum(sides) * cost_of(walk(each.combiner.result))
        for each in problem.reductions
    )
