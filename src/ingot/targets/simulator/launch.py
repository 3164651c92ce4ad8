"""One simulated launch: its arguments are checked, and its blocks run in waves."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations, pairwise
from random import Random
from typing import Any

import numpy as np

from ingot.errors import SimulationError
from ingot.index import evaluate
from ingot.ir.dtypes import DType
from ingot.ir.instructions import Instruction, Prefetch, TensorMap, TmaStore
from ingot.ir.loops import Barrier, Declare, Kernel, Specialise, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import const
from ingot.machines import WARP
from ingot.targets.simulator.cluster import Cluster
from ingot.targets.simulator.execute import ClusterExecutor, Executor
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.storage import Shared, SimulatedMemory, global_memory
from ingot.targets.simulator.tma import EncodedTensorMap
from ingot.targets.simulator.wave import MOST_THREADS, STAMPED_BLOCKS, Wave
from ingot.targets.target import Launcher

WAVE_LANES = 1 << 14  # enough to hide Python's time per statement, and few enough for the processor's cache
WAVE_ELEMENTS = 1 << 22  # of registers and shared memory together


def simulate(kernel: Kernel, seed: int = 0) -> Launcher:
    """`seed` picks the order of whatever a card may run in any order."""
    return partial(_launch_batch if kernel.batch > 1 else _launch, kernel, seed)


def _launch_batch(kernel: Kernel, seed: int, blocks: int, *arguments: Any) -> None:
    """The rows run one by one, so it is by their addresses that they are shown not to race."""
    count = len(kernel.parameters)
    width = len(kernel.parameters) + len(kernel.symbols)
    if len(arguments) != kernel.batch * (1 + width):
        raise _refusal(kernel, f"{len(arguments)} arguments, where it takes {kernel.batch * (1 + width)}")
    firsts = (*arguments[: kernel.batch], blocks)
    table = arguments[kernel.batch :]
    if firsts[0] or list(firsts) != sorted(firsts):
        raise _refusal(kernel, f"rows that start at the blocks {firsts[:-1]} of {blocks}")
    rows = [(b - a, table[at * width : (at + 1) * width]) for at, (a, b) in enumerate(pairwise(firsts)) if a < b]
    storages = [
        _parameter(kernel, buffer, argument, _symbols(kernel, row[count:]))
        for _, row in rows
        for buffer, argument in zip(kernel.parameters, row, strict=False)
    ]
    _require_disjoint(kernel, [storage for storage in storages if storage.buffer.memory is Memory.GLOBAL])
    for own_blocks, row in rows:
        _launch(kernel, seed, own_blocks, *row)


def _launch(kernel: Kernel, seed: int, blocks: int, *arguments: Any) -> None:
    threads = int(kernel.thread.extent)
    count = len(kernel.parameters)
    if not (0 < blocks <= STAMPED_BLOCKS and 0 < threads <= MOST_THREADS):
        raise _refusal(kernel, f"{blocks} blocks of {threads} threads")
    if len(arguments) != count + len(kernel.symbols):
        raise _refusal(kernel, f"{len(arguments)} arguments, where it takes {count + len(kernel.symbols)}")
    symbols = _symbols(kernel, arguments[count:])
    parameters = {b: _parameter(kernel, b, a, symbols) for b, a in zip(kernel.parameters, arguments, strict=False)}
    _require_disjoint(kernel, [storage for buffer, storage in parameters.items() if buffer.memory is Memory.GLOBAL])
    tensors = {tensor: _tensor(kernel, tensor, parameters, symbols) for tensor in kernel.tensor_maps}

    plain = _is_plain(kernel)
    random = Random(seed)
    if not plain and (blocks % kernel.cluster or threads % WARP):
        raise _refusal(kernel, f"{blocks} blocks of {threads} threads, which are not whole clusters of whole warps")
    mbarriers = sum(int(buffer.size) for buffer in kernel.shared if buffer.dtype is DType.U64)
    barriers_fence = any(isinstance(statement, TmaStore) for statement in statements(kernel.body))
    firsts = range(0, blocks, _blocks_per_wave(kernel) if plain else kernel.cluster)
    with np.errstate(all="ignore"):
        for first in random.sample(firsts, len(firsts)):
            members = np.arange(first, min(first + firsts.step, blocks))
            if plain:
                wave = Wave(members, threads)
                executor = Executor(kernel.name, random)
            else:
                wave = Cluster(members, threads, min(mbarriers, MOST_THREADS))
                executor = ClusterExecutor(kernel.name, random, wave, tensors, barriers_fence)
            names = symbols | {kernel.block: members[:, None], kernel.thread: np.arange(threads)[None, :]}
            storage = parameters | {buffer: Shared(buffer, wave) for buffer in kernel.shared}
            executor.complete(kernel.body, Scope(wave, wave.lanes, frozenset(names), names, storage))


def _is_plain(kernel: Kernel) -> bool:
    """Whether its threads meet only at barriers of a whole block."""
    return kernel.cluster == 1 and not any(
        isinstance(s, Specialise | Instruction) or (isinstance(s, Barrier) and s.threads)
        for s in statements(kernel.body)
        if not isinstance(s, Prefetch)
    )


def _blocks_per_wave(kernel: Kernel) -> int:
    threads = int(kernel.thread.extent)
    registers = sum(int(s.buffer.size) for s in statements(kernel.body) if isinstance(s, Declare))
    elements = threads * registers + sum(int(buffer.size) for buffer in kernel.shared)
    return max(1, min(WAVE_LANES // threads, WAVE_ELEMENTS // max(1, elements)))


def _symbols(kernel: Kernel, values: Sequence[int]) -> dict[Any, Any]:
    for symbol, value in zip(kernel.symbols, values, strict=True):
        if not symbol.lo <= value <= symbol.hi:
            raise _refusal(kernel, f"{symbol} = {value}, which is outside [{symbol.lo}, {symbol.hi}]")
    return dict(zip(kernel.symbols, map(np.int64, values), strict=True))


def _parameter(kernel: Kernel, buffer: Buffer, argument: Any, symbols: dict[Any, Any]) -> SimulatedMemory:
    if buffer.memory is Memory.ARGUMENT:
        return SimulatedMemory(buffer, 1, np.array([const(argument, buffer.dtype).bits], f"uint{buffer.dtype.bits}"))
    if missing := buffer.size.leaves - symbols.keys():
        raise _refusal(kernel, f"no value for {min(missing, key=str)}, which the size of `{buffer}` needs")
    size = max(0, int(evaluate(buffer.size, symbols))) if argument else 0  # an empty tensor's address may be null
    if size and argument % buffer.alignment:
        raise _refusal(kernel, f"`{buffer}` at {argument:#x}, which is misaligned for {buffer.alignment} bytes")
    return global_memory(buffer, size, argument, buffer in kernel.written)


def _tensor(
    kernel: Kernel, tensor: TensorMap, parameters: dict[Buffer, SimulatedMemory], symbols: dict[Any, Any]
) -> EncodedTensorMap:
    if tensor.buffer not in parameters:
        raise _refusal(kernel, f"the tensor map `{tensor}` of `{tensor.buffer}`, which is no parameter")
    needed = {leaf for e in (tensor.offset, *tensor.extents, *tensor.strides) for leaf in e.leaves}
    if missing := needed - symbols.keys():
        raise _refusal(kernel, f"no value for {min(missing, key=str)}, which the tensor map `{tensor}` needs")
    encoded = EncodedTensorMap.of(tensor, symbols)
    if flaw := next(encoded.flaws(parameters[tensor.buffer].address), None):
        raise _refusal(kernel, f"the tensor map `{tensor}`, which {flaw}")
    return encoded


def _require_disjoint(kernel: Kernel, parameters: Sequence[SimulatedMemory]) -> None:
    for a, b in combinations(parameters, 2):
        overlap = max(a.address, b.address) < min(a.address + a.bits.nbytes, b.address + b.bits.nbytes)
        if overlap and kernel.written & {a.buffer, b.buffer}:
            raise _refusal(kernel, f"`{a.buffer}` and `{b.buffer}` overlapping, though it writes one of them")


def _refusal(kernel: Kernel, circumstance: str) -> SimulationError:
    return SimulationError(f"kernel {kernel.name} is launched with {circumstance}")
