"""Gathers and scatters of rows from large tables take a slab of the columns at a time."""

from dataclasses import replace

import pytest
import torch

import ingot
from ingot import compiler, strategies

PROGRAMS = {
    "messages": lambda x, source, target: torch.zeros_like(x).index_add(0, target, x[source] * 2),
    "edge_scores": lambda x, source, target: (x[source] * x[target]).unflatten(1, (-1, 32)).sum(2),
}


def arguments(nodes, edges, width, device):
    return torch.randn(nodes, width, device=device), *torch.randint(nodes, (2, edges), device=device)


@pytest.fixture
def slabs(monkeypatch):
    """The knob of each recipe that is taken, on a card whose L2 holds 4 MB."""
    taken = []

    def automatic(fusion, machine):
        recipe = strategies.recipes(fusion, replace(machine, l2_bytes=1 << 22))[0]
        taken.append(dict(recipe.knobs).get("slab", 0))
        return recipe.schedule(fusion, machine)

    monkeypatch.setattr(compiler, "automatic", automatic)
    return taken


@pytest.mark.parametrize(("device", "target"), [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_slabs_give_eagers_values(slabs, device, target, name):
    f, args = PROGRAMS[name], arguments(13001, 40003, 96, device)
    torch.testing.assert_close(
        torch.compile(f, backend="ingot", options={"target": target, "cache": False})(*args), f(*args)
    )
    assert any(slabs)


@pytest.mark.parametrize(("nodes", "edges"), [(2000, 40003), (13001, 20000), (130000, 800000)])
def test_tables_that_fit_or_are_seldom_visited_or_far_too_large_keep_their_order(slabs, nodes, edges):
    ingot.explain(PROGRAMS["messages"], *arguments(nodes, edges, 96, "cpu"), target="sm_90a", options={"cache": False})
    assert slabs
    assert not any(slabs)
