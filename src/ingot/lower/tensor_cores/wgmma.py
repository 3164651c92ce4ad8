"""A tile as wgmma instructions. Each takes 64 rows and all the columns through one step of K.

The left operand may be in registers, as the result of an earlier product is. Otherwise an operand lies in shared
memory, in swizzled lines of 128 bytes, one way or the other:

    K-major:    a line is K of one row           address = row * line + k
    MN-major:   a line is rows at one k          address = row // line * stride + k * line + row % line
"""

from dataclasses import replace
from functools import partial
from itertools import groupby

from ingot.index import ZERO, Expr, Var, as_expr
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP, Matrix, Place, Wgmma
from ingot.ir.loops import Block, Declare, Statement
from ingot.lower.tensor_cores.tile import Operand, Tile, own_words
from ingot.lower.visit import map_statement, substituted
from ingot.machines import Gpu
from ingot.machines.instructions import MatrixInstruction, matrix_instruction

REGISTER_GRANULE = 8  # a thread's registers come in multiples of this
SPARE_REGISTERS = 26  # that ptxas demands beside one instruction's accumulators, which it cannot spill


def least_registers(columns: int) -> int:
    """Of each thread of a kernel that has a wgmma so wide."""
    return -(-(columns // 2 + SPARE_REGISTERS) // REGISTER_GRANULE) * REGISTER_GRANULE


def most_columns(instruction: MatrixInstruction, consumers: Var, gpu: Gpu) -> int:
    """Of one instruction, in a block of these threads and a producer. A thread holds a sum for every two columns."""
    threads = int(consumers.extent) + WARP_GROUP
    registers = gpu.register_file // threads // REGISTER_GRANULE * REGISTER_GRANULE
    return min(instruction.n[-1], 2 * (registers - SPARE_REGISTERS) // 8 * 8)


def lower_wgmma(tile: Tile, consumers: Var, gpu: Gpu, overwrites: bool) -> Block:
    instruction = tile.instruction
    warps = tile.threads.get("thread.z")
    columns = tile.column_tiles * 8
    if warps is None or warps.extent.constant != 4 or warps in tile.stage.reducing or columns > instruction.n[-1]:
        tile.refuse(f"wgmma needs 4 warps on thread.z, and at most {instruction.n[-1]} columns")
    if columns not in instruction.n:
        tile.refuse(f"no wgmma of {tile.dtype} has {columns} columns")
    if columns > (most := most_columns(instruction, consumers, gpu)):
        tile.refuse(f"with {consumers.extent} threads, each has the registers for a wgmma of at most {most} columns")
    row_tile = Var("tile", as_expr(tile.row_tiles))
    step = Var("step", as_expr(tile.steps))
    row = Var("row", as_expr(instruction.m))
    column = Var("column", as_expr(columns))
    k = Var("k", as_expr(tile.step))
    counters = tile.counters_at(row_tile * 1, row * 1, column * 1, step * tile.step + k) | {warps: row // 16}
    left: Matrix | tuple[Place, ...]
    if tile.left.in_registers:
        left = own_words(tile, tile.left, row_tile * 1, ZERO, step, consumers)
    else:
        left = _matrix(tile, tile.left, tile.linear_address(tile.left, counters), row, column, k)
    right = _matrix(tile, tile.right, tile.linear_address(tile.right, counters), column, row, k)
    any_step = Wgmma((tile.registers(row_tile * 1),), left, right, columns)
    products: list[Statement] = []
    for each_step in range(tile.steps):
        one_step = replace(any_step, overwrites=overwrites and each_step == 0)
        for each_tile in range(tile.row_tiles):
            products += substituted((one_step,), {step: as_expr(each_step), row_tile: as_expr(each_tile)})
    return tuple(products)


def _matrix(tile: Tile, operand: Operand, address: Expr, own: Var, other: Var, k: Var) -> Matrix:
    """`own` is the row for the left operand and the column for the right, and `other` the opposite."""
    line = SWIZZLE_BYTES // tile.dtype.size
    pattern = 8 * line  # after which the swizzle repeats
    start = address.substitute(dict.fromkeys((own, other, k), ZERO))
    within = address - start
    into_pattern = start % pattern
    stride = (within.substitute({own: as_expr(line), k: ZERO}).constant or 0) if own.hi >= line else 0
    is_k_major = within is own * line + k and into_pattern.hi < line and into_pattern.divisor % tile.step == 0
    is_mn_major = within is own // line * stride + k * line + own % line and into_pattern is ZERO
    can_transpose = tile.instruction.transposes and stride % pattern == 0
    if not operand.storage.has_hardware_swizzle or not (is_k_major or (is_mn_major and can_transpose)):
        tile.refuse(f"`{operand.name}` is not in swizzled lines of {SWIZZLE_BYTES} bytes, as wgmma reads it")
    return Matrix(Place(operand.buffer, start), None if is_k_major else stride or pattern)


def merge_wgmmas(block: Block, consumers: Var, gpu: Gpu) -> Block:
    """Makes one wide wgmma of those that share their left operand and whose right ones lie side by side."""
    body: list[Statement] = []
    for statement in block:
        first = max((at + 1 for at, earlier in enumerate(body) if _starts_sums_of(earlier, statement)), default=0)
        for at, earlier in enumerate(body[first:], first):
            if (merged := _merged(earlier, statement, consumers, gpu)) is not None:
                body[at] = merged
                break
        else:
            body.append(statement)
    return tuple(body)


def merge_adjacent_wgmmas(block: Block, consumers: Var, gpu: Gpu) -> Block:
    """The same among other work, for wgmmas that have nothing but their accumulators' declarations between them."""
    inside = partial(merge_adjacent_wgmmas, consumers=consumers, gpu=gpu)
    body: list[Statement] = []
    for _, together in groupby(block, lambda each: isinstance(each, Declare | Wgmma)):
        run = tuple(together)
        if len(merged := merge_wgmmas(run, consumers, gpu)) < len(run):
            body += sorted(merged, key=lambda each: isinstance(each, Wgmma))
        else:
            body += (map_statement(each, block=inside) for each in run)
    return tuple(body)


def _starts_sums_of(first: Statement, second: Statement) -> bool:
    """If so, the second must not get ahead of the first."""
    if not (isinstance(first, Wgmma) and isinstance(second, Wgmma)):
        return False
    return first.overwrites and not set(first.accumulators).isdisjoint(second.accumulators)


def _merged(first: Statement, second: Statement, consumers: Var, gpu: Gpu) -> Wgmma | None:
    if not (isinstance(first, Wgmma) and isinstance(second, Wgmma) and first.left == second.left):
        return None
    start = first.right.start
    stride = first.right.stride
    columns = first.columns + second.columns
    line = SWIZZLE_BYTES // start.buffer.dtype.size
    distance = first.columns * line if stride is None else first.columns // line * stride
    is_beside = second.right == Matrix(Place(start.buffer, start.index + distance), stride)
    is_as_wide = first.columns == second.columns * len(first.accumulators)
    has_whole_lines = stride is None or second.columns % line == 0
    instruction = matrix_instruction("wgmma", first.left_buffer.dtype, start.buffer.dtype)
    assert instruction is not None
    fits = columns in instruction.n and columns <= most_columns(instruction, consumers, gpu)
    if is_beside and is_as_wide and has_whole_lines and fits and first.overwrites == second.overwrites:
        return replace(first, accumulators=first.accumulators + second.accumulators, columns=columns)
    return None
