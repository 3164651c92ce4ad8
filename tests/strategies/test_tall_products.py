"""A long reduction of narrow operands into a few hundred results reads each operand once, however it is spelt."""

from dataclasses import replace

import pytest
import torch

import ingot
import ingot.compiler
from ingot.strategies import recipes

HALF = torch.bfloat16


def outer_sum(a, b):
    return (a[:, :, None] * b[:, None, :]).sum(0)


CASES = {
    "odd widths": (outer_sum, [(1501, 9), (1501, 13)], torch.float32),
    "sixteen bits": (outer_sum, [(1003, 8), (1003, 12)], HALF),
    "batches of matmuls": (lambda a, b: (a.mT @ b).relu(), [(2, 700, 8), (2, 700, 12)], torch.float32),
    "heads": (lambda a, b: torch.einsum("khm,khn->hmn", a, b), [(700, 2, 4), (700, 2, 6)], torch.half),
    "long along memory": (lambda a, w: (a[:, None] - a * w).abs().max(2), [(10, 900), (900,)], torch.float32),
}


def check(place, monkeypatch, case, n):
    """Takes the `n`th recipe, on a card for which a short K is long. Returns how many there are."""
    if place.name == "cpu":
        pytest.skip("a GPU's strategy")
    offered = []

    def machine_for(device, options, stock=ingot.compiler.machine_for):
        gpu = stock(device, options)
        return replace(gpu, kernels=replace(gpu.kernels, tall=replace(gpu.kernels.tall, least_depth=0, least_lines=0)))

    def automatic(fusion, machine):
        found = recipes(fusion, replace(machine_for(place.device, options), sms=1))
        offered.append([each for each in found if each.strategy.__name__ == "tiles_of_results"])
        return (offered[-1][n:] or found)[0].schedule(fusion, machine)

    options = ingot.options.Options.resolve(given=place.options)
    f, shapes, dtype = CASES[case]
    args = [torch.randint(-1, 2, shape, device=place.device).to(dtype) for shape in shapes]  # so that sums are exact
    torch.compiler.reset()
    with monkeypatch.context() as patch:
        patch.setattr(ingot.compiler, "machine_for", machine_for)
        patch.setattr(ingot.compiler, "automatic", automatic)
        torch.testing.assert_close(place.compile(f, {"cache": False})(*args), f(*args), rtol=0, atol=0)
    return len(offered[0])


@pytest.mark.parametrize("case", CASES)
def test_the_rules_choice(place, monkeypatch, case):
    assert check(place, monkeypatch, case, 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_alternative(place, monkeypatch, case):
    for n in range(1, check(place, monkeypatch, case, 0)):
        check(place, monkeypatch, case, n)


def test_a_long_symbolic_k_and_then_a_short_one():
    compiled = torch.compile(lambda a, b: a.T @ b, backend="ingot", options={"target": "sm_90a"})
    for length in (70_001, 9):
        a, b = (torch.randint(-3, 4, (length, width)).float() for width in (3, 5))
        for x in (a, b):
            torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(a, b), a.T @ b)
    assert ingot.explain(lambda a: a.T @ a, torch.ones(70_001, 5), target="sm_90a").library_calls == []
