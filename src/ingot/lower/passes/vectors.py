"""Turns a GPU's vector loops into wide moves around an unrolled loop.

    for v in vector(8):                        a[0 :+ 8] = x[base :+ 8]
        y[base + v] = f(x[base + v])    ->     for v in unrolled(8): b[v] = f(a[v])
                                               y[base :+ 8] = b[0 :+ 8]

An access is widened if its lanes fall into aligned runs, in whatever order: `v // 2` is one run of half the length,
`7 - v` is one run backwards, and `v // 2 + v % 2 * n` is two runs. Lanes in plain order may differ in their mask too,
as they do at the ragged end of a row.
"""

import math
from dataclasses import dataclass, replace
from itertools import groupby, product

from ingot.index import ALWAYS, ZERO, Expr, Loaded, Predicate, Var, as_expr, dot, polynomial, separate, stride_of
from ingot.ir.loops import Block, Declare, For, Let, LoopKind, Move, Statement, Store
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Load, Value, load
from ingot.lower.passes.taps import Widening, lane_by_lane, merge_taps, taps_in
from ingot.lower.visit import map_statement, stored_buffers, values
from ingot.machines import Gpu

MOST_WASTED = 2  # a load may fetch this many times what the lanes use


@dataclass(frozen=True)
class _Digit:
    value: Expr  # a function of the lane
    values: int  # how many it takes
    stride: Expr


@dataclass(frozen=True)
class Runs:
    """The elements that the lanes of an access touch, as vectors of `width` that start at `starts`."""

    starts: tuple[Expr, ...]
    width: int
    position: Expr  # where a lane's element lies once the vectors are put end to end

    @property
    def size(self) -> int:
        return len(self.starts) * self.width

    def masks(self, mask: Predicate, lane: Var) -> list[tuple[Predicate, Var | None]]:
        """Each vector's mask, and what counts its elements there."""
        if lane not in mask.leaves:
            return [(mask, None)] * len(self.starts)
        element = Var("lane", as_expr(self.width))
        vectors = [mask.substitute({lane: element + first}) for first in range(0, self.size, self.width)]
        return [(vector, element if element in vector.leaves else None) for vector in vectors]


def _find_runs(buffer: Buffer, index: Expr, lane: Var, gaps: bool = False) -> Runs | None:
    """With `gaps`, a vector may hold elements that no lane asks for."""
    if (found := _digits(index, lane)) is None:
        return None
    base, digits = found
    length = 1
    position = ZERO
    if gaps and digits and (step := digits[0].stride.constant or 0) in range(2, MOST_WASTED + 1):
        if buffer.size.divisor % step:
            return None
        # The lanes take every `step`th element, from an offset that must be known.
        shift = base.constant_term % step
        length = step
        position = as_expr(shift)
        base = base - shift
    while digits and digits[0].stride.constant == length:  # these walk one run, and the others count the runs
        digit = digits.pop(0)
        length, position = length * digit.values, position + digit.value * length
    strides = [digit.stride for digit in digits]
    aligned = min(ALIGNED, buffer.alignment) // buffer.dtype.size
    width = math.gcd(length, aligned, *(stride.divisor for stride in strides))
    width = math.gcd(width, (base % width).divisor)  # the remainder shows that `a - a % 8` is aligned
    if width < 2:
        return None
    # The lanes must reach every combination of the digits, so that no vector lies outside what they touch.
    wanted = length // (MOST_WASTED if gaps else 1) * math.prod(digit.values for digit in digits)
    offset = separate(index, [lane])[1]
    if len({offset.substitute({lane: as_expr(n)}) for n in range(int(lane.extent))}) != wanted:
        return None
    size = length
    for digit in reversed(digits):
        size, position = size * digit.values, position + digit.value * size
    corners = product(*([as_expr(n) for n in range(digit.values)] for digit in digits))
    starts = [base + dot(corner, strides) + vector for corner in corners for vector in range(0, length, width)]
    return Runs(tuple(starts), width, position)


def _digits(index: Expr, lane: Var) -> tuple[Expr, list[_Digit]] | None:
    """An index as its least value and digits of the lane, by rising stride. One that runs backwards is reversed."""
    base, varying = separate(index, [lane])
    digits = []
    for monomial, coefficient in varying.terms:
        own = [atom for atom in monomial if lane in atom.leaves]
        if len(own) > 1 or own[0].leaves != {lane} or own[0].lo != 0:
            return None
        value: Expr = own[0]
        stride = polynomial([(tuple(atom for atom in monomial if atom is not value), coefficient)])
        if stride.hi < 0:
            base = base + stride * int(value.hi)
            value = int(value.hi) - value
            stride = -stride
        digits.append(_Digit(value, int(value.hi) + 1, stride))
    return base, sorted(digits, key=lambda digit: digit.stride.lo)


def widen_accesses(block: Block, gpu: Gpu, packed: frozenset[Buffer] = frozenset()) -> Block:
    return _widen(block, Widening(stored_buffers(block), packed, gpu.kernels.stencil.bytes_ahead))


def _widen(block: Block, widening: Widening) -> Block:
    body: list[Statement] = []
    for is_plain, run in groupby(block, lambda statement: isinstance(statement, Let | Store)):
        if is_plain:
            body += merge_taps(tuple(run), widening)
            continue
        for statement in run:
            if isinstance(statement, For) and statement.kind is LoopKind.VECTOR:
                body += _as_copy(statement) or _as_window(statement, widening)
            else:
                body.append(map_statement(statement, block=lambda inner: _widen(inner, widening)))
    return tuple(body)


