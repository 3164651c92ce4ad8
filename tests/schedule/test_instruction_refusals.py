"""The refusals of `tensorize`, `pipeline`, `absorb` and `drop`, and of the axes `cluster` and `producer`."""

import math

import pytest
import torch
from torch.nn import functional

import ingot
from ingot import ScheduleError
from ingot.index import Symbol, Var
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Map
from ingot.ir.fusion import Fusion, Output
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import load
from ingot.lower import lower
from ingot.machines import gpu_tables
from ingot.schedule import Schedule
from ingot.strategies import Recipe
from ingot.strategies.gemm.skinny import streamed

# Tiles of 64 by 64 for one warp group. The loops of `total` come to
# [block, block, k/64, three of threads, 64, 8, 2, 2], and those of an operand to [block, k/64, 64, 64].
PRODUCT = """
total, result = s["sum0"], s.stages[-1]
left, right = total.cache_read("in0"), total.cache_read("in1")
total.split(2, 64)
total.split(1, 64); total.split(2, 8); total.split(3, 2)
total.split(0, 64); total.split(1, 16); total.split(2, 8)
total.reorder([0, 4, 8, 1, 3, 6, 9, 5, 2, 7])
for at, axis in {0: "block.x", 1: "block.y", 3: "thread.z", 4: "thread.y", 5: "thread.x"}.items():
    total.parallelize(at, axis)
s.transform_like(total, [result])
for operand in (left, right):
    operand.split(1, 64); operand.split(0, 64); operand.compute_at(total, 2)
    operand.swizzle(8, 8, 64); operand.pipeline(3)
left.tensorize(2, "tma")
right.tensorize(2, "tma")
total.tensorize(6, "wgmma")
"""
COPY, MULTIPLY = 'left.tensorize(2, "tma")', 'total.tensorize(6, "wgmma")'
LEFT_IN_BULK = "`in0_cache` cannot copy its loops from 2 on in bulk"
ON_TENSOR_CORES = "`sum0` cannot give tensor cores its loops from 6 on"


def product(a, b):
    return (a[:, None, :] * b[None]).sum(-1, dtype=torch.float32)


def biased_sum(x, y):
    return x.sum(1) + y


def matrix(rows=128, columns=128):
    return torch.zeros(rows, columns, dtype=torch.bfloat16)


def lowered(s, steps):
    s.restart()
    exec(steps, {"s": s, **dict(zip("ab", s.stages, strict=False))})
    return lower(s.stages[0].schedule)


def assert_refused(s, steps, *parts):
    with pytest.raises(ScheduleError) as caught:
        lowered(s, steps)
    assert all(part in str(caught.value) for part in parts), caught.value


def planned(f, *args):
    return ingot.Schedule.automatic(f, *args, target="sm_90a")


def edited(old, new):
    assert PRODUCT.count(old) == 1
    return PRODUCT.replace(old, new)


@pytest.fixture(scope="module")
def matmul():
    return planned(product, matrix(), matrix())


@pytest.fixture(scope="module")
def row_sum():
    return planned(biased_sum, torch.zeros(64, 64), torch.zeros(64))


@pytest.mark.parametrize(
    "steps",
    [
        PRODUCT,
        edited(COPY, "left.split(2, 32); " + COPY),
        edited(COPY, 'left.split(2, 64); left.tensorize(3, "tma")'),
        edited(COPY, 'left.merge(2); left.split(2, 128); left.parallelize(3, "producer")'),
        edited(MULTIPLY, "total.split(7, 4); " + MULTIPLY),
    ],
    ids=["as it is", "two boxes", "a loop of one", "copied by threads", "columns split evenly"],
)
def test_the_neighbours_of_the_refused_products_are_accepted(matmul, steps):
    (kernel,) = lowered(matmul, steps).kernels
    assert int(kernel.thread.extent) == 256
    assert len(kernel.tensor_maps) == steps.count('"tma"')


