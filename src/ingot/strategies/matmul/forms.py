"""The forms that the pipelined scheduler can give a group, and how long each would keep the processors busy."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.machine import Gpu
from ingot.schedule import Schedule
from ingot.schedule.roles import Product, Role
from ingot.strategies.matmul.group import Matmuls
from ingot.strategies.matmul.rates import (
    CACHE_RATE,
    COMPUTED_RATE,
    LANE_RATE,
    LAUNCH,
    LONE_CACHE_RATE,
    MEMORY_LATENCY,
    MEMORY_RATE,
    TENSOR_RATE,
)
from ingot.strategies.matmul.scheduler import Form, chain_sums
from ingot.strategies.problem import count

EXPOSED = 0.6  # of a ping-pong epilogue, since the other warp group's products slow down under it
SIGNAL_BYTES = 256
MOST_SLOTS = 8
LEAST_STEPS = 4  # along K, in one piece of a split sum


def timed_forms(group: Matmuls, gpu: Gpu) -> Iterator[tuple[float, Form]]:
    if group.prelude:
        return
    batches = chain_sums(Schedule(group.fusion, gpu), group)
    started = {access.func for batch in batches for access in batch[0].reads}
    layout = [[each for each in group.products if any(s.func is each.func for s in batch)] for batch in batches]
    for whole in _forms(group, gpu, live=len(group.products) - len(started)):
        for form in dict.fromkeys((whole, _split(whole, group, gpu) if len(batches) == 1 else whole)):
            if (fitted := _fitted(form, group, gpu, layout)) is not None:
                yield _busy_time(fitted, group, gpu), fitted


def _forms(group: Matmuls, gpu: Gpu, live: int) -> Iterator[Form]:
    """`live` products keep their accumulators to the end."""
    in_bulk = gpu.is_hopper and all(operand.in_bulk for operand in group.operands)
    along_k = all(operand.along_k for operand in group.operands if operand.role is Role.N)
    registers = 128 if in_bulk else 64 if live < 3 else 128
    shapes = [(64, 1, False), (128, 2, False), (256, 2, False), (64, 2, True), (128, 2, True)]
    for (rows, groups, ping_pong), columns, cluster in product(shapes, (256, 192, 128, 64, 32, 16), (1, 2)):
        held = rows // (1 if ping_pong else groups) * columns * live // 128
        whole_lines = columns % 64 == 0 or along_k
        shares = cluster == 1 or (in_bulk and (along_k or columns % (64 * cluster) == 0))
        in_step = not (ping_pong and group.fusion.updated)  # an update in place has a barrier for all warp groups
        if held <= registers and whole_lines and shares and in_step:
            yield Form(rows, columns, groups, ping_pong, cluster, turned=group.turned)


def _tiles(form: Form, group: Matmuls) -> int:
    down = math.ceil(count(group.m) / (form.rows * form.cluster)) * form.cluster
    return count(group.batch) * down * math.ceil(count(group.n) / form.columns) * form.pieces


def _split(form: Form, group: Matmuls, gpu: Gpu) -> Form:
    """The form with K in as many pieces as there are idle processors for."""
    summed = group.products[0].func.reduced
    if form.ping_pong or group.reductions or group.extent(summed).constant is None:
        return form
    steps = math.ceil(count(summed) / group.line)
    wanted = max(1, min(gpu.processors // _tiles(form, group), steps // LEAST_STEPS))
    return replace(form, pieces=math.ceil(steps / math.ceil(steps / wanted)))


def _fitted(form: Form, group: Matmuls, gpu: Gpu, batches: list[list[Product]]) -> Form | None:
    """The form with as deep a ring as fits. Staging gives way, down to a ring of four."""
    operands = [{operand for each in batch for operand in group.operands_of(each)} for batch in batches]
    slot = SWIZZLE_BYTES * max(
        sum(form.rows if o.role is Role.M else form.columns for o in batch) for batch in operands
    )
    tile = 2 * form.rows * form.columns * (form.groups if form.ping_pong else 1)
    staged, fetched = sum(map(group.is_staged, group.outputs)), len(group.prefetchable) * (len(batches) == 1)
    staged, fetched = (staged, fetched) if form.pieces == 1 else (0, 0)
    passes = [n for n in (1, 2, 3, 4) if n == 1 or form.columns % (64 * n) == 0]
    for least, prefetch, number in product((4, 3, 2), (True, False), passes):
        room = gpu.shared_bytes - SIGNAL_BYTES - tile * staged // number - tile * fetched * prefetch
        if room // slot >= least:
            return replace(form, slots=min(room // slot, MOST_SLOTS), passes=number, prefetch=prefetch)
    return None


def _busy_time(form: Form, group: Matmuls, gpu: Gpu) -> float:
    """How long the busiest processor works."""
    tiles = _tiles(form, group)
    turns, size = math.ceil(tiles / gpu.processors), group.dtype.size

    def length(axes: tuple[object, ...]) -> int:
        return math.ceil(count(axes) / (group.line * form.pieces)) * group.line

    # An instruction also reads its 64 rows from shared memory, which holds up a narrow one.
    width = form.columns * (len(group.products) if len(group.operands) < 2 * len(group.products) else 1)
    flops = sum(2 * form.rows * form.columns * length(each.func.reduced) for each in group.products)
    tensor = flops * size / 2 / TENSOR_RATE * max(0.97 + 8 / width, (64 + width) / (1.4 * width))
    # Filling the ring competes with those reads, and a small tile fills more for the same work.
    tensor *= 0.7 + 0.3 * max(1, (1 / form.rows + 1 / width) / (1 / 128 + 1 / 256))
    rate = min(LONE_CACHE_RATE, CACHE_RATE * gpu.processors / min(tiles, gpu.processors))
    fetch = sum(
        (form.rows if o.role is Role.M else form.columns / form.cluster)
        * length(o.summed)
        * size
        / (rate if o.in_bulk and gpu.is_hopper else COMPUTED_RATE)
        for o in group.operands
    )
    if any(operand.is_computed for operand in group.operands):  # the producer waits for each step's loads
        fetch += max(length(operand.summed) for operand in group.operands) / group.line * MEMORY_LATENCY
    main = max(tensor, fetch) * (1 + 0.1 * max(0, 4 - form.slots) + 0.01 * (form.cluster - 1))
    if form.pieces > 1:
        partials = 4 * form.pieces * len(group.products) * count(group.results)
        return turns * main + LAUNCH + 2 * partials / MEMORY_RATE
    unfetched = len(group.whole_inputs) - len(group.prefetchable) * form.prefetch
    cost = group.epilogue_cost / 2 + 3 * len(group.outputs) + 21 * unfetched + 2 * (form.passes - 1)
    epilogue = 0.3 + form.rows * form.columns * cost / LANE_RATE * (2 if form.groups == 1 else 1)
    if not form.ping_pong:
        return turns * (main + epilogue)
    return turns * (max(main, epilogue) + EXPOSED * min(main, epilogue)) + epilogue
