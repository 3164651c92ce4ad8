"""Scatters whose updates stay within their rows. A block keeps a tile of rows in shared memory:

    load the tile's updates into registers
    start the tile from the base;   barrier
    combine the updates into it with atomics;   barrier
    store the tile, in vectors and in its final type

If some tensor lies across the rows, a tile has enough rows to use whole sectors of it. A thread then takes a few rows
of a few updates each, so that every tensor is loaded in vectors, whichever way it lies.
"""

from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.funcs import Scattered
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.ir.values import Value
from ingot.machines import BANK_ROW, REGISTER_BYTES, SECTOR, WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, fixed, merged, nest, split
from ingot.strategies.gpu.common import gpu_of, whole_warps
from ingot.strategies.problem import (
    GlobalAccess,
    Problem,
    clamp,
    count,
    divide_up,
    factor_of,
    likely_count,
    power_of_two_above,
)
from ingot.strategies.recipe import Recipe


def can_scatter_rows(gpu: Gpu, rows: int, length: int, size: int, updates: int, side_by_side: int | None) -> bool:
    """Whether tiles fit, and fill the machine. A row has `length` totals of `size` bytes, and so many `updates`.

    If rows lie `side_by_side`, that is the size of a result's element. Atomics on global memory then coalesce, and
    bear collisions better, so a tile pays only where the passes that it saves count.
    """
    costs = gpu.kernels.scatter
    tile = min(rows, SECTOR // side_by_side) if side_by_side else 1
    room = gpu.shared_bytes * gpu.kernels.block_shared_share if side_by_side else gpu.shared_bytes - BANK_ROW
    if not rows or tile * length * size > room or (side_by_side and updates > costs.most_updates_per_place * length):
        return False
    return rows // tile >= gpu.sms or tile * max(updates, length) <= costs.most_lone_updates


class _RowScatter:
    """How the tensors of such a fusion lie."""

    def __init__(self, problem: Problem) -> None:
        self.func = func = [func for func in problem.fusion.funcs if isinstance(func, Scattered)][-1]
        self.is_cleared = isinstance(func.base, Scattered)  # by an earlier scatter to the same places
        self.store = problem.accesses[-1]
        self.place = func.parts[1]
        self.loads = self._plain_loads(problem, func.parts)
        self.indices = self._plain_loads(problem, [self.place])
        self.inner = func.axes[func.axes.index(func.along) + 1 :]
        lying_across = [
            load.leading(func.rows)
            for load in self.loads
            if load in problem.heavy and not _lies_along(load, func.reduced)
        ]
        # The rows that lie side by side in some tensor.
        self.across = self.inner or tuple(axis for axis in lying_across if axis is not None)[:1]
        # The other rows, by whether they share an index.
        others = [axis for axis in func.rows if axis not in self.across]
        self.alike = [axis for axis in others if self.indices and axis not in self.place.leaves]
        self.rows = [*others, *self.across]

    @staticmethod
    def _plain_loads(problem: Problem, values: Sequence[Value]) -> list[GlobalAccess]:
        """Largest first, and without gathers."""
        used = set(walk(values))
        found = (each for each in problem.accesses if each.value in used and each.value and not each.value.loaded)
        return sorted((each for each in found if count(each.address.leaves) > 1), key=lambda each: -each.bytes)

    def streamed(self, trips: int) -> list[GlobalAccess]:
        """What is loaded for just one batch of updates."""
        return [load for load in self.loads if not (trips > 1 or self.is_cleared) or load not in self.indices]

    def tiled_rows(self, trips: int) -> list[Var]:
        return [axis for axis in self.rows if trips == 1 or axis not in self.alike] or self.rows


def _lies_along(access: GlobalAccess, axes: Sequence[Var]) -> bool:
    return access.leading(axes) is not None


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """There are none unless the fusion is a scatter within rows."""
    if not any(isinstance(func, Scattered) for func in problem.fusion.funcs):
        return []
    costs = gpu.kernels.scatter
    scatter = _RowScatter(problem)
    row_bytes = count([scatter.func.along]) * scatter.func.dtypes[0].size
    if not (most_rows := (gpu.shared_bytes - BANK_ROW) // row_bytes):  # a symbolic row has proved too long
        return [Recipe(through_memory, threads=costs.threads, unroll=costs.thread_elements)]
    most_rows = 1 << most_rows.bit_length() - 1
    tile = min(_tile_rows(scatter, gpu, row_bytes), most_rows)
    elements = costs.tile_thread_elements
    best = _recipe(scatter, gpu, tile, elements, costs.trips)
    rivals = [
        _recipe(scatter, gpu, tile, 2 * elements, costs.trips),
        _recipe(scatter, gpu, min(2 * tile, most_rows), 2 * elements, costs.trips),
        _recipe(scatter, gpu, divide_up(tile, 2), elements, costs.trips),
        _recipe(scatter, gpu, tile, elements // 2, costs.trips),
        _recipe(scatter, gpu, tile, elements, 3 * costs.trips),
        best.but(swizzles=not dict(best.knobs)["swizzles"]),
        best.but(combines=False),
    ]
    return list(dict.fromkeys([best, *rivals]))


def _tile_rows(scatter: _RowScatter, gpu: Gpu, row_bytes: int) -> int:
    costs = gpu.kernels.scatter
    func = scatter.func
    rows = likely_count(func.rows)
    length = max(count([func.along]), count(func.reduced))
    tile = power_of_two_above(costs.tile_elements / length)
    least = 1
    if scatter.across:
        sizes = (each.element_bytes for each in (scatter.store, *scatter.loads) if _lies_along(each, scatter.across))
        least = SECTOR // min(sizes, default=SECTOR)
        tile = max(tile, min(least * BANK_ROW // SECTOR, power_of_two_above((costs.tile_bytes // row_bytes + 1) / 2)))
    elif func.along.extent.divisor * scatter.store.element_bytes % ALIGNED:  # enough rows are whole vectors again
        aligned = ALIGNED // scatter.store.element_bytes
        tile = max(tile, aligned) if aligned * row_bytes <= costs.tile_bytes else tile
    filling = power_of_two_above(rows / (gpu.sms * costs.least_blocks_per_sm))
    return min(max(least, min(tile, max(filling, WARP // length))), power_of_two_above(count(func.rows)))


def _recipe(scatter: _RowScatter, gpu: Gpu, tile: int, elements: int, trips: int) -> Recipe:
    """A thread takes about so many `elements` of a tile."""
    costs = gpu.kernels.scatter
    func = scatter.func
    updates = tile * count(func.reduced)
    places = tile * count([func.along])
    is_alone = places * func.dtypes[0].size > gpu.shared_bytes * gpu.kernels.block_shared_share
    most_threads = gpu.max_threads if is_alone else costs.most_tile_threads
    threads = whole_warps(power_of_two_above(max(updates, places) / elements), most_threads)
    tiles = likely_count(func.rows) // tile
    trips = min(trips, count(scatter.alike), tiles // (gpu.sms * costs.least_blocks_per_sm))
    if trips < 2 or updates > threads * costs.most_held_places or count(scatter.tiled_rows(trips)) < tile:
        trips = 1
    rows = scatter.tiled_rows(trips)
    streamed = scatter.streamed(trips)
    staged = streamed[: costs.most_staged_loads]
    loaded = sum(load.element_bytes for load in staged if load.address.leaves >= {*scatter.across})
    if loaded * elements > costs.most_staged_bytes:  # the registers would leave room for too few threads
        elements = divide_up(elements, 2)
    if scatter.across:
        row_lanes = min(tile, _lanes(streamed, rows))
        run = clamp(elements // row_lanes, 1, power_of_two_above(count(func.reduced)))
        run = min(run, ALIGNED // REGISTER_BYTES)
    else:
        row_lanes = 1
        run = min(_lanes(streamed or scatter.loads, [*rows, *func.reduced]), _whole(tile, func.reduced))
    steps = divide_up(updates, threads * row_lanes * run)
    is_held = trips > 1 or (scatter.is_cleared and updates <= threads * costs.most_held_places)
    unroll = steps if is_held else clamp(elements // (row_lanes * run), 1, steps)
    in_memory = [func.along, *rows] if scatter.inner else [*rows, func.along]
    lanes = min(_lanes([scatter.store], in_memory), tile if scatter.inner else _whole(tile, [func.along]))
    return Recipe(
        scatter_in_shared,
        tile=tile,
        trips=trips,
        threads=threads,
        row_lanes=row_lanes,
        run=run,
        unroll=unroll,
        lanes=lanes,
        combines=run > 1 and func.op != "set",
        swizzles=run * row_lanes > 1 and updates * costs.most_places_per_update > places,
    )


def _whole(tile: int, axes: Sequence[Var]) -> int:
    """The longest vector of which a tile is sure to be a whole number."""
    elements = tile * factor_of(axes)
    return elements & -elements


def _lanes(accesses: list[GlobalAccess], axes: Sequence[Var]) -> int:
    """A whole vector of the narrowest tensor that lies along `axes`, unless that is over a sector of the widest."""
    along = [access for access in accesses if _lies_along(access, axes[-1:])]
    if not along:
        return 1
    widest = max(access.longest_vector(axes) for access in along)
    return min(widest, SECTOR // max(access.element_bytes for access in along))


def scatter_in_shared(
    s: Schedule,
    problem: Problem,
    tile: int,
    trips: int,
    threads: int,
    row_lanes: int,
    run: int,
    unroll: int,
    lanes: int,
    combines: bool,
    swizzles: bool,
) -> None:
    """A thread takes `row_lanes` rows of a `run` of updates, `unroll` times over. It stores vectors of `lanes`.

    With several `trips`, a block goes on to further tiles that have the same index, which stays in registers.
    """
    scatter = _RowScatter(problem)
    func = scatter.func
    base, *clearing, totals, result = s.stages
    costs = gpu_of(s).kernels.scatter
    rows = scatter.tiled_rows(trips)

    def cut_rows(stage: Stage) -> tuple[dict[Var, str], list[Var]]:
        """The loops around a tile with their bindings, the trips last, and that over its rows if there are any."""
        if not rows:
            return {}, []
        if trips == 1:
            block, row = split(stage, merged(stage, rows), tile)
            return {block: "block.x"}, [row]
        if rows == scatter.rows:
            block, trip, row = split(stage, merged(stage, rows), trips, tile)
            return {block: "block.x", trip: "serial"}, [row]
        block, row = split(stage, merged(stage, rows), tile)
        if scatter.alike[0] not in stage.roots:
            return {block: "block.x"}, [row]
        group, trip = split(stage, merged(stage, scatter.alike), trips)
        return {group: "block.y", block: "block.x", trip: "serial"}, [row]

    def walk_updates(stage: Stage, load: GlobalAccess | None = None, is_held: bool = False) -> Var:
        """Returns the loop over the batches of updates that are loaded together. Vectors run as `load` lies."""
        outer, row = cut_rows(stage)
        if is_held and trips > 1:
            stage.drop(stage.loops.index(outer.popitem()[0]))
        if scatter.across:
            y, row_lane = split(stage, row[0], row_lanes)
            x, lane = split(stage, merged(stage, func.reduced), run)
            batch, step, thread = split(stage, merged(stage, [x, y]), unroll, threads)
            inner = [lane, row_lane] if load and _lies_along(load, scatter.across) else [row_lane, lane]
        else:
            batch, step, thread, *inner = split(stage, merged(stage, [*row, *func.reduced]), unroll, threads, run)
        batch = fixed(stage, batch) if count([batch]) == 1 else batch
        loops = {batch: "serial", step: "unroll", thread: "thread.x"} | dict.fromkeys(inner, "unroll")
        bind(stage, outer | loops | {inner[-1]: "vector"})
        return batch

    def walk_places(stage: Stage) -> dict[Var, str]:
        outer, row = cut_rows(stage)
        places = merged(stage, [func.along, *row] if scatter.inner else [*row, func.along])
        steps, thread, lane = split(stage, places, threads, lanes)
        batch, step = split(stage, steps, min(count([steps]), costs.thread_elements))
        bind(stage, outer | {batch: "serial", step: "unroll", thread: "thread.x", lane: "vector"})
        return outer

    holds = scatter.is_cleared and tile * count(func.reduced) <= threads * costs.most_held_places
    if scatter.indices and (trips > 1 or holds):
        places = totals.cache(scatter.place)
        index = scatter.indices[0]
        # No load moves above a range check, so the indices are all loaded first.
        if index.value and (trips == 1 or rows != scatter.rows) and index.address.leaves >= {*rows, *func.reduced}:
            walk_updates(places.cache(index.value, narrow=True), index)
        walk_updates(places, index, is_held=True)
    loads = scatter.streamed(trips)[: costs.most_staged_loads]
    staged = {totals.cache(load.value): load for load in loads if load.value}
    for stage in clearing:
        walk_updates(stage)
    batch = walk_updates(totals)
    for stage, load in staged.items():
        walk_updates(stage, load)
        nest(stage, totals, batch)
    if combines:
        totals.combine_runs(-1)
    walk_places(base)
    outer = walk_places(result)
    for stage in (base, *clearing, totals):
        stage.store_in("shared")
        if trips > 1:
            nest(stage, result, list(outer)[-1])
    if threads >= costs.most_tile_threads:  # a few registers more would leave such a block alone on its SM
        result.occupy(gpu_of(s).max_threads // threads)
    if swizzles:  # threads that are a vector apart then differ in bank
        size = func.dtypes[0].size
        base.swizzle(max(1, REGISTER_BYTES // size), SECTOR // REGISTER_BYTES, BANK_ROW // size)


def through_memory(s: Schedule, problem: Problem, threads: int, unroll: int) -> None:
    """Three launches, for rows that do not fit on the chip."""
    for stage in s.stages:
        block, step, thread = split(stage, merged(stage, stage.roots), unroll, threads)
        bind(stage, {block: "block.x", step: "unroll", thread: "thread.x"})
    for stage in s.stages[:-1]:
        stage.store_in("global")
