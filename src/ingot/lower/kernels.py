"""Makes a kernel of a launch's statements: finds its parameters, and checks that it fits the machine."""

from ingot.errors import ScheduleError
from ingot.index import Symbol, Var
from ingot.ir.instructions import TmaLoad, TmaStore, Wgmma
from ingot.ir.loops import Block, Kernel, Specialise, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Checked
from ingot.lower.nest.grid import Grid
from ingot.lower.tensor_cores.wgmma import least_registers
from ingot.lower.visit import declared, expressions, loaded_buffers, stored_buffers, values
from ingot.machines import MOST_BLOCKS, Gpu, Machine
from ingot.schedule import Schedule

ARGUMENT_SLOTS = 512  # of 8 bytes, which every card and driver takes
MOST_ARGUMENTS = 4000  # from CUDA 12.1 on, a launch takes 32,764 bytes of them


def make_kernel(name: str, body: Block, thread: Var, grid: Grid, schedule: Schedule) -> Kernel:
    """`thread` counts all the threads of a block, which with a producer are more than the grid's."""
    fusion = schedule.fusion
    written = stored_buffers(body)
    used = sorted(loaded_buffers(body) | written, key=lambda buffer: (-buffer.alignment, buffer.name))
    given = [buffer for buffer in fusion.parameters if buffer in used]
    scratch = [buffer for buffer in used if buffer.memory is Memory.GLOBAL and buffer not in given]
    parameters = (*given, *scratch)
    indexing = [grid.block.extent, *(buffer.size for buffer in parameters), *expressions(body)]
    symbols = {leaf for part in indexing for leaf in part.leaves if isinstance(leaf, Symbol)}
    copies = [statement for statement in statements(body) if isinstance(statement, TmaLoad | TmaStore)]
    can_batch = isinstance(schedule.machine, Gpu) and not copies and grid.cluster == 1 and thread is grid.thread
    kernel = Kernel(
        name=name,
        parameters=parameters,
        written=frozenset(written).intersection(parameters),
        symbols=tuple(sorted(symbols, key=str)),
        block=grid.block,
        thread=thread,
        shared=tuple(buffer for buffer in used if buffer.memory is Memory.SHARED),
        faults=tuple(dict.fromkeys(value.fault for value in values(body) if isinstance(value, Checked))),
        body=body,
        cluster=grid.cluster,
        resident=_resident(body, thread, grid, schedule.machine),
        streamed=frozenset(out.buffer for stage in schedule.stages if stage.streams for out in stage.outputs),
        tensor_maps=tuple(dict.fromkeys(copy.tensor for copy in copies)),
        batch=min(fusion.batch, _most_sets(len(parameters) + len(symbols), grid.block)) if can_batch else 1,
    )
    _check_capacity(kernel, schedule.machine)
    return kernel


def _resident(body: Block, thread: Var, grid: Grid, machine: Machine) -> int:
    """`occupy` is a hint, so it yields to a wgmma's need for registers, and to roles that trade them."""
    roles = (role for each in body if isinstance(each, Specialise) for role in each.roles)
    if any(role.registers for role in roles):
        return 1
    widest = max((each.columns for each in statements(body) if isinstance(each, Wgmma)), default=0)
    if not widest or not isinstance(machine, Gpu):
        return grid.resident
    return min(grid.resident, machine.register_file // (int(thread.extent) * least_registers(widest)))


def _most_sets(arguments: int, block: Var) -> int:
    """How many sets of these arguments and blocks one launch takes, as a power of two. Each has its first block too."""
    room = min(ARGUMENT_SLOTS // (arguments + 1), int(MOST_BLOCKS / (block.hi + 1)))
    return 1 << max(0, room.bit_length() - 1)


def _check_capacity(kernel: Kernel, machine: Machine) -> None:
    _check_room(declared(kernel.body), "registers", machine.private_bytes, machine)
    if isinstance(machine, Gpu):
        _check_room(list(kernel.shared), "shared memory", machine.shared_bytes, machine)
        if (arguments := len(kernel.parameters) + len(kernel.symbols)) > MOST_ARGUMENTS:
            raise ScheduleError(
                f"`{kernel.name}` cannot be one launch: it has {arguments} tensors and sizes, and a launch takes "
                f"{MOST_ARGUMENTS}. Schedule fewer at a time, or use Schedule.automatic, which makes several kernels."
            )


def _check_room(buffers: list[Buffer], memory: str, limit: int, machine: Machine) -> None:
    if (needed := sum(buffer.bytes for buffer in buffers)) > limit:
        largest = max(buffers, key=lambda buffer: buffer.bytes)
        raise ScheduleError(
            f"`{largest.name}` cannot be held in {memory}: it takes {largest.bytes} of {needed} bytes, and "
            f"{machine.name} offers {limit}. "
            "Compute it at an inner loop of its reader, or store it in global memory."
        )
