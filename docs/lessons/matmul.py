"""Lesson 4: a fused matmul. The same loops, split ever more finely, end up as one tensor-core instruction."""

import torch

import ingot

SHAPE, SMALL = (2048, 512, 1024), (72, 80, 128)  # M, K, N
TOLERANCE = {"rtol": 2e-2, "atol": 2e-2}


def f(a, b):
    return (a[:, None, :] * b[None]).sum(-1, dtype=torch.float32).relu()


def inputs(shape, device):
    m, k, n = shape
    return [(torch.randn(rows, k, device=device) / k**0.25).bfloat16() for rows in (m, n)]


# The planner's fusion: `sum0` has the loops [m, n, k] and `result1` has [m, n]. "v0" and "v2" are the two loads.
START = ingot.Schedule.automatic


def thread_per_result(s):
    """Each thread reads a row of both operands, so every element is loaded thousands of times."""
    total, result = s.stages
    result.split(1, 32)
    result.parallelize(0, "block.y")
    result.parallelize(1, "block.x")
    result.parallelize(2, "thread.x")
    total.compute_at(result, -1)


def tiles(stage):
    """A block takes 128 by 128 results."""
    stage.split(1, 128)
    stage.split(0, 128)
    stage.reorder([0, 2, 1])  # [m/128, n/128, 128, 128, ...]
    stage.parallelize(0, "block.y")
    stage.parallelize(1, "block.x")


def as_the_instruction_holds_them(stage):
    """Two warp groups of four warps take 16 rows a warp. A thread has two rows, and two of every 8 columns."""
    stage.split(3, 2)
    stage.split(3, 4)
    for factor in (8, 2, 4):
        stage.split(2, factor)  # [.., group, warp, half, row, eight, lane, pair, ...]
    stage.reorder([2, 3, 5, 7, 6, 4, 8])
    for position, axis in enumerate(("thread.w", "thread.z", "thread.y", "thread.x"), start=2):
        stage.parallelize(position, axis)


def tensor_cores(s, copy="threads", instruction="mma"):
    """A third warp group loads operand tiles into pipeline stages, while two multiply."""
    total, result = s.stages
    operands = total.cache("v0"), total.cache("v2")
    for stage in (total, result, *operands):
        tiles(stage)
    for stage in (total, result):
        as_the_instruction_holds_them(stage)
    total.split(-1, 64)
    total.reorder([9, 2, 3, 4, 5, 10, 6, 7, 8])  # [block, block, k/64, threads..., 64, eight, half, pair]
    total.tensorize(7, instruction)
    for operand, other_side in zip(operands, (3, 2), strict=True):
        operand.drop(other_side)
        operand.split(-1, 64)
        operand.reorder([3, 2])  # [block, block, k/64, 128, 64]
        if copy == "tma":
            operand.tensorize(3, "tma")
        else:
            operand.merge(3)
            operand.split(3, 8)
            operand.split(3, 128)
            operand.unroll(3)
            operand.parallelize(4, "producer")
            operand.vectorize(5)
        operand.swizzle(8, 8, 64)  # so that a column of the tile lies in different banks
        operand.pipeline(4)
        operand.compute_at(total, 2)
    result.unroll(6)
    result.unroll(7)
    result.vectorize(8)


def bulk_copies_and_wgmma(s):
    """On Hopper, TMA fetches whole tiles, and a warp group multiplies straight from shared memory."""
    tensor_cores(s, "tma", "wgmma")


def vectors_along_k(s):
    """Each of 16 lanes sums its own products."""
    total, result = s.stages
    total.split(2, 16)
    total.parallelize(0, "block.x")
    partial = total.rfactor([2])
    partial.vectorize(-1)
    s.transform_like(total, [result])
    s.inline_most()


GPU = [thread_per_result, tensor_cores, bulk_copies_and_wgmma]
CPU = [vectors_along_k]
