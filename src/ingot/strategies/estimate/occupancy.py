"""How many blocks of a launch fit an SM, from what its stages keep in registers and in shared memory."""

from dataclasses import dataclass
from itertools import takewhile

from ingot.index import Var
from ingot.ir.memory import Memory
from ingot.machines import REGISTER_BYTES, RESERVED_BYTES, WARP, Gpu
from ingot.schedule import BLOCK_AXES, Stage
from ingot.strategies.problem import likely_count

MOST_REGISTERS = 255  # of a thread

Path = list[tuple[Stage, Var]]  # loops, each with the outermost stage that has it


@dataclass(frozen=True)
class Occupancy:
    blocks: int  # on one SM at a time
    spilled: float  # registers of each thread


def occupancy(stages: list[Stage], threads: int, gpu: Gpu) -> Occupancy:
    readers: dict[Stage, list[Stage]] = {}
    for stage in stages:
        for producer in stage.schedule.producers(stage):
            readers.setdefault(producer, []).append(stage)
    held = dict.fromkeys(Memory, 0)
    for stage in stages:
        size = sum(body.dtype.size for body in stage.bodies)
        held[stage.memory] += size * likely_count(_stored_loops(stage, readers.get(stage, [])))
        held[Memory.REGISTERS] += size * likely_count(_cell_loops(stage)) * bool(stage.combiner or stage.running)
    needed = held[Memory.REGISTERS] / REGISTER_BYTES + gpu.kernels.spare_registers
    warps = -(-threads // WARP)
    room = min(MOST_REGISTERS, gpu.register_file // (WARP * warps * max(1, *(stage.resident for stage in stages))))
    limits = (
        gpu.kernels.wave_threads_per_sm // (WARP * max(2, warps)),
        gpu.shared_bytes // (held[Memory.SHARED] + RESERVED_BYTES),
        int(gpu.register_file / (WARP * warps * min(needed, room))),
    )
    return Occupancy(max(1, min(limits)), max(0, needed - room))


def _path(stage: Stage) -> Path:
    outer = _path(stage.attach_point.stage)[: len(stage.attach_point.loops)] if stage.attach_point else []
    return outer + [(stage, loop) for loop in stage.loops[len(outer) :]]


def _stored_loops(stage: Stage, readers: list[Stage]) -> list[Var]:
    paths = [_path(each) for each in (stage, *readers)]
    depth = len(list(takewhile(lambda loops: len(set(loops)) == 1, zip(*paths, strict=False))))
    inner = [loop for loop in stage.loops[depth:] if not stage.is_parallel(loop)]
    shared = [loop for loop in stage.loops if stage.is_parallel(loop) and stage.bindings[loop] not in BLOCK_AXES]
    return [loop for loop in inner + shared * (stage.memory is Memory.SHARED) if loop not in stage.reducing]


def _cell_loops(stage: Stage) -> list[Var]:
    own = [loop for loop in stage.loops if not stage.is_parallel(loop)]
    folded = stage.reducing | stage.ordered
    first = next((at for at, loop in enumerate(own) if loop in folded), len(own))
    return [loop for loop in own[first:] if loop not in folded]
