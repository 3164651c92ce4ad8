"""Keeps memory busy, for tensors that no cache holds: loads are asked for early, and stores skip the cache."""

import math
from collections.abc import Iterable, Sequence

from ingot.index import ONE, Var, flatten, stride_of
from ingot.machines import CACHE_LINE, PAGE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, merged, split
from ingot.strategies.cpu.loops import cpu_of
from ingot.strategies.problem import GlobalAccess, Problem, count, most


def _moved_bytes(problem: Problem) -> float:
    """What the large accesses move, with each symbolic size in the middle of its range."""
    total = 0.0
    for access in {access.buffer: access for access in problem.heavy}.values():
        extents = [leaf.extent for leaf in access.address.leaves if isinstance(leaf, Var)]
        total += access.bytes * math.prod(math.sqrt(max(1, extent.lo) / most(extent)) for extent in extents)
    return total


def outgrows_cache(problem: Problem, cpu: Cpu) -> bool:
    costs = cpu.kernels.traffic
    cached = cpu.cores * (cpu.l2_bytes + min(cpu.l3_bytes, costs.most_l3_bytes))
    return bool(large_outputs(problem)) and _moved_bytes(problem) > costs.least_streamed_caches * cached


def outgrows_core(problem: Problem, cpu: Cpu) -> bool:
    return _moved_bytes(problem) > cpu.kernels.traffic.least_prefetched_l2s * cpu.cores * cpu.l2_bytes


def large_outputs(problem: Problem) -> list[GlobalAccess]:
    """An update in place is left out: its lines have just been loaded."""
    return [a for a in problem.heavy if a.func is not None and a.buffer not in problem.fusion.updated]


def large_inputs(problem: Problem) -> list[GlobalAccess]:
    """The first load from each."""
    return list({a.buffer: a for a in reversed(problem.heavy) if a.value is not None and not a.value.loaded}.values())


def is_contiguous(access: GlobalAccess, axes: Sequence[Var]) -> bool:
    """Whether it walks memory in the row-major order of `axes`."""
    return (access.address - flatten(axes, [axis.extent for axis in axes])).leaves.isdisjoint(axes)


def starts_mid_line(access: GlobalAccess, axis: Var) -> bool:
    """Whether some of its runs along `axis` start within a cache line."""
    if stride_of(access.address, axis) is not ONE:
        return False
    return bool((access.address - axis).divisor * access.element_bytes % CACHE_LINE)


def aligned(stage: Stage, problem: Problem, axis: Var, lanes: int) -> Var:
    """The loop over `axis`, which starts early if that puts the vectors of a long row on the output's cache lines."""
    output = large_outputs(problem)[0]
    at = stage.loops.index(axis)
    if axis.extent.lo >= cpu_of(stage.schedule).kernels.short_row_elements and starts_mid_line(output, axis):
        stage.align(at, output.buffer.name, lanes)
    return stage.loops[at]


def odd_dense_outputs(s: Schedule, problem: Problem, row: Var, bundle: int) -> list[Stage]:
    """The outputs whose short rows start within cache lines but leave no gaps, if a `bundle` of them fits the stack."""
    odd = [a.func for a in large_outputs(problem) if starts_mid_line(a, row) and is_contiguous(a, problem.axes)]
    stages = [s.stage_of(func) for func in dict.fromkeys(odd) if func is not None]
    size = sum(body.dtype.size for stage in stages for body in stage.bodies) * most(row.extent) * bundle
    is_short = row.extent.constant is not None and row.extent.lo < cpu_of(s).kernels.short_row_elements
    return stages if is_short and size <= s.machine.private_bytes // 4 else []


def gather_on_stack(output: Stage, outer: dict[Var, str], inside: Sequence[Var], lanes: int) -> Stage:
    """No odd row is aligned, but a bundle of them is. Returns a stage that computes it, to leave in whole lines."""
    bind(output, outer)
    staged = output.cache_write()
    trip, lane = split(output, merged(output, inside), lanes)
    bind(output, {trip: "serial", lane: "vector"})
    staged.order_storage(output)
    return staged


def stream_outputs(s: Schedule, problem: Problem) -> None:
    for func in dict.fromkeys(access.func for access in large_outputs(problem)):
        assert func is not None
        s.stage_of(func).stream()


def read_ahead(stages: Iterable[Stage], access: GlobalAccess, distance: int, pages: int = 1) -> None:
    """In the first of `stages` that loads the buffer."""
    if stage := next((stage for stage in stages if stage.plain_loads(access.buffer.name)), None):
        stage.read_ahead(access.buffer.name, distance, pages)


def read_on(stages: Sequence[Stage], problem: Problem, cpu: Cpu, held: Sequence[Var] = ()) -> None:
    """Fetches the inputs that are walked without gaps. Those points that `held` spans are at hand already."""
    pages = cpu.kernels.traffic.prefetched_pages
    for access in large_inputs(problem):
        own = [axis for axis in problem.axes if axis in access.address.leaves]
        if own and is_contiguous(access, own):
            read_ahead(stages, access, count(held) + pages * PAGE // access.element_bytes, pages)


def constant_stride(access: GlobalAccess, axis: Var) -> int:
    """Zero if it has none."""
    stride = stride_of(access.address, axis)
    return 0 if stride is None else stride.constant or 0