ON_A_PRODUCT = {
    "a producer loop of another length": (
        edited(COPY, 'left.parallelize(3, "producer")'),
        "`in0_cache` cannot bind loop 3 to producer: that takes a loop of 128",
        "split the loop",
    ),
    "a producer loop beside a bulk copy": (
        edited(COPY, 'left.split(2, 128, inner=False); left.parallelize(2, "producer"); left.tensorize(3, "tma")'),
        "`in0_cache` cannot bind loop 2 to producer",
        "not copied in bulk",
    ),
    "a pipelined sum": (
        PRODUCT + "total.pipeline(3)",
        "`sum0` cannot be pipelined: only a cached value that is computed from inputs alone",
        "Cache the loads",
    ),
    "a pipelined stage that reads another": (
        PRODUCT + 'left.cache_read("in0")',
        "`in0_cache` cannot be pipelined: only a cached value that is computed from inputs alone",
        "Cache the loads",
    ),
    "a pipelined stage in registers": (
        PRODUCT + 'left.store_in("registers")',
        "`in0_cache` cannot use 'registers' memory: it is pipelined",
        "Leave out one of the steps",
    ),
    "a ring along an unrolled loop": (
        PRODUCT + "left.compute_at(total, 6)",
        "`in0_cache` cannot be pipelined at loop 6 of `sum0`: the loops that it shares with all its readers",
        "Compute it at the outer reduction loop",
    ),
    "a pipelined stage on the consumers' threads": (
        edited(COPY, 'left.split(2, 16); left.parallelize(2, "thread.z")'),
        "`in0_cache` cannot be pipelined with loop i0%64/16 on thread.z: the producer's threads compute it",
        'Bind its threads to "producer"',
    ),
    "turns that the reader does not take": (
        edited(COPY, 'left.split(2, 32); left.parallelize(2, "thread.w")'),
        "`in0_cache` cannot be pipelined: a reader does not bind i0%64/32 as it does",
        "Bind that loop alike in both",
    ),
    "a sum across a cluster beside a ring": (
        edited(MULTIPLY, 'total.split(6, 32); total.parallelize(6, "cluster"); total.tensorize(7, "wgmma")'),
        "`in0_cache` cannot be pipelined along r0/64: other stages exchange data among more threads",
        "Keep each exchange within a warp group",
    ),
    "a box that is part of a slot": (
        edited(COPY, 'left.split(2, 8); left.tensorize(3, "tma")'),
        "`in0_cache` cannot copy its loops from 3 on in bulk: they must be the loops of one slot, and i0%64/8 is one",
        "Tensorize from the first loop that it does not share",
    ),
    "boxes across slots": (
        edited(COPY, 'left.tensorize(1, "tma")'),
        "`in0_cache` cannot copy its loops from 1 on in bulk: they must be the loops of one slot, and r0/64 is not",
        "Tensorize from the first loop that it does not share",
    ),
    "a box that skips rows": (
        edited(COPY, "left.split(2, 8); left.reorder([3, 2]); " + COPY),
        f"{LEFT_IN_BULK}: each side of a box must walk one axis of the tensor",
        "leave out tensorize",
    ),
    "a ragged box": (
        edited(COPY, "left.split(2, 24); " + COPY),
        f"{LEFT_IN_BULK}: loop i0%64 is split raggedly",
        "leave out tensorize",
    ),
    "a reorder after tensorize": (
        PRODUCT + "total.reorder([8, 7])",
        "`sum0` cannot run loop r0%64 as one instruction: those loops have been reordered since",
        "Take tensorize last",
    ),
    "a ragged step of K": (
        edited(MULTIPLY, "total.split(6, 48); " + MULTIPLY),
        f"{ON_TENSOR_CORES}: loop r0%64 is split raggedly, and `in0_cache` holds no zeros past its end",
        "leave out tensorize",
    ),
    "ragged tiles of columns": (
        edited(MULTIPLY, "total.split(7, 3); " + MULTIPLY),
        f"{ON_TENSOR_CORES}: a ragged split runs past the end of loop i1%64 of `in1_cache`",
        "leave out tensorize",
    ),
    "rows inside columns": (
        edited("5, 2, 7])", "5, 2, 7]); total.split(7, 2); total.reorder([7, 4, 5, 6, 8, 3])"),
        f"{ON_TENSOR_CORES}: its loops over rows must lie outside those over columns",
        "the lesson on matmuls",
    ),
}


@pytest.mark.parametrize("case", ON_A_PRODUCT)
def test_on_a_product(matmul, case):
    assert_refused(matmul, *ON_A_PRODUCT[case])


@pytest.mark.parametrize(
    ("view", "columns", "reason", "way_out"),
    [
        (lambda a: a.roll(1, 0), 128, "the tensor is not strided along its axes", "leave out tensorize"),
        (lambda a: functional.pad(a, (0, 64)), 64, "it computes or masks what it loads", 'threads to "producer"'),
    ],
    ids=["rolled", "padded"],
)
def test_a_bulk_copy_needs_a_plain_tensor(view, columns, reason, way_out):
    s = planned(lambda a, b: product(view(a), b), matrix(128, columns), matrix())
    assert_refused(s, PRODUCT, f"{LEFT_IN_BULK}: {reason}", way_out)


