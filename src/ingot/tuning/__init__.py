"""Autotuning: where the default mode chooses by rule, this chooses by timing. Only the option `autotune` imports it."""

from ingot.compiler import compile_plan, plan_graph
from ingot.ir.graph import Graph
from ingot.options import Options
from ingot.runtime.program import Program
from ingot.tuning import timing
from ingot.tuning.matmuls import fastest_plan
from ingot.tuning.schedules import Tuner

__all__ = ["tune_graph"]


def tune_graph(graph: Graph, options: Options) -> Program:
    tuner = Tuner(options, timing.timer_for)
    plan = plan_graph(graph, options)
    tuner.tune(plan)
    if (faster := fastest_plan(graph, plan, tuner)) is not plan:
        tuner.tune(faster)
    return compile_plan(graph, faster, options, tuner.compile)
