"""A write to part of a tensor touches only that part, unless something still needs the whole."""

import pytest
import torch
from plans import elements_written, launches, library_calls, peak_bytes, plans_of

import ingot


def by_slice(cache, x, at):
    cache[:, :, 5:7] = x * 2
    return cache[:, :, :9].sum(2)


def by_nested_views(cache, x, at):
    cache[1, 2:, 5:7] += x[0, :2]
    return cache.amax()


def by_index(cache, x, at):
    cache[:, :, at] = x
    return cache.sum(2)


def twice(cache, x, at):
    before = cache[:, :, 3] * 2
    cache.index_copy_(2, at, x)
    between = cache[:, :, 3] + 1
    cache.index_copy_(2, at, x + 1)
    return before + between * cache[:, :, 3]


def from_itself(cache, x, at):
    cache[:, :, 1:4] = cache[:, :, :3].clone()
    return cache


def keeping_the_old(cache, x, at):
    new = cache.index_copy(2, at, x)
    change = (new - cache).sum(2)
    cache.copy_(new)
    return change


def keeping_the_new(cache, x, at):
    new = cache.index_copy(2, at, x)
    cache.copy_(new)
    return new


IN_PLACE = [by_slice, by_nested_views, by_index, twice, from_itself]


def arguments(device="cpu"):
    torch.manual_seed(0)
    return [
        torch.randn(2, 4, 200, 16).to(device),
        torch.randn(2, 4, 2, 16).to(device),
        torch.tensor([3, 150]).to(device),
    ]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("f", [*IN_PLACE, keeping_the_old, keeping_the_new])
def test_values(f, dynamic, place):
    ours, theirs = arguments(place.device), arguments(place.device)
    actual, expected = place.compile(f, dynamic=dynamic)(*ours), f(*theirs)
    torch.testing.assert_close((actual, ours), (expected, theirs), rtol=1e-4, atol=1e-4)
    assert (actual.data_ptr() == ours[0].data_ptr()) == (expected is theirs[0])


@pytest.mark.parametrize("f", IN_PLACE)
def test_the_cache_is_never_copied(f):
    report = ingot.explain(f, *arguments())
    assert report.library_calls == []
    assert all(buffer.shape != (2, 4, 200, 16) for buffer in report.buffers)
    assert not any("aten.copy_.default" in kernel.ops for kernel in report.kernels)


def test_explain_leaves_a_cache_as_it_was():
    cache, x, at = arguments()
    ingot.explain(lambda: by_index(cache, x, at))
    assert torch.equal(cache, arguments()[0])


def through_a_flat_view(cache, slots, new):
    cache.view(-1, 512)[slots] = new
    return new * 2


def through_flatten(cache, slots, new):
    cache.flatten(0, 1).index_copy_(0, slots, new.view(3, 8, 64))
    return cache[:2].sum()


def through_an_inferred_size(cache, slots, new):
    cache.view(len(cache) * cache.shape[1], len(new) + 1, -1)[slots] = new.view(len(new), len(new) + 1, -1)


def through_a_transposed_part(cache, slots, new):
    cache.transpose(0, 2)[1, 2].index_add_(0, slots, new[:, :64])


def through_unbind(cache, slots, new):
    keys, values = cache.unbind(1)[:2]
    keys.flatten(1)[slots] += new
    values.flatten(1).t().scatter_(1, slots.expand(512, 3), new.t())
    return keys[slots] + values[:3]


def through_narrow(cache, slots, new):
    cache.view(-1, 512).narrow(0, 7, 3).copy_(new)
    cache[9].masked_fill_(cache[8] > 0, 0)
    cache[3, :3].flatten(1).add_(new)
    return cache[:5]


VIEWS = [
    through_a_flat_view,
    through_flatten,
    through_an_inferred_size,
    through_a_transposed_part,
    through_unbind,
    through_narrow,
]


@pytest.mark.parametrize(("f", "dynamic"), [*((f, False) for f in VIEWS), *((f, True) for f in VIEWS[:4])])
def test_a_write_through_a_view_costs_its_part(f, dynamic):
    args = torch.empty(2048, 16, 8, 64), torch.tensor([5, 99, 1000]), torch.empty(3, 512)
    for plan in plans_of(f, *args, dynamic=dynamic):
        assert elements_written(plan) < 20_000 and library_calls(plan) == []


@pytest.mark.parametrize("f", [pytest.param(f, marks=[pytest.mark.slow] * (f is not through_narrow)) for f in VIEWS])
def test_values_through_views(f, place):
    args = torch.randn(24, 4, 8, 64), torch.tensor([5, 9, 0]), torch.randn(3, 512)
    ours, theirs = ([x.to(place.device, copy=True) for x in args] for _ in range(2))
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*theirs), theirs), rtol=1e-4, atol=1e-4)


