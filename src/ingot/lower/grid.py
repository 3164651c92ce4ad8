"""The blocks and threads of one launch. The three axes of each are digits of one flat index."""

from ingot.index import ALWAYS, ONE, Expr, Predicate, Var, at_most, product, unflatten
from ingot.ir.machine import Gpu, Machine
from ingot.schedule import BLOCK_AXES, THREAD_AXES, Stage


class Grid:
    def __init__(self, stages: list[Stage], machine: Machine) -> None:
        self.extents: dict[str, Expr] = {}
        first: dict[str, Stage] = {}
        for stage in stages:
            for at, loop in enumerate(stage.loops):
                if not stage.is_parallel(loop):
                    continue
                axis = stage.bindings[loop]
                owner = first.setdefault(axis, stage)
                if self.extents.setdefault(axis, loop.extent) is not loop.extent:
                    reason = f"it has {loop.extent} iterations, and `{owner.name}` gives that axis {self.extents[axis]}"
                    stage.refuse(f"bind loop {at} to {axis}", reason, "Split both loops by the same factor")
        self.coordinates: dict[str, Expr] = {}
        self.block = self._index("block", BLOCK_AXES)
        self.thread = self._index("thread", THREAD_AXES)
        if isinstance(machine, Gpu) and not 0 < self.thread.extent.hi <= machine.max_threads:
            axis = next(axis for axis in THREAD_AXES if axis in first)
            reason = f"a block would have {self.thread.extent} threads, and must have 1 to {machine.max_threads}"
            first[axis].refuse(f"bind a loop to {axis}", reason, "Split the loop and bind one half")

    def _index(self, name: str, axes: tuple[str, ...]) -> Var:
        used = [axis for axis in reversed(axes) if axis in self.extents]
        shape = [self.extents[axis] for axis in used]
        index = Var(name, product(shape))
        self.coordinates.update(zip(used, unflatten(index * 1, shape), strict=True))
        return index

    def stride(self, axis: str) -> int:
        """How far apart two threads are that differ by one along `axis`."""
        return int(product(self.extents.get(inner, ONE) for inner in THREAD_AXES[: THREAD_AXES.index(axis)]))

    def elect(self, stage: Stage, among: tuple[str, ...]) -> Predicate:
        """Picks one of the blocks or threads that hold the same element of `stage`."""
        distinct = {axis for loop, axis in stage.bindings.items() if loop not in stage.reducing}
        chosen = ALWAYS
        for axis in among:
            if axis in self.coordinates and axis not in distinct:
                chosen &= at_most(self.coordinates[axis], 0)
        return chosen
