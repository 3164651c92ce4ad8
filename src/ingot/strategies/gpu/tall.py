"""Long reductions of a few hundred results, whose operands are each much narrower than that, as in `a.T @ b`.

for each stretch of K that the block takes:
    copy that stretch of each operand into shared memory, in whole vectors however short its lines are
    each thread folds some of its lines into a tile of results, in registers
the threads that hold the same tile combine theirs, and a second launch combines the blocks'
"""

import math
from itertools import product

from ingot.index import Var, stride_of
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.machines import REGISTER_BYTES, WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, factored, finish_in_second_launch, merged, nest, split
from ingot.strategies.gpu.common import combine_partials
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, divide_up, likely_count, most
from ingot.strategies.recipe import Recipe

MOST_TILED_AXES = 3  # which bounds the search for a tile


def is_tall(gpu: Gpu, batch: int, depth: int, line: int) -> bool:
    """`line` is how many elements of all the operands one step of K takes."""
    costs = gpu.kernels.tall
    return line <= costs.most_line_elements and depth >= costs.least_depth and batch * depth >= costs.least_lines


def keeps_up(gpu: Gpu, results: int, line_bytes: int) -> bool:
    """Whether scalar arithmetic keeps up with memory, so that tensor cores could gain nothing."""
    return results <= gpu.kernels.tall.most_results_per_byte * line_bytes


class _Operands:
    def __init__(self, problem: Problem) -> None:
        used = set(walk(problem.reductions[0].elements))
        loads = (each for each in problem.accesses if each.value and each.value in used)
        self.loads = [each for each in loads if each.value and not each.value.leaves.isdisjoint(problem.columns)]
        self.depth = problem.columns[-1]
        widest = max(self.loads, key=lambda load: load.bytes, default=None)
        # An axis that the largest operand has outside K is a batch, if the others have it too.
        self.batch = [
            axis
            for axis in problem.rows
            if widest and _stride(widest, axis) > _stride(widest, self.depth)
            if all(axis in load.address.leaves for load in self.loads if load in problem.heavy)
        ]
        self.tiled = [axis for axis in problem.rows if axis not in self.batch]
        self.line = sum(count(self.own(load)) for load in self.loads)
        self.line_bytes = sum(count(self.own(load)) * load.element_bytes for load in self.loads)
        self.along_depth = widest is not None and widest.leading(problem.columns) is not None

    def own(self, load: GlobalAccess) -> list[Var]:
        return [axis for axis in self.tiled if axis in load.address.leaves]


def _stride(access: GlobalAccess, axis: Var) -> int:
    stride = stride_of(access.address, axis)
    return 0 if stride is None else most(stride)


