"""Every refusal names the stage, the loop and a way out."""

import pytest
import torch

import ingot
from ingot import ScheduleError

X = torch.zeros(64, 64)


def row_sum(x):
    return (x + 1).sum(1)


def turned(x):
    return (x + 1).T * 2


def centred(x):
    return x - x.sum(1, keepdim=True)


def siblings(x):
    return x + 1, x.sum(1)


def doubled_in_place(x):
    before = x + 1
    x.mul_(2)
    return before


def refusal(f, steps, x=X, target="sm_90a", make=ingot.Schedule, **keywords):
    s = make(f, x, target=target, **keywords)
    s.restart()
    with pytest.raises(ScheduleError) as caught:
        exec(steps, {"s": s, **dict(zip("abcd", s.stages, strict=False))})
        s.compile()
    return str(caught.value)


def assert_says(message, *parts):
    assert all(part in message for part in parts), message


ON_A_ROW_SUM = [
    ("b.split(2, 4)", "`sum_1` cannot split loop 2: it has 2 loops", "Print the stage"),
    ("b.inline()", "`sum_1` cannot be inlined: it is an output", "cache_write"),
    ("b.split(1, 4); a.inline()", "`add_0` cannot be inlined: other steps may rest", "Take inline first"),
    ("b.jam(1)", "`sum_1` cannot jam loop 1: its iterations depend on each other", "Unroll it instead"),
    ("b.jam(0)", "`sum_1` cannot jam loop i0: it holds more than one vector loop", "Inline the other stages"),
    ("b.split(1, 0)", "`sum_1` cannot split loop 1: the factor is 0", "Give one from 1"),
    ("b.unroll(1); b.split(1, 4)", "`sum_1` cannot split loop 1: it is already unroll", "Bind each loop last"),
    ("a.merge(1, 0)", "`add_0` cannot merge loops 1 to 0", "Swap the positions"),
    ("b.merge(0)", "`sum_1` cannot merge loops 0 to 1: some are reduction loops", "rfactor"),
    ("b.reorder([0, -2])", "`sum_1` cannot reorder loops [0, -2]: a loop is named twice", "Name each once"),
    ("b.bound(1, 32)", "`sum_1` cannot bound loop 1: its extent 64 can reach 64", "Split it instead"),
    ("b.parallelize(0, 'warp')", "`sum_1` cannot bind loop 0 to warp: sm_90a has no such axis", "thread.x"),
    ("a.parallelize(0, 'block.x'); a.parallelize(1, 'block.x')", "`add_0` cannot bind loop 1 to block.x", "Merge"),
    ("b.parallelize(1, 'block.x')", "`sum_1` cannot bind loop 1 to block.x: it is a reduction loop", "rfactor"),
    ("a.merge(0); a.unroll(0)", "`add_0` cannot unroll loop 0: its extent 4096 is over 1024", "Split it first"),
    ("a.vectorize(0)", "`add_0` cannot vectorize loop 0: it is not the innermost", "Reorder it"),
    ("a.align(1, 'in0', 0)", "`add_0` cannot align loop 1 to 'in0': there are 0 lanes", "Give from 1 to 1024"),
    ("a.align(0, 'in0', 4)", "`add_0` cannot align loop 0 to 'in0': it is not an axis that runs", "Take align first"),
    ("a.occupy(17)", "`add_0` cannot occupy an SM with 17 blocks: that takes a GPU", "Leave out the step"),
    ("b.prefetch('in0', a, 0)", "`sum_1` cannot prefetch 'in0' during loop 0 of `add_0`: that takes", "s.definition"),
    ("b.rfactor([0])", "`sum_1` cannot rfactor loop 0: it is not a reduction loop", "marked `reduce`"),
    ("a.compute_at(b, 0); b.rfactor([1])", "`sum_1` cannot rfactor", "Take rfactor before compute_at"),
    ("b.compute_at(a, 0)", "`sum_1` cannot compute at loop 0 of `add_0`: `add_0` does not use it", "compute_with"),
    ("a.compute_at(b, 0); b.compute_with(a, 0)", "`sum_1` cannot compute at loop 0 of `add_0`", "one direction"),
    ("a.drop(0)", "`add_0` cannot drop loop 0: its iterations differ", "Keep the loop"),
    ("b.split(1, 4); b.rfactor([1]).drop(2)", "`sum_1_partial` cannot drop loop 2", "Keep the loop"),
    ("b.cache('v0')", "`sum_1` cannot cache v0: it does not use that value", "s.definition"),
    ("b.cache('v99')", "There is no value 'v99'", "s.definition"),
    ("b.cache_read('in0')", "`sum_1` cannot cache in0: it does not read that", "Choose from `add_0`"),
    ("a.cache_read('in0', 1)", "`add_0` cannot cache read 1 of in0: it has 1", "Count them from 0"),
    ("a.store_in('l2')", "`add_0` cannot use 'l2' memory", "Choose from registers, global, shared"),
    ("a.swizzle(4, 3, 12)", "`add_0` cannot swizzle by (4, 3, 12)", "a power of two"),
    ("b.order_storage(a)", "`sum_1` cannot take the layout of `add_0`: their axes differ", "a list of positions"),
    ("s['total']", "There is no stage 'total'", "The stages are add_0, sum_1"),
    ("s.restart(); b.unroll(0)", "`sum_1` is of another schedule, or from before a restart", "Use s['sum_1']"),
    ("b.split(1, 2.0)", "s['sum_1'].split(1, 2.0): `factor` is 2.0", "of type int"),
    ("a.compute_at('sum_1', 0)", "`consumer` is 'sum_1'", "of type Stage"),
    ("b.rfactor(1)", "`positions` is 1", "of type Sequence[int]"),
    ("b.split(1)", "missing a required argument: 'factor'", "The step is split(position, factor, inner)"),
    # These show only once the whole schedule is known.
    (
        "a.parallelize(1, 'thread.x'); b.split(1, 32); b.parallelize(2, 'thread.x')",
        "`sum_1` cannot bind loop 2 to thread.x: it has 32 iterations, and `add_0` gives that axis 64",
        "Split both loops",
    ),
    (
        "a.parallelize(0, 'thread.y'); a.parallelize(1, 'thread.x')",
        "`add_0` cannot bind loop 1 to thread.x: a block would have 4096 threads",
        "Split the loop",
    ),
    ("a.parallelize(0, 'cluster')", "`add_0` cannot bind loop 0 to cluster: it has 64 iterations", "Split the loop"),
    ("a.split(0, 2); a.parallelize(1, 'cluster')", "`add_0` cannot bind loop 1 to cluster", "a multiple of 32"),
    (
        "a.compute_at(b, 1); b.split(1, 4)",
        "`add_0` cannot compute at loop 1 of `sum_1`: those loops have changed since",
        "after the other steps",
    ),
    (
        "a.compute_at(b, 0); a.parallelize(0, 'block.x')",
        "`add_0` cannot compute at loop 0 of `sum_1`: only one of them binds i0",
        "in both or in neither",
    ),
    (
        "a.compute_at(b, 0); a.store_in('global')",
        "`add_0` cannot share loops with `sum_1`: a stage in global memory",
        "Leave it outside",
    ),
    (
        "a.split(1, 4); b.vectorize(1); a.compute_at(b, 1)",
        "`add_0` cannot compute at loop 1 of `sum_1`: it has no loop r0",
        "Choose an outer loop",
    ),
    (
        "b.split(1, 4); b.vectorize(2); b.reorder([2, 1])",
        "`sum_1` cannot run loop r0/4 inside loop r0%4: a vectorized loop must be innermost",
        "reorder",
    ),
    (
        "a.order_storage([1, 0]); a.split(0, 4)",
        "`add_0` cannot order its storage: the loops of `add_0` have changed since",
        "Take order_storage last",
    ),
    (
        "a.parallelize(0, 'block.x'); b.split(0, 2); a.order_storage(b)",
        "`add_0` cannot take the layout of `sum_1`: that stage has no loop i0",
        "the same outer loops",
    ),
]

