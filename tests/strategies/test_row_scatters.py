"""A scatter whose updates stay within their rows is one kernel on a GPU, with a tile of rows in shared memory."""

from dataclasses import replace

import pytest
import torch

import ingot
import ingot.compiler
from ingot.compiler import machine_for
from ingot.errors import SimulationError
from ingot.lower import driver
from ingot.strategies import recipes


def whole(*shape, dtype=torch.float32):
    """Their sums are exact in any order, and in 16 bits."""
    return torch.randint(-3, 4, shape).to(dtype)


def runs(places, *shape):
    """Neighbours are often equal."""
    return torch.randint(places, shape).sort().values


def into_zeros(places):
    return lambda index, x: x.new_zeros(*x.shape[:-1], places).scatter_add(-1, index.expand(x.shape), x)


HALF = torch.bfloat16
CASES = {
    "shared index": lambda: (into_zeros(40), runs(40, 19, 56), whole(11, 19, 56, dtype=HALF)),
    "transposed updates": lambda: (into_zeros(37), runs(37, 70, 45), whole(5, 45, 70, dtype=HALF).mT),
    "odd rows": lambda: (lambda x, i, v: (x * 2).scatter_add(1, i, v), whole(35, 51), runs(51, 35, 77), whole(35, 77)),
    "one index": lambda: (lambda x, i, v: x.index_add(1, i, v), whole(300, 40), runs(40, 64).int(), whole(300, 64)),
    "rows side by side": lambda: (
        lambda x, i, v: x.index_add(1, i, v * 2),
        whole(9, 21, 72, dtype=torch.half),
        runs(21, 50),
        whole(9, 50, 72, dtype=torch.half),
    ),
    "greatest": lambda: (
        lambda x, i, v: x.scatter_reduce(0, i, v, "amax"),
        whole(13, 44, dtype=torch.float64),
        torch.randint(13, (30, 44)),
        whole(30, 44, dtype=torch.float64),
    ),
    "two indices": lambda: (
        lambda x, i, v: torch.ops.aten.index_put(x, [None, i, -i - 1], v, True),
        whole(20, 6, 7, dtype=torch.int16),
        torch.randint(6, (33,)),
        whole(20, 33, dtype=torch.int16),
    ),
    "flags": lambda: (
        lambda i, v: (v > 0).scatter(1, i, v < 0),
        torch.rand(17, 100).argsort(1)[:, :90],
        whole(17, 100),
    ),
    "without the base": lambda: (
        lambda x, i, v: x.scatter_reduce(1, i.expand(v.shape), v + i.to(v.dtype), "amin", include_self=False),
        whole(90, 60, dtype=HALF),
        runs(60, 1, 40),
        whole(90, 40, dtype=HALF),
    ),
    "long rows without the base": lambda: (
        lambda x, i, v: x.scatter_reduce(1, i, v, "sum", include_self=False),
        whole(2, 9000),
        torch.randint(9000, (2, 16_385)),
        whole(2, 16_385),
    ),
    "rows by an arange": lambda: (
        lambda x, i, v: x.index_put((torch.arange(len(x), device=x.device), i), v, True),
        whole(700, 50, dtype=HALF),
        torch.randint(50, (700,)),
        whole(700, dtype=HALF),
    ),
    "differences": lambda: (
        lambda i, v: into_zeros(20)(i, v[:, 1:65] - v[:, :64] + v[:, 2:66]),
        runs(20, 9, 64),
        whole(9, 72),
    ),
    "fewer rows of updates": lambda: (
        lambda x, i: x.scatter_add(2, i, i.float()),
        whole(6, 5, 9),
        torch.randint(9, (6, 4, 12)),
    ),
}


def small(gpu):
    """A card on which small tensors get the recipes of large ones."""
    scatter = replace(gpu.kernels.scatter, tile_elements=512, least_blocks_per_sm=1)
    return replace(gpu, sms=1, kernels=replace(gpu.kernels, scatter=scatter))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """Checks the `n`th recipe, or the last, and returns the lists that were chosen from."""

    def check(f, *argument_lists, n=0, dynamic=False):
        offered = []

        def automatic(fusion, machine):
            offered.append(found := recipes(fusion, small(machine)))
            return found[min(n, len(found) - 1)].schedule(fusion, machine)

        torch.compiler.reset()
        monkeypatch.setattr(ingot.compiler, "automatic", automatic)
        monkeypatch.setattr(ingot.compiler, "machine_for", lambda device, options: small(machine_for(device, options)))
        options = {"target": "sm_90a" if request.param == "cpu" else "auto", "cache": False}
        compiled = torch.compile(f, backend="ingot", options=options, dynamic=dynamic, fullgraph=True)
        for args in argument_lists:
            got = compiled(*(x.to(request.param) for x in args))
            torch.testing.assert_close(got, f(*args), rtol=0, atol=0, check_device=False, check_stride=True)
        return offered

    return check


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_gives_eagers_result(run, case):
    f, *args = CASES[case]()
    ((best, *_),) = run(f, args)
    assert best.strategy.__name__ == "scatter_in_shared"
    assert dict(best.knobs)["trips"] > 1 or case not in ("shared index", "transposed updates", "one index")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_every_alternative(run, case, dynamic):
    f, *args = CASES[case]()
    for n in range(1, len(run(f, args, dynamic=dynamic)[0])):
        run(f, args, n=n, dynamic=dynamic)


