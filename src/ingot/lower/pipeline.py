"""The passes that turn a schedule into kernels."""

from dataclasses import dataclass

from ingot.errors import ScheduleError
from ingot.index import Symbol
from ingot.ir.loops import Block, Kernel, Let, Move, Store, statements
from ingot.ir.machine import Gpu, Machine
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Checked, Load
from ingot.lower.barriers import insert_barriers
from ingot.lower.edges import separate_edges
from ingot.lower.emit import Emitter
from ingot.lower.grid import Grid
from ingot.lower.naming import name_values
from ingot.lower.nest import build_nest
from ingot.lower.storage import Storage, allocate
from ingot.lower.vectors import widen_accesses
from ingot.lower.visit import declared, expressions
from ingot.schedule import Schedule, Stage
from ingot.schedule.inlining import launch_numbers


@dataclass(frozen=True)
class Lowered:
    kernels: tuple[Kernel, ...]  # to be launched in order
    scratch: tuple[Buffer, ...]  # global memory that carries values from one launch to a later one
    buffers: dict[str, tuple[Buffer, ...]]  # where each stage that is read keeps its values, by the stage's name


def lower(schedule: Schedule) -> Lowered:
    launch = launch_numbers(schedule)
    storage: dict[Stage, Storage] = {}
    kernels = []
    for number in sorted(set(launch.values())):
        stages = [stage for stage in schedule.stages if launch[stage] == number]
        grid = Grid(stages, schedule.machine)
        nest = build_nest(schedule, stages, grid)
        storage |= allocate(schedule, stages, nest)
        emitter = Emitter(schedule, grid, nest, storage)
        body = emitter.emit()
        if isinstance(schedule.machine, Gpu):
            body = insert_barriers(body)
        body = separate_edges(body, emitter.guards, grid.thread)
        if isinstance(schedule.machine, Gpu):
            body = widen_accesses(body)
        name = schedule.fusion.name + (f"_{number}" if number else "")
        kernels.append(_kernel(name, name_values(body), grid, schedule))
        _check_capacity(kernels[-1], schedule.machine)
    scratch = tuple(buffer for kept in storage.values() for buffer in kept.buffers if buffer.memory is Memory.GLOBAL)
    return Lowered(tuple(kernels), scratch, {stage.name: kept.buffers for stage, kept in storage.items()})


def _kernel(name: str, body: Block, grid: Grid, schedule: Schedule) -> Kernel:
    loaded: list[Buffer] = []
    written: list[Buffer] = []
    faults = []
    for statement in statements(body):
        match statement:
            case Let(value=Load(buffer=buffer)):
                loaded.append(buffer)
            case Let(value=Checked(fault=fault)):
                faults.append(fault)
            case Store(buffer=buffer):
                written.append(buffer)
            case Move(destination=destination, source=source):
                loaded.append(source)
                written.append(destination)
    used = dict.fromkeys(loaded + written)
    known = [buffer for buffer in schedule.fusion.parameters if buffer in used]
    parameters = (*known, *(buffer for buffer in used if buffer.memory is Memory.GLOBAL and buffer not in known))
    indexing = [grid.block.extent, *(buffer.size for buffer in parameters), *expressions(body)]
    symbols = {leaf for part in indexing for leaf in part.leaves if isinstance(leaf, Symbol)}
    return Kernel(
        name=name,
        parameters=parameters,
        written=frozenset(written).intersection(parameters),
        symbols=tuple(sorted(symbols, key=str)),
        block=grid.block,
        thread=grid.thread,
        shared=tuple(buffer for buffer in used if buffer.memory is Memory.SHARED),
        faults=tuple(dict.fromkeys(faults)),
        body=body,
    )


def _check_capacity(kernel: Kernel, machine: Machine) -> None:
    limits = [("registers", declared(kernel.body), machine.private_bytes)]
    if isinstance(machine, Gpu):
        limits.append(("shared memory", list(kernel.shared), machine.shared_bytes))
    for memory, buffers, limit in limits:
        if (needed := sum(buffer.bytes for buffer in buffers)) > limit:
            largest = max(buffers, key=lambda buffer: buffer.bytes)
            raise ScheduleError(
                f"`{largest.name}` cannot be held in {memory}: it takes {largest.bytes} of {needed} bytes, and "
                f"{machine.name} offers {limit}. Compute it at an inner loop of its reader, or store it in global memory."
            )
