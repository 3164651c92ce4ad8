"""From a graph to a plan: what is stored, what is fused, and in which order it all runs."""

from ingot.plan.planner import make_plan
from ingot.plan.ways import Way, Ways

__all__ = ["Way", "Ways", "make_plan"]
