"""Sees the inner loops of a product as a tile of rows and columns, which `mma` or `wgmma` turns into instructions.

An instruction fixes which thread and register hold each element, and where it finds its operands. The schedule must say
the same with ordinary splits and bindings:

    thread.x = column // 2 % 4      thread.y = row % 8      thread.z = row // 16 % 4   (wgmma only)
    loops: ...K..., ...further tiles of rows..., ...tiles of 8 columns..., row // 8 % 2, column % 2

The proof is by substitution. With the loops' counters spelt in the instruction's own row, column and k, each operand's
address must be the one that the instruction reads, and must not depend on the other side's coordinate. An operand in
registers must have each element in the lane that the instruction takes it from.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from ingot.index import ALWAYS, Expr, Var, as_expr, product, unflatten
from ingot.ir.contractions import before_tf32, factors, promotion_period, split_scale, unrounded
from ingot.ir.instructions import WORD_BYTES, Place
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Apply, Read, Value
from ingot.lower.nest.storage import Point, Storage
from ingot.lower.nest.tree import Counters
from ingot.machines.instructions import matrix_instruction
from ingot.schedule import Stage
from ingot.schedule.transforms import Merge, Split, Transform, ancestry, unwind


@dataclass(frozen=True)
class Operand:
    storage: Storage
    access: Read

    @property
    def name(self) -> str:
        return self.storage.stage.name

    @property
    def buffer(self) -> Buffer:
        return self.storage.buffers[0]

    @property
    def in_registers(self) -> bool:
        stage = self.storage.stage
        return stage.memory is Memory.REGISTERS and stage.combiner is None and len(stage.bodies) == 1


class Tile:
    """The tensorized loops of one product."""

    def __init__(self, stage: Stage, counters: Counters, accumulator: Place, storage: dict[Stage, Storage]) -> None:
        """`accumulator` is the first register of the tile, whose plain loops are the last of the stage's."""
        assert stage.tensorized is not None
        self.stage = stage
        self.counters = counters
        self._accumulator = accumulator
        self._family, self._loops = stage.tensorized
        self.threads = {axis: loop for loop, axis in stage.bindings.items() if stage.is_parallel(loop)}
        operands = self._operands(storage)
        self.dtype = operands[0].access.dtype  # the other's has the same size
        instruction = matrix_instruction(self._family, *(operand.access.dtype for operand in operands))
        if instruction is None:
            self.refuse(f"no {self._family} multiplies {' by '.join(str(each.access.dtype) for each in operands)}")
        self.instruction = instruction
        self.step = instruction.k

        self._depth = [loop for loop in self._loops if loop in stage.reducing]
        plain = [loop for loop in self._loops if loop not in stage.reducing]
        self._require_lanes(plain)
        if _iterations(self._depth) % self.step:
            self.refuse(f"its reduction loops must come to a multiple of {self.step}")
        *tiles, self._row_half, self._column_of_pair = plain
        self.left, self.right = sorted(operands, key=lambda operand: not self._depends(operand, self._row_half))
        self._require_places()
        self._require_promotion()
        self._rows = [loop for loop in tiles if loop.extent.constant == 1 or self._depends(self.left, loop)]
        self._columns = [loop for loop in tiles if loop not in self._rows]
        is_column = [loop in self._columns for loop in tiles if loop.extent.constant != 1]
        if is_column != sorted(is_column):
            self.refuse("its loops over rows must lie outside those over columns")
        self._require_zero_tails(operands)
        self._require_room(operands)
        self.row_tiles, self.column_tiles = _iterations(self._rows), _iterations(self._columns)
        self.steps = _iterations(self._depth) // self.step

    def counters_at(self, row_tile: Expr, row: Expr, column: Expr, k: Expr) -> Counters:
        """The values of the loops where the scalar code would handle this element of a warp's 16 rows."""
        values = {self.threads["thread.y"]: row % 8, self._row_half: row // 8 % 2}
        values |= {self.threads["thread.x"]: column // 2 % 4, self._column_of_pair: column % 2}
        for loops, position in ((self._rows, row_tile), (self._columns, column // 8), (self._depth, k)):
            values |= zip(loops, unflatten(position, [loop.extent for loop in loops]), strict=True)
        return values

    def address(self, operand: Operand, counters: Counters) -> Expr:
        return operand.storage.address(operand.access.indices, self._point(counters))

    def linear_address(self, operand: Operand, counters: Counters) -> Expr:
        return operand.storage.linear_address(operand.access.indices, self._point(counters))

    def registers(self, row_tile: Expr | int, column_tile: Expr | int = 0) -> Place:
        """The first of a lane's four sums."""
        offset = (as_expr(row_tile) * self.column_tiles + column_tile) * 4
        return Place(self._accumulator.buffer, self._accumulator.index + offset)

    def refuse(self, reason: str) -> NoReturn:
        at = self.stage.loops.index(self._loops[0])
        advice = "Shape them as the lesson on matmuls does, or leave out tensorize"
        self.stage.refuse(f"give tensor cores its loops from {at} on", reason, advice)

    def _point(self, counters: Counters) -> Point:
        return Point.at(self.stage, self.counters | counters)

    def _operands(self, storage: dict[Stage, Storage]) -> list[Operand]:
        reads = [side for side in self._factors() if isinstance(side, Read) and side.mask is ALWAYS]
        if len(reads) != 2 or any(side.indices != tuple(axis * 1 for axis in side.func.axes) for side in reads):
            self.refuse("it must multiply two cached operands of 8 or 16 bits, or of TF32 where torch allows that")
        return [Operand(storage[self.stage.schedule.stage_of(access.func)], access) for access in reads]

    def _require_places(self) -> None:
        """ldmatrix serves an instruction that takes registers from a pipelined operand."""
        for operand, places in ((self.left, self.instruction.lhs_in), (self.right, self.instruction.rhs_in)):
            takes_registers = Memory.REGISTERS in places
            if not (operand.storage.stage.slots or (takes_registers and operand.in_registers)):
                self.refuse(f"`{operand.name}` must be pipelined" + ", or cached in registers" * takes_registers)

    def _require_promotion(self) -> None:
        """Tensor cores apply no block scale, and keep too few bits for some long sums."""
        stage = self.stage
        assert stage.combiner is not None
        if (most := promotion_period(stage.combiner)) is None:
            return
        terms = product(loop.extent for loop in stage.reducing if not stage.is_parallel(loop))
        if terms.hi > most or stage.initial or split_scale(stage.combiner, stage.bodies[0])[1] is not None:
            reason = f"they may add at most {most} of its terms, which must share their scales, and start from zero"
            stage.refuse("be summed on tensor cores", reason, "Take such a run out with rfactor, and tensorize that")

    def _factors(self) -> tuple[Value, ...]:
        """Once operands of TF32 are cached, the rounding that marks them is in their own stages."""
        stage = self.stage
        term = unrounded(self.stage.bodies[0])
        assert stage.combiner is not None
        if pair := factors(stage.combiner, stage.bodies):
            return pair
        if stage.combiner.name != "add" or not isinstance(term, Apply) or term.op != "mul":
            return ()
        sources = [stage.schedule.stage_of(side.func).bodies[0] for side in term.operands if isinstance(side, Read)]
        return term.operands if all(before_tf32(source) is not None for source in sources) else ()

    def _require_lanes(self, plain: list[Var]) -> None:
        lanes = [self.threads.get("thread.x"), self.threads.get("thread.y")]
        extents = [None if loop is None else loop.extent.constant for loop in (*lanes, *plain[-2:])]
        if extents != [4, 8, 2, 2] or not self.stage.reducing.isdisjoint(lanes):
            self.refuse("it needs 4 threads on thread.x and 8 on thread.y, and two last loops of 2")

    def _require_zero_tails(self, operands: list[Operand]) -> None:
        """The instruction has no guard, so both operands must hold zeros wherever K is out of range."""
        history = self.stage.history
        values = unwind(history, self.counters)
        plain = ancestry(history, self.stage.axes)
        whole = {*self.stage.roots, *(transform.results[0] for transform in history if isinstance(transform, Merge))}
        for transform in history:
            if (loop := transform.sources[0]) in plain or transform.guard(values) is ALWAYS:
                continue
            for operand in operands:
                is_covered = any(_covers(own, transform) for own in operand.storage.stage.history)
                if not (is_covered and operand.storage.is_padded and loop in whole):
                    self.refuse(f"loop {loop} is split raggedly, and `{operand.name}` holds no zeros past its end")

    def _require_room(self, operands: list[Operand]) -> None:
        """A ragged split of rows or columns must not lead the instruction past the end of an operand's tile."""
        point = self._point({})
        ragged = [transform for transform in self.stage.history if transform.guard(point.values) is not ALWAYS]
        for kept, indices in ((operand.storage, operand.access.indices) for operand in operands):
            reached = {loop: kept.coordinate(loop, indices, point) for loop in kept.stored}
            for loop in (loop for loop, at in reached.items() if at is not None and at.hi >= loop.extent.hi):
                if any(transform not in kept.stage.history for transform in ragged):
                    self.refuse(f"a ragged split runs past the end of loop {loop} of `{kept.stage.name}`")

    def _depends(self, operand: Operand, loop: Var) -> bool:
        probe = Var("probe", loop.extent)
        kept = operand.storage
        point = self._point({loop: probe * 1})
        found = (kept.coordinate(own, operand.access.indices, point) for own in kept.stage.loops)
        return any(at is not None and probe in at.leaves for at in found)


def own_words(
    tile: Tile, operand: Operand, row_tile: Expr, first_column: Expr, step: Var, thread: Var
) -> tuple[Place, ...]:
    """The words of its own registers that a lane gives the instruction. Storage refuses those of other lanes."""
    x, y = (tile.counters[tile.threads[axis]] for axis in ("thread.x", "thread.y"))
    packed = WORD_BYTES // tile.dtype.size
    is_left = operand is tile.left
    part = Var("part", as_expr(packed))
    other = Var("other", as_expr(8 if is_left else 16))
    words = []
    for k_half in range(2):
        k = step * tile.step + (x + 4 * k_half) * packed + part
        for row, column in [(y, other * 1), (y + 8, other * 1)] if is_left else [(other * 1, first_column + y)]:
            start = tile.address(operand, tile.counters_at(row_tile, row, column, k)) - part
            if start.divisor % packed or not start.leaves.isdisjoint({part, other, thread}):
                tile.refuse(f"`{operand.name}` is not in whole words of fixed registers, as tensor cores read it")
            words.append(Place(operand.buffer, start))
    return tuple(words)


def _covers(own: Transform, split: Transform) -> bool:
    """Whether an operand's own split of the same loop pads it at least as far."""
    if not (isinstance(own, Split) and isinstance(split, Split) and own.loop is split.loop):
        return own is split
    mine, theirs = ((each.outer_extent * each.inner_extent).constant for each in (own, split))
    return own is split or (mine is not None and theirs is not None and mine >= theirs)


def _iterations(loops: Iterable[Var]) -> int:
    return int(product(loop.extent for loop in loops))
