"""What one launch does, summed over all its blocks."""

import math

import numpy as np

from ingot.index import ALWAYS, Predicate
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Checked, Load, Read, Value, branches_on_gpu
from ingot.machines import SECTOR, WARP
from ingot.schedule import BLOCK_AXES, Stage
from ingot.strategies.estimate.occupancy import Path, path_of
from ingot.strategies.estimate.sample import Sampler, Traffic, threads_of, unique
from ingot.strategies.problem import cost_of, likely_count, likely_size, windows_of


class Counts:
    def __init__(self, stages: list[Stage]) -> None:
        self._threads = threads_of(stages)
        grid = {axis: loop for stage in stages for loop, axis in stage.bindings.items() if axis in BLOCK_AXES}
        self.threads = math.prod(self._threads.values())
        self.blocks = likely_count(grid.values())
        self.operations = 0.0  # of single threads, as are the next five
        self.index_operations = 0.0
        self.branches = 0.0
        self.conditions = 0.0  # the margins of masks, and the checks of indices
        self.exchanges = 0.0  # the steps in which threads combine their partial results
        self.shared_accesses = 0.0
        self.atomic_sectors = 0.0
        self.memory_bytes = 0.0  # to and from the card's memory
        self.reread_bytes = 0.0  # by later passes of a block
        self.l2_bytes = 0.0  # between the L2 cache and the SMs
        self.partial_sectors: list[tuple[int, float]] = []  # of each store, after the bytes of its buffer
        self._loads: dict[Buffer, dict[Path, list[Traffic]]] = {}  # in each pass
        self._stores: list[Traffic] = []
        self._trips: dict[object, int] = {}  # of each loop that waits for loads
        self._seen: dict[Path, set[Value]] = {}
        for stage in stages:
            self._add(stage)

        for buffer, passes in self._loads.items():
            fetched = [_fetched_bytes(accesses) for accesses in passes.values()]
            distinct = [min(each, likely_size(buffer.size) * buffer.dtype.size) for each in fetched]
            self.l2_bytes += sum(fetched)
            self.memory_bytes += max(distinct)
            self.reread_bytes += sum(distinct) - max(distinct)
        self.l2_bytes += SECTOR * sum(each.sectors for each in self._stores)
        self.memory_bytes += sum(each.bytes for each in self._stores)
        accesses = [each for passes in self._loads.values() for own in passes.values() for each in own] + self._stores
        self.requests = sum(each.requests for each in accesses)
        self.lines = sum(each.lines for each in accesses)
        self.round_trips = max(1, sum(self._trips.values()))  # to memory, that a block makes one after another
        touched = SECTOR * sum(each.sectors for each in accesses)
        self.used_share = sum(each.bytes for each in accesses) / touched if touched else 1

    def _add(self, stage: Stage) -> None:
        sampler = Sampler(stage, self._threads)
        combining = walk(stage.combiner.result) if stage.combiner else []
        path = path_of(stage)
        seen = self._seen.setdefault(path, set())  # stages that share all their loops compute a value once
        fresh = [value for value in walk(stage.bodies) if value not in seen]
        seen.update(fresh)
        by_axes: dict[frozenset[object], list[Value]] = {frozenset(stage.roots): list(combining)}
        for value in fresh:
            by_axes.setdefault(value.leaves, []).append(value)
        self.operations += sum(cost_of(own) * sampler.executions(axes) for axes, own in by_axes.items())
        self._add_control(fresh, sampler)
        if combining:
            steps = _exchange_steps(stage, self._threads)
            self.exchanges += steps * (cost_of(combining) + len(stage.bodies)) * sampler.executions(stage.axes)
        loads = [value for value in fresh if isinstance(value, Load) and value.buffer.memory is Memory.GLOBAL]
        for window in windows_of(loads, across_masks=True):
            load, taps = next(iter(window.items()))
            traffic = sampler.traffic(load.index, load.mask if len(taps) == 1 else ALWAYS, load.dtype.size, taps)
            self._loads.setdefault(load.buffer, {}).setdefault(path, []).append(traffic)
            self.index_operations += traffic.requests / len(taps) * WARP * sampler.divisions(load.index)
            serial = [loop for loop in sampler.loops_of(load.leaves) if loop not in stage.bindings]
            # Loads outside serial loops are all in flight together.
            key = path[: stage.loops.index(serial[-1]) + 1] if serial else stage.memory
            self._trips[key] = max(self._trips.get(key, 0), likely_count(serial) * (1 + bool(load.loaded)))
        for value in fresh:
            if isinstance(value, Read) and (source := stage.schedule.stage_of(value.func)).memory is Memory.SHARED:
                self.shared_accesses += sampler.executions(value.leaves) * (source.loops != stage.loops)
            elif isinstance(value, Read) and source.memory is Memory.GLOBAL:
                self.memory_bytes += likely_count(source.axes) * value.dtype.size
        for output in stage.outputs:
            self._stores.append(traffic := sampler.traffic(output.address, ALWAYS, output.buffer.dtype.size))
            self.index_operations += traffic.requests * WARP * sampler.divisions(output.address)
            whole = likely_size(output.buffer.size) * output.buffer.dtype.size
            self.partial_sectors.append((whole, traffic.sectors * (1 - traffic.density)))
            self.atomic_sectors += traffic.sectors * (output.scatter not in (None, "set"))

    def _add_control(self, values: list[Value], sampler: Sampler) -> None:
        self.branches += sum(sampler.executions(each.leaves) for each in values if branches_on_gpu(each))
        self.conditions += sum(sampler.executions(each.leaves) for each in values if isinstance(each, Checked))
        predicates = (part for each in values for part in each.indexing if isinstance(part, Predicate))
        for margin in dict.fromkeys(margin for predicate in predicates for margin in predicate.margins):
            self.conditions += sampler.executions(margin.leaves)
            self.index_operations += sampler.executions(margin.leaves) * sampler.divisions(margin)


def _exchange_steps(stage: Stage, threads: dict[str, int]) -> float:
    """A shuffle halves the parts within a warp. Every thread then reads a share of those that the warps leave."""
    reducing = {stage.bindings.get(loop) for loop in stage.reducing}
    stride = lanes = parts = 1
    for axis, extent in threads.items():
        if axis in reducing:
            within = math.gcd(extent, max(1, WARP // stride))
            lanes, parts = lanes * within, parts * extent // within
        stride *= extent
    return math.log2(lanes) + (parts > 1) * (math.log2(min(lanes, parts)) + max(1, parts / lanes))


def _fetched_bytes(accesses: list[Traffic]) -> float:
    """From the L2 cache. A block's L1 cache serves it what it has asked for before, in the same pass."""
    alone = sum(len(each.sampled) for each in accesses)
    together = len(unique(np.concatenate([each.sampled for each in accesses])))
    return SECTOR * sum(len(each.sampled) * each.scale for each in accesses) * together / alone
