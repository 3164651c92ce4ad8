"""The time of one launch. Each resource would take so long by itself, and they overlap."""

import math
from dataclasses import dataclass

import numpy as np

from ingot.index import ALWAYS, Var
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Read, Value
from ingot.machines import REGISTER_BYTES, SECTOR, WARP, Gpu
from ingot.schedule import BLOCK_AXES, Stage
from ingot.strategies.estimate.occupancy import occupancy
from ingot.strategies.estimate.sample import Sampler, Traffic, threads_of
from ingot.strategies.problem import cost_of, likely_count, likely_size


@dataclass(frozen=True)
class Estimate:
    """Times are in microseconds."""

    us: float
    bounds: dict[str, float]  # what each resource would take by itself
    resident: int  # blocks on one SM
    used_share: float  # of the bytes in the sectors that its requests touch

    @property
    def bottleneck(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)


class _Counts:
    """Over all the blocks of a launch."""

    def __init__(self, stages: list[Stage]) -> None:
        self.threads = threads_of(stages)
        self.loads: dict[Buffer, list[Traffic]] = {}
        self.stores: list[Traffic] = []
        self.instructions = 0.0  # of single threads
        self.shared_accesses = 0.0  # likewise
        self.atomic_sectors = 0.0
        self.partial_bytes = 0  # that one launch leaves for the next
        self.round_trips = 1  # to memory, that a block makes one after another
        self._seen: dict[tuple[Var, ...], set[Value]] = {}
        for stage in stages:
            self._add(stage)

    def _add(self, stage: Stage) -> None:
        sampler = Sampler(stage, self.threads)
        values = walk(stage.bodies) + (walk(stage.combiner.result) if stage.combiner else [])
        seen = self._seen.setdefault(tuple(stage.loops), set())  # stages of the same loops compute a value once
        fresh = [value for value in values if value not in seen]
        seen.update(fresh)
        by_axes: dict[frozenset[object], list[Value]] = {}
        for value in fresh:
            by_axes.setdefault(value.leaves or frozenset(stage.roots), []).append(value)
        self.instructions += sum(cost_of(own) * sampler.executions(axes) for axes, own in by_axes.items())
        for value in fresh:
            if isinstance(value, Load) and value.buffer.memory is Memory.GLOBAL:
                traffic = sampler.traffic(value.index, value.mask, value.dtype.size)
                self.loads.setdefault(value.buffer, []).append(traffic)
                self._wait_in(stage, sampler, value)
            elif isinstance(value, Read) and (source := stage.schedule.stage_of(value.func)).memory is Memory.SHARED:
                self.shared_accesses += sampler.executions(value.leaves) * (source.loops != stage.loops)
            elif isinstance(value, Read) and source.memory is Memory.GLOBAL:
                self.partial_bytes += likely_count(source.axes) * value.dtype.size
        for output in stage.outputs:
            self.stores.append(sampler.traffic(output.address, ALWAYS, output.buffer.dtype.size))
            self.atomic_sectors += self.stores[-1].sectors * (output.scatter not in (None, "set"))

    def _wait_in(self, stage: Stage, sampler: Sampler, load: Load) -> None:
        serial = [loop for loop in sampler.loops_of(load.leaves) if loop not in stage.bindings]
        self.round_trips = max(self.round_trips, likely_count(serial) * (1 + bool(load.loaded)))


def estimate_launch(stages: list[Stage], gpu: Gpu) -> Estimate:
    rates = gpu.rates
    costs = gpu.kernels.estimate
    counts = _Counts(stages)
    grid = {axis: loop for stage in stages for loop, axis in stage.bindings.items() if axis in BLOCK_AXES}
    blocks = likely_count(grid.values())
    threads = math.prod(counts.threads.values())
    resident = occupancy(stages, threads, gpu)
    sms = blocks / math.ceil(blocks / gpu.sms)  # that are at work, on average

    fetched = {buffer: _fetched_bytes(accesses) for buffer, accesses in counts.loads.items()}
    from_memory = sum(min(size, likely_size(buffer.size) * buffer.dtype.size) for buffer, size in fetched.items())
    stored = sum(traffic.bytes for traffic in counts.stores)
    through_l2 = sum(fetched.values()) + SECTOR * sum(traffic.sectors for traffic in counts.stores)
    spills = resident.spilled * blocks * threads * counts.round_trips
    through_l2 += 2 * REGISTER_BYTES * spills
    accesses = [*(traffic for each in counts.loads.values() for traffic in each), *counts.stores]
    lookups = sum(traffic.lines for traffic in accesses) + costs.shared_cycles * counts.shared_accesses / WARP
    instructions = counts.instructions + counts.shared_accesses
    instructions += costs.request_instructions * WARP * sum(traffic.requests for traffic in accesses)
    bounds = {
        "memory": (from_memory + stored + counts.partial_bytes) / rates.memory_bytes_per_us,
        "L2": through_l2 / min(costs.l2_bytes_per_us, sms * costs.sm_bytes_per_us),
        "partial stores": sum(traffic.partial_sectors for traffic in counts.stores) / costs.partial_sectors_per_us,
        "atomics": counts.atomic_sectors / costs.atomic_sectors_per_us,
        "L1": lookups / (sms * costs.lookups_per_us),
        "arithmetic": instructions / (sms * rates.scalar_ops_per_us),
        "latency": math.ceil(blocks / gpu.sms / resident.blocks) * counts.round_trips * rates.memory_latency_us,
    }
    busy = sum(time**costs.overlap_norm for time in bounds.values()) ** (1 / costs.overlap_norm)
    touched = SECTOR * sum(traffic.sectors for traffic in accesses)
    used = sum(traffic.bytes for traffic in accesses) / touched if touched else 1
    return Estimate(rates.launch_us + busy, bounds, resident.blocks, used)


def _fetched_bytes(accesses: list[Traffic]) -> float:
    """From the L2 cache. A block's L1 cache serves it whatever the block has asked for before."""
    alone = sum(len(each.sampled) for each in accesses)
    together = len(np.unique(np.concatenate([each.sampled for each in accesses])))
    return SECTOR * sum(len(each.sampled) * each.scale for each in accesses) * together / alone
