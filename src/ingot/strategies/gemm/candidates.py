"""The forms that the pipelined scheduler can give a group, and how long each would take."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ingot.index import ZERO
from ingot.ir.contractions import Product, Role
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.strategies.gemm.chains import chain_sums
from ingot.strategies.gemm.config import BAND, Form
from ingot.strategies.gemm.cost import pipelined_time
from ingot.strategies.gemm.problem import Matmuls
from ingot.strategies.problem import count

WIDE_ENOUGH = 0.6  # of a full band
SIGNAL_BYTES = 256
MOST_SLOTS = 8
PIECES = 8, 16, 32  # of a deferred epilogue: results for each thread
BY_COLUMNS = 16  # the only piece of one that reduces: a vector in each of a thread's two rows
MOST_FETCHED = 64  # bytes of a piece's inputs, which a thread holds beside its sums
FEWEST_RESULTS, MOST_BRANCHES = 32, 256  # in a thread's epilogue. Some layouts have no form with fewer results
LEAST_STEPS = 4  # along K, in one piece of a split sum


def timed_forms(group: Matmuls, gpu: Gpu) -> Iterator[tuple[float, Form]]:
    if group.prelude:
        return
    batches = chain_sums(Schedule(group.fusion, gpu), group)
    started = {access.func for batch in batches for access in batch[0].reads}
    layout = [[each for each in group.products if any(s.func is each.func for s in batch)] for batch in batches]
    can_stage = bool(group.prefetchable) and len(batches) == 1
    for whole in _forms(group, gpu, live=len(group.products) - len(started)):
        for form in dict.fromkeys((whole, _split(whole, group, gpu) if len(batches) == 1 else whole)):
            if form.pieces == 1 and not _assembles_quickly(form, group):
                continue
            # Asking the cache pays only where an epilogue would otherwise hold up the block's next tile.
            can_ask = bool(group.whole_inputs) and not form.ping_pong and form.tiles(group) > gpu.sms
            places = [""] + ["cache"] * can_ask + ["shared"] * can_stage
            for early in places if form.pieces == 1 else places[:1]:
                if (fitted := _fitted(replace(form, early=early), group, gpu, layout)) is not None:
                    yield from ((pipelined_time(way, group, gpu), way) for way in _orders(fitted, group))
        for form in _deferring(whole, group, gpu) if len(batches) == 1 else ():
            if (fitted := _fitted(form, group, gpu, layout)) is not None:
                yield from ((pipelined_time(way, group, gpu), way) for way in _orders(fitted, group))


def _forms(group: Matmuls, gpu: Gpu, live: int) -> Iterator[Form]:
    """`live` products keep their accumulators to the end."""
    in_bulk = gpu.features.tma and all(operand.in_bulk for operand in group.operands)
    along_k = all(operand.along_k for operand in group.operands if operand.role is Role.N)
    # For accumulators, in each thread. Only a producer of bulk copies can spare its own, but three products need them.
    registers = 128 if in_bulk or live >= 3 else 64
    shapes = [(64, 1, False), (128, 2, False), (256, 2, False), (64, 2, True), (128, 2, True)]
    for (rows, groups, ping_pong), columns, cluster in product(shapes, (256, 192, 128, 64, 32, 16), (1, 2, 4)):
        whole_lines = columns % 64 == 0 or along_k
        form = Form(rows, columns, groups, ping_pong, cluster, turned=group.turned)
        shares = cluster == 1 or (in_bulk and columns >= 8 * cluster)
        # Ping-pong needs a second tile to overlap with, and an update in place has a barrier for all warp groups.
        takes_turns = form.tiles(group) > gpu.sms and not group.fusion.updated
        if form.results * live <= registers and whole_lines and shares and (takes_turns or not ping_pong):
            yield form


def _assembles_quickly(form: Form, group: Matmuls) -> bool:
    """Where a symbolic N cuts a tile, each access of the unrolled epilogue is a branch. Hundreds take minutes."""
    length = group.extent(group.n)
    if length.constant is not None or length % form.columns is ZERO:
        return True
    accesses = len(group.whole_inputs) + len(group.outputs) + len(group.reductions)
    return form.results <= FEWEST_RESULTS or form.results * accesses <= MOST_BRANCHES


def _deferring(form: Form, group: Matmuls, gpu: Gpu) -> list[Form]:
    """The form with its epilogue under the next tile's steps. The rounded sums take the producer's spare registers."""
    has_registers = gpu.features.register_reallocation and all(operand.in_bulk for operand in group.operands)
    is_wide = form.groups == 2 and not form.ping_pong and form.columns % 64 == 0
    if not (has_registers and is_wide and group.can_defer and form.tiles(group) > form.usable_sms(gpu)):
        return []
    fetched = sum(load.dtype.size for load in group.whole_inputs)
    pieces = [BY_COLUMNS] * (form.rows == 128) if group.reductions else PIECES
    return [replace(form, deferred=results) for results in pieces if results * fetched <= MOST_FETCHED]


def _orders(form: Form, group: Matmuls) -> list[Form]:
    """The form with its bands running each way that suits the cache: they are wide, or all that there is."""
    ways = {}
    for way, axes in ((form, group.m), (replace(form, down=False), group.n)):
        ways[way] = min(1, way.band(group) * way.span(way.down) / min(BAND, count(axes)))
    wide = [way for way, share in ways.items() if share >= min(WIDE_ENOUGH, max(ways.values()))]
    return wide[:1] if form.cluster > 1 else list({way.shared_by_neighbours(group): way for way in wide}.values())


def _split(form: Form, group: Matmuls, gpu: Gpu) -> Form:
    """The form with K in as many pieces as there are idle processors for."""
    summed = group.products[0].func.reduced
    if form.ping_pong or group.reductions or group.extent(summed).constant is None:
        return form
    steps = math.ceil(count(summed) / group.line)
    wanted = max(1, min(form.usable_sms(gpu) // form.tiles(group), steps // LEAST_STEPS))
    return replace(form, pieces=math.ceil(steps / math.ceil(steps / wanted)))


def _fitted(form: Form, group: Matmuls, gpu: Gpu, batches: list[list[Product]]) -> Form | None:
    """The form with as deep a ring as fits. Staging gives way, down to a ring of four."""
    operands = [{operand for each in batch for operand in group.operands_of(each)} for batch in batches]
    slot = SWIZZLE_BYTES * max(
        sum(form.rows if o.role is Role.M else form.columns for o in batch) for batch in operands
    )
    tile = 2 * form.rows * form.columns * (form.groups if form.ping_pong else 1)
    staged = len(group.roundings) if form.deferred else sum(map(group.is_staged, group.outputs)) * (form.pieces == 1)
    fetched = len(group.prefetchable) if form.early == "shared" else 0
    passes = [n for n in (1, 2, 3, 4) if n == 1 or form.columns % (64 * n) == 0]
    for least, number in product((4, 3, 2), passes):
        room = gpu.shared_bytes - SIGNAL_BYTES - tile * staged // number - tile * fetched
        if room // slot >= least:
            return replace(form, slots=min(room // slot, MOST_SLOTS), passes=number)
    return None
