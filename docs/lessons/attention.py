"""Lesson 5: causal attention on Hopper. Two matmuls and the softmax between them become one pass over the keys."""

import torch

import ingot

SHAPE, SMALL = (32, 4096, 128), (1, 200, 64)  # heads, tokens, width
TOLERANCE = {"rtol": 2e-2, "atol": 2e-2}


def f(q, k, v):
    at = torch.arange(q.shape[1], device=q.device)
    scores = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(at > at[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def inputs(shape, device):
    return [torch.randn(shape, device=device).bfloat16() for _ in range(3)]


# The planner's fusion is a plain program of several passes. With b a head, r a query, c a key and w the width:
#
#   product0[b, r, c] = sum over w of q * k           total3[b, r]      = sum over c of exp(score1 - top2)
#   score1[b, r, c]   = product0, or -inf if c > r    operand4[b, r, c] = exp(score1 - top2), rounded
#   top2[b, r]        = max over c of score1          sum5[b, r, w]     = sum over c of operand4 * v
#                                                     result6[b, r, w]  = sum5 / total3
START = ingot.Schedule.automatic


def tiles(stage, keys_at=None):
    """A block takes 128 queries, the last ones first, and goes through the keys 128 at a time."""
    if keys_at is not None:
        stage.split(keys_at, 128)
        stage.reorder([keys_at, *range(2, keys_at)])
    stage.split(1, 128)
    stage.reverse(1)
    if keys_at is not None:
        stage.reorder([3, 2])  # [b, r/128, c/128, 128 of r, ...]
    stage.parallelize(0, "block.x")
    stage.parallelize(1, "block.y")


def as_wgmma_holds_them(stage, rows_at):
    """As in lesson 4. The first product's result lies just as the second wants its left operand."""
    stage.split(rows_at + 1, 2)
    stage.split(rows_at + 1, 4)
    for factor in (8, 2, 4):
        stage.split(rows_at, factor)  # [.., group, warp, half, row, eight, lane, pair, summed]
    summed = range(rows_at + 7, len(stage.loops))
    stage.reorder([*(rows_at + at for at in (0, 1, 3, 5)), *summed, *(rows_at + at for at in (4, 2, 6))])
    for position, axis in enumerate(("thread.w", "thread.z", "thread.y", "thread.x"), start=rows_at):
        stage.parallelize(position, axis)


def fetch(operand, unused, slots):
    """TMA brings lines of 64 elements. `unused` are the loops that the operand does not depend on."""
    for position in unused:
        operand.drop(position)
    operand.split(-1, 64)
    operand.reorder([-2, -3])
    operand.tensorize(-3, "tma")
    operand.swizzle(8, 8, 64)
    operand.pipeline(slots)


def one_pass(s):
    """`online` lets the sums use the maximum so far, so the scores never leave the registers."""
    product, score, top, total, weights, weighted, result = s.stages
    q, k, v = product.cache("v0"), product.cache("v2"), weighted.cache("v18")
    for stage in (q, k, product, score, top, total, weights):
        tiles(stage, keys_at=2)
    for stage in (v, weighted):
        tiles(stage, keys_at=3)
    tiles(result)

    fetch(q, unused=(4, 2), slots=1)  # once for a tile
    fetch(k, unused=(3,), slots=2)
    v.reorder([-1, -2])
    fetch(v, unused=(3,), slots=2)
    for stage in (product, score, top, total, weights, weighted):
        as_wgmma_holds_them(stage, rows_at=3)
    as_wgmma_holds_them(result, rows_at=2)
    for stage in (product, weighted):
        stage.tensorize(7, "wgmma")
    for stage in (score, top, total, weights, result):
        stage.unroll(-3)
        stage.unroll(-2)
        stage.vectorize(-1)

    running_maximum = top.online(2)
    for stage in (k, v, product, score, top, *running_maximum, total, weights):
        stage.compute_with(weighted, 2)


def skipping(s):
    """The mask bounds the loop over the keys, and only the block on the diagonal applies it."""
    one_pass(s)
    s["sum5"].skip(2)


def taking_turns(s):
    """One warp group's softmax runs beside the other's products."""
    skipping(s)
    s["sum5"].stagger(2)


GPU = [one_pass, skipping, taking_turns]
CPU = []  # where attention is the library's