def test_a_symbolic_row_may_outgrow_shared_memory(run):
    sizes = (7, 30, 21), (2, 70_001, 50)
    given = [(whole(n, row, dtype=HALF), runs(row, n, k), whole(n, k, dtype=HALF)) for n, row, k in sizes]
    offered = run(lambda x, i, v: x.scatter_add(1, i, v), *given, dynamic=True)
    assert [found[0].strategy.__name__ for found in offered] == ["scatter_in_shared", "through_memory"]


@pytest.mark.parametrize("wrong", [-1, 40])
def test_an_index_out_of_range_raises(wrong):
    f, index, x = CASES["shared index"]()
    index[18, 55] = wrong
    with pytest.raises(IndexError, match=r"scatter_add.*out of range"):
        torch.compile(f, backend="ingot", options={"target": "sm_90a"})(index, x)


def test_a_few_long_rows_are_left_to_the_whole_card():
    report = ingot.explain(into_zeros(20_000), runs(20_000, 2, 20_000), whole(2, 20_000), target="sm_90a")
    assert not any("shared" in kernel.schedule for kernel in report.kernels)


def by_hand():
    args = runs(10, 6, 64), whole(6, 64)
    s = ingot.Schedule.automatic(into_zeros(10), *args, target="sm_90a")
    s.restart("")
    base, scatter, result = s.stages
    base.store_in("shared")
    scatter.store_in("shared")
    scatter.split(1, 4)
    scatter.parallelize(1, "thread.x")
    return args, s, (base, scatter, result)


def test_a_schedule_by_hand_and_the_races_without_its_barriers(monkeypatch):
    args, s, (_, scatter, _) = by_hand()
    for stage in s.stages:
        stage.parallelize(0, "block.x")
    scatter.unroll(-1)
    scatter.combine_runs(-1)
    assert torch.equal(s.compile()(*args), into_zeros(10)(*args))
    scatter.occupy(1)  # another kernel, as far as the cache can tell
    monkeypatch.setattr(driver, "insert_barriers", lambda body: body)
    with pytest.raises(SimulationError, match=r"scatters into base0.*in a race with a write"):
        s.compile()(*args)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda base, scatter, _: base.store_in("registers"), "must reach both in one buffer"),
        (lambda base, scatter, _: base.drop(1), "has dropped a loop"),
        (lambda base, scatter, _: scatter.swizzle(1, 2, 2), "no buffer of its own"),
        (lambda base, scatter, _: scatter.cache_write(), "it is no reduction"),
        (lambda base, scatter, _: scatter.parallelize(0, "block.x"), "only some of its updates"),
        (lambda base, scatter, _: scatter.parallelize(2, "block.x"), "only some of its updates"),
        (lambda base, scatter, _: base.parallelize(1, "block.x"), "other blocks hold"),
        (lambda base, scatter, result: scatter.compute_at(result, 0), "only some of its updates"),
        (lambda base, scatter, result: scatter.compute_at(result, 1), "each update repeatedly"),
        (lambda base, scatter, _: base.compute_at(scatter, 2), "wipe out the earlier updates"),
        (lambda base, scatter, _: base.inline(), "a scatter updates its buffer"),
        (lambda base, scatter, _: scatter.combine_runs(2), "takes an unrolled loop"),
        (lambda base, scatter, _: (scatter.unroll(0), scatter.combine_runs(0)), "not the innermost"),
        (lambda base, scatter, _: base.combine_runs(0), "no scatter within rows"),
    ],
)
def test_a_schedule_that_would_lose_or_repeat_updates_is_refused(steps, reason):
    _, s, stages = by_hand()
    with pytest.raises(ingot.ScheduleError, match=reason):
        steps(*stages)
        s.compile()
