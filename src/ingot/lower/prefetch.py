"""Asks the L2 cache, at the start of an iteration, for what a stage will load during it."""

from collections.abc import Callable

from ingot.index import Expr, Var, ceildiv, stride_of
from ingot.ir.instructions import Place, Prefetch
from ingot.ir.loops import Block, LoopKind
from ingot.ir.values import Load
from ingot.lower import build
from ingot.lower.nest import Level, Nest, Path, Phase, Work
from ingot.schedule import Stage

LINE_BYTES = 128


def prefetching_level(stage: Stage, outer: tuple[Var, ...], nest: Nest) -> Level:
    """The innermost of these loops that is written out as a loop, or else the root."""
    unwritten = stage.tensorized[1] if stage.tensorized else ()
    path = nest.paths[Work(stage, Phase.COMPUTE)]
    own = [level for level in path if level.loop in outer and level.loop not in unwritten]
    return next((level for level in reversed(own) if level.kind is not LoopKind.VECTOR), nest.root)


def prefetch_lines(source: Load, inner: Path, counter: Callable[[Expr], Var]) -> Block:
    """`source` is in terms of the counters. Each of the `inner` loops strides so as to meet a line about once."""
    strided: dict[Var, Expr] = {}
    loops = []
    for level in inner:
        assert level.counter is not None
        stride = stride_of(source.index, level.counter)
        step = LINE_BYTES if stride is None or stride.constant is None else abs(stride.constant) * source.dtype.size
        every = max(1, LINE_BYTES // max(1, step))
        fresh = counter(ceildiv(level.counter.extent, every))
        strided[level.counter] = fresh * every
        loops.append((fresh, LoopKind.SERIAL if level.kind is LoopKind.SERIAL else LoopKind.UNROLLED))
    place = Place(source.buffer, source.index.substitute(strided))
    block: Block = (Prefetch(place, source.mask.substitute(strided)),)
    for fresh, kind in reversed(loops):
        block = build.loop(fresh, kind, block)
    return block
