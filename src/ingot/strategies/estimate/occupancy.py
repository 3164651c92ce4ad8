"""How many blocks of a launch fit an SM, from what its stages keep in registers and in shared memory."""

from dataclasses import dataclass
from itertools import takewhile

from ingot.index import Var
from ingot.ir.memory import Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Load
from ingot.machines import REGISTER_BYTES, RESERVED_BYTES, WARP, Gpu
from ingot.schedule import BLOCK_AXES, Stage
from ingot.schedule.transforms import ancestry
from ingot.strategies.problem import cost_of, likely_count

MOST_REGISTERS = 255  # of a thread

Path = tuple[tuple[Stage, Var], ...]  # loops, each with the outermost stage that has it


@dataclass(frozen=True)
class Resources:
    held_bytes: int  # in a thread's registers, from one stage to another
    loaded_bytes: int  # that a thread has in flight, in its widest stage
    operations: int  # at one point
    shared_bytes: int
    resident: int  # the blocks that the schedule asks for, or 0


def resources_of(stages: list[Stage]) -> Resources:
    readers: dict[Stage, list[Stage]] = {}
    for stage in stages:
        for producer in stage.schedule.producers(stage):
            readers.setdefault(producer, []).append(stage)
    shared = 0
    live = [0] * len(stages)  # the bytes in registers while each stage runs
    for at, stage in enumerate(stages):
        size = sum(body.dtype.size for body in stage.bodies)
        kept = size * likely_count(_stored_loops(stage, readers.get(stage, [])))
        shared += kept * (stage.memory is Memory.SHARED)
        last = max((stages.index(reader) for reader in readers.get(stage, [])), default=at)
        for during in range(at, last) if stage.memory is Memory.REGISTERS else ():
            live[during] += kept
        cells = size * likely_count(_cell_loops(stage)) * bool(stage.combiner or stage.running)
        for during in range(len(stages)) if stage.memory is Memory.GLOBAL else [at]:  # those outlast a block's loop
            live[during] += cells
    operations = cost_of(walk(body for stage in stages for body in stage.bodies))
    resident = max(stage.resident for stage in stages)
    return Resources(max(live), max(map(_loaded_bytes, stages)), operations, shared, resident)


def occupancy(resources: Resources, threads: int, gpu: Gpu) -> tuple[int, float]:
    """The blocks on one SM at a time, and the registers that each thread spills."""
    costs = gpu.kernels.estimate
    needed = costs.spare_registers + resources.held_bytes / REGISTER_BYTES
    wanted = needed + costs.loaded_registers * resources.loaded_bytes + costs.op_registers * resources.operations
    warps = -(-threads // WARP)
    room = min(MOST_REGISTERS, gpu.register_file // (WARP * warps * max(1, resources.resident)))
    limits = (
        gpu.kernels.wave_threads_per_sm // (WARP * max(2, warps)),
        gpu.shared_bytes // (resources.shared_bytes + RESERVED_BYTES),
        int(gpu.register_file / (WARP * warps * min(wanted, room))),
    )
    return max(1, min(limits)), max(0, needed - room)


def _loaded_bytes(stage: Stage) -> int:
    unrolled = [loop for loop in stage.loops if loop in stage.bindings and not stage.is_parallel(loop)]
    roots = ancestry(stage.history, stage.roots)
    loads = (value for value in walk(stage.bodies) if isinstance(value, Load))
    return sum(each.dtype.size * likely_count(loop for loop in unrolled if roots[loop] & each.leaves) for each in loads)


def path_of(stage: Stage) -> Path:
    outer = path_of(stage.attach_point.stage)[: len(stage.attach_point.loops)] if stage.attach_point else ()
    return outer + tuple((stage, loop) for loop in stage.loops[len(outer) :])


def _stored_loops(stage: Stage, readers: list[Stage]) -> list[Var]:
    paths = [path_of(each) for each in (stage, *readers)]
    depth = len(list(takewhile(lambda loops: len(set(loops)) == 1, zip(*paths, strict=False))))
    inner = [loop for loop in stage.loops[depth:] if not stage.is_parallel(loop)]
    shared = [loop for loop in stage.loops if stage.is_parallel(loop) and stage.bindings[loop] not in BLOCK_AXES]
    return [loop for loop in inner + shared * (stage.memory is Memory.SHARED) if loop not in stage.reducing]


def _cell_loops(stage: Stage) -> list[Var]:
    own = [loop for loop in stage.loops if not stage.is_parallel(loop)]
    folded = stage.reducing | stage.ordered
    first = next((at for at, loop in enumerate(own) if loop in folded), len(own))
    return [loop for loop in own[first:] if loop not in folded]
