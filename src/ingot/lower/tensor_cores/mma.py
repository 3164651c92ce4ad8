"""A tile as mma instructions. Each takes 16 rows and 8 columns through one step of K, from a warp's registers.

for step:
    for each 16 rows:        ldmatrix, unless the left operand is in registers already
    for each 16 columns:     ldmatrix, likewise
        for each 16 rows:    mma, mma
"""

from ingot.index import ZERO, Expr, Var, as_expr, separate
from ingot.ir.instructions import Ldmatrix, Mma, Place
from ingot.ir.loops import Block, Declare, LoopKind
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.lower import build
from ingot.lower.tensor_cores.tile import Operand, Tile, own_words
from ingot.machines import WARP


def lower_mma(tile: Tile, thread: Var) -> Block:
    together = 1 if tile.right.in_registers else 2  # tiles of columns, which one ldmatrix fetches
    if tile.column_tiles % together:
        tile.refuse("mma needs a multiple of 16 columns")
    name = tile.stage.name
    fetched = ALIGNED // tile.dtype.size  # each lane gets this many elements of a load
    step = Var(f"{name}_step", as_expr(tile.steps))
    rows = Var(f"{name}_rows", as_expr(tile.row_tiles))
    rows_again = Var(f"{name}_again", as_expr(tile.row_tiles))
    columns = Var(f"{name}_columns", as_expr(tile.column_tiles // together))
    fragments: list[Buffer] = []
    load_left: Block = ()
    load_right: Block = ()
    if tile.left.in_registers:
        left = own_words(tile, tile.left, rows_again * 1, ZERO, step, thread)
    else:
        held = Buffer(f"{name}_left", tile.left.buffer.dtype, rows.extent * fetched, Memory.REGISTERS, ALIGNED)
        fragments.append(held)
        left = Place(held, rows_again * fetched).words(4)
        fetch = _ldmatrix(tile, tile.left, Place(held, rows * fetched), rows * 1, ZERO, step, thread)
        load_left = _unrolled(rows, (fetch,))
    if tile.right.in_registers:
        right = own_words(tile, tile.right, ZERO, columns * 8, step, thread)
    else:
        held = Buffer(f"{name}_right", tile.right.buffer.dtype, as_expr(fetched), Memory.REGISTERS, ALIGNED)
        fragments.append(held)
        right = Place(held, ZERO).words(4)
        load_right = (_ldmatrix(tile, tile.right, Place(held, ZERO), ZERO, columns * 16, step, thread),)
    products = tuple(
        Mma(tile.registers(rows_again, columns * together + n), left, right[2 * n : 2 * n + 2]) for n in range(together)
    )
    one_step = load_left + _unrolled(columns, load_right + _unrolled(rows_again, products))
    return (*map(Declare, fragments), *_unrolled(step, one_step))


def _unrolled(counter: Var, body: Block) -> Block:
    return build.loop(counter, LoopKind.UNROLLED, body)


def _ldmatrix(
    tile: Tile, operand: Operand, to: Place, row_tile: Expr, first_column: Expr, step: Var, thread: Var
) -> Ldmatrix:
    """Loads 16 rows or columns by one step of K, as four matrices. Each lane gives the address of one run."""
    run = tile.step // 2
    is_left = operand is tile.left
    own = Var("own", as_expr(16))
    k = Var("k", as_expr(tile.step))
    other = Var("other", as_expr(16))

    def address(at: Expr, depth: Expr) -> Expr:
        row, column = (at, other * 1) if is_left else (other * 1, at)
        return tile.address(operand, tile.counters_at(row_tile, row, first_column + column, step * tile.step + depth))

    probe = address(own * 1, k * 1)
    transposed = not _is_in_runs(probe, k, run)
    if other in probe.leaves or (transposed and not (tile.instruction.transposes and _is_in_runs(probe, own, run))):
        tile.refuse(f"`{operand.name}` is not in aligned runs of {ALIGNED} bytes, as ldmatrix reads it")
    lane = thread % WARP
    own_half, k_half = (lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2)
    at = own_half * 8
    depth = k_half * run
    start = address(at, depth + lane % 8) if transposed else address(at + lane % 8, depth)
    return Ldmatrix(to, Place(operand.buffer, start), transposed)


def _is_in_runs(address: Expr, along: Var, run: int) -> bool:
    half = Var("half", as_expr(2))
    lane = Var("lane", as_expr(run))
    start, rest = separate(address.substitute({along: half * run + lane}), [lane])
    return rest is lane and start.divisor % run == 0
