"""The ring buffers that pipelined stages live in. Their *slots* are what CUTLASS calls pipeline stages.

A slot holds what one iteration of a *step loop* needs. Stages share a ring if they agree in depth and element size, and
their step loops are the same or follow each other. Where a step has products that wait for each other, the stages
must also be in use between the same two of those, so that none waits for another to arrive or to be done with.

A ring's steps are numbered right through the kernel, so the producer is already fetching the next tile while the
consumers finish this one. Each role keeps a running counter of them.

Where every tile takes all its steps, as in a GEMM, the counter has a closed form and needs no register:

    step = (trip * turns + turn) * steps_per_tile + steps_before_this_loop + counter

There are several *turns* if the stages bind a loop to thread.w. Each warp group then has tiles of its own (ping-pong).
"""

from dataclasses import dataclass, replace

from ingot.index import ALWAYS, ONE, ZERO, Expr, Loaded, Var, as_expr, ceildiv, total
from ingot.ir.dtypes import DType
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP, Place
from ingot.ir.loops import Block, Declare, LoopKind, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import index_value, load
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import Storage
from ingot.lower.nest.tree import ONCE, Level, Nest, Path
from ingot.schedule import THREAD_AXES, Stage

SLOT_ALIGNMENT = 8 * SWIZZLE_BYTES


@dataclass(frozen=True, eq=False)
class Ring:
    suffix: str  # of the names of its buffers
    slots: int
    stages: dict[Level, list[Stage]]  # of each step loop, in the order that the loops run. The root is a single step
    around: Level  # what holds the step loops
    turns: int
    has_closed_form: bool
    is_needed_late: bool  # only after a product of the same step

    def mbarriers(self, name: str) -> Buffer:
        count = self.turns if name == "turn" else self.slots
        return Buffer(f"{name}{self.suffix}", DType.U64, as_expr(count), Memory.SHARED, 8)

    def mbarrier(self, name: str, step: Expr) -> Place:
        return Place(self.mbarriers(name), step % self.slots)

    @property
    def held(self) -> list[Stage]:
        return [stage for stages in self.stages.values() for stage in stages]

    @property
    def trip(self) -> Expr:
        return ZERO if self.around.loop is ONCE else self.around.counter * 1

    def step(self, level: Level, trip: Expr, turn: Expr, counter: Expr) -> Expr:
        """The number of a step, or at least its remainder by two laps, which gives the slot and the phase."""
        if not self.has_closed_form:
            return self._running
        lengths = {each: each.loop.extent for each in self.stages}
        before = list(lengths)[: list(lengths).index(level)]
        return (trip * self.turns + turn) * total(lengths.values()) + total(lengths[each] for each in before) + counter

    def start(self) -> Block:
        return () if self.has_closed_form else (Declare(self._counter), self._count(ZERO))

    def advance(self) -> Block:
        return () if self.has_closed_form else (self._count((self._running + 1) % (2 * self.slots)),)

    @property
    def _counter(self) -> Buffer:
        return Buffer(f"steps{self.suffix}", DType.I32, ONE, Memory.REGISTERS, DType.I32.size)

    @property
    def _running(self) -> Expr:
        return Loaded(load(self._counter, ZERO), as_expr(2 * self.slots))

    def _count(self, step: Expr) -> Store:
        return Store(self._counter, ZERO, index_value(step, DType.I32), ALWAYS)


def make_rings(stages: list[Stage], nest: Nest, grid: Grid, storage: dict[Stage, Storage]) -> list[Ring]:
    """Finds the rings of a launch, and moves the pipelined stages' storage into them."""
    paths = {stage: _path(stage, nest, storage) for stage in stages if stage.slots}
    turns = {stage: _turn_loop(stage, grid) for stage in paths}
    phases = {stage: _phases_in_use(stage, path[-1], stages, nest) for stage, path in paths.items()}
    sharing: dict[object, list[Stage]] = {}
    for stage, path in sorted(paths.items(), key=lambda pair: phases[pair[0]][0]):  # as the producer is to fill them
        _check_filled_at_once(stage, nest, paths)
        key = stage.slots, stage.bodies[0].dtype.size, path[:-1], turns[stage], phases[stage]
        sharing.setdefault(key, []).append(stage)
    rings: list[Ring] = []
    for members in sharing.values():
        first = members[0]
        path = paths[first]
        around = path[max(0, len(path) - 2)]
        levels = [level for level in (around, *around.items) if any(paths[stage][-1] is level for stage in members)]
        held = {level: [stage for stage in members if paths[stage][-1] is level] for level in levels}
        is_regular = len(sharing) == 1 and all(_is_regular(stage, paths[stage]) for stage in members)
        turn = turns[first]
        if turn is not None and not (is_regular and len(path) > 1):
            reason = "in ping-pong, pipelined stages must agree in depth and element size, and take every step"
            first.refuse("be pipelined", reason, "Pipeline them alike, and skip nothing")
        suffix = str(len(rings) or "")
        turn_count = 1 if turn is None else int(turn.extent)
        has_closed_form = is_regular or len(path) == 1
        rings.append(Ring(suffix, first.slots, held, around, turn_count, has_closed_form, phases[first][0]))  # type: ignore[arg-type]
        for at, dtype in enumerate(dict.fromkeys(stage.bodies[0].dtype for stage in members)):
            _move_into(rings[-1], f"ring{suffix}_{dtype}" if at else f"ring{suffix}", dtype, turn, storage)
    return rings


