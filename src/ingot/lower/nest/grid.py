"""The blocks and threads of one launch. The axes of each are digits of one flat index.

With 4 iterations on thread.x and 8 on thread.y, a block has 32 threads, and `x = thread % 4` and `y = thread // 4`.
"""

import math
from typing import NoReturn

from ingot.index import ALWAYS, ONE, Expr, Predicate, Var, as_expr, at_most, flatten, product, unflatten
from ingot.ir.instructions import WARP_GROUP
from ingot.machines import WARP, Gpu, Machine
from ingot.schedule import BLOCK_AXES, PRODUCER, THREAD_AXES, Stage


class Grid:
    def __init__(self, stages: list[Stage], machine: Machine) -> None:
        self.extents: dict[str, Expr] = {}
        self._first: dict[str, Stage] = {}  # to bind each axis
        for stage in stages:
            self._bind(stage)
        self.resident = max(stage.resident for stage in stages)
        self.coordinates: dict[str, Expr] = {}
        self.block = self._index("block", BLOCK_AXES)
        self.thread = self._index("thread", THREAD_AXES)
        self.producer = self.coordinates[PRODUCER] = Var(PRODUCER, as_expr(WARP_GROUP))
        self.turn = Var("turn", self.extents.get("thread.w", ONE))  # the warp group that the producer is working for
        self.cluster = int(self.extents.get("cluster", ONE))
        self._check_cluster(machine.largest_cluster if isinstance(machine, Gpu) else 1)
        self._check_producer(stages)
        self._check_size(machine, has_producer=any(stage.slots for stage in stages))

    def stride(self, axis: str) -> int:
        """How far apart two threads are that differ by one along `axis`."""
        return int(product(self.extents.get(inner, ONE) for inner in THREAD_AXES[: THREAD_AXES.index(axis)]))

    def lanes(self, axis: str) -> int:
        """How many neighbours along `axis` always lie in one warp, and so can exchange by shuffles."""
        stride = self.stride(axis)
        has_whole_warps = int(self.thread.extent) % WARP == 0 and WARP % stride == 0
        return math.gcd(int(self.extents[axis]), WARP // stride) if has_whole_warps else 1

    def flat(self, axes: list[str]) -> tuple[Expr, Expr]:
        """One coordinate along all these axes, and its extent."""
        extents = [self.extents[axis] for axis in axes]
        return flatten([self.coordinates[axis] for axis in axes], extents), product(extents)

    def elect(self, stage: Stage, among: tuple[str, ...] = BLOCK_AXES + THREAD_AXES) -> Predicate:
        """Picks one of the blocks or threads that hold the same element of `stage`."""
        distinct = {axis for loop, axis in stage.bindings.items() if loop not in stage.reducing}
        chosen = ALWAYS
        for axis in among:
            if axis in self.coordinates and axis not in distinct:
                chosen &= at_most(self.coordinates[axis], 0)
        return chosen

    def _bind(self, stage: Stage) -> None:
        for loop in filter(stage.is_parallel, stage.loops):
            axis = stage.bindings[loop]
            first = self._first.setdefault(axis, stage)
            if self.extents.setdefault(axis, loop.extent) is not loop.extent:
                reason = f"it has {loop.extent} iterations, and `{first.name}` gives that axis {self.extents[axis]}"
                _refuse(stage, axis, reason, "Split both loops by the same factor")

    def _index(self, name: str, axes: tuple[str, ...]) -> Var:
        used = [axis for axis in reversed(axes) if axis in self.extents]
        shape = [self.extents[axis] for axis in used]
        index = Var(name, product(shape))
        self.coordinates.update(zip(used, unflatten(index * 1, shape), strict=True))
        return index

    def _check_cluster(self, largest: int) -> None:
        if not 0 < self.cluster <= largest:
            reason = f"it has {self.cluster} iterations, and a cluster 1 to {largest} blocks"
            _refuse(self._first["cluster"], "cluster", reason, "Split the loop and bind one half")
        if self.cluster > 1 and int(self.thread.extent) % WARP:
            reason = f"its blocks meet warp by warp, and would have {self.thread.extent} threads"
            _refuse(self._first["cluster"], "cluster", reason, f"Bind a multiple of {WARP} iterations to threads")

    def _check_producer(self, stages: list[Stage]) -> None:
        for stage in (stage for stage in stages if PRODUCER in stage.bindings.values()):
            if not stage.slots or stage.tensorized or self.extents[PRODUCER] is not self.producer.extent:
                reason = f"that takes a loop of {WARP_GROUP} in a pipelined stage that is not copied in bulk"
                _refuse(stage, PRODUCER, reason, "Use thread.x, or split the loop and pipeline the stage")

    def _check_size(self, machine: Machine, has_producer: bool) -> None:
        if not isinstance(machine, Gpu):
            return
        most = machine.max_threads - WARP_GROUP * has_producer
        if not 0 < self.thread.extent.hi <= most:
            axis = next(axis for axis in THREAD_AXES if axis in self.extents)
            reason = f"a block would have {self.thread.extent} threads, and must have 1 to {most}"
            reason += f" beside the producer's {WARP_GROUP}" * has_producer
            _refuse(self._first[axis], axis, reason, "Split the loop and bind one half")


def _refuse(stage: Stage, axis: str, reason: str, advice: str) -> NoReturn:
    position = [stage.bindings.get(loop) for loop in stage.loops].index(axis)
    stage.refuse(f"bind loop {position} to {axis}", reason, advice)
