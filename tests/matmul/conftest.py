from dataclasses import dataclass, field, replace

import pytest
from matmul_cases import precision

from ingot import compiler, strategies
from ingot.schedule.roles import products


@dataclass
class Steering:
    """Overrides knobs of the rule's recipe for matmuls, and keeps the schedules that come of it."""

    knobs: dict = field(default_factory=dict)
    processors: int = 0  # with few, each block has several tiles even of a small product
    schedules: list = field(default_factory=list)
    recipes: list = field(default_factory=list)

    def __call__(self, fusion, machine):
        if not products(fusion.funcs):
            return strategies.automatic(fusion, machine)
        machine = replace(machine, processors=self.processors or machine.processors)
        self.recipes.append(strategies.recipes(fusion, machine)[0].but(**self.knobs))
        self.schedules.append(self.recipes[-1].schedule(fusion, machine))
        return self.schedules[-1]


@pytest.fixture
def steering(monkeypatch):
    monkeypatch.setenv("INGOT_CACHE", "0")
    monkeypatch.setenv("INGOT_MATMUL", "ingot")
    monkeypatch.setattr(compiler, "automatic", steering := Steering())
    with precision("high"):
        yield steering
