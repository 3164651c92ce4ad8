"""A graph that must be traced again takes its plan from the cache, and only for the very same graph."""

import pytest
import torch

from ingot import compiler
from ingot.runtime import plans


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Compiles afresh, compares values and gradients with eager's, and tells how many graphs it had to plan."""
    count, plan_graph = [], compiler.plan_graph
    monkeypatch.setattr("ingot.frontend.cache.warm_start.graph_key", lambda *_: None)
    monkeypatch.setattr(plans, "LEAST_NODES", 0)
    monkeypatch.setattr(compiler, "plan_graph", lambda *given: count.append(1) or plan_graph(*given))

    def run(f, *args, dynamic=False, **options):
        torch.compiler.reset()
        count.clear()
        results = []
        for g in (torch.compile(f, backend="ingot", options={"cache_dir": tmp_path} | options, dynamic=dynamic), f):
            y, wanted = g(*args), [arg for arg in args if arg.requires_grad]
            results.append((y, wanted and torch.autograd.grad(y.sum(), wanted)))
        torch.testing.assert_close(*results)
        return len(count)

    return run


def layer(scale, table=(1.0, 2.0, 3.0), call=torch.cumsum):
    return lambda x, w: call((x @ w).relu() * scale + torch.tensor(table), 0)


def arguments(rows=4, grad=False):
    return torch.randn(rows, 5, requires_grad=grad), torch.randn(5, 3, requires_grad=grad)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_compilation_plans_nothing(planned, dynamic):
    assert [planned(layer(2), *arguments(grad=True), dynamic=dynamic) for _ in range(2)] == [2, 0]


def test_whatever_differs_is_planned_again(planned):
    assert planned(layer(2), *arguments()) == 1
    assert planned(layer(3), *arguments()) == 1
    assert planned(layer(2), *arguments(rows=6)) == 1
    assert planned(layer(2), *arguments(), target="sm_80") == 1
    assert planned(layer(2, call=torch.cumprod), *arguments()) == 1
    assert planned(layer(2), *arguments(), cache=False) == 1
    assert planned(layer(2), *arguments()) == 0


def test_a_cached_plan_gets_the_constants_of_the_graph_at_hand(planned):
    assert [planned(layer(2, table), *arguments()) for table in ((1.0, 2.0, 3.0), (7.0, 8.0, 9.0))] == [1, 0]


def test_allowing_tf32_is_part_of_the_key(planned, monkeypatch):
    args = [torch.ones(8, 8), torch.ones(8, 8)]
    assert planned(torch.mm, *args, target="sm_90a") == 1
    monkeypatch.setattr("ingot.frontend.matmuls.allows_tf32", lambda: True)
    assert planned(torch.mm, *args, target="sm_90a") == 1
