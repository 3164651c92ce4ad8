"""How long a form of the pipelined scheduler takes."""

import math

from ingot.ir.contractions import Role
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP
from ingot.machines import WARP, Gpu
from ingot.strategies.gemm import rates
from ingot.strategies.gemm.config import Form
from ingot.strategies.gemm.problem import Matmuls, Operand
from ingot.strategies.problem import count

PEAK_RATE = 7.34e6  # 16-bit FLOPs of one processor, if nothing else held it up
IDLE_GAIN = 0.2  # the clock rises as processors fall idle
COMPUTED_RATE = 14e3  # bytes of operands that a producer warp group computes
# Of an operand's traffic, if adjacent blocks fetch the same tile. They gain less on one that outgrows the cache,
# or that is contiguous along M or N while epilogues interrupt the steps.
NEIGHBOURS_SHARE, POOR_NEIGHBOURS_SHARE = 0.42, 0.8
CACHE_BYTES = 50e6
MULTICAST_COST = 1.04  # of a tile that a whole cluster gets
ROUND_TRIP = 1.14  # of a slot, from its release until it is full again
SHALLOW = 0.05  # for each slot short of four
EXPOSED = 0.55  # of a ping-pong epilogue, since the other warp group's products slow down under it
# An epilogue's costs, in scalar instructions for each result.
OP_COST, BYTE_COST, NARROW_STORE_COST, REDUCTION_COST, PASS_COST = 0.76, 2.2, 20, 6.4, 2.2
LOAD_COST = {"": 16, "shared": 16, "cache": 6}  # of a whole input, by where it was fetched to
FURTHER_LOAD_COST = 16  # all blocks ask at once, which no cache hides. In ping-pong, the waits overlap
EPILOGUE_START = 0.49
LONE_EPILOGUE = 1.1  # one warp group hides less latency than two
PREFETCH_STEP = 0.035  # what asking the cache for one adds to each step along K
LONE_GROUP = 1.15  # one warp group is slower than two on an operand that is contiguous along N
# A deferred epilogue. Of each piece, as much can hide as the tensor cores have queued, and it still slows them down.
SLACK, DEFERRED_EXPOSED = 0.57, 0.63
HANDOVER, PIECE_START, PIECE_LATENCY, DEFERRED_NARROW_COST = 0.56, 0.03, 0.55, 15
IN_STEP = 0.15  # of a piece, for which the other blocks of a cluster wait too
CROWDED = 0.045  # what it adds to instructions half as wide, which leave it less of shared memory's time
WIDEST = 256  # columns of one instruction
CLUSTER_LAUNCH, SECOND_LAUNCH = 1.0, 0.85
PARTIALS_RATE = 1.0e6  # bytes that are written, and then read


def pipelined_time(form: Form, group: Matmuls, gpu: Gpu) -> float:
    tiles = form.tiles(group)
    turns = math.ceil(tiles / form.usable_sms(gpu))
    main = _main_loop(form, group, gpu, busy=tiles / turns / gpu.sms)
    fixed = gpu.rates.launch_us + CLUSTER_LAUNCH * (form.cluster > 1) + _partial_results(form, group) / PARTIALS_RATE
    if form.pieces > 1:
        busy = turns * main
        fixed += SECOND_LAUNCH + 4 * form.pieces * len(group.products) * count(group.results) / PARTIALS_RATE
    elif form.deferred:
        busy = _deferring(form, group, gpu, main, turns)
    elif form.ping_pong:
        epilogue, turns = _epilogue(form, group, gpu), turns + turns % form.cluster
        busy = main + epilogue + (turns - 1) * (max(main, epilogue) + EXPOSED * min(main, epilogue))
    else:
        busy = turns * (main + _epilogue(form, group, gpu))
    return fixed + rates.together(busy, group.traffic / gpu.rates.memory_bytes_per_us)


