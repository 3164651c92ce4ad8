"""Matrix products with a skinny side, which are bound by reading the other.

A tile of results stays in registers. So each vector of the wide side is loaded, and dequantised if need be, once for a
whole column of the tile. The lanes run as the wide side lies: along K, or along its own axis.
"""

import math
from dataclasses import dataclass

from ingot.index import Var
from ingot.ir.contractions import AxisRoles
from ingot.ir.rewrite import walk
from ingot.ir.values import Value
from ingot.machines import Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, merged, nest, split, without
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.columns import Strips, add_up_partials, down_strips, share_out
from ingot.strategies.cpu.loops import SHORT, evenly, factor_out, fold_lanes, levels, native_lanes, task_elements
from ingot.strategies.problem import Problem, clamp, cost_of, count, most, power_of_two_above
from ingot.strategies.recipe import Recipe


@dataclass(frozen=True)
class SkinnyProduct:
    """M is the skinny side, and N the wide one. Any sum whose loads have such roles is tiled alike, as of distances."""

    roles: AxisRoles
    along_k: bool  # whether the lanes run along K, and not along N


def _as_skinny_product(problem: Problem) -> SkinnyProduct | None:
    loads = [a for a in problem.accesses if a.value is not None and not a.address.leaves.isdisjoint(problem.columns)]
    if problem.crossing or problem.passes != [problem.reductions] or len(loads) < 2:
        return None
    weights = max(loads, key=lambda access: (count(access.address.leaves), access.bytes))
    others = [a for a in loads if any(x in a.address.leaves - weights.address.leaves for x in problem.rows)]
    if not others or any(a.value is not None and a.value.loaded for a in loads):
        return None
    other = max(others, key=lambda access: access.bytes)
    roles = AxisRoles.of(other.address.leaves, weights.address.leaves, problem.rows, problem.columns)
    if not roles.n:
        return None
    if weights.leading(roles.n) is not None and count(roles.n) > 1:
        return SkinnyProduct(roles, along_k=False)
    if other.leading(roles.m) is not None and count(roles.m) > SHORT:  # along K, M would have to be gathered
        return SkinnyProduct(roles.swapped(), along_k=False)
    return SkinnyProduct(roles, along_k=True)


