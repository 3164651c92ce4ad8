"""Scatters are kernels of our own, which compute their updates on the way and write in place where they may."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.frontend.site import Site
from ingot.machines import cpu_table


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def agrees(place, f, *args, **keywords):
    ours, theirs = ([x.to(place.device, copy=True) for x in args] for _ in range(2))
    got, want = place.compile(f, fullgraph=True, **keywords)(*ours), f(*theirs)
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=0, equal_nan=True)
    assert got.stride() == want.stride()


def each_once(rows, length, of):
    return torch.rand(rows, of).argsort(1)[:, :length]


CASES = {
    "scatter": lambda: (lambda x, i, v: x.scatter(1, i, v * 2), numbers(9, 50), each_once(7, 30, 50), numbers(8, 40)),
    "scatter a number": lambda: (lambda x, i: x.t().scatter(0, i, 7.0), numbers(9, 50), torch.randint(50, (4, 9))),
    "one hot": lambda: (
        lambda x, i, v: x.scatter_add(1, i, v),
        numbers(9, 50),
        torch.randint(50, (9, 1)),
        numbers(9, 1),
    ),
    "histogram": lambda: (
        lambda x, i: x.scatter_add(0, i, i % 3),
        numbers(7, dtype=torch.int64),
        torch.randint(7, (900,)),
    ),
    "rows": lambda: (
        lambda x, i, v: x.index_add(0, i, v, alpha=2),
        numbers(9, 72),
        torch.randint(9, (99,)),
        numbers(99, 72),
    ),
    "odd rows": lambda: (
        lambda x, i, v: x.index_add(1, i, v.sin().round()),
        numbers(3, 9, 37, dtype=torch.bfloat16),
        torch.randint(9, (20,), dtype=torch.int32),
        numbers(3, 20, 37, dtype=torch.bfloat16),
    ),
    "copy": lambda: (
        lambda x, i, v: x.index_copy(1, i, v).index_fill(0, -i[:1] % 3 - 3, 1),
        numbers(3, 20, 16, dtype=torch.float16),
        torch.randperm(20)[:6],
        numbers(3, 6, 16, dtype=torch.float16),
    ),
    "indices apart": lambda: (
        lambda x, i, j, v: torch.ops.aten.index_put(x, [i, None, j], v, True),
        numbers(5, 6, 7, dtype=torch.float64),
        torch.randint(-5, 5, (8, 1)),
        torch.randint(-7, 7, (9,)),
        numbers(9, 6, dtype=torch.float64),
    ),
    "mask": lambda: (lambda x, v: x.index_put((x[:, 0] > 0,), v), numbers(9, 5), numbers()),
    "put": lambda: (lambda x, i, v: x.t().put(i, v, True), numbers(5, 6), torch.randint(-30, 30, (4, 9)), numbers(36)),
    "a window of a cache's rows": lambda: (
        lambda x, i, v: x.index_add_(0, i, v[:, 1:65] - v[:, :64] + v[:, 2:66]),
        numbers(9, 64),
        torch.randint(9, (50,)),
        numbers(50, 72),
    ),
    "no updates": lambda: (lambda x, i, v: x.index_add(0, i, v), numbers(4, 3), torch.zeros(0).long(), numbers(0, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_eager_without_a_library_call(place, case):
    torch.manual_seed(0)
    f, *args = CASES[case]()
    agrees(place, f, *args)
    if place.name == "simulator":  # which also has NVRTC build the kernels
        assert ingot.explain(f, *args, target="sm_80").library_calls == []


@pytest.mark.parametrize(
    ("reduce", "include_self", "dtype"),
    [
        ("amax", False, torch.float32),
        ("amin", True, torch.int64),
        ("prod", True, torch.float64),
        ("mean", False, torch.float32),
        ("amax", False, torch.int8),
    ],
)
def test_scatter_reduce(place, reduce, include_self, dtype):
    torch.manual_seed(0)
    source = numbers(12, 20, dtype=dtype)
    source[0, 0] = torch.nan if dtype.is_floating_point else 0

    def f(x, index, source):
        return x.scatter_reduce(0, index[:, None].expand(-1, 20), source, reduce, include_self=include_self)

    agrees(place, f, numbers(9, 20, dtype=dtype), torch.randint(8, (12,)), source)


def embedded(table, ids, other):
    rows = F.embedding(ids, table, padding_idx=3) * table[ids.flip(0)] + table.index_select(0, ids[0])
    return rows.sum() + other.gather(1, ids).sum()


def test_gradients_of_gathers(place):
    args = [x.to(place.device) for x in (numbers(11, 40), torch.randint(11, (4, 30)), numbers(4, 11))]
    leaves = [args[0].requires_grad_(), args[2].requires_grad_()]
    got, want = (torch.autograd.grad(f(*args), leaves) for f in (place.compile(embedded), embedded))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert ingot.explain(embedded, *args, target=place.target).library_calls == []


@pytest.fixture
def small_tables_are_sparse(monkeypatch):
    costs = replace(cpu_table().frontend.lowering, most_widened_elements=0)
    monkeypatch.setattr(Site, "costs", costs)


def tied(table, ids, weights):
    return (F.embedding(ids, table, padding_idx=3) * weights).flatten(0, 1) @ table.t()


@pytest.mark.usefixtures("small_tables_are_sparse")
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, False), (torch.half, True)])
def test_the_gradient_of_a_table_with_few_rows_in_use(place, dtype, dynamic):
    ids = torch.tensor([[0, 3, 199, 7, 7, 0], [7, 3, 3, 120, 199, 7]], device=place.device)
    table, weights, grad = (
        numbers(*s, dtype=dtype).sign().to(place.device) for s in ((200, 64), (2, 6, 64), (12, 200))
    )
    compiled = place.compile(tied, {"matmul": "ingot", "cache": False}, dynamic=dynamic)
    got, want = (torch.autograd.grad(f(table.requires_grad_(), ids, weights), table, grad) for f in (compiled, tied))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_gradient_of_a_large_table_is_read_where_it_is_used():
    def f(grad, ids, other):
        return torch.ops.aten.embedding_dense_backward(grad, ids, len(other), -1, False) + other

    grad, other = numbers(50, 64, dtype=torch.bfloat16), torch.ones(70_000, 64, dtype=torch.bfloat16)
    ids = torch.randint(9, (50,)) * 8000
    report = ingot.explain(f, grad, ids, other, target="sm_90a")
    assert report.library_calls == [] and all(buffer.shape != other.shape for buffer in report.buffers)
    compiled = torch.compile(f, backend="ingot")
    assert torch.equal(compiled(grad, ids, other), f(grad, ids, other))
    with pytest.raises(IndexError, match="out of range"):
        compiled(grad, ids + len(other), other)


def test_bfloat16_totals_keep_their_small_terms(place):
    ids, ones = torch.zeros(2048, dtype=torch.int64), torch.ones(2048, 8, dtype=torch.bfloat16)
    add = place.compile(lambda ids, ones: ones[:2].index_add(0, ids, ones * 2))
    assert add(ids.to(place.device), ones.to(place.device))[:, 0].tolist() == [4096, 1]


def write_cache(keys, at, new):
    before = keys[:, 0] + 1
    keys[:, at] = new.sin().round()
    keys.index_add_(1, at, keys[:, :2] * 2)
    return before + keys.sum(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_argument_is_updated_where_it_lies(place, dynamic):
    args = numbers(3, 50, 16), torch.tensor([1, 0]), numbers(3, 2, 16)
    agrees(place, write_cache, *args, dynamic=dynamic)
    report = ingot.explain(write_cache, *args, target="sm_90a")
    assert report.library_calls == [] and all(buffer.shape != (3, 50, 16) for buffer in report.buffers)


def test_a_dead_base_is_not_copied_and_a_live_one_is(place):
    def chain(x, index, v):
        first = (x @ x).index_add(0, index, v)
        return first.index_add(0, index, -2 * v).index_add(0, index, v * v)

    def fork(x, index, v):
        first = (x @ x).index_add(0, index, v)
        return first.index_add(0, index, first[:5]) + first

    args = numbers(8, 8), torch.randint(8, (5,)), numbers(5, 8)
    agrees(place, chain, *args)
    agrees(place, fork, *args)
    assert ingot.explain(chain, *args, target="cpu").buffers == []


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize(("rows", "wrong"), [(4, 4), (4, -1), (1, 1)])
def test_an_index_out_of_range_raises_and_writes_nothing(target, rows, wrong):
    x = torch.zeros(rows, 32)
    add = torch.compile(lambda x, i: x.index_add_(0, i, torch.ones(1, 32)), backend="ingot", options={"target": target})
    with pytest.raises(IndexError, match=r"index_add.*out of range"):
        add(x, torch.tensor([wrong]))
    assert not x.any()


def test_deterministic_algorithms_leave_sums_of_floats_to_the_library(place):
    def f(x, index, v):
        return x.index_add(0, index, v), x.long().index_add(0, index, v.long())

    args = [x.to(place.device) for x in (torch.randn(4, 64), torch.randint(4, (999,)), torch.randn(999, 64))]
    compiled = place.compile(f)
    compiled(*args)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(compiled(*args), f(*args), rtol=0, atol=0)
        assert ingot.explain(f, *args, target=place.target).library_calls == ["aten.index_add.default"]
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_gather_over_edges_is_repeated_and_never_stored(place):
    def f(nodes, weights, edges):
        return torch.zeros_like(nodes).index_add(0, edges[1], nodes[edges[0]] * weights)

    args = [x.to(place.device) for x in (numbers(10, 32), numbers(200, 1), torch.randint(10, (2, 200)))]
    leaves = [x.requires_grad_() for x in args[:2]]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        got = place.compile(f)(*args)
    assert saved and (200, 32) not in saved
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (got, f(*args))), rtol=0, atol=0)
