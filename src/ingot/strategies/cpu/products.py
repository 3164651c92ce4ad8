"""Matrix products with a thin side, which are bound by reading the other.

A tile of results stays in registers. So each vector of the wide side is loaded, and dequantised if need be, once for a
whole column of the tile. The lanes go the way that the wide side lies: along K, or along its own axis.
"""

import math
from dataclasses import dataclass

from ingot.index import Var
from ingot.ir.contractions import sides
from ingot.ir.rewrite import walk
from ingot.ir.values import Value
from ingot.machines import Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, merged, nest, split, without
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.columns import Strips, add_up_partials, down_strips, share_out
from ingot.strategies.cpu.loops import SHORT, evenly, factor_out, fold_lanes, levels, native_lanes, task_elements
from ingot.strategies.problem import GlobalAccess, Problem, clamp, cost_of, count, most, power_of_two_above
from ingot.strategies.recipe import Recipe

THIN = 16  # the most results along the thin side that a task takes
CHUNK_BYTES = 16 << 10  # of the thin side, which stay in the first cache while a panel of the wide side goes by
PANEL_BYTES = 24 << 10  # of a panel's accumulators
MOST_PRODUCTS = 8  # whose accumulators fit the stack
LINES = 16  # of the wide side, that are added up in registers


@dataclass(frozen=True)
class Sides:
    """The roles of the results' axes. Any sum whose loads have these roles is tiled alike, such as of distances."""

    thin: tuple[Var, ...]
    wide: tuple[Var, ...]
    batch: tuple[Var, ...]
    weights: GlobalAccess  # the largest load of the wide side
    along_k: bool