def _roles(problem: Problem) -> AxisRoles:
    product = _as_skinny_product(problem)
    assert product is not None
    return product.roles


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    if count(problem.axes) < task_elements(cpu) or len(problem.reductions) > cpu.gemm.most_products:
        return []
    if (product := _as_skinny_product(problem)) is None:
        return []
    roles = product.roles
    lanes = native_lanes(problem, cpu)
    fetches = traffic.outgrows_core(problem, cpu)
    states = [len(func.dtypes) for func in problem.reductions]
    if product.along_k:
        tiles = _tiles(problem, roles, cpu, cpu.registers // max(states), count(roles.n))
        return [Recipe(dot_products, lanes=lanes, tile=tile, fetches=fetches) for tile in tiles]
    tiles = _tiles(problem, roles, cpu, cpu.registers // sum(states), math.ceil(count(roles.n) / lanes))
    return [Recipe(outer_products, lanes=lanes, tile=tile, fetches=fetches) for tile in tiles]


def _tiles(problem: Problem, roles: AxisRoles, cpu: Cpu, registers: int, widest: int) -> list[tuple[int, int]]:
    """Shapes that fit the registers, by the loads and prologue that each multiplication takes."""
    costs = cpu.gemm
    values = walk(problem.reductions[0].bodies)
    prologue = 1 + cost_of(v for v in values if v.leaves.isdisjoint(roles.m) and v.leaves & set(roles.k))
    temporaries = min(costs.most_prologue_registers, prologue // costs.prologue_ops_per_register)
    room = max(costs.least_tile_registers, registers - 1 - temporaries)
    m = count(roles.m)
    if m <= costs.most_skinny_rows and all(axis.extent.constant is not None for axis in roles.m):
        heights = [height for height in range(1, m + 1) if m % height == 0]
    else:
        heights = [height for height in costs.ragged_tile_heights if height <= m]
    widest = min(costs.most_tile_width, widest)
    shapes = [(height, clamp(room // (height + 1), 1, widest)) for height in heights if height < room]
    return sorted(shapes, key=lambda shape: 1 / shape[1] + prologue / shape[0])[: costs.tuned_tiles]


def _passes(roles: AxisRoles, cpu: Cpu, tile: tuple[int, int]) -> int:
    """How many tiles along M a task takes."""
    return math.ceil(min(cpu.gemm.most_skinny_rows, count(roles.m)) / tile[0])


def _panels(problem: Problem, roles: AxisRoles, cpu: Cpu, lanes: int, tile: tuple[int, int]) -> tuple[int, int]:
    """How many tiles along N make a panel, and how many panels there are."""
    size = sum(dtype.size for func in problem.reductions for dtype in func.dtypes)
    state = lanes * _passes(roles, cpu, tile) * math.prod(tile) * size
    across = count(roles.n) / tile[1]
    tiles = clamp(cpu.gemm.panel_bytes // state, 1, math.ceil(across / cpu.cores))
    return tiles, count(roles.batch) * math.ceil(across / tiles) * math.ceil(count(roles.m) / cpu.gemm.most_skinny_rows)


def outer_products(s: Schedule, problem: Problem, lanes: int, tile: tuple[int, int], fetches: bool) -> None:
    """Each line of the wide side is scaled by a few numbers of the skinny side. It is a reduction across memory."""
    roles = _roles(problem)
    cpu = s.machine
    assert isinstance(cpu, Cpu)
    passes = _passes(roles, cpu, tile)
    width, split_k = share_out(problem, cpu, roles.n, passes * tile[0])
    lines = cpu.gemm.narrow_lines if count(roles.n) <= lanes else cpu.gemm.lines
    down_strips(s, problem, Strips(lanes, width, lines, roles.m, tile, passes), split_k, fetches)


def dot_products(s: Schedule, problem: Problem, lanes: int, tile: tuple[int, int], fetches: bool) -> None:
    """A task has a panel of N, and takes K in chunks. Each result has a vector of sums until the end."""
    roles = _roles(problem)
    cpu = s.machine
    assert isinstance(cpu, Cpu)
    costs = cpu.gemm
    reductions = s.stages_of(problem.reductions)
    total = reductions[0]
    lanes = min(lanes, power_of_two_above(count(problem.columns)))
    passes = _passes(roles, cpu, tile)
    tiles, panels = _panels(problem, roles, cpu, lanes, tile)

    to_pack = _skinny_operands(problem, roles) if tiles >= costs.least_packed_tiles else []
    packed = [total.cache(value, narrow=True) for value in to_pack]
    trips, lane = split(total, merged(total, problem.columns), lanes)
    chunk_vectors = min(costs.most_chunk_vectors, costs.chunk_bytes // (passes * tile[0] * cpu.vector_bytes))
    chunks, trip = split(total, trips, evenly(trips, chunk_vectors))
    has_few_panels = panels < costs.least_panels_per_core * cpu.cores
    split_k = min(cpu.cores, most(chunks.extent) // costs.least_split_chunks) if has_few_panels else 1
    sums = reductions
    first = list(s.stages)
    parts: list[Var] = []  # the loop over splits of K, if there is one
    if split_k > 1:
        k_split, chunks = split(total, chunks, math.ceil(most(chunks.extent) / split_k))
    down = levels(total, chunks, problem)
    s.transform_like(total, reductions + packed)
    if split_k > 1:
        first, second = finish_in_second_launch(s, reductions, [k_split])
        add_up_partials(s, problem, reductions, second, problem.rows, k_split)
        sums = first[: len(reductions)]
        parts = [k_split]
    chains = [factor_out(stage, [*down, trip]) for stage in sums]

    lead = chains[0][0]
    panel, step, column = split(lead, merged(lead, roles.n), tiles, tile[1])
    block, row_tile, row = split(lead, merged(lead, roles.m), passes, tile[0])
    outer = {merged(lead, [*roles.batch, *parts, block]): "block.y", panel: "block.x"}
    bind(lead, outer | dict.fromkeys([*down, step, row_tile, trip, row, column], "serial") | {lane: "vector"})
    folds = [fold for stage in sums for fold in fold_lanes(stage, lane)]
    s.transform_like(lead, [stage for chain in chains for stage in chain] + folds + first)
    for chain in chains:  # one product after another, so that each has all the registers
        bind(chain[0], {row: "unroll", column: "unroll"})
        nest(chain[0], chain[1], row_tile)
        # The first product's levels nest in each other, and those of the others beside them.
        hosts, loops = (chain[2:], down[:-1]) if chain is chains[0] else (chains[0][1:], down)
        for stage, host, loop in zip(chain[1:], hosts, reversed(loops), strict=False):
            nest(stage, host, loop)
        if fetches:
            _read_next_tile(chain[0], problem, roles, tile[1])
    for stage in packed:
        nest(stage, chains[0][1], down[-1])
    s.inline_most(without(s.stages, [*packed, *(stage for chain in chains for stage in chain)]))


def _read_next_tile(stage: Stage, problem: Problem, roles: AxisRoles, width: int) -> None:
    for load in traffic.large_inputs(problem):
        stride = traffic.constant_stride(load, roles.n[-1])
        if stride and load.address.leaves.isdisjoint(roles.m):
            traffic.read_ahead([stage], load, width * stride)


def _skinny_operands(problem: Problem, roles: AxisRoles) -> list[Value]:
    """What the sums take from the skinny side, widened and ready to be multiplied."""
    axes = {*roles.m, *problem.columns}
    values = walk(problem.reductions[0].bodies)
    mixed = [value for value in values if not value.leaves.isdisjoint(roles.n)]
    operands = (operand for value in mixed for operand in value.operands if operand not in mixed)
    return [value for value in dict.fromkeys(operands) if value.leaves >= axes | set(roles.batch)][:1]
