"""Results whose windows overlap, as those of a pool, a blur, an interpolation or a depthwise convolution do.

A thread computes a patch of results with every window written out. What they have in common is then loaded once, in
aligned vectors, and combined once. A 9 by 9 sum in patches of 8 by 4 takes 1.5 loads and 18 additions for each result.
"""

import itertools
import math

from ingot.index import Var
from ingot.ir.combiners import is_weighted
from ingot.ir.funcs import Reduce
from ingot.ir.rewrite import walk
from ingot.ir.values import IndexValue, Load, Value
from ingot.machines import CACHE_LINE, REGISTER_BYTES, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import arrange, bind, merged, split
from ingot.strategies.footprints import Footprint, Patch, Taps, taps_of
from ingot.strategies.gpu.common import busy_threads, whole_warps
from ingot.strategies.problem import Problem, clamp, cost_of, count, divide_up, likely_count, most, powers_of_two
from ingot.strategies.recipe import FEW_RIVALS, Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    costs = gpu.kernels.stencil
    if not _can_write_out(problem, gpu):
        return []
    tensors = taps_of(problem)
    windows = [taps for taps in tensors if taps.overlap]
    along = _lane_axis(problem, gpu)
    if not windows or _suits_others(problem, tensors, gpu):
        return []
    patches = [patch for vector in _vectors(problem, tensors, gpu) for patch in _patches(problem, windows, vector, gpu)]
    priced = sorted(((_cost(problem, tensors, patch, gpu), patch) for patch in patches), key=lambda pair: pair[0])
    vector_axes = len(problem.rows) - problem.rows.index(along)
    found = []
    for patch in [patch for cost, patch in priced if math.isfinite(cost)][: 1 + FEW_RIVALS]:
        threads = whole_warps(divide_up(count(problem.rows), math.prod(patch.values())), costs.threads)
        shape = tuple(patch.get(axis, 1) for axis in problem.rows)
        partials = max(taps.footprint(patch, along).lines for taps in windows) * len(problem.reductions)
        resident = costs.resident * (partials <= costs.most_resident_partials)
        found.append(Recipe(in_patches, shape=shape, vector_axes=vector_axes, threads=threads, resident=resident))
    rivals = [best.but(threads=n, resident=0) for best in found[:1] for n in (costs.threads, costs.rival_threads)]
    return list(dict.fromkeys(found + rivals))


def in_patches(
    s: Schedule, problem: Problem, shape: tuple[int, ...], vector_axes: int, threads: int, resident: int
) -> None:
    """`shape` is a patch's extent along each axis of the results. The last `vector_axes` of them are its lanes."""
    for window in s.stages_of(problem.reductions):
        window.inline()
    out = s.stages[-1]
    halves = [split(out, axis, extent) for axis, extent in zip(problem.rows, shape, strict=True)]
    outer, inner = zip(*halves, strict=True)
    arrange(out, [*outer, *inner])
    block, thread = split(out, merged(out, outer), threads)
    line, lane = split(out, merged(out, inner), math.prod(shape[-vector_axes:]))
    bind(out, {block: "block.x", thread: "thread.x", lane: "vector"})
    if resident:
        out.occupy(resident)
    out.jam(out.loops.index(line))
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


def _suits_others(problem: Problem, tensors: list[Taps], gpu: Gpu) -> bool:
    """Threads should share windows that start far apart along memory, and transpose what lies another way."""
    along = _lane_axis(problem, gpu)
    if problem.columns:
        return problem.along_rows and any(taps.footprint({}, along).stride > gpu.vector_bytes for taps in tensors)
    outer = problem.rows[: problem.rows.index(along)]
    long = [axis for axis in outer if count([axis]) > gpu.kernels.stencil.most_phases]
    return any(along in a.address.leaves and a.leading(long) is not None for taps in tensors for a in taps.accesses)


def _vectors(problem: Problem, tensors: list[Taps], gpu: Gpu) -> list[dict[Var, int]]:
    """The part of a patch that lies along memory: the cheapest to move, and one of half the length."""
    along = _lane_axis(problem, gpu)
    phases = {axis: count([axis]) for axis in problem.rows[problem.rows.index(along) + 1 :]}
    widest = gpu.vector_bytes // min(taps.accesses[0].element_bytes for taps in tensors)

    def cost(lanes: int) -> float:
        vector = {along: lanes} | phases
        return _moving(problem, tensors, vector, gpu) * _patches_per_result(tensors[0], vector)

    best = min(powers_of_two(widest), key=cost)
    return [{along: lanes} | phases for lanes in dict.fromkeys([best, divide_up(best, 2)])]