def suits(problem: Problem, gpu: Gpu, beside_tensor_cores: bool = False) -> bool:
    """Whether the fusion is one such reduction and what follows from its results."""
    whole = [func for funcs in problem.passes for func in funcs]
    if len(whole) != 1 or whole != problem.reductions or problem.crossing:
        return False
    operands = _Operands(problem)
    tiled = operands.tiled
    if not 0 < len(tiled) <= MOST_TILED_AXES or any(axis.extent.constant is None for axis in tiled):
        return False
    results = count(tiled)
    values = [load.value for load in operands.loads if load.value]
    is_plain = all(not value.loaded and value.leaves >= {*problem.columns} for value in values)
    if not (is_plain and 0 < operands.line < results <= gpu.kernels.tall.most_results):
        return False
    if beside_tensor_cores and not keeps_up(gpu, results, operands.line_bytes):
        return False
    return is_tall(gpu, count(operands.batch), count(problem.columns), operands.line)


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if not suits(problem, gpu):
        return []
    costs = gpu.kernels.tall
    operands = _Operands(problem)
    found = []
    for state_bytes, threads, stretch_bytes, resident in costs.shapes:
        tile = _tile(problem, operands, state_bytes)
        tiles = _tiles(operands, tile)
        threads_y = max(1, threads // tiles)
        if operands.along_depth and threads_y > WARP:
            threads_y -= threads_y % WARP
        whole = ALIGNED // min(load.element_bytes for load in operands.loads)  # lines that are sure to be whole vectors
        unit = whole // math.gcd(whole, threads_y)
        unroll = clamp(stretch_bytes // (threads_y * operands.line_bytes), 1, costs.most_unroll)
        unroll = divide_up(unroll, unit) * unit
        stretches = divide_up(likely_count(problem.columns), threads_y * unroll)
        splits = clamp(gpu.sms * resident // likely_count(operands.batch), 1, stretches)
        splits = divide_up(stretches, divide_up(stretches, splits))  # no fewer would make the same number of trips
        room = threads_y * (unroll * operands.line_bytes + tiles * state_bytes)
        if tiles * threads_y <= gpu.max_threads and room <= gpu.shared_bytes // 2:
            recipe = Recipe(tiles_of_results, tile=tile, threads_y=threads_y, unroll=unroll)
            found.append(recipe.but(splits=splits, resident=resident))
    return list(dict.fromkeys(found))


def _tiles(operands: _Operands, tile: tuple[int, ...]) -> int:
    return math.prod(divide_up(count([axis]), side) for axis, side in zip(operands.tiled, tile, strict=True))


def _tile(problem: Problem, operands: _Operands, state_bytes: int) -> tuple[int, ...]:
    """The sides of a thread's tile with which a line takes the fewest instructions."""
    cells = max(1, state_bytes // sum(max(REGISTER_BYTES, dtype.size) for dtype in problem.reductions[0].dtypes))

    def instructions(tile: tuple[int, ...]) -> int:
        sides = dict(zip(operands.tiled, tile, strict=True))
        total = math.prod(tile)
        for load in operands.loads:
            own = operands.own(load)
            elements = math.prod(sides[axis] for axis in own)
            axis = load.leading(own)
            lanes = 1 if axis is None else math.gcd(sides[axis], count([axis]), ALIGNED // load.element_bytes)
            total += elements + 2 * elements // lanes  # an element may need widening, and shared memory is slower
        return total * _tiles(operands, tile)

    sides = (range(1, min(cells, count([axis])) + 1) for axis in operands.tiled)
    return min((tile for tile in product(*sides) if math.prod(tile) <= cells), key=instructions)


def tiles_of_results(
    s: Schedule, problem: Problem, tile: tuple[int, ...], threads_y: int, unroll: int, splits: int, resident: int
) -> None:
    """`threads_y` threads hold each tile, and take `unroll` lines each in a trip. `splits` blocks share K."""
    operands = _Operands(problem)
    threads = threads_y * _tiles(operands, tile)

    def cut(stage: Stage) -> tuple[dict[Var, str], Var]:
        """The loops over blocks and trips, and that over the lines of a stretch."""
        trip, part, line = split(stage, merged(stage, problem.columns), splits, unroll * threads_y)
        return {part: "block.x", trip: "serial"}, line

    def batch_of(stage: Stage) -> dict[Var, str]:
        has_batch = operands.batch and set(operands.batch) <= set(stage.loops)
        return {merged(stage, operands.batch): "block.y"} if has_batch else {}

    total = s.stage_of(problem.reductions[0])
    outer, line = cut(total)
    part, trip = outer
    step, y = split(total, line, threads_y)
    (partial,), second = finish_in_second_launch(s, [total], [part])
    own = factored(partial, [trip, step])
    own.store_in("shared")

    def spread(stage: Stage) -> tuple[dict[Var, str], dict[Var, Var]]:
        """The loops around a thread's tile, and the tile's side along each axis."""
        halves = {axis: split(stage, axis, side) for axis, side in zip(operands.tiled, tile, strict=True)}
        tiles = [each for each, _ in halves.values()]
        # Neighbouring threads read neighbouring words of shared memory, or the same.
        thread = merged(stage, [*tiles, y] if operands.along_depth else [y, *tiles])
        loops = batch_of(stage) | outer | {thread: "thread.x", step: "unroll"}
        return loops, {axis: side for axis, (_, side) in halves.items()}

    loops, sides = spread(own)
    bind(own, loops | dict.fromkeys(sides.values(), "unroll"))
    own.order_storage([len(loops) - 2])  # the threads last, so that they write to different banks
    own.occupy(resident)

    for load in operands.loads:
        assert load.value is not None
        copy = own.cache(load.value, narrow=True)
        batch = batch_of(copy)
        in_memory = sorted([*operands.own(load), operands.depth], key=lambda axis: -_stride(load, axis))
        line = cut(copy)[1]
        elements = merged(copy, [line if axis is operands.depth else axis for axis in in_memory])
        turn, x, lane = split(copy, elements, threads, ALIGNED // load.element_bytes)
        bind(copy, batch | outer | {turn: "unroll", x: "thread.x", lane: "vector"})
        copy.store_in("shared")
        nest(copy, own, trip)
        if (leading := load.leading(operands.own(load))) is not None:
            held = own.cache(load.value)
            split(held, cut(held)[1], threads_y)
            loops, sides = spread(held)
            for axis in operands.tiled:
                if axis not in load.address.leaves:
                    held.drop(held.loops.index(sides.pop(axis)))
            lane = sides.pop(leading)
            bind(held, loops | dict.fromkeys(sides.values(), "unroll") | {lane: "vector"})
            nest(held, own, step)

    batch = batch_of(partial)
    turn, x = split(partial, merged(partial, operands.tiled), threads)
    bind(partial, batch | {part: "block.x", turn: "serial", x: "thread.x", y: "unroll"})
    combine_partials(s, second, problem.rows, [part])
    s.inline_most(second)
