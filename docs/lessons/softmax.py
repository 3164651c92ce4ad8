"""Lesson 3: a softmax. Its stages need each other's complete rows, so the question is where a row waits in between."""

import torch

SHAPE, SMALL = (16384, 4096), (5, 200)


def f(x):
    return x.softmax(1)  # five stages: the maximum, the exponentials, their sum, its reciprocal, and the product


def inputs(shape, device):
    return [torch.randn(shape, device=device).bfloat16()]


def through_global_memory(s):
    """A block for each row. The exponentials go to global memory as float32, so their readers are a second launch."""
    top, weights, *_ = s.stages
    top.split(1, 256)  # [row, k/256, 256]
    top.parallelize(0, "block.x")
    top.parallelize(2, "thread.x")
    s.transform_like(top)  # every other stage takes those loops, as far as it has the axes
    weights.store_in("global")


def weights_in_registers(s):
    """One launch. Each thread keeps the exponentials that it computed, which needs their loop unrolled."""
    top = s.stages[0]
    top.split(1, 256)
    top.parallelize(0, "block.x")
    top.unroll(1)
    top.parallelize(2, "thread.x")
    s.transform_like(top)
    s.inline_most()


def row_in_registers(s):
    """The row is read once, in 16-byte vectors, and both the maximum and the exponentials use that copy."""
    top = s.stages[0]
    top.cache_read("in0")
    top.split(1, 8)
    top.split(1, 128)  # [row, k/1024, 128, 8]
    top.parallelize(0, "block.x")
    top.unroll(1)
    top.parallelize(2, "thread.x")
    top.vectorize(3)
    s.transform_like(top)
    s.inline_most()


def row_by_row(s):
    """All five stages share the loop over rows, so one row of exponentials is kept at a time."""
    s.inline_most()


def vectors_on_every_core(s):
    """Both reductions get an accumulator for each lane."""
    top, _, total, _, _ = s.stages
    top.split(1, 16)  # [row, k/16, 16]
    top.parallelize(0, "block.x")
    s.transform_like(top)
    by_lane = top.rfactor([1])
    total.rfactor([1])
    by_lane.vectorize(-1)
    s.transform_like(by_lane, [stage for stage in s.stages if stage not in (top, total)])
    s.inline_most()


GPU = [through_global_memory, weights_in_registers, row_in_registers]
CPU = [row_by_row, vectors_on_every_core]
