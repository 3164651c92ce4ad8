"""Draws schedules: some as a person would write them, some edited from the automatic one, and some at random."""

import math
import re
from contextlib import suppress

from ingot import ScheduleError

BLOCKS = ["block.x", "block.y", "block.z"]
THREADS = ["thread.x", "thread.y", "thread.z", "thread.w"]


class Drawer:
    def __init__(self, rng, s, is_gpu):
        self.rng, self.s, self.is_gpu = rng, s, is_gpu
        self.axes = BLOCKS + [*THREADS, "cluster"] * is_gpu

    def attempt(self, move, *args):
        """A refused step must leave no trace."""
        before = repr(self.s), len(str(self.s))
        try:
            return move(*args)
        except ScheduleError:
            assert len(str(self.s)) > before[1] or repr(self.s) == before[0], "a refused step changed the stages"

    def position(self, stage):
        return self.rng.randrange(-len(stage.loops), len(stage.loops)) if stage.loops else 0

    def reshape(self, stage):
        rng, at = self.rng, self.position(stage)
        kind = rng.choice(
            ["split"] * 4 + ["merge", "merge", "reorder", "reorder", "bound", "drop", "reverse", "align", "align"]
        )
        most = int(stage.loops[at].extent.hi) if stage.loops else 1
        if kind == "split":
            factors = [n for n in (1, 2, 2, 3, 4, 4, 4, 5, 8, 8, 16, 32, 32, 64) if n <= 2 * most + 2]
            stage.split(at, rng.choice(factors), rng.random() < 0.8)
        elif kind in ("merge", "drop", "reverse"):
            getattr(stage, kind)(at)
        elif kind == "align":
            self.align(stage)
        elif kind == "bound":
            stage.bound(at, most + rng.choice([0, 0, 1, 3]))
        else:
            stage.reorder(rng.sample(range(len(stage.loops)), len(stage.loops)))

    def align(self, stage):
        buffer = self.rng.choice(re.findall(r"^(?:in|out)\d+", self.s.definition, re.M) or ["in0"])
        stage.align(self.rng.choice([-1, -1, self.position(stage)]), buffer, self.rng.choice([2, 3, 4, 4, 8]))

    def hint(self, stage):
        if not self.is_gpu:
            stage.stream() if stage.outputs else stage.read_ahead(self.rng.choice(["in0", "in1"]), 1000, 8)
        elif self.rng.random() < 0.3:
            stage.occupy(self.rng.choice([1, 2, 4]))
        else:
            during = self.rng.choice(self.s.stages)
            stage.prefetch(self.rng.choice(["in0", "in1"]), during, self.position(during))

    def bind(self, stage):
        at, kind = self.position(stage), self.rng.choice(["parallelize"] * 4 + ["unroll", "vectorize", "jam"])
        if kind == "parallelize":
            stage.parallelize(at, self.rng.choice(self.axes))
        else:
            stage.vectorize(-1) if kind == "vectorize" else getattr(stage, kind)(at)

    def bind_all(self, stage):
        rng = self.rng
        if rng.random() < 0.5:
            self.attempt(stage.vectorize, -1)
        for at in rng.sample(range(len(stage.loops)), len(stage.loops)):
            kind = rng.choice(["block", "block", "thread", "thread", "thread", "unroll", "serial"])
            kind = "cluster" if rng.random() < 0.04 else kind
            free = [axis for axis in self.axes if axis.startswith(kind) and axis not in stage.bindings.values()]
            if free:
                self.attempt(stage.parallelize, at, free[0] if rng.random() < 0.7 else rng.choice(free))
            elif kind == "unroll":
                self.attempt(stage.unroll, at)

    def rfactor(self, stage):
        positions = [at for at, loop in enumerate(stage.loops) if loop in stage.reducing]
        return stage.rfactor([at for at in positions if self.rng.random() < 0.6])

    def cache(self, stage):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.25:
            return stage.cache_write()
        if kind < 0.3 and stage.reducing:
            return stage.absorb(rng.choice(re.findall(r"^v\d+(?= = add)", self.s.definition, re.M) or ["v0"]))
        if kind < 0.5:
            return stage.cache(rng.choice(re.findall(r"^v\d+", self.s.definition, re.M) or ["v0"]), rng.random() < 0.5)
        sources = [*re.findall(r"^in\d+", self.s.definition, re.M), *stage.schedule.producers(stage)] or ["in0"]
        return stage.cache_read(rng.choice(sources), rng.choice([0, 0, 0, 1]))

    def nest(self, stage):
        later = [other for other in self.s.stages if stage in stage.schedule.ancestors(other)]
        if later and self.rng.random() < 0.8:
            parent = later[0] if self.rng.random() < 0.7 else self.rng.choice(later)
            stage.compute_at(parent, self.position(parent))
        else:
            parent = self.rng.choice(self.s.stages)
            stage.compute_with(parent, self.position(parent))

    def store(self, stage):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.55:
            stage.store_in(rng.choice(["shared", "shared", "global", "registers"]))
        elif kind < 0.7:
            stage.order_storage(rng.sample(range(len(stage.loops)), len(stage.loops)))
        elif kind < 0.85:
            stage.order_storage(rng.choice(self.s.stages))
        else:
            unit, ways = rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 4, 8])
            stage.swizzle(unit, ways, unit * ways * rng.choice([1, 2, 3]))

    def spread(self, stage):
        self.s.transform_like(stage, None if self.rng.random() < 0.5 else self.s.stages)

    def sometimes(self, most, *moves):
        for _ in range(self.rng.randint(0, most)):
            self.attempt(self.rng.choice(moves), self.rng.choice(self.s.stages))

    # Whole schedules

    def from_a_reference(self):
        rng, s = self.rng, self.s
        self.sometimes(2, self.cache)
        reference = max(s.stages, key=lambda stage: len(stage.loops) + len(stage.reducing) / 4 + rng.random())
        if rng.random() < 0.25:
            self.attempt(self.align, reference)
        for _ in range(rng.randint(1, 4)):
            self.attempt(self.reshape, reference)
        if reference.reducing and rng.random() < 0.5:
            reference = self.attempt(self.rfactor, reference) or reference
        self.bind_all(reference)
        s.transform_like(reference, s.stages)
        self.sometimes(2, self.store, self.store, self.reshape, self.bind, self.cache)
        self.sometimes(2, self.nest)
        if rng.random() < 0.7:
            self.attempt(s.inline_most)

    def stage_by_stage(self):
        self.sometimes(1, self.cache)
        for stage in reversed(self.s.stages):
            if self.rng.random() < 0.5 or stage is self.s.stages[-1]:
                for _ in range(self.rng.randint(0, 3)):
                    self.attempt(self.reshape, stage)
                self.bind_all(stage)
            else:
                self.attempt(self.nest, stage)
        self.sometimes(2, self.store)

    def through_tiles(self):
        """Each stage walks the same blocks in its own way: in vectors, in whole warps, and through shared memory."""
        rng, s = self.rng, self.s
        self.sometimes(2, self.cache)
        shape = rng.choice([(32,), (64,), (128,), (8, 4), (16, 4), (32, 2), (4, 16), (32, 3), (96,), (2, 2, 8)])
        threads = dict(zip(THREADS, shape, strict=False)) if self.is_gpu else {}
        rows = rng.choice([None, None, 1, 2, 4])

        def tile(stage):
            first = 0
            if rows and len(stage.loops) > 1 and stage.loops[0] not in stage.reducing:
                stage.split(0, rows)
                stage.parallelize(0, "block.x")
                first = 1
            if rng.random() < 0.3:
                stage.reorder(rng.sample(range(first, len(stage.loops)), len(stage.loops) - first))
            self.attempt(stage.merge, first, -1)
            stage.split(-1, rng.choice([1, 2, 4, 4, 8, 16]))
            self.attempt(stage.vectorize, -1)
            at = len(stage.loops) - 2
            for axis, extent in threads.items():
                if rng.random() < 0.2 and at > first:
                    at -= 1
                stage.split(at, extent)
                stage.parallelize(at + 1, axis)
            if rng.random() < 0.7:
                stage.jam(at) if len(s.stages) == 1 else stage.unroll(at)

        for stage in list(s.stages) if rng.random() < 0.15 else ():
            self.attempt(stage.inline)

        for stage in reversed(s.stages):
            self.attempt(tile if rng.random() < 0.6 or stage is s.stages[-1] else self.nest, stage)
        self.sometimes(3, self.store)
        if rng.random() < 0.4:
            self.attempt(s.inline_most)

    def at_random(self):
        moves = [self.reshape] * 3 + [self.bind, self.bind, self.nest, self.store, self.cache, self.rfactor]
        self.sometimes(14, *moves, self.hint, self.spread, lambda _: self.s.inline_most())

    def edited(self, text):
        """Takes the steps of `text`, less some, with other factors, and with more in between."""
        taken = ""
        for line in text.splitlines():
            luck = self.rng.random()
            if luck < 0.2:
                line = re.sub(r"(?<=, )\d+\)$", f"{self.rng.choice([1, 2, 3, 4, 8, 32])})", line)
            with suppress(ScheduleError):
                self.s.restart(taken + "\n" + line * (luck < 0.93))
            if self.rng.random() < 0.12:
                self.sometimes(2, self.reshape, self.cache, self.store, self.nest)
            taken = str(self.s)


def follow_advice(s, refusal):
    """Takes the step that a refusal suggests, if it spells one out."""
    if advice := re.search(r'(\w+)\.store_in\("(\w+)"\)', str(refusal)):
        s[advice[1]].store_in(advice[2])
    return bool(advice)


def loops_around(stage):
    """Its own loops and those of its hosts that it runs in, each with its binding or "serial"."""
    own = {loop: stage.bindings.get(loop, "serial") for loop in stage.loops}
    if stage.attach_point is None:
        return own
    parent, shared = stage.attach_point
    return {loop: how for loop, how in loops_around(parent).items() if loop in shared or loop not in parent.loops} | own


def is_quick(s):
    """Whether a thread has few enough iterations to simulate in a moment, and few enough unrolled to compile."""

    def trips(kinds):
        nests = map(loops_around, s.stages)
        return sum(math.prod(loop.extent.hi for loop, how in nest.items() if how in kinds) for nest in nests)

    return trips(("serial", "unroll", "vector")) <= 300 and trips(("unroll", "vector")) <= 128