def test_paged_caches_are_not_copied():
    def f(keys, values, slots, k, v):
        keys.view(-1, 1024)[slots] = k.flatten(1)
        values.view(-1, 1024)[slots] = v.flatten(1)
        return k + v

    keys, values, k, v = (torch.empty(*n, 8, 128, dtype=torch.bfloat16) for n in [(4096, 16)] * 2 + [(8192,)] * 2)
    for plan in plans_of(f, keys, values, torch.arange(8192), k, v):
        assert (peak_bytes(plan), elements_written(plan)) == (k.nbytes, 3 * k.numel())


def test_a_scatter_that_aten_runs_is_in_place_too(place):
    def f(cache, slots, new):
        cache[1].flatten(0, 1).index_add_(0, slots, new)
        return cache[1].amax()

    args = torch.ones(3, 4, 5, 8).bfloat16(), torch.tensor([7, 19]), torch.ones(2, 8).bfloat16()
    ours, theirs = ([x.to(place.device, copy=True) for x in args] for _ in range(2))
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*theirs), theirs))
    (plan,) = plans_of(f, *args, targets=[place.target])
    assert library_calls(plan) == ["aten.index_add_.default"] and elements_written(plan) == 1


def test_a_result_of_the_library_is_written_where_it_lies():
    def f(x, slots, new):
        y = x @ x.t()
        y.view(-1, 512)[slots] = new
        y[5] = 0
        return y

    for plan in plans_of(f, torch.empty(4096, 64), torch.arange(3), torch.empty(3, 512)):
        assert elements_written(plan) == 3 * 512 + 4096


def rows(x, _):
    path, row = torch.zeros_like(x), x[0]
    for i in range(len(x)):
        path[i] = row = row * 0.99 + row.sum() * 1e-6
    return path


def columns_from_the_previous(x, _):
    x = x.t()
    path = x.new_empty(x.shape)
    path[:, 0] = x[:, 0]
    for i in range(1, x.shape[1]):
        path[:, i] = path[:, i - 1] * 0.9 + x[:, i]
    return path


def rows_that_a_matmul_reads(x, w):
    x = x.unflatten(1, (-1, len(w)))
    path = torch.zeros_like(x)
    for i in range(1, len(x)):
        path[i] = (path[i - 1] @ w + x[i]).tanh()
    return path


def blocks_of_an_argument(x, _):
    for i in range(2, len(x), 2):
        x[i : i + 2] += x[i - 2 : i].softmax(1)


LOOPS = [rows, columns_from_the_previous, rows_that_a_matmul_reads, blocks_of_an_argument]


@pytest.mark.parametrize("f", LOOPS)
def test_a_step_of_a_loop_costs_its_part(f):
    x = torch.empty(32, 64_000)
    for plan in plans_of(f, x, torch.empty(16, 16)):
        assert elements_written(plan) < 2.2 * x.numel() and peak_bytes(plan) < 1.2 * x.nbytes
        assert len(launches(plan)) <= len(x) // (4 if f in LOOPS[:2] else 1)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("f", LOOPS)
def test_values_of_loops(f, dynamic, place):
    args = torch.randn(32, 2048), torch.randn(16, 16) / 8
    ours, theirs = ([x.to(place.device, copy=True) for x in args] for _ in range(2))
    got = place.compile(f, dynamic=dynamic)(*ours)
    torch.testing.assert_close((got, ours), (f(*theirs), theirs), rtol=1e-4, atol=1e-4)


def test_a_few_large_parts_stay_one_kernel():
    def f(x):
        y = torch.empty_like(x)
        y[:, ::2], y[:, 1::2] = x[:, 1::2], -x[:, ::2]
        return y.sin()

    assert all(len(launches(plan)) == 1 for plan in plans_of(f, torch.empty(4096, 1024)))


def test_a_loop_can_still_be_scheduled_as_one_kernel():
    def f(x):
        y = torch.empty_like(x)
        for i in range(len(x)):
            y[i] = x[i] * i
        return y

    assert ingot.Schedule(f, torch.empty(8, 100_000)).stages


def test_a_gemm_stores_its_tiles_in_the_region():
    def f(out, xs, w):
        for i, x in enumerate(xs):
            out[:, i] += (x @ w).relu()

    args = [torch.randint(-2, 3, shape).bfloat16() for shape in ((128, 8, 64), (2, 128, 32), (32, 64))]
    theirs, options = [x.clone() for x in args], {"target": "sm_90a", "matmul": "ingot"}
    assert ingot.explain(f, *args, options=options).buffers == []
    torch.compile(f, backend="ingot", options=options)(*args)
    f(*theirs)
    assert torch.equal(args[0], theirs[0])
