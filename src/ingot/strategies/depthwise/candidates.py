"""The shapes of patches and blocks that are worth an estimate."""

import itertools
import math
from collections.abc import Iterator

from ingot.index import Var
from ingot.ir.fusion import Fusion
from ingot.ir.memory import ALIGNED
from ingot.machines import REGISTER_BYTES, SECTOR, WARP, Gpu
from ingot.strategies.depthwise.cost import Config, Work
from ingot.strategies.depthwise.problem import Stencil
from ingot.strategies.estimate.occupancy import MOST_REGISTERS
from ingot.strategies.problem import clamp, divide_up, powers_of_two


def configs(fusion: Fusion, gpu: Gpu) -> list[Config]:
    """The best patches, each with its best block. Of two that are about as fast, the shorter compiles sooner."""
    stencil = Stencil(fusion)
    costs = gpu.kernels.depthwise
    shapes = sorted(itertools.product(*(_extents(stencil, axis, gpu) for axis in stencil.points)), key=math.prod)
    shapes = [shape for shape in shapes if math.prod(shape) <= costs.most_points] or shapes[:1]
    works = [Work(stencil, dict(zip(stencil.points, shape, strict=True)), gpu) for shape in shapes]
    fitting = [w for w in works if w.instructions <= costs.most_instructions and w.registers <= MOST_REGISTERS]

    def price(work: Work, us: float) -> float:
        return us + costs.least_us_per_instruction * work.instructions

    promising = sorted(fitting or works[:1], key=lambda work: price(work, work.least_us))[: costs.most_estimates]
    best = (min(blocks_for(work, gpu), key=lambda config: config.us) for work in promising)
    return sorted(best, key=lambda config: price(config.work, config.us))


def _extents(stencil: Stencil, axis: Var, gpu: Gpu) -> list[int]:
    """A patch is whole periods, so that its taps are constants. It is longer only where that shares or widens loads."""
    costs = gpu.kernels.depthwise
    period = stencil.period(axis)
    whole = axis.extent.constant or 0
    dense = [each for each in stencil.heavy if each.densest is axis]
    if axis in stencil.own:
        widest = max((ALIGNED // each.size for each in dense), default=1)
        found = {n for n in powers_of_two(widest) if axis.extent.divisor % n == 0} | {period}
        return sorted(found | ({whole} if 0 < whole <= gpu.kernels.stencil.most_phases else set()))
    if 0 < whole < gpu.kernels.stencil.most_phases:
        return [whole]
    if not (dense or stencil.slides(axis)):
        return [1]
    steps = range(period, min(costs.most_side, stencil.extents[axis] + period - 1) + 1, period)
    even = [n for n in steps if axis.extent.divisor % n == 0]
    ragged = [n for n in steps if n in costs.ragged_sides and not any(n <= 2 * m <= 3 * n and m > 2 for m in even)]
    return sorted({*even, *ragged}) or [1]


def blocks_for(work: Work, gpu: Gpu) -> Iterator[Config]:
    stencil = work.stencil
    costs = gpu.kernels.depthwise
    for across in _across(work, gpu):
        along = clamp(costs.threads // across, 1, work.other_tiles)
        if not stencil.has_dense_channels and stencil.totals:
            along = divide_up(along, WARP) * WARP if along > WARP else along
        threads = divide_up(across * along, WARP) * WARP
        resident = clamp(int(gpu.register_file / (threads * work.registers)), 1, costs.most_resident)
        if stencil.totals:
            resident = clamp(gpu.shared_bytes // (2048 + threads * work.cells * REGISTER_BYTES), 1, resident)
        rows = divide_up(work.other_tiles, along)
        for waves in costs.waves if stencil.totals else (1,):
            splits = clamp(waves * gpu.sms * resident // divide_up(work.channel_tiles, across), 1, rows)
            yield Config(
                work, across, along, divide_up(rows, divide_up(rows, splits)) if stencil.totals else 1, resident
            )


def _across(work: Work, gpu: Gpu) -> set[int]:
    """Counts of threads along the channels: few that leave none idle, or whole parts of a warp."""
    stencil = work.stencil
    threads = gpu.kernels.depthwise.threads
    least = clamp(threads // work.other_tiles, 1, work.channel_tiles)
    if not stencil.has_dense_channels:
        return {least}
    run = work.lanes * min(each.size for each in stencil.heavy)  # a thread's bytes of one pixel

    def has_own_sectors(n: int) -> bool:
        """Blocks that share sectors each fetch them, and memory must merge their writes."""
        return n >= work.channel_tiles or n * run % SECTOR == work.channel_tiles * run % SECTOR == 0

    even = [n for n in range(1, threads + 1) if work.channel_tiles % n == 0]
    even = list(filter(has_own_sectors, even)) or even
    near = {min(even, key=lambda n: abs(math.log(n / wanted))) for wanted in (WARP // 4, WARP // 2, WARP)}
    found = {max(least, n) for n in (*near, *(min(n, work.channel_tiles) for n in (WARP // 8, WARP // 2, WARP)))}
    return set(filter(has_own_sectors, found)) or found
