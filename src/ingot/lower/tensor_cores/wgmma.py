"""A tile as wgmma instructions. Each takes 64 rows and all the columns through one step of K, from shared memory.

An operand lies in swizzled lines of 128 bytes, one way or the other:

    straight:   a line is K of one row           address = row * line + k
    turned:     a line is rows at one k          address = row // line * stride + k * line + row % line
"""

from ingot.index import ZERO, Expr, Var, as_expr
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP, Matrix, Place, Wgmma
from ingot.ir.loops import Block, Statement
from ingot.lower.tensor_cores.tile import Operand, Tile

ROWS, MOST_COLUMNS = 64, 256
REGISTER_FILE = 65536
REGISTER_GRANULE = 8  # a thread's registers come in multiples of this
SPARE_REGISTERS = 26  # that ptxas demands beside one instruction's accumulators, which it cannot spill


def most_columns(consumers: Var) -> int:
    """Of one instruction, in a block of these threads and a producer. A thread holds a sum for every two columns."""
    threads = int(consumers.extent) + WARP_GROUP
    registers = REGISTER_FILE // threads // REGISTER_GRANULE * REGISTER_GRANULE
    return min(MOST_COLUMNS, 2 * (registers - SPARE_REGISTERS) // 8 * 8)


def group_products(tile: Tile, consumers: Var) -> Block:
    warps, columns = tile.threads.get("thread.z"), tile.column_tiles * 8
    if warps is None or warps.extent.constant != 4 or warps in tile.stage.reducing or columns > MOST_COLUMNS:
        tile.refuse(f"wgmma needs 4 warps on thread.z, and at most {MOST_COLUMNS} columns")
    if columns > (most := most_columns(consumers)):
        tile.refuse(f"with {consumers.extent} threads, each has the registers for a wgmma of at most {most} columns")
    row_tile, step = Var("tile", as_expr(tile.row_tiles)), Var("step", as_expr(tile.steps))
    row, column, k = Var("row", as_expr(ROWS)), Var("column", as_expr(columns)), Var("k", as_expr(tile.step))
    counters = tile.counters_at(row_tile * 1, row * 1, column * 1, step * tile.step + k) | {warps: row // 16}
    left = _matrix(tile, tile.left, tile.linear_address(tile.left, counters), row, column, k)
    right = _matrix(tile, tile.right, tile.linear_address(tile.right, counters), column, row, k)
    products = []
    for each_step in range(tile.steps):
        for each_tile in range(tile.row_tiles):
            at = {step: as_expr(each_step), row_tile: as_expr(each_tile)}
            products.append(Wgmma((tile.registers(each_tile),), _at(left, at), _at(right, at), columns))
    return tuple(products)


def _matrix(tile: Tile, operand: Operand, address: Expr, own: Var, other: Var, k: Var) -> Matrix:
    """`own` is the row for the left operand and the column for the right, and `other` the opposite."""
    line = SWIZZLE_BYTES // tile.dtype.size
    pattern = 8 * line  # after which the swizzle repeats
    start = address.substitute(dict.fromkeys((own, other, k), ZERO))
    within, into_pattern = address - start, start % pattern
    stride = (within.substitute({own: as_expr(line), k: ZERO}).constant or 0) if own.hi >= line else 0
    is_straight = within is own * line + k and into_pattern.hi < line and into_pattern.divisor % tile.step == 0
    is_turned = within is own // line * stride + k * line + own % line and into_pattern is ZERO
    can_turn = tile.dtype.is_half and stride % pattern == 0
    if not operand.storage.has_hardware_swizzle or not (is_straight or (is_turned and can_turn)):
        tile.refuse(f"`{operand.name}` is not in swizzled lines of {SWIZZLE_BYTES} bytes, as wgmma reads it")
    return Matrix(Place(operand.buffer, start), None if is_straight else stride or pattern)


def _at(matrix: Matrix, counters: dict[Var, Expr]) -> Matrix:
    return Matrix(Place(matrix.start.buffer, matrix.start.index.substitute(counters)), matrix.stride)


def stack_products(block: Block, consumers: Var) -> Block:
    """Makes one wide wgmma of those that share their left operand and whose right ones lie side by side."""
    body: list[Statement] = []
    for statement in block:
        for at, earlier in enumerate(body):
            if (stacked := _stacked(earlier, statement, most_columns(consumers))) is not None:
                body[at] = stacked
                break
        else:
            body.append(statement)
    return tuple(body)


def _stacked(first: Statement, second: Statement, widest: int) -> Wgmma | None:
    if not (isinstance(first, Wgmma) and isinstance(second, Wgmma) and first.left == second.left):
        return None
    start, stride, columns = first.right.start, first.right.stride, first.columns + second.columns
    line = SWIZZLE_BYTES // start.buffer.dtype.size
    distance = first.columns * line if stride is None else first.columns // line * stride
    is_beside = second.right == Matrix(Place(start.buffer, start.index + distance), stride)
    is_as_wide = first.columns == second.columns * len(first.accumulators)
    has_whole_lines = stride is None or second.columns % line == 0
    if is_beside and is_as_wide and has_whole_lines and columns <= widest:
        return Wgmma(first.accumulators + second.accumulators, first.left, first.right, columns)
    return None
