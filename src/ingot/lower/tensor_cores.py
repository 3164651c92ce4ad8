"""Turns the inner loops of a product into matrix instructions.

An instruction fixes which thread and register hold each element, and where it finds its operands. The schedule must say
the same with ordinary splits and bindings:

    thread.x = column // 2 % 4      thread.y = row % 8      thread.z = row // 16 % 4   (wgmma only)
    loops: ...K..., ...further tiles of rows..., ...tiles of 8 columns..., row // 8 % 2, column % 2

The proof is by substitution. With the loops' counters spelt in the instruction's own row, column and k, each operand's
address must be the one that the instruction reads, and must not depend on the other side's coordinate. An operand in
registers must have each element in the lane that the instruction takes it from.
"""

from dataclasses import dataclass
from typing import NoReturn

from ingot.index import ALWAYS, ZERO, Expr, Var, as_expr, product, separate, unflatten
from ingot.ir import instructions as gpu
from ingot.ir.instructions import STEP_BYTES, SWIZZLE_BYTES, WORD_BYTES, Matrix, Place
from ingot.ir.loops import Block, Declare, LoopKind, Statement
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.values import Apply, Read, Value
from ingot.lower import build
from ingot.lower.grid import Grid
from ingot.lower.storage import Point, Storage
from ingot.schedule import Stage
from ingot.schedule.roles import before_tf32, factors, unrounded
from ingot.schedule.transforms import Merge, ancestry, unwind

MOST_COLUMNS = 256


@dataclass(frozen=True)
class _Operand:
    storage: Storage
    access: Read

    @property
    def in_registers(self) -> bool:
        stage = self.storage.stage
        return stage.memory is Memory.REGISTERS and stage.combiner is None and len(stage.bodies) == 1