ELSEWHERE = [
    (
        turned,
        "a.parallelize(0, 'thread.x'); b.parallelize(0, 'thread.x')",
        "`add_0` cannot be read by `mul_1` across its loop 0: thread.x would read elements that other threads hold",
        'add_0.store_in("shared")',
    ),
    (
        turned,
        "a.parallelize(0, 'block.x'); b.parallelize(0, 'block.x')",
        "`add_0` cannot be read by `mul_1` across its loop 0: block.x would read elements that other blocks hold",
        'add_0.store_in("global")',
    ),
    (
        lambda x: (y := x + 1) * y.flip(0),
        "a.compute_at(b, 0)",
        "`add_0` cannot be read by `mul_1` across its loop 0: an iteration would read what another",
        "an outer loop",
    ),
    (centred, "a.compute_at(b, 1)", "`sum_0` cannot share loop r0: `sub_1` needs it complete", "outside the reduction"),
    (
        siblings,
        "a.split(1, 4); a.compute_with(b, 1)",
        "`add_0` cannot compute at loop 1 of `sum_1`: it has no loop r0, so it would be stored repeatedly",
        "Choose an outer loop",
    ),
    (
        lambda x: x.sum() + x,
        "a.split(1, 4); a.compute_at(b, 1)",
        "`sum_0` cannot accumulate inside loop r1: it has no such loop",
        "Choose an outer loop",
    ),
    (
        lambda x: (y := x + 1) - y.sum(),
        "b.store_in('global')",
        "`add_0` cannot stay in registers: `sub_2` reads it in another launch",
        'add_0.store_in("global")',
    ),
]