def _patches(problem: Problem, windows: list[Taps], vector: dict[Var, int], gpu: Gpu) -> list[Patch]:
    """They extend along the axes in which windows overlap. Uneven ones share only their addresses, along the others."""
    costs = gpu.kernels.stencil
    along = _lane_axis(problem, gpu)
    outer = problem.rows[: problem.rows.index(along)]

    def shares(axis: Var) -> bool:
        steps = min(costs.most_phases, most(axis.extent))
        pairs = ((taps.footprint(vector, along), taps.footprint({axis: steps} | vector, along)) for taps in windows)
        return any(b.elements + b.addresses < steps * (a.elements + a.addresses) for a, b in pairs)

    def extents(axis: Var) -> set[int]:
        """A short axis is taken whole. Others are cut near the powers of two, evenly if they can be."""
        if 0 < (axis.extent.constant or 0) <= costs.most_phases:
            return {1, count([axis])}
        even = [n for n in range(1, costs.most_side + 1) if axis.extent.divisor % n == 0]
        longest = costs.most_side if axis.extent.constant else costs.most_symbolic_side
        wanted = powers_of_two(min(longest, most(axis.extent)))
        return {next((m for m in (n, n + 1, n - 1, n + 2) if m in even and 2 * m > n), n) for n in wanted}

    sliding = [axis for axis in outer if shares(axis)] or list(outer[-1:])
    room = max(1, costs.most_results // math.prod(vector.values()))
    shapes = (shape for shape in itertools.product(*map(sorted, map(extents, sliding))) if math.prod(shape) <= room)
    return [dict(zip(sliding, shape, strict=True)) | vector for shape in shapes]


def _cost(problem: Problem, tensors: list[Taps], patch: Patch, gpu: Gpu) -> float:
    """In instructions for each result. A long kernel holds many registers, and so hides less latency."""
    costs = gpu.kernels.stencil
    results = math.prod(patch.values())
    footprints = [taps.footprint(patch, _lane_axis(problem, gpu)) for taps in tensors]
    operations = _operations(problem, patch, max(footprints))
    length = operations + sum(each.elements + each.addresses for each in footprints)
    if length > costs.most_instructions or results * len(problem.reductions) > costs.most_results:
        return math.inf
    spent = costs.thread_instructions + operations + _moving(problem, tensors, patch, gpu)
    idle = max(1.0, busy_threads(gpu) * results / likely_count(problem.rows))
    return spent * _patches_per_result(tensors[0], patch) * idle * (1 + length / costs.doubling_instructions)


def _patches_per_result(taps: Taps, patch: Patch) -> float:
    return math.prod(divide_up(taps.extent(axis), extent) / taps.extent(axis) for axis, extent in patch.items())


def _moving(problem: Problem, tensors: list[Taps], patch: Patch, gpu: Gpu) -> float:
    """The instructions that a patch's accesses are worth. Each also counts for the lines that its warp touches."""
    costs = gpu.kernels.stencil
    total = 0.0
    for taps in tensors:
        elements, _, vectors, stride, addresses = taps.footprint(patch, _lane_axis(problem, gpu))
        lines = clamp(stride, REGISTER_BYTES, CACHE_LINE) / REGISTER_BYTES
        total += (
            elements + (vectors + addresses) * costs.access_instructions + vectors * lines * costs.line_instructions
        )
    return total


def _operations(problem: Problem, patch: Patch, largest: Footprint) -> int:
    """Of a patch. A value is computed once for all the points at which it is the same."""
    sides = {axis: count([axis]) for axis in problem.columns}
    results = math.prod(patch.values())
    *outer, last = sides.values() or [1]
    loaded = largest.elements
    pairs = sum(min(loaded, largest.lines * last >> level) for level in range(1, last.bit_length() + 1))
    shared: set[Value] = set()
    total = 0
    for window in problem.reductions:
        combining = cost_of(walk(window.combiner.result))
        if _slides(window):
            shared.update(walk(window.elements))
            total += (pairs + results * sum(outer) // 2) * combining
        elif not is_weighted(window.combiner, window.elements):
            total += results * count(window.reduced) * combining
    for value in problem.fusion.values:
        points = math.prod(extent for axis, extent in (sides | dict(patch)).items() if axis in value.leaves)
        is_shared = value in shared or any(isinstance(part, Load) for part in value.operands)
        total += cost_of([value]) * (min(points, loaded) if is_shared else points)
    return total


def _slides(window: Reduce) -> bool:
    """Whether an element is the same in each window that holds it: it has no weight, and ignores the result's place."""
    values = walk(window.elements)
    taps = {value.leaves for value in values if value.indexing and not value.leaves.isdisjoint(window.reduced)}
    loads = {value.leaves for value in values if isinstance(value, Load) and value.leaves in taps}
    return len(loads) == 1 and all(value.leaves in taps for value in values if isinstance(value, IndexValue))