def _phases_in_use(stage: Stage, step: Level, stages: list[Stage], nest: Nest) -> tuple[bool, bool]:
    """Whether all of its readers, and whether any, come after a product that is finished within the same step."""
    schedule = stage.schedule

    def is_late(reader: Stage) -> bool:
        products = (each for each in schedule.ancestors(reader) if each.tensorized and each.combiner and each in stages)
        return any(step in nest.paths[nest.result_of(product)] for product in products)

    late = [is_late(reader) for reader in stages if stage in schedule.producers(reader)]
    return all(late), any(late)


def _is_regular(stage: Stage, path: Path) -> bool:
    """Whether there is at most a loop over tiles around the step loop, and no iteration of either is skipped."""
    return len(path) <= 3 and all(level.loop in stage.loops and level.skip is None for level in path[1:])


def _move_into(ring: Ring, name: str, dtype: DType, turn: Var | None, storage: dict[Stage, Storage]) -> None:
    """Each type has a buffer. A step loop's stages lie side by side in a slot, as large as the fullest step needs."""
    stages = [stage for stage in ring.held if stage.bodies[0].dtype is dtype]
    unit = (SLOT_ALIGNMENT if any(stage.swizzled for stage in stages) else SWIZZLE_BYTES) // dtype.size
    room = {stage: int(ceildiv(storage[stage].buffers[0].size, unit)) * unit for stage in stages}
    slot = max(sum(room.get(stage, 0) for stage in held) for held in ring.stages.values())
    buffer = Buffer(name, dtype, as_expr(slot * ring.slots), Memory.SHARED, unit * dtype.size)
    trip = ring.around.loop * 1
    for level, held in ring.stages.items():
        offset = ring.step(level, trip, ZERO if turn is None else turn * 1, level.loop * 1) % ring.slots * slot
        for stage in filter(room.__contains__, held):
            storage[stage] = replace(storage[stage], buffers=(buffer,), offset=offset)
            offset += room[stage]


def _path(stage: Stage, nest: Nest, storage: dict[Stage, Storage]) -> Path:
    """From the root to the stage's step loop."""
    if stage not in storage or stage.reads or stage.outputs or stage.combiner or len(stage.bodies) > 1:
        stage.refuse("be pipelined", "only a cached value that is computed from inputs alone can be", "Cache the loads")
    path = nest.path(stage)
    path = path[: path.index(storage[stage].level) + 1] if storage[stage].level in path else ()
    if not path or any(level.kind is not LoopKind.SERIAL for level in path):
        reason = "the loops that it shares with all its readers must be plain ones"
        parent = stage.attach_point
        place = f"at loop {len(parent.loops) - 1} of `{parent.stage.name}`" if parent else "outside all loops"
        stage.refuse(f"be pipelined {place}", reason, "Compute it at the outer reduction loop of its reader")
    return path


def _check_filled_at_once(stage: Stage, nest: Nest, paths: dict[Stage, Path]) -> None:
    own = nest.path(stage)[len(paths[stage]) :]
    for other in (other for other, path in paths.items() if own and own[0] in path):
        reason = f"its slot would be filled bit by bit, between the steps of `{other.name}`"
        stage.refuse(f"be pipelined inside loop {own[0].loop}", reason, "Compute it at an outer loop")


def _turn_loop(stage: Stage, grid: Grid) -> Var | None:
    bound = {axis: loop for loop, axis in stage.bindings.items() if axis in THREAD_AXES}
    if set(bound) - {"thread.w"} or (bound and grid.stride("thread.w") != WARP_GROUP):
        reason = "the producer's threads compute it, so of the consumers' axes it can only take turns by warp group"
        axis = min(set(bound) - {"thread.w"}, default="thread.w")
        stage.refuse(f"be pipelined with loop {bound[axis]} on {axis}", reason, 'Bind its threads to "producer"')
    if int(grid.thread.extent) % WARP_GROUP:
        reason = f"its readers have {grid.thread.extent} threads, and not whole warp groups"
        stage.refuse("be pipelined", reason, f"Give them a multiple of {WARP_GROUP}")
    loop = bound.get("thread.w")
    return None if loop is None or loop.extent is ONE else loop
