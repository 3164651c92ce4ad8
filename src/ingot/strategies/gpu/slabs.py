"""Gathers and scatters of rows, from tables that outgrow L2 and are visited many times, as over a graph's edges.

In memory's order, each visit of a row goes to memory. So the kernel takes one *slab* of the rows' columns at a time,
for all the indices, and that part of the tables stays in L2:

    for edge: for column: ...        ->        for slab: for edge: for column of the slab: ...
"""

from collections.abc import Sequence

from ingot.index import Loaded, Var
from ingot.machines import Gpu
from ingot.schedule import Stage
from ingot.strategies.common import merged, split
from ingot.strategies.problem import Problem, count, most


def slab_points(problem: Problem, gpu: Gpu) -> int:
    """How many points of the axes that no index depends on go into a slab, or 0 if slabs would not help."""
    costs = gpu.kernels.slabs
    picked = [each for each in problem.heavy if any(isinstance(leaf, Loaded) for leaf in each.address.leaves)]
    within = _within(problem)
    if not (picked and within) or any(axis.extent.constant is None for axis in within):
        return 0
    tables = {each.buffer: most(each.buffer.size) * each.element_bytes for each in picked}
    is_reused = sum(each.bytes for each in picked) >= costs.least_visits * sum(tables.values())
    if (
        not is_reused
        or len(picked) < len(problem.heavy)
        or not all(each.address.leaves >= {*within} for each in picked)
    ):
        return 0
    points = count(within)
    point_bytes = count(problem.columns) * min(each.element_bytes for each in picked)
    sizes = [n for n in range(points, 0, -1) if points % n == 0 and n * point_bytes % costs.least_bytes == 0]
    held = {n: sum(tables.values()) * n / points / gpu.l2_bytes for n in sizes}
    best = next((n for n in sizes if held[n] <= costs.good_l2_share), min(sizes, default=points))
    return best if best < points and held[best] <= costs.most_l2_share else 0


def _within(problem: Problem) -> Sequence[Var]:
    """The last of the rows' axes, after all those that choose an index."""
    indices = (leaf for each in problem.accesses for leaf in each.address.leaves if isinstance(leaf, Loaded))
    choosing = {axis for index in indices for axis in index.source.leaves}  # type: ignore[attr-defined]
    last = max((at for at, axis in enumerate(problem.rows) if axis in choosing), default=len(problem.rows))
    return problem.rows[last + 1 :] if choosing.isdisjoint(problem.columns) else ()


def rows_in_slabs(stage: Stage, problem: Problem, slab: int) -> Var:
    """All the rows as one loop. With a `slab` of 0 they keep their order."""
    if not slab:
        return merged(stage, problem.rows)
    within = _within(problem)
    slabs, points = split(stage, merged(stage, within), slab)
    return merged(stage, [slabs, *problem.rows[: -len(within)], points])
