"""Lesson 1: a pointwise kernel. It does almost no arithmetic, so all that counts is how it moves memory."""

import torch

SHAPE, SMALL = (16384, 4096), (5, 200)


def f(x, bias):
    return (x + bias).relu()  # two stages, `add_0` and `relu_1`, each with the loops [row, column]


def inputs(shape, device):
    return [torch.randn(size, device=device).bfloat16() for size in (shape, shape[1:])]


def thread_per_row(s):
    """Parallel, but neighbouring threads are a row apart, so each load of a warp touches 32 lines of the cache."""
    added, out = s.stages
    out.split(0, 128)  # [row/128, 128, column]
    out.parallelize(0, "block.x")
    out.parallelize(1, "thread.x")
    added.compute_at(out, -1)  # one sum at a time, in a register


def thread_per_element(s):
    """Neighbouring threads take neighbouring elements. Each has only 2 bytes in flight, too few to hide latency."""
    added, out = s.stages
    out.merge(0)  # [row*column]
    out.split(0, 256)
    out.parallelize(0, "block.x")
    out.parallelize(1, "thread.x")
    added.compute_at(out, -1)


def vector_per_thread(s):
    """Each thread moves 8 elements in one 16-byte access. The bias's index, `i % columns`, is a run of 8 too."""
    added, out = s.stages
    out.merge(0)
    out.split(0, 8)
    out.split(0, 256)  # [block, 256, 8]
    out.parallelize(0, "block.x")
    out.parallelize(1, "thread.x")
    out.vectorize(2)
    added.compute_at(out, -1)


def fused(s):
    """One core, one element at a time. Without `compute_at`, all of `add_0` would be kept, and that is refused."""
    added, out = s.stages
    added.compute_at(out, -1)


def vectors_on_every_core(s):
    """A row is a task for a core, which takes 16 elements at a time."""
    added, out = s.stages
    out.split(1, 16)
    out.parallelize(0, "block.x")
    out.vectorize(-1)
    added.compute_at(out, -1)


GPU = [thread_per_row, thread_per_element, vector_per_thread]
CPU = [fused, vectors_on_every_core]
