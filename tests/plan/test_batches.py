"""Independent launches of one kernel share a launch, and small or concatenated tensors share memory."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import ingot
from ingot.frontend.trace import trace
from ingot.ir.memory import Memory
from ingot.ir.plan import Launch
from ingot.machines import gpu_tables
from ingot.plan import make_plan
from ingot.plan.context import Context
from ingot.plan.memory.suballocate import suballocate
from ingot.plan.sizes import Sizes

SIZES = [1, 5, 64, 2048, 2051, 9000, 70000]
slow = partial(pytest.param, marks=pytest.mark.slow)


def tensors(device="cpu", sizes=SIZES, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(size).to(device, dtype) for size in sizes]


def scale(xs, factor):
    torch._foreach_mul_(xs, factor)


def clip(xs):
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(xs)))
    torch._foreach_mul_(xs, (1 / norm).clamp(max=1))
    return norm


def agrees(place, f, make, **tolerance):
    ours, theirs = make(), make()
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*theirs), theirs), **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lengths_share_one_kernel(dtype, place):
    agrees(place, scale, lambda: (tensors(place.device, dtype=dtype), torch.tensor(0.5)))
    report = ingot.explain(scale, tensors(sizes=SIZES[1:], dtype=dtype), 0.5, target="sm_90a")
    assert (len(report.kernels), report.library_calls, report.buffers) == (1, [], [])


def test_one_misaligned_row_takes_the_general_variant(place):
    compiled = place.compile(scale)
    for offset in (0, 1):
        flat = tensors(place.device, [500])[0]
        xs, expected = [*tensors(place.device, SIZES[1:5]), flat[offset : offset + 300]], flat.clone()
        compiled(xs, 2.0)
        expected[offset : offset + 300] *= 2
        torch.testing.assert_close((flat, xs[:-1]), (expected, [x * 2 for x in tensors(place.device, SIZES[1:5])]))


def test_launches_that_depend_on_each_other_stay_in_order(place):
    def f(xs):
        for before, x in pairwise(xs):
            x.add_(before.amax())

    agrees(place, f, lambda: (tensors(place.device, [40, 50, 60, 70, 80, 90]),))


def test_reductions_of_several_launches_keep_their_scratch_apart(place):
    sizes = [70000, 66000, 100000, 131077]
    agrees(place, lambda xs: torch._foreach_norm(xs), lambda: (tensors(place.device, sizes),), rtol=1e-5, atol=0)
    assert len(ingot.explain(lambda xs: torch._foreach_norm(xs), tensors(sizes=sizes), target="sm_90a").kernels) == 2


@pytest.mark.slow
def test_more_rows_than_a_table_holds(place):
    def f(*lists):
        return [sum(xs[1:], xs[0]) for xs in zip(*lists, strict=True)]

    agrees(place, f, lambda: [[x + n for x in tensors(place.device, range(2, 20))] for n in range(14)])


@pytest.mark.parametrize("count", [3, slow(33)])
def test_clipping(count, place):
    agrees(place, clip, lambda: (tensors(place.device, [300, 700] * count),))


def test_clipping_takes_a_few_launches():
    report = ingot.explain(clip, tensors(sizes=[300, 700] * 33), target="sm_90a")
    assert (len(report.kernels), report.library_calls, len(report.buffers)) == (3, [], 1)


@pytest.mark.parametrize(
    ("join", "dim", "is_direct"),
    [(torch.stack, -3, True), slow(torch.cat, 0, True), slow(torch.cat, 1, False)],
)
def test_many_pieces_are_written_straight_into_a_concatenation(join, dim, is_direct, place):
    def f(*xs):
        return join([x.sin() for x in xs], dim)

    agrees(place, f, lambda: tensors(place.device, [(3, 5)] * 65))
    if place.name == "cpu":
        assert (ingot.explain(f, *tensors(sizes=[(3, 5)] * 65)).library_calls == []) == is_direct


def test_a_piece_that_is_also_returned_keeps_its_own_memory():
    def f(xs):
        pieces = [x.sin() for x in xs]
        return torch.stack(pieces), pieces[3]

    xs = tensors(sizes=[4] * 65)
    whole, piece = torch.compile(f, backend="ingot")(xs)
    piece += 1
    torch.testing.assert_close(whole, torch.stack(xs).sin())


def test_a_scatter_into_a_concatenation_leaves_its_pieces_alone(place):
    def f(x, at):
        pieces = [row.sin() for row in x]
        whole = torch.cat(pieces).index_add(0, at, x[0, :3])
        return whole, pieces[0] + whole[8:16]

    agrees(place, f, lambda: (*tensors(place.device, [(65, 8)]), torch.arange(3, device=place.device)))


@pytest.mark.parametrize("viewed", [False, True])
def test_a_later_call_leaves_a_large_concatenation_alone(viewed):
    def join(xs):
        whole = torch.cat([x * 2 for x in xs])
        return whole[1:] if viewed else whole

    compiled, xs = torch.compile(join, backend="ingot"), tensors(sizes=[512] * 65)
    first = compiled(xs)
    compiled([x + 1 for x in xs])
    assert torch.equal(first, join(xs))


def test_a_piece_that_a_gpu_kernel_takes_by_value_keeps_its_own_memory():
    def f(x, steps):
        pieces = [step * 2 for step in steps]
        return torch.stack(pieces), x * pieces[3]

    def build(traced):
        context = Context(lambda _: gpu_tables()["sm_90a"], Sizes({}))
        plans.append(suballocate(make_plan(traced.graph, context.machine), context))
        return lambda _: [None, None]

    plans = []
    with torch._subclasses.FakeTensorMode():
        args = torch.empty(8, device="cuda"), [torch.ones(()) for _ in range(65)]
        torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build))(*args)
    bound = [each for step in plans[0].steps if isinstance(step, Launch) for each in step.bound]
    assert [held.shape for buffer, held, _ in bound if buffer.memory is Memory.ARGUMENT] == [()]


def test_batched_scatters_write_to_views(place):
    def store(caches, position, values):
        for cache, value in zip(caches, values, strict=True):
            cache[1].index_copy_(0, position, value * 2)

    def make():
        caches, values = (tensors(place.device, [shape] * 4) for shape in ((2, 9, 8), (2, 8)))
        return caches, torch.tensor([3, 1], device=place.device), values

    agrees(place, store, make)