def _partial_results(form: Form, group: Matmuls) -> float:
    """The bytes that an epilogue's reductions leave for a second launch. Each warp reduces its part of a pass."""
    warps = WARP_GROUP // WARP * (1 if form.ping_pong else form.groups)
    spans = {group.m: form.rows // warps, group.n: form.columns // form.passes}
    return sum(
        4
        * count(group.results)
        * len(func.bodies)
        / math.prod(spans[axes] for axes in spans if axes[-1] in func.reduced)
        for func in group.reductions
    )


def _deferring(form: Form, group: Matmuls, gpu: Gpu, main: float, turns: int) -> float:
    """For all of a block's tiles. Only the last one's epilogue runs by itself."""
    main *= 1 + CROWDED * (WIDEST / (form.columns * len(group.products)) - 1)
    pieces = form.results / form.deferred
    narrow = DEFERRED_NARROW_COST * len(group.outputs) * (group.epilogue_lanes < 4)
    work = form.rows * form.columns * (_arithmetic(group) + narrow) / gpu.rates.scalar_ops_per_us
    slack = SLACK * min(pieces, count(group.products[0].func.reduced) / group.line / 2)  # two steps fill the queue
    exposed = work * (1 + IN_STEP * (form.cluster > 1)) - min(work, slack) * (1 - DEFERRED_EXPOSED)
    loading = pieces * PIECE_LATENCY * bool(group.whole_inputs)
    overlapping = rates.together(main, loading) + exposed + pieces * PIECE_START
    return main + (turns - 1) * overlapping + work + loading + turns * HANDOVER


def _main_loop(form: Form, group: Matmuls, gpu: Gpu, busy: float) -> float:
    """For one tile, while a share `busy` of the processors is at work."""

    def steps(summed: tuple[object, ...]) -> int:
        return math.ceil(count(summed) / (group.line * form.pieces))

    # An instruction also reads its 64 rows from shared memory, which holds up a narrow one.
    width = form.columns * (len(group.products) if len(group.operands) < 2 * len(group.products) else 1)
    flops = sum(form.rows * form.columns * SWIZZLE_BYTES * steps(each.func.reduced) for each in group.products)
    tensor = flops / PEAK_RATE * max(1, (64 + width) / (2 * width)) * (1 - IDLE_GAIN * (1 - busy))
    shared = Role.N if form.cluster > 1 else form.shared_by_neighbours(group)
    cache = own = computed = 0.0
    for operand in group.operands:
        side, axes = (form.rows, group.m) if operand.role is Role.M else (form.columns, group.n)
        line = steps(operand.summed) * SWIZZLE_BYTES
        share = _share_of_traffic(form, group, operand) if operand.role is shared else 1
        cache += min(side, count(axes)) * line * share * busy / gpu.rates.l2_bytes_per_us
        own += side * line / gpu.rates.lone_l2_bytes_per_us
        computed += 0 if operand.in_bulk and gpu.features.tma else side * line / COMPUTED_RATE
    if any(operand.is_computed for operand in group.operands):  # the producer waits for each step's loads
        computed += max(steps(operand.summed) for operand in group.operands) * gpu.rates.memory_latency_us
    waiting = sum(map(steps, {operand.summed for operand in group.operands})) * ROUND_TRIP / form.slots
    along_n = any(operand.role is Role.N and not operand.along_k for operand in group.operands)
    slowdown = LONE_GROUP if along_n and form.groups == form.cluster == 1 else 1
    slowdown *= 1 + SHALLOW * max(0, 4 - form.slots)
    asking = (form.early == "cache") * PREFETCH_STEP * steps(group.products[0].func.reduced)
    return rates.together(tensor, cache, own, computed, waiting) * slowdown + asking


def _share_of_traffic(form: Form, group: Matmuls, operand: Operand) -> float:
    if form.cluster > 1:
        return MULTICAST_COST / form.cluster
    drifts = form.ping_pong and len(group.whole_inputs) > 1  # out of step, as each block waits for its own loads
    is_poor = drifts or not (operand.along_k or form.deferred) or operand.bytes > CACHE_BYTES
    return POOR_NEIGHBOURS_SHARE if is_poor else NEIGHBOURS_SHARE


def _arithmetic(group: Matmuls) -> float:
    """What each result costs, however the epilogue is arranged."""
    stored = sum(output.buffer.dtype.size for output in group.outputs)
    return OP_COST * group.epilogue_cost + BYTE_COST * stored + REDUCTION_COST * len(group.reductions)


def _epilogue(form: Form, group: Matmuls, gpu: Gpu) -> float:
    narrow = sum(group.is_staged(out) and group.lanes(out.buffer, out.address) < 4 for out in group.outputs)
    loads = len(group.whole_inputs)
    cost = _arithmetic(group) + NARROW_STORE_COST * narrow + PASS_COST * (form.passes - 1)
    if loads:
        cost += LOAD_COST[form.early] + (0 if form.ping_pong else FURTHER_LOAD_COST * (loads - 1))
    slowdown = LONE_EPILOGUE if form.ping_pong or form.groups == 1 else 1
    return EPILOGUE_START + form.rows * form.columns * cost / gpu.rates.scalar_ops_per_us * slowdown