def test_a_loop_of_wgmma_may_hold_other_work():
    def f(a, b, c):
        return product(a, b) + c

    args = [torch.randint(-3, 4, (128, 128)).to(dtype) for dtype in (torch.bfloat16, torch.bfloat16, torch.float32)]
    s = planned(f, *args)
    lowered(s, PRODUCT + 'bias = result.cache_read("in2"); bias.compute_with(total, 2)')
    assert torch.equal(s.compile()(*args), f(*args))


ON_A_ROW_SUM = [
    ('a.absorb("v1")', "`sum0` cannot absorb v1: that is not the only use of this sum", "Choose such an `add`"),
    ('b.absorb("v3")', "`result1` cannot absorb v3", "Choose such an `add`"),
    ('a.absorb("v3"); a.absorb("v3")', "`sum0` cannot absorb v3", "Choose such an `add`"),
    (
        'a.absorb("v3"); a.parallelize(1, "thread.x")',
        "`sum0` cannot start from the value that it absorbed: each thread that shares reduction loop r0",
        "rfactor",
    ),
    ("a.drop(1)", "`sum0` cannot drop loop 1: its iterations differ", "Keep the loop"),
    ("b.drop(0)", "`result1` cannot drop loop 0: its iterations differ, or are all stored", "Keep the loop"),
    ('a.parallelize(0, "producer")', "`sum0` cannot bind loop 0 to producer: that takes a loop of 128", "thread.x"),
    ('a.parallelize(1, "producer")', "`sum0` cannot bind loop 1 to producer: it is a reduction loop", "thread.x"),
    (
        'a.cache_read("in0").pipeline(2)',
        "`in0_cache` cannot be pipelined: its readers have 1 threads, and not whole warp groups",
        "Give them a multiple of 128",
    ),
    (
        'c = a.cache_read("in0"); c.reverse(1); c.pipeline(2)',
        "`in0_cache` cannot be tensorized or pipelined: its loop r0 is reversed or aligned",
        "Leave out one of the steps",
    ),
    ('a.tensorize(0, "mma")', "`sum0` cannot run loop i0 as one instruction", "from a reduction loop on"),
    (
        'b.parallelize(0, "thread.x"); a.cache_read("in0").tensorize(0, "tma")',
        "`in0_cache` cannot copy its loops from 0 on in bulk: it must be pipelined, or else copy a stage to one output",
        "Use pipeline, or cache_write",
    ),
]


@pytest.mark.parametrize(("steps", "what", "way_out"), ON_A_ROW_SUM)
def test_on_a_row_sum(row_sum, steps, what, way_out):
    assert_refused(row_sum, steps, what, way_out)


def test_a_bulk_store_needs_whole_warps():
    s = ingot.Schedule(lambda x: x + 1, matrix(64, 64), target="sm_90a")
    steps = 'c = a.cache_write(); c.store_in("shared"); c.swizzle(8, 8, 64); a.tensorize(0, "tma")'
    assert_refused(s, steps, "`add_0` cannot copy its loops from 0 on in bulk: whole warps", "a multiple of 32")
    assert lowered(s, steps + '; c.parallelize(1, "thread.x")').kernels[0].tensor_maps


def test_a_loop_with_no_maximum_cannot_be_kept_on_the_chip():
    i = Var("i", Symbol("n", 2, math.inf) * 1)
    source, result = (Buffer(name, DType.F32, i.extent, Memory.GLOBAL, 16) for name in ("in0", "out1"))
    copy = Map(name="copy", axes=(i,), body=load(source, i * 1))
    fusion = Fusion("copy", (source, result), (copy,), (Output(copy, 0, result, i * 1),))
    s = Schedule(fusion, gpu_tables()["sm_90a"])
    s["copy"].cache_read("in0")
    with pytest.raises(ScheduleError, match=r"`in0_cache` cannot keep loop i on the chip: .* Compute it inside that"):
        lower(s)


def test_operands_in_registers_must_lie_in_whole_words(matmul):
    inner = matmul.stages[0].schedule
    thin = Recipe(streamed, tile_m=16, tile_n=8, warps=4, runs=1, run=8).schedule(inner.fusion, inner.machine)
    backwards = list(reversed(range(len(thin["cached"].loops))))
    steps = f"{thin}\ns['cached'].order_storage({backwards})"
    assert_refused(matmul, steps, "`sum0` cannot give tensor cores its loops", "not in whole words of fixed registers")
