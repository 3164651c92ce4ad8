"""A strategy with its numbers filled in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ingot.ir.fusion import Fusion
from ingot.machines import Machine
from ingot.schedule import Schedule
from ingot.strategies.problem import Problem

FEW_RIVALS = 3  # of one kind, since autotuning must compile each


@dataclass(frozen=True, init=False)
class Recipe:
    strategy: Callable[..., None]  # takes the schedule, the problem and the knobs
    knobs: tuple[tuple[str, Any], ...]

    def __init__(self, strategy: Callable[..., None], **knobs: Any) -> None:
        object.__setattr__(self, "strategy", strategy)
        object.__setattr__(self, "knobs", tuple(knobs.items()))

    def but(self, **changes: Any) -> "Recipe":
        return Recipe(self.strategy, **dict(self.knobs) | changes)

    def schedule(self, fusion: Fusion, machine: Machine) -> Schedule:
        s = Schedule(fusion, machine)
        self.strategy(s, Problem(fusion), **dict(self.knobs))
        return s

    def __repr__(self) -> str:
        return f"{self.strategy.__name__}({', '.join(f'{name}={value}' for name, value in self.knobs)})"
