from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import pytest
from matmul_cases import FORMS, precision, whole_forms

from ingot import compiler, strategies
from ingot.ir.contractions import contractions
from ingot.strategies import Recipe
from ingot.strategies.gemm.persistent import tensor_cores


@dataclass
class Steering:
    """Overrides knobs of the rule's recipe for matmuls, and keeps the schedules that come of it."""

    knobs: dict = field(default_factory=dict)
    strategy: Callable | None = tensor_cores  # None leaves that to the rule too
    sms: int = 0  # with few, each block has several tiles even of a small product
    schedules: list = field(default_factory=list)
    recipes: list = field(default_factory=list)

    def __call__(self, fusion, machine):
        if not contractions(fusion.funcs):
            return strategies.automatic(fusion, machine)
        machine = replace(machine, sms=self.sms or machine.sms)
        offered = strategies.recipes(fusion, machine)
        offered = [each for each in offered if self.strategy in (None, each.strategy)]
        if self.knobs == FORMS["rule"]:  # its pipeline is as deep as fits without split-K
            offered = [Recipe(tensor_cores, **asdict(form)) for form in whole_forms(fusion, machine)]
        self.recipes.append(offered[0].but(**self.knobs))
        self.schedules.append(self.recipes[-1].schedule(fusion, machine))
        return self.schedules[-1]


@pytest.fixture
def steering(monkeypatch):
    monkeypatch.setenv("INGOT_CACHE", "0")
    monkeypatch.setenv("INGOT_MATMUL", "ingot")
    monkeypatch.setattr(compiler, "automatic", steering := Steering())
    with precision("high"):
        yield steering
