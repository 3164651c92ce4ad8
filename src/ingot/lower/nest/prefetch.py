"""The hints `prefetch` and `read_ahead`, as requests to the cache. They change no value.

A GPU asks for what a stage will load, a few lines in each iteration of an earlier loop. All at once would not do: the
blocks run in step, and their burst would hold up the loads that the loop waits for.
"""

import math
from collections.abc import Iterator

from ingot.index import ALWAYS, Var, as_expr, at_most, ceildiv, less, stride_of, unflatten
from ingot.ir.instructions import Place, Prefetch
from ingot.ir.loops import Block, LoopKind, Statement
from ingot.ir.values import Load
from ingot.lower.nest.accesses import Accesses
from ingot.lower.nest.tree import Level, Nest, Phase, Work, works_in
from ingot.machines import CACHE_LINE, GPU_LINE
from ingot.schedule.transforms import unwind

MOST_AT_ONCE = 16  # requests in one iteration, each of which is written out


def prefetch_during(level: Level, nest: Nest, accesses: Accesses) -> Iterator[Statement]:
    """A hint that names a loop which is not written out, or which holds the loads themselves, has no effect."""
    for stage in (stage for stage in nest.counters if stage.prefetched and not stage.slots):
        path = nest.path(stage)
        for buffer, (other, loop) in stage.prefetched.items():
            theirs = nest.paths.get(Work(other, Phase.COMPUTE), ())
            if level.loop is not loop or level not in theirs or level in path or level.kind is not LoopKind.SERIAL:
                continue
            inner = [each.counter for each in path if each not in theirs]
            point = accesses.locate(stage, nest.counters[stage])
            for source in accesses.evaluate(tuple(stage.plain_loads(buffer)), point):
                if isinstance(source, Load):
                    yield from _ask_for_lines(source, inner, level.counter)


def read_ahead_of(level: Level, nest: Nest) -> Iterator[Statement]:
    """A CPU's requests before one vector. A stage with no vector loop asks for nothing."""
    works = works_in(level) if level.kind is LoopKind.VECTOR else []
    for stage in (work.stage for work in works if work.phase is Phase.COMPUTE and work.stage.ahead):
        values = unwind(stage.history, nest.counters[stage])
        for buffer, (distance, pages) in stage.ahead.items():
            for source in stage.plain_loads(buffer)[:1]:
                place = Place(source.buffer, source.index.substitute(values) + distance)
                yield from _ask_for_vector(place, level.counter, pages)


def _ask_for_lines(source: Load, inner: list[Var], step: Var) -> Block:
    """`source` is in terms of counters. Those that are `inner` stride so as to meet each line about once."""
    strides = [max(1, GPU_LINE // _bytes_per_iteration(source, counter)) for counter in inner]
    extents = [ceildiv(counter.extent, stride) for counter, stride in zip(inner, strides, strict=True)]
    if any(extent.constant is None for extent in extents):
        return ()
    lines = math.prod(map(int, extents))
    steps = max(1, step.extent.constant or lines)
    pause = max(1, steps // lines)
    at_once = min(MOST_AT_ONCE, math.ceil(lines / steps))
    requests = []
    for line in (step // pause * at_once + n for n in range(at_once)):
        digits = zip(inner, unflatten(line, extents), strides, strict=True)
        at = {counter: digit * stride for counter, digit, stride in digits}
        due = less(line, lines) & at_most(step % pause, 0)
        requests.append(Prefetch(Place(source.buffer, source.index.substitute(at)), source.mask.substitute(at) & due))
    return tuple(requests)


def _ask_for_vector(place: Place, lane: Var, pages: int) -> Block:
    lanes = range(0, int(lane.extent), CACHE_LINE // place.buffer.dtype.size)
    starts = dict.fromkeys(place.index.substitute({lane: as_expr(at)}) for at in lanes)
    return tuple(Prefetch(Place(place.buffer, start), ALWAYS, pages) for start in starts)


def _bytes_per_iteration(source: Load, counter: Var) -> int:
    stride = stride_of(source.index, counter)
    return GPU_LINE if stride is None or stride.constant is None else max(1, abs(int(stride)) * source.dtype.size)