def _as_window(loop: For, widening: Widening) -> Block:
    """Writes the lanes out, if that takes fewer loads than widening each access alone."""
    taps = [tap for tap in taps_in(loop.body, widening.written) if loop.var in tap.leaves]
    runs = [_runs_of(loop, tap.buffer, tap.index, tap.mask) for tap in taps]
    is_whole = all(each and (len(each.starts) == 1 or each.width == max(o.width for o in runs if o)) for each in runs)
    if (
        is_whole
        or not widening.packed.isdisjoint(stored_buffers(loop.body))
        or not (parts := lane_by_lane(loop, widening))
    ):
        return _staged(loop, widening)
    work, copies = parts
    merged = merge_taps(work, widening) + _widen(copies, widening)
    return min(_staged(loop, widening), merged, key=_loads_made)


def _loads_made(block: Block) -> int:
    """From global memory. The compiler makes equal moves once."""
    moves = {
        (s.source, s.start, s.count, s.mask) for s in block if isinstance(s, Move) and s.source.memory is Memory.GLOBAL
    }
    lanes = {s.var: int(s.var.extent) for s in block if isinstance(s, For)}
    loads = (value for value in values(block) if isinstance(value, Load) and value.buffer.memory is Memory.GLOBAL)
    return len(moves) + sum(math.prod(n for lane, n in lanes.items() if lane in each.leaves) for each in loads)


def _runs_of(loop: For, buffer: Buffer, index: Expr, mask: Predicate, gaps: bool = False) -> Runs | None:
    sources = [leaf.source for leaf in index.leaves | mask.leaves if isinstance(leaf, Loaded)]
    needed: list[Value] = walk(sources)  # type: ignore[arg-type]
    if any(loop.var in value.leaves for value in needed):
        return None
    if any(isinstance(value, Load) and value.buffer in stored_buffers(loop.body) for value in needed):
        return None
    runs = _find_runs(buffer, index, loop.var, gaps)
    if runs is None or loop.var not in mask.leaves:
        return runs
    is_linear = all(stride_of(margin, loop.var) is not None for margin in mask.margins)
    return runs if is_linear and runs.position is loop.var else None


def _as_copy(loop: For) -> Block:
    """Moves straight from source to destination, if the loop does nothing else."""
    match loop.body:
        case (Store(buffer=destination, index=to, value=Load() as source, mask=mask, scatter=None),):
            pass
        case _:
            return ()
    if source.buffer.memory is destination.memory:
        return ()
    # A masked move zeroes registers, as a masked load does, and leaves other memory alone, as a masked store does.
    masks_agree = (
        mask is ALWAYS if destination.memory is Memory.REGISTERS else set(source.mask.margins) <= set(mask.margins)
    )
    if not masks_agree:
        return ()
    mask &= source.mask
    here = _runs_of(loop, source.buffer, source.index, mask)
    there = _runs_of(loop, destination, to, mask)
    if here is None or there is None or (here.width, here.position) != (there.width, there.position):
        return ()
    vectors = zip(there.starts, here.starts, here.masks(mask, loop.var), strict=True)
    return tuple(Move(destination, to, source.buffer, start, here.width, *masked) for to, start, masked in vectors)


def _staged(loop: For, widening: Widening) -> Block:
    before: list[Statement] = []
    after: list[Statement] = []
    fetched: dict[Value, Value] = {}

    def registers(like: Buffer, runs: Runs) -> Buffer:
        buffer = widening.registers(like, runs.size)
        before.append(Declare(buffer))
        return buffer

    def fetch(_: Value, value: Value) -> Value:
        if isinstance(value, Load) and value.buffer.memory in (Memory.GLOBAL, Memory.SHARED) and value not in fetched:
            runs = _runs_of(loop, value.buffer, value.index, value.mask)
            if runs is None and value.buffer.memory is Memory.GLOBAL:
                runs = _runs_of(loop, value.buffer, value.index, value.mask, gaps=True)
            if runs is not None:
                buffer = registers(value.buffer, runs)
                for at, masked in enumerate(runs.masks(value.mask, loop.var)):
                    to = as_expr(at * runs.width)
                    before.append(Move(buffer, to, value.buffer, runs.starts[at], runs.width, *masked))
                fetched[value] = load(buffer, runs.position)
        return fetched.get(value, value)

    body: list[Statement] = []
    for store in loop.body:
        assert isinstance(store, Let | Store)
        (value,) = rewrite([store.value], fetch)
        if isinstance(store, Let):
            body.append(Let(store.temp, value))
            continue
        is_moved = store.buffer.memory is not Memory.REGISTERS or (
            store.buffer in widening.packed and store.mask is ALWAYS
        )
        is_moved &= store.scatter is None or store.buffer.memory is Memory.GLOBAL
        runs = _runs_of(loop, store.buffer, store.index, store.mask) if is_moved else None
        if runs is None:
            body.append(replace(store, value=value))
            continue
        buffer = registers(store.buffer, runs)
        body.append(Store(buffer, runs.position, value, ALWAYS))
        for at, masked in enumerate(runs.masks(store.mask, loop.var)):
            start = as_expr(at * runs.width)
            after.append(Move(store.buffer, runs.starts[at], buffer, start, runs.width, *masked, store.scatter))
    return (*before, For(loop.var, LoopKind.UNROLLED, tuple(body)), *after)