class Tile:
    """The tensorized loops of one product."""

    def __init__(
        self, stage: Stage, counters: dict[Var, Expr], accumulator: Place, grid: Grid, storage: dict[Stage, Storage]
    ) -> None:
        """`accumulator` is the first register of the tile, whose plain loops are the last of the stage's."""
        assert stage.tensorized is not None
        self.stage, self.counters, self.accumulator, self.grid = stage, counters, accumulator, grid
        self.inner = inner = stage.tensorized[1]
        operands = [_Operand(storage[stage.schedule.stage_of(access.func)], access) for access in self._reads()]
        takes_registers = stage.tensorized[0] == "mma"
        if not all(operand.storage.stage.slots or (takes_registers and operand.in_registers) for operand in operands):
            self._refuse("its operands must be pipelined" + ", or cached in registers" * takes_registers)
        self.dtype = operands[0].access.dtype
        self.step = STEP_BYTES // self.dtype.size
        self.depth = [loop for loop in inner if loop in stage.reducing]
        plain = [loop for loop in inner if loop not in stage.reducing]
        self.threads = {axis: loop for loop, axis in stage.bindings.items() if stage.is_parallel(loop)}
        lanes = [self.threads.get(axis) for axis in ("thread.x", "thread.y")]
        if [None if loop is None else loop.extent.constant for loop in (*lanes, *plain[-2:])] != [
            4,
            8,
            2,
            2,
        ] or stage.reducing & {*lanes}:
            self._refuse("it needs 4 threads on thread.x and 8 on thread.y, and two last loops of 2")
        if int(product(loop.extent for loop in self.depth)) % self.step:
            self._refuse(f"its reduction loops must come to a multiple of {self.step}")
        self.pair = plain[-2:]
        self.left, self.right = sorted(operands, key=lambda operand: not self._depends(operand, self.pair[0]))
        self.rows = [loop for loop in plain[:-2] if self._depends(self.left, loop) or loop.extent.constant == 1]
        self.columns = [loop for loop in plain[:-2] if loop not in self.rows]
        if [loop for loop in self.rows if loop.extent.constant != 1] + self.columns != [
            n for n in plain[:-2] if n.extent.constant != 1
        ]:
            self._refuse("its loops over rows must lie outside those over columns")
        self._require_zero_tails(operands)
        self._require_room(operands)
        self.row_tiles, self.column_tiles = (
            int(product(n.extent for n in loops)) for loops in (self.rows, self.columns)
        )
        self.steps = int(product(loop.extent for loop in self.depth)) // self.step

    def _refuse(self, reason: str) -> NoReturn:
        at = self.stage.loops.index(self.inner[0])
        advice = "Shape them as the lesson on matmuls does, or leave out tensorize"
        self.stage.refuse(f"give tensor cores its loops from {at} on", reason, advice)

    def _reads(self) -> tuple[Read, ...]:
        stage, term = self.stage, unrounded(self.stage.bodies[0])
        assert stage.combiner is not None
        pair: tuple[Value, ...] = factors(stage.combiner, stage.bodies) or ()
        if not pair and stage.combiner.name == "add" and isinstance(term, Apply) and term.op == "mul":
            sources = [stage.schedule.stage_of(side.func).bodies[0] for side in term.operands if isinstance(side, Read)]
            pair = term.operands if all(before_tf32(source) is not None for source in sources) else ()
        reads = tuple(side for side in pair if isinstance(side, Read) and side.mask is ALWAYS)
        if len(reads) != 2 or any(side.indices != tuple(axis * 1 for axis in side.func.axes) for side in reads):
            self._refuse(
                "it must multiply two cached operands of 16 bits, or of TF32 where torch's setting allows that"
            )
        return reads

    def _require_zero_tails(self, operands: list[_Operand]) -> None:
        """The instruction has no guard, so both operands must hold zeros wherever K is out of range."""
        history = self.stage.history
        values, plain = unwind(history, self.counters), ancestry(history, self.stage.axes)
        whole = {*self.stage.roots, *(transform.results[0] for transform in history if isinstance(transform, Merge))}
        for transform in history:
            if (loop := transform.sources[0]) not in plain and transform.guard(values) is not ALWAYS:
                for kept in (operand.storage for operand in operands):
                    if transform not in kept.stage.history or not kept.is_padded or loop not in whole:
                        self._refuse(
                            f"loop {loop} is split raggedly, and `{kept.stage.name}` holds no zeros past its end"
                        )

    def _require_room(self, operands: list[_Operand]) -> None:
        """A ragged split of rows or columns must not lead the instruction past the end of an operand's tile."""
        point = Point(self.stage, unwind(self.stage.history, self.counters))
        ragged = [transform for transform in self.stage.history if transform.guard(point.values) is not ALWAYS]
        for kept, indices in ((operand.storage, operand.access.indices) for operand in operands):
            reached = {loop: kept.coordinate(loop, indices, point) for loop in kept.stored}
            for loop in (loop for loop, at in reached.items() if at is not None and at.hi >= loop.extent.hi):
                if any(transform not in kept.stage.history for transform in ragged):
                    self._refuse(f"a ragged split runs past the end of loop {loop} of `{kept.stage.name}`")

    def _depends(self, operand: _Operand, loop: Var) -> bool:
        probe, kept = Var("probe", loop.extent), operand.storage
        point = Point(self.stage, unwind(self.stage.history, self.counters | {loop: probe * 1}))
        found = (kept.coordinate(own, operand.access.indices, point) for own in kept.stage.loops)
        return any(at is not None and probe in at.leaves for at in found)

    def _address(self, operand: _Operand, counters: dict[Var, Expr], swizzled: bool = False) -> Expr:
        point = Point(self.stage, unwind(self.stage.history, self.counters | counters))
        return (operand.storage.address if swizzled else operand.storage.linear_address)(operand.access.indices, point)

    def _counters(self, tile: Expr, row: Expr, column: Expr, k: Expr, group: bool = False) -> dict[Var, Expr]:
        """The values of the loops where the scalar code would handle this element of this tile of rows."""
        values = {self.threads["thread.y"]: row % 8, self.pair[0]: row // 8 % 2}
        values |= {self.threads["thread.x"]: column // 2 % 4, self.pair[1]: column % 2}
        if group:
            values[self.threads["thread.z"]] = row // 16
        for loops, position in ((self.rows, tile), (self.columns, column // 8), (self.depth, k)):
            values |= zip(loops, unflatten(position, [loop.extent for loop in loops]), strict=True)
        return values

    def _registers(self, tile: Expr | int, column_tile: Expr | int = 0) -> Place:
        return Place(
            self.accumulator.buffer, self.accumulator.index + (as_expr(tile) * self.column_tiles + column_tile) * 4
        )

    def group_products(self) -> list[gpu.GroupProduct]:
        warps = self.threads.get("thread.z")
        if (
            warps is None
            or warps.extent.constant != 4
            or warps in self.stage.reducing
            or self.column_tiles * 8 > MOST_COLUMNS
        ):
            self._refuse(f"wgmma needs 4 warps on thread.z, and at most {MOST_COLUMNS} columns")
        tile, step = Var("tile", as_expr(self.row_tiles)), Var("step", as_expr(self.steps))
        row, column, k = (
            Var(name, as_expr(n)) for name, n in (("row", 64), ("column", self.column_tiles * 8), ("k", self.step))
        )
        counters = self._counters(tile * 1, row * 1, column * 1, step * self.step + k, group=True)
        left, right = (
            self._matrix(side, counters, own, k, (row, column, k))
            for side, own in ((self.left, row), (self.right, column))
        )

        def at(matrix: Matrix, values: dict[Var, Expr]) -> Matrix:
            return Matrix(Place(matrix.start.buffer, matrix.start.index.substitute(values)), matrix.stride)

        points = [{step: as_expr(s), tile: as_expr(t)} for s in range(self.steps) for t in range(self.row_tiles)]
        return [
            gpu.GroupProduct((self._registers(p[tile]),), at(left, p), at(right, p), int(column.extent)) for p in points
        ]

    def _matrix(self, operand: _Operand, counters: dict[Var, Expr], own: Var, k: Var, inner: tuple[Var, ...]) -> Matrix:
        address, line = self._address(operand, counters), SWIZZLE_BYTES // self.dtype.size
        start = address.substitute(dict.fromkeys(inner, ZERO))
        within, place = address - start, Place(operand.storage.buffers[0], start)
        rows_apart = (within.substitute({own: as_expr(line), k: ZERO}).constant or 0) if own.hi >= line else 0
        into_rows = start % (8 * line)
        straight = within is own * line + k and into_rows.hi < line and into_rows.divisor % self.step == 0
        turned = within is own // line * rows_apart + k * line + own % line and into_rows is ZERO
        turned = turned and self.dtype.is_half and rows_apart % (8 * line) == 0
        if not operand.storage.has_hardware_swizzle or not (straight or turned):
            name = operand.storage.stage.name
            self._refuse(f"`{name}` is not in swizzled lines of {SWIZZLE_BYTES} bytes, as wgmma reads it")
        return Matrix(place, None if straight else rows_apart or 8 * line)

    def warp_products(self) -> Block:
        together = 1 if self.right.in_registers else 2  # tiles of columns, which one ldmatrix fetches
        if self.column_tiles % together:
            self._refuse("mma needs a multiple of 16 columns")
        name, lanes = self.stage.name, ALIGNED // self.dtype.size  # each lane gets this many elements of a load
        step, tile, again, column_tile = (
            Var(f"{name}_{word}", as_expr(n))
            for word, n in (
                ("step", self.steps),
                ("rows", self.row_tiles),
                ("again", self.row_tiles),
                ("columns", self.column_tiles // together),
            )
        )
        unrolled = LoopKind.UNROLLED
        declared: Block = ()
        load_left: Block = ()
        load_right: Block = ()
        if self.left.in_registers:
            left = self._held(self.left, again * 1, ZERO, step)
        else:
            held = Buffer(f"{name}_left", self.dtype, as_expr(lanes * self.row_tiles), Memory.REGISTERS, ALIGNED)
            declared, left = (Declare(held),), Place(held, again * lanes).words(4)
            fetch = self._fragments(self.left, Place(held, tile * lanes), tile * 1, ZERO, step)
            load_left = build.loop(tile, unrolled, (fetch,))
        if self.right.in_registers:
            right = self._held(self.right, ZERO, column_tile * 8, step)
        else:
            held = Buffer(f"{name}_right", self.dtype, as_expr(lanes), Memory.REGISTERS, ALIGNED)
            declared, right = (*declared, Declare(held)), Place(held, ZERO).words(4)
            load_right = (self._fragments(self.right, Place(held, ZERO), ZERO, column_tile * 16, step),)
        multiply = tuple(
            gpu.WarpProduct(self._registers(again, column_tile * together + n), left, right[2 * n : 2 * n + 2])
            for n in range(together)
        )
        columns = build.loop(column_tile, unrolled, (*load_right, *build.loop(again, unrolled, multiply)))
        return (*declared, *build.loop(step, unrolled, (*load_left, *columns)))

    def _held(self, operand: _Operand, tile: Expr, first_column: Expr, step: Var) -> tuple[Place, ...]:
        """The words of its own registers that a lane gives the instruction. Storage refuses those of other lanes."""
        x, y = (self.counters[self.threads[axis]] for axis in ("thread.x", "thread.y"))
        packed, is_left = WORD_BYTES // self.dtype.size, operand is self.left
        part, other = Var("part", as_expr(packed)), Var("other", as_expr(16 if not is_left else 8))
        places = []
        for k_half, own in ((k_half, y + 8 * half) for k_half in range(2) for half in range(1 + is_left)):
            k = step * self.step + (x + 4 * k_half) * packed + part
            row, column = (own, other * 1) if is_left else (other * 1, first_column + own)
            start = self._address(operand, self._counters(tile, row, column, k), swizzled=True) - part
            if start.divisor % packed or not start.leaves.isdisjoint({part, other, self.grid.thread}):
                self._refuse(
                    f"`{operand.storage.stage.name}` is not in whole words of fixed registers, as mma reads it"
                )
            places.append(Place(operand.storage.buffers[0], start))
        return tuple(places)

    def _fragments(self, operand: _Operand, to: Place, tile: Expr, first_column: Expr, step: Var) -> gpu.LoadFragments:
        """Loads 16 rows or columns by one step of K, as four matrices."""
        run, is_left = self.step // 2, operand is self.left
        own, k, other = Var("own", as_expr(16)), Var("k", as_expr(self.step)), Var("other", as_expr(16))

        def address(at: Expr, depth: Expr, swizzled: bool = False) -> Expr:
            row, column = (at, other * 1) if is_left else (other * 1, at)
            return self._address(
                operand, self._counters(tile, row, first_column + column, step * self.step + depth), swizzled
            )

        def is_run(e: Expr, along: Var) -> bool:
            piece, lane = Var("piece", as_expr(2)), Var("lane", as_expr(run))
            start, rest = separate(e.substitute({along: piece * run + lane}), [lane])
            return rest is lane and start.divisor % run == 0

        probe = address(own * 1, k * 1, swizzled=True)
        transposed = not is_run(probe, k)
        if other in probe.leaves or (transposed and not (self.dtype.is_half and is_run(probe, own))):
            self._refuse(
                f"`{operand.storage.stage.name}` is not in aligned runs of {ALIGNED} bytes, as ldmatrix reads it"
            )
        lane = self.grid.thread % 32
        own_half, k_half = (lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2)
        at, depth = own_half * 8 + lane % 8 * (not transposed), k_half * run + lane % 8 * transposed
        return gpu.LoadFragments(to, Place(operand.storage.buffers[0], address(at, depth, swizzled=True)), transposed)


def stack(block: Block) -> Block:
    """Makes one wide wgmma of those that share their left operand and whose right ones lie side by side."""
    body: list[Statement] = []
    for statement in block:
        for at, earlier in enumerate(body):
            if (
                isinstance(statement, gpu.GroupProduct)
                and isinstance(earlier, gpu.GroupProduct)
                and _continues(earlier, statement)
            ):
                accumulators, columns = (
                    earlier.accumulators + statement.accumulators,
                    earlier.columns + statement.columns,
                )
                body[at] = gpu.GroupProduct(accumulators, earlier.left, earlier.right, columns)
                break
        else:
            body.append(statement)
    return tuple(body)


def _continues(first: gpu.GroupProduct, second: gpu.GroupProduct) -> bool:
    line, stride = SWIZZLE_BYTES // first.right.start.buffer.dtype.size, first.right.stride
    distance = first.columns * line if stride is None else first.columns // line * stride
    beside = Matrix(Place(first.right.start.buffer, first.right.start.index + distance), stride)
    fits = first.columns + second.columns <= MOST_COLUMNS and first.columns == second.columns * len(first.accumulators)
    return (
        fits and first.left == second.left and second.right == beside and (stride is None or second.columns % line == 0)
    )
