"""Where fusing, recomputing and copying start to pay."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanningCosts:
    """For the passes in `plan`."""
