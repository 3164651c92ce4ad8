"""Lesson 2: a reduction. Several threads must share each result, so that together they read memory in order."""

import torch

SHAPE, SMALL = (16384, 4096), (5, 200)
TOLERANCE = {"rtol": 1e-5, "atol": 0}  # each schedule adds in its own order


def f(x):
    return (x + 1).sum(1)  # `add_0` has the loops [row, k], and `sum_1` the same with k marked `reduce`


def inputs(shape, device):
    return [torch.randn(shape, device=device)]


def thread_per_row(s):
    """No thread needs another, but a warp reads 32 different rows at once."""
    added, total = s.stages
    total.split(0, 128)  # [row/128, 128, k]
    total.parallelize(0, "block.x")
    total.parallelize(1, "thread.x")
    added.compute_at(total, -1)


def warp_per_row(s):
    """Each lane sums every 32nd element, four loads at a time. Shuffles then add up the 32 partial sums."""
    added, total = s.stages
    total.split(1, 32)
    total.split(1, 4)  # [row, k/128, 4, 32]
    partial = total.rfactor([-3, -2])  # `partial` reduces those two loops, and `total` is left with [row, 32]
    for stage in (partial, total):
        stage.parallelize(0, "block.x")
        stage.parallelize(-1, "thread.x")
    partial.unroll(-2)
    added.compute_at(partial, -1)


def vectors_and_four_warps(s):
    """Loads of 16 bytes. A reduction loop may be bound to threads without rfactor: they combine once, at the end."""
    added, total = s.stages
    total.split(1, 4)
    total.split(1, 128)
    total.split(1, 4)  # [row, k/2048, 4, 128, 4]
    total.parallelize(0, "block.x")
    total.unroll(2)
    total.parallelize(3, "thread.x")
    total.vectorize(4)
    added.compute_at(total, -1)


def fused(s):
    """One accumulator, so each addition waits for the one before."""
    added, total = s.stages
    added.compute_at(total, -1)


def accumulator_per_lane(s):
    """rfactor gives each of 32 lanes a sum of its own, and the rows go to different cores."""
    added, total = s.stages
    total.split(1, 32)  # [row, k/32, 32]
    total.parallelize(0, "block.x")
    partial = total.rfactor([1])
    partial.vectorize(-1)
    added.compute_at(partial, -1)


GPU = [thread_per_row, warp_per_row, vectors_and_four_warps]
CPU = [fused, accumulator_per_lane]