def _sides_of(problem: Problem) -> Sides | None:
    loads = [a for a in problem.accesses if a.value is not None and not a.address.leaves.isdisjoint(problem.columns)]
    if problem.crossing or problem.passes != [problem.reductions] or len(loads) < 2:
        return None
    weights = max(loads, key=lambda access: (count(access.address.leaves), access.bytes))
    others = [a for a in loads if any(x in a.address.leaves - weights.address.leaves for x in problem.rows)]
    if not others or any(a.value is not None and a.value.loaded for a in loads):
        return None
    other = max(others, key=lambda access: access.bytes)
    wide, thin = (
        tuple(axis for axis in problem.rows if axis in own)
        for own in sides(weights.address.leaves, other.address.leaves, problem.rows)
    )
    if not wide:
        return None
    batch = tuple(axis for axis in problem.rows if axis not in thin + wide)
    if weights.leading(wide) is not None and count(wide) > 1:
        return Sides(thin, wide, batch, weights, along_k=False)
    if other.leading(thin) is not None and count(thin) > SHORT:  # along K, the thin side would have to be gathered
        return Sides(wide, thin, batch, other, along_k=False)
    return Sides(thin, wide, batch, weights, along_k=True)


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    if (
        count(problem.axes) < task_elements(cpu)
        or len(problem.reductions) > MOST_PRODUCTS
        or (roles := _sides_of(problem)) is None
    ):
        return []
    lanes, fetches = native_lanes(problem, cpu), traffic.outgrows_core(problem, cpu)
    states = [len(func.dtypes) for func in problem.reductions]
    if roles.along_k:
        tiles = _tiles(problem, roles, cpu.registers // max(states), count(roles.wide))
        return [Recipe(dot_products, lanes=lanes, tile=tile, fetches=fetches) for tile in tiles]
    tiles = _tiles(problem, roles, cpu.registers // sum(states), math.ceil(count(roles.wide) / lanes))
    return [Recipe(outer_products, lanes=lanes, tile=tile, fetches=fetches) for tile in tiles]


def _tiles(problem: Problem, roles: Sides, registers: int, widest: int) -> list[tuple[int, int]]:
    """Shapes that fit the registers, by the loads and prologue that each multiplication takes. None has a thin edge."""
    thin, values = count(roles.thin), walk(problem.reductions[0].bodies)
    prologue = 1 + cost_of(v for v in values if v.leaves.isdisjoint(roles.thin) and v.leaves & set(problem.columns))
    is_few = thin <= THIN and all(axis.extent.constant is not None for axis in roles.thin)
    room = max(3, registers - 1 - min(3, prologue // 2))
    heights = [n for n in range(1, min(thin, THIN) + 1) if (thin % n == 0 if is_few else n in (1, 2, 4))]
    shapes = [(n, clamp(room // (n + 1), 1, min(4, widest))) for n in heights if n < room]
    return sorted(shapes, key=lambda shape: 1 / shape[1] + prologue / shape[0])[:3]


def _passes(roles: Sides, tile: tuple[int, int]) -> int:
    """How many tiles along the thin side a task takes."""
    return math.ceil(min(THIN, count(roles.thin)) / tile[0])


def _panels(problem: Problem, roles: Sides, cpu: Cpu, lanes: int, tile: tuple[int, int]) -> tuple[int, int]:
    """How many tiles along the wide side make a panel, and how many panels there are."""
    size = sum(dtype.size for func in problem.reductions for dtype in func.dtypes)
    state = lanes * _passes(roles, tile) * math.prod(tile) * size
    across = count(roles.wide) / tile[1]
    tiles = clamp(PANEL_BYTES // state, 1, math.ceil(across / cpu.cores))
    return tiles, count(roles.batch) * math.ceil(across / tiles) * math.ceil(count(roles.thin) / THIN)


def outer_products(s: Schedule, problem: Problem, lanes: int, tile: tuple[int, int], fetches: bool) -> None:
    """Each line of the wide side is scaled by a few numbers of the thin side. It is a reduction across memory."""
    roles, cpu = _sides_of(problem), s.machine
    assert roles is not None and isinstance(cpu, Cpu)
    passes = _passes(roles, tile)
    width, pieces = share_out(problem, cpu, roles.wide, passes * tile[0])
    lines = LINES * (2 if count(roles.wide) <= lanes else 1)
    down_strips(s, problem, Strips(lanes, width, lines, roles.thin, tile, passes), pieces, fetches)


def dot_products(s: Schedule, problem: Problem, lanes: int, tile: tuple[int, int], fetches: bool) -> None:
    """A task has a panel of the wide side, and takes K in chunks. Each result has a vector of sums until the end."""
    roles, cpu = _sides_of(problem), s.machine
    assert roles is not None and isinstance(cpu, Cpu)
    total, reductions = s.stage_of(problem.reductions[0]), s.stages_of(problem.reductions)
    lanes = min(lanes, power_of_two_above(count(problem.columns)))
    passes = _passes(roles, tile)
    tiles, panels = _panels(problem, roles, cpu, lanes, tile)

    packed = [total.cache(value, narrow=True) for value in _thin_operands(problem, roles) if tiles > 2]
    trips, lane = split(total, merged(total, problem.columns), lanes)
    chunks, trip = split(total, trips, evenly(trips, min(64, CHUNK_BYTES // (passes * tile[0] * cpu.vector_bytes))))
    pieces = min(cpu.cores, most(chunks.extent) // 4) if panels < 4 * cpu.cores else 1
    sums, first = reductions, list(s.stages)
    parts: list[Var] = []  # the loop over pieces, if there is one
    if pieces > 1:
        piece, chunks = split(total, chunks, math.ceil(most(chunks.extent) / pieces))
    down = levels(total, chunks, problem)
    s.transform_like(total, reductions + packed)
    if pieces > 1:
        first, second = finish_in_second_launch(s, reductions, [piece])
        add_up_partials(s, problem, reductions, second, problem.rows, piece)
        sums, parts = first[: len(reductions)], [piece]
    chains = [factor_out(stage, [*down, trip]) for stage in sums]

    lead = chains[0][0]
    panel, step, column = split(lead, merged(lead, roles.wide), tiles, tile[1])
    block, turn, row = split(lead, merged(lead, roles.thin), passes, tile[0])
    outer = {merged(lead, [*roles.batch, *parts, block]): "block.y", panel: "block.x"}
    bind(lead, outer | dict.fromkeys([*down, step, turn, trip, row, column], "serial") | {lane: "vector"})
    folds = [fold for stage in sums for fold in fold_lanes(stage, lane)]
    s.transform_like(lead, [stage for chain in chains for stage in chain] + folds + first)
    for chain in chains:  # one product after another, so that each has all the registers
        bind(chain[0], {row: "unroll", column: "unroll"})
        nest(chain[0], chain[1], turn)
        # The first product's levels nest in each other, and those of the others beside them.
        hosts, loops = (chain[2:], down[:-1]) if chain is chains[0] else (chains[0][1:], down)
        for stage, host, loop in zip(chain[1:], hosts, reversed(loops), strict=False):
            nest(stage, host, loop)
        if fetches:
            _read_next_tile(chain[0], problem, roles, tile[1])
    for stage in packed:
        nest(stage, chains[0][1], down[-1])
    s.inline_most(without(s.stages, [*packed, *(stage for chain in chains for stage in chain)]))


def _read_next_tile(stage: Stage, problem: Problem, roles: Sides, width: int) -> None:
    for load in traffic.large_inputs(problem):
        stride = traffic.constant_stride(load, roles.wide[-1])
        if stride and load.address.leaves.isdisjoint(roles.thin):
            traffic.read_ahead([stage], load, width * stride)


def _thin_operands(problem: Problem, roles: Sides) -> list[Value]:
    """What the sums take from the thin side, widened and ready to be multiplied."""
    axes = {*roles.thin, *problem.columns}
    values = walk(problem.reductions[0].bodies)
    mixed = [value for value in values if not value.leaves.isdisjoint(roles.wide)]
    operands = (operand for value in mixed for operand in value.operands if operand not in mixed)
    return [value for value in dict.fromkeys(operands) if value.leaves >= axes | set(roles.batch)][:1]
