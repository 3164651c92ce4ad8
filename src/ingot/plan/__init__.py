"""From a graph to a plan: what is stored, what is fused, and in which order it all runs."""

from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends
from ingot.plan.planner import make_plan

__all__ = ["MatmulBackend", "MatmulBackends", "make_plan"]
