"""One simulated launch: its arguments are checked, and its blocks run in waves."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from random import Random
from typing import Any

import numpy as np

from ingot.errors import SimulationError
from ingot.index import evaluate
from ingot.ir.loops import Declare, Kernel, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import const
from ingot.targets.simulator.execute import Executor
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.storage import Shared, Storage, global_memory
from ingot.targets.simulator.wave import MOST_BLOCKS, MOST_THREADS, Wave
from ingot.targets.target import Launcher

WAVE_LANES = 1 << 14  # enough to hide Python's time per statement, and few enough for the processor's cache
WAVE_ELEMENTS = 1 << 22  # of registers and shared memory together


def simulate(kernel: Kernel, seed: int = 0) -> Launcher:
    """`seed` picks the order of whatever a card may run in any order."""
    return partial(_launch, kernel, seed)


def _launch(kernel: Kernel, seed: int, blocks: int, *arguments: Any) -> None:
    threads, count = int(kernel.thread.extent), len(kernel.parameters)
    if not (0 < blocks <= MOST_BLOCKS and 0 < threads <= MOST_THREADS):
        raise _refusal(kernel, f"{blocks} blocks of {threads} threads")
    if len(arguments) != count + len(kernel.symbols):
        raise _refusal(kernel, f"{len(arguments)} arguments, where it takes {count + len(kernel.symbols)}")
    symbols = _symbols(kernel, arguments[count:])
    parameters = {b: _parameter(kernel, b, a, symbols) for b, a in zip(kernel.parameters, arguments, strict=False)}
    _require_disjoint(kernel, [storage for buffer, storage in parameters.items() if buffer.memory is Memory.GLOBAL])

    executor, step = Executor(kernel.name, Random(seed)), _blocks_per_wave(kernel)
    firsts = range(0, blocks, step)
    with np.errstate(all="ignore"):
        for first in executor.random.sample(firsts, len(firsts)):
            wave = Wave(np.arange(first, min(first + step, blocks)), threads)
            names = symbols | {kernel.block: wave.blocks[:, None], kernel.thread: np.arange(threads)[None, :]}
            storage = parameters | {buffer: Shared(buffer, wave) for buffer in kernel.shared}
            for _ in executor.run(kernel.body, Scope(wave, wave.lanes, frozenset(names), names, storage)):
                pass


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


def _parameter(kernel: Kernel, buffer: Buffer, argument: Any, symbols: dict[Any, Any]) -> Storage:
    if buffer.memory is Memory.ARGUMENT:
        return Storage(buffer, 1, np.array([const(argument, buffer.dtype).bits], f"uint{buffer.dtype.bits}"))
    if missing := buffer.size.leaves - symbols.keys():
        raise _refusal(kernel, f"no value for {min(missing, key=str)}, which the size of `{buffer}` needs")
    size = max(0, int(evaluate(buffer.size, symbols))) if argument else 0  # an empty tensor's address may be null
    if size and argument % buffer.alignment:
        raise _refusal(kernel, f"`{buffer}` at {argument:#x}, which is misaligned for {buffer.alignment} bytes")
    return global_memory(buffer, size, argument, buffer in kernel.written)


def _require_disjoint(kernel: Kernel, parameters: Sequence[Storage]) -> None:
    for a, b in combinations(parameters, 2):
        overlap = max(a.address, b.address) < min(a.address + a.bits.nbytes, b.address + b.bits.nbytes)
        if overlap and kernel.written & {a.buffer, b.buffer}:
            raise _refusal(kernel, f"`{a.buffer}` and `{b.buffer}` overlapping, though it writes one of them")


def _refusal(kernel: Kernel, circumstance: str) -> SimulationError:
    return SimulationError(f"kernel {kernel.name} is launched with {circumstance}")
