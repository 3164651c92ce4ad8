"""Chooses the tile and the form, and between our kernel and the library's, from an estimate of their times.

Times are in microseconds, and the rates are an H100's. Only their ratios matter.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product

from ingot.ir.funcs import Reduce
from ingot.ir.fusion import Fusion, domain
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.machine import Gpu
from ingot.schedule import Schedule
from ingot.schedule.roles import Product, Role, products
from ingot.strategies.matmul.group import Matmuls
from ingot.strategies.matmul.scheduler import Form, chain_sums, tensor_cores
from ingot.strategies.problem import Problem, count
from ingot.strategies.recipe import Recipe

TENSOR_RATE = 6.3e6  # 16-bit FLOPs of one processor
CACHE_RATE = 88e3  # bytes from L2 to one processor, while all are busy
LONE_CACHE_RATE = 90e3
COMPUTED_RATE = 14e3  # bytes of operands that a producer warp group computes
LANE_RATE = 220e3  # scalar instructions of one processor's epilogue
MEMORY_RATE = 2.8e6  # bytes, for the whole card
EXPOSED = 0.6  # of a ping-pong epilogue, since the other warp group's products slow down under it
LAUNCH = 2.0
LIBRARY_SHARE = 0.95  # of the tensor cores' rate that the library reaches on aligned shapes
UNALIGNED_SHARE = 0.25  # of its own speed, on others
LEAST_GAIN = 1.04
SIGNAL_BYTES = 256
MOST_SLOTS = 8
MOST_RECIPES = 8
TINY = 32  # results: so few are an ordinary reduction


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    """The most promising first. There are none if the fusion is no job for tensor cores."""
    if not _is_tiled(fusion):
        return []
    return [Recipe(tensor_cores, **asdict(form)) for _, form in _ranked(fusion, gpu)[:MOST_RECIPES]]


def _is_tiled(fusion: Fusion) -> bool:
    """Tensor cores show only the sums, so nothing else may range over K, as a Func that keeps the terms does."""
    found = [each.func for each in products(fusion.funcs)]
    if not found or any(not set(domain(func)) <= set(found[0].axes) for func in fusion.funcs if func not in found):
        return False
    return count(found[0].axes) > TINY or sum(isinstance(func, Reduce) for func in fusion.funcs) > 1


def beats_library(fusion: Fusion, gpu: Gpu, computed: bool, aligned: bool) -> bool:
    """`computed` says that the library would need an operand stored first, and `aligned` that they are aligned."""
    if not products(fusion.funcs):
        return False
    group, problem = Matmuls(fusion), Problem(fusion)
    plain, traffic = group.is_plain and not computed, sum(access.bytes for access in problem.accesses)
    aligned &= group.extent(group.n).divisor * group.dtype.size % 16 == 0
    rate = TENSOR_RATE * gpu.processors * 2 / group.dtype.size * LIBRARY_SHARE
    results, library = count(group.results), 0.0
    for each in group.products:
        moved = (results + count(each.left.leaves) + count(each.right.leaves)) * group.dtype.size
        ideal = max(2 * results * count(each.func.reduced) / rate, moved / MEMORY_RATE)
        library += LAUNCH + ideal / (1 if aligned else UNALIGNED_SHARE)
    if not plain:
        fetched = sum(count(operand.value.leaves) * group.dtype.size for operand in group.operands)
        library += LAUNCH + abs(traffic - fetched + len(group.products) * results * group.dtype.size) / MEMORY_RATE
    if plain and aligned:
        return False
    ours = _ranked(fusion, gpu)[0][0] if _is_tiled(fusion) else LAUNCH + 1.5 * traffic / MEMORY_RATE
    return ours * LEAST_GAIN < library


def _ranked(fusion: Fusion, gpu: Gpu) -> list[tuple[float, Form]]:
    traffic = sum(access.bytes for access in Problem(fusion).accesses) / MEMORY_RATE
    timed = []
    for turned in (False, True):
        group = Matmuls(fusion, turned)
        if turned and count(group.n) > 64:
            break  # turning only helps to put a thin side where tiles can be narrow
        batches = chain_sums(Schedule(fusion, gpu), group)
        started = {access.func for batch in batches for access in batch[0].reads}
        layout = [[each for each in group.products if any(s.func is each.func for s in batch)] for batch in batches]
        live = len(group.products) - len(started)
        for form in _forms(group, gpu, live, turned):
            if (fitted := _fitted(form, group, gpu, layout)) is not None:
                busy = _busy_time(fitted, group, gpu)
                timed.append((LAUNCH + max(busy, traffic) + 0.1 * min(busy, traffic), fitted))
    return sorted(timed, key=lambda pair: pair[0])


def _forms(group: Matmuls, gpu: Gpu, live: int, turned: bool) -> Iterator[Form]:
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
            yield Form(rows, columns, groups, ping_pong, cluster, turned=turned)


def _fitted(form: Form, group: Matmuls, gpu: Gpu, batches: list[list[Product]]) -> Form | None:
    """The form with as deep a ring as fits. Staging gives way, down to a ring of four."""
    operands = [{operand for each in batch for operand in group.operands_of(each)} for batch in batches]
    slot = SWIZZLE_BYTES * max(
        sum(form.rows if o.role is Role.M else form.columns for o in batch) for batch in operands
    )
    tile = 2 * form.rows * form.columns * (form.groups if form.ping_pong else 1)
    staged, fetched = sum(map(group.is_staged, group.outputs)), len(group.prefetchable) * (len(batches) == 1)
    passes = [n for n in (1, 2, 3, 4) if n == 1 or form.columns % (64 * n) == 0]
    for least, prefetch, number in product((4, 3, 2), (True, False), passes):
        room = gpu.shared_bytes - SIGNAL_BYTES - tile * staged // number - tile * fetched * prefetch
        if room // slot >= least:
            return replace(form, slots=min(room // slot, MOST_SLOTS), passes=number, prefetch=prefetch)
    return None


def _busy_time(form: Form, group: Matmuls, gpu: Gpu) -> float:
    """How long the busiest processor works."""
    tiles = count(group.batch) * math.ceil(count(group.m) / (form.rows * form.cluster)) * form.cluster
    tiles *= math.ceil(count(group.n) / form.columns)
    turns, size = math.ceil(tiles / gpu.processors), group.dtype.size

    def length(axes: tuple[object, ...]) -> int:
        return math.ceil(count(axes) / group.line) * group.line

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
    main = max(tensor, fetch) * (1 + 0.1 * max(0, 4 - form.slots) + 0.01 * (form.cluster - 1))
    unfetched = len(group.whole_inputs) - len(group.prefetchable) * form.prefetch
    cost = group.epilogue_cost / 2 + 3 * len(group.outputs) + 21 * unfetched + 2 * (form.passes - 1)
    epilogue = 0.3 + form.rows * form.columns * cost / LANE_RATE * (2 if form.groups == 1 else 1)
    if not form.ping_pong:
        return turns * (main + epilogue)
    return turns * (max(main, epilogue) + EXPOSED * min(main, epilogue)) + epilogue
