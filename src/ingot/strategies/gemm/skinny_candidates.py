"""The forms that the streamed strategy can give a group, and how long each would take."""

import math
from collections.abc import Iterator
from itertools import product

from ingot.ir.contractions import Role
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.machines import WARP, Gpu
from ingot.strategies.gemm.problem import Matmuls
from ingot.strategies.gemm.rates import together
from ingot.strategies.gemm.skinny import Stream
from ingot.strategies.problem import clamp, cost_of, count, power_of_two_above

MOST_COLUMNS = 64
MOST_REGISTERS = 128
EARLY, LATE_LOAD = 0.25, 0.02  # the assembler delays most loads, so each further one of a trip waits longer
FETCH_RATE = 120e3  # bytes, into one processor's registers
MEMORY_SHARE = 0.8  # of the memory's rate, since a warp reads short pieces of eight rows
SPARE_REGISTERS = 28  # that a thread needs for addresses and for the values that it is working on


def timed_streams(group: Matmuls, gpu: Gpu) -> Iterator[tuple[float, Stream]]:
    """The forms that suit a group, and how long each would take."""
    wide = [operand for operand in group.operands if operand.role is Role.M]
    if count(group.n) > MOST_COLUMNS or group.reductions or not (group.prelude or all(o.along_k for o in wide)):
        return
    if any(axis in group.m for func in group.prelude for axis in func.axes):
        return
    columns, depth = math.ceil(count(group.n) / 8) * 8, max(count(operand.summed) for operand in wide)
    size = max(operand.bytes / count(operand.value.leaves) for operand in wide)  # in memory, of one element
    shortest = ALIGNED // group.dtype.size
    longest = clamp(power_of_two_above(ALIGNED / max(size, 0.5) * 0.75), shortest, 4 * shortest)
    lengths = sorted({longest, max(shortest, longest // 2), shortest})
    for rows, warps, runs, run in product((16, 32, 64), (4, 8, 16), (1, 2, 4), lengths):
        form = Stream(rows, columns, warps, runs, run, group.turned)
        fits = _registers(form, group, size) <= min(MOST_REGISTERS, gpu.register_file / (warps * WARP))
        is_least = (rows, warps, runs, run) == (16, 4, 1, shortest)  # so that there always is a form
        if is_least or (fits and form.stretch < 2 * depth):
            yield _time(form, group, gpu, size), form


def _registers(form: Stream, group: Matmuls, size: float, early: float = 1) -> float:
    """If a share `early` of a trip's loads is issued before any is used."""
    loaded = sum(form.rows * size if o.role is Role.M else form.columns * group.dtype.size for o in group.operands)
    sums = len(group.products) * form.rows * form.columns
    return SPARE_REGISTERS + (early * loaded * form.runs * form.run + sums) / WARP


def _time(form: Stream, group: Matmuls, gpu: Gpu, size: float) -> float:
    turns = math.ceil(count(group.batch) * math.ceil(count(group.m) / form.rows) / gpu.sms)
    registers = _registers(form, group, size, EARLY) * form.warps * WARP
    resident = clamp(int(gpu.register_file / registers), 1, 64 // form.warps)
    trips = {operand.summed: math.ceil(count(operand.summed) / form.stretch) for operand in group.operands}
    alone = loads = 0.0
    for operand in group.operands:
        elements = (form.rows if operand.role is Role.M else form.columns) * trips[operand.summed] * form.stretch
        alone += elements * cost_of(walk([operand.value])) / 2 / gpu.rates.scalar_ops_per_us
        alone += elements * operand.bytes / count(operand.value.leaves) / FETCH_RATE
        loads += form.runs * form.rows / 8 * max(1, form.run * size / ALIGNED) * (operand.role is Role.M)
    # A warp loads, waits and computes in turn, so only the other warps of its processor can hide its wait.
    waiting = sum(trips.values()) * (gpu.rates.memory_latency_us + LATE_LOAD * loads**2) + gpu.rates.memory_latency_us
    busy = math.hypot(turns * alone, max(1, turns / resident) * (waiting + alone))
    return gpu.rates.launch_us + together(busy, group.traffic / (MEMORY_SHARE * gpu.rates.memory_bytes_per_us))