@pytest.mark.parametrize(("f", "steps", "what", "way_out"), [(row_sum, *case) for case in ON_A_ROW_SUM] + ELSEWHERE)
def test_a_refusal_teaches(f, steps, what, way_out):
    assert_says(refusal(f, steps), what, way_out)


@pytest.mark.parametrize(
    ("steps", "what", "way_out"),
    [
        ("b.vectorize(1)", "`sum_1` cannot vectorize loop 1: the lanes of a reduction loop share one", "rfactor"),
        ("a.vectorize(1); b.compute_with(a, 1)", "`sum_1` cannot compute at loop 1 of `add_0`: the lanes", "rfactor"),
        ("a.parallelize(0, 'thread.x')", "`add_0` cannot bind loop 0 to thread.x: cpu has no such axis", "block.x"),
        ("a.store_in('shared')", "`add_0` cannot use 'shared' memory: cpu has no such", "registers, global"),
    ],
)
def test_on_the_cpu(steps, what, way_out):
    assert_says(refusal(row_sum, steps, target="cpu"), what, way_out)


def test_a_symbolic_loop_cannot_be_unrolled():
    message = refusal(row_sum, "b.unroll(1)", dynamic={(0, 1): 100})
    assert_says(message, "`sum_1` cannot unroll loop 1: its extent s0 is symbolic", "bound it first")


@pytest.mark.parametrize("memory", ["registers", "shared"])
def test_a_stage_must_fit_its_memory(memory):
    message = refusal(row_sum, f"a.store_in({memory!r})", torch.zeros(512, 512))
    assert_says(message, f"`add_0` cannot be held in {memory}", "it takes 1048576", "Compute it at an inner loop")


@pytest.mark.parametrize(
    ("steps", "what", "way_out"),
    [
        ("b.parallelize(0, 'block.x')", "`result1` cannot update in place across block.x", "Bind the same loop"),
        (
            "c = b.cache_read('in0'); c.split(0, 2); c.compute_at(b, 0)",
            "`in0_cache` cannot be computed inside loop i0: later iterations would load what `result1` has overwritten",
            "Choose an outer loop",
        ),
    ],
)
def test_an_update_cannot_overtake_a_load(steps, what, way_out):
    assert_says(refusal(doubled_in_place, steps, make=ingot.Schedule.automatic), what, way_out)


def test_a_result_cannot_start_early_by_what_its_reduction_steps_over():
    message = refusal(lambda x: x.sum(0), "a.align(0, 'in0', 4)", torch.zeros(5, 7))
    assert_says(message, "`sum_0` cannot align loop 0 to 'in0': its start", "varies within one result", "Leave it")
