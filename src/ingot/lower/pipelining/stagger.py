"""The step `stagger`: warp groups take turns at the tensor cores, so one multiplies while the others do the rest.

Left alone they run in step, and all wait for the tensor cores and then all for the other units. A turn lasts from a
step's later products to the first ones of the next step:

    group 0    P@V Q@K | softmax | P@V Q@K | softmax
    group 1    softmax | P@V Q@K | softmax | P@V Q@K
"""

from collections.abc import Callable
from dataclasses import dataclass

from ingot.index import ALWAYS, ONE, ZERO, Expr, Loaded, as_expr, less
from ingot.ir.dtypes import DType
from ingot.ir.instructions import WARP_GROUP, MbarrierArrive, MbarrierInit, MbarrierWait, Place
from ingot.ir.loops import Block, Declare, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import index_value, load
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.tree import Level, Nest, works_in
from ingot.lower.pipelining.buffers import Ring
from ingot.lower.pipelining.waits import only_wgmmas
from ingot.lower.visit import loaded_buffers, stored_buffers
from ingot.machines import WARP
from ingot.schedule import Stage

_TURNS_TAKEN = Buffer("turns_taken", DType.I32, ONE, Memory.REGISTERS, DType.I32.size)  # or its remainder by two


@dataclass(frozen=True)
class Stagger:
    stage: Stage  # that asked for it
    level: Level
    grid: Grid

    @property
    def _groups(self) -> int:
        return int(self.grid.thread.extent) // WARP_GROUP

    @property
    def _mbarriers(self) -> Buffer:
        return Buffer("my_turn", DType.U64, as_expr(self._groups), Memory.SHARED, 8)

    def initialise(self) -> MbarrierInit:
        return MbarrierInit(self._mbarriers, WARP_GROUP // WARP)

    def start(self) -> Block:
        return Declare(_TURNS_TAKEN), _count(ZERO)

    def _take(self) -> Block:
        """The first group's first wait is for parity 1, which a fresh mbarrier grants at once."""
        group = self.grid.thread // WARP_GROUP
        taken = Loaded(load(_TURNS_TAKEN, ZERO), as_expr(2))
        parity = (taken + (self._groups - group) // self._groups) % 2
        return MbarrierWait(Place(self._mbarriers, group), parity), _count(1 - taken)

    def _give(self) -> Block:
        following = (self.grid.thread // WARP_GROUP + 1) % self._groups
        return (MbarrierArrive(Place(self._mbarriers, following), less(self.grid.thread % WARP, 1)),)

    def loop(self, step: Block, repeated: Callable[[Block], Block]) -> Block:
        """The whole loop, given one iteration. A group has its turn wherever two iterations meet."""
        products = [at for at, statement in enumerate(step) if only_wgmmas(statement)]
        results = stored_buffers(tuple(step[at] for at in products))
        others = (at for at in range(min(products, default=len(step)), len(step)) if at not in products)
        used = next((at for at in others if results & loaded_buffers((step[at],))), len(step))
        if (later := next((at for at in products if at > used), None)) is None:
            reason = "it has no other work between two wgmmas"
            self.stage.refuse(f"stagger loop {self.level.loop}", reason, "Leave out the step")
        issued = max(at for at in products if at < used) + 1
        body = (*step[:issued], *self._give(), *step[issued:later], *self._take(), *step[later:])
        return (*self._take(), *repeated(body), *self._give())


def _count(taken: Expr) -> Store:
    return Store(_TURNS_TAKEN, ZERO, index_value(taken, DType.I32), ALWAYS)


def find_stagger(nest: Nest, grid: Grid, rings: list[Ring]) -> Stagger | None:
    asking = [stage for stage in nest.counters if stage.staggered is not None]
    if not asking:
        return None
    stage = asking[0]
    action = f"stagger loop {stage.staggered}"
    level = next((level for level in nest.path(stage) if level.loop is stage.staggered), None)
    own = [ring for ring in rings if level in ring.stages]
    if level is None or not own or any(other.staggered is not stage.staggered for other in asking):
        stage.refuse(action, "that takes the one loop along which the operands are pipelined", "Take stagger last")
    if int(grid.thread.extent) < 2 * WARP_GROUP or own[0].turns > 1 or any(each.deferred for each in nest.counters):
        stage.refuse(action, "that takes several warp groups that share each step", "Leave out the step")
    inner = (ring for ring in rings if ring not in own and any(work.stage in ring.held for work in works_in(level)))
    if any(ring.slots < 2 for ring in own) or any(inner):
        reason = "a warp group could wait in its turn for a slot that the next one has yet to release"
        stage.refuse(action, reason, "Pipeline the operands along that loop, over two slots or more")
    return Stagger(stage, level, grid)
