"""Finds cliffs without a card: `python wasted.py --zoo swin_train --seeds 0:150`.

It plans models of the zoo, or programs of `cliffs.py`, for a GPU, and runs nothing. It then lists the kernels whose
estimated time is furthest above their floor, with the share of the touched sectors that they use, and what bounds them.
"""

import argparse
from collections.abc import Callable
from itertools import starmap

import torch
from cliff_programs import draw
from cliff_worker import defined
from cliffs import seeds
from estimates import Prediction, predictions
from scoreboard import tensors

from ingot.compiler import machine_for, plan_graph
from ingot.frontend.trace import trace
from ingot.ir.graph import Call
from ingot.ir.plan import Plan
from ingot.options import Options


def plans_of(f: Callable, arguments: list, wanted: list[torch.Tensor], options: Options) -> list[Plan]:
    """Of the forward, and of the backward if gradients are `wanted`."""
    plans = []

    def build(traced):
        plans.append(plan_graph(traced.graph, options))
        results = [node and node.meta.get("val") for node in traced.module.graph.output_node().args[0]]
        return lambda _: [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if torch.is_tensor(x) else x for x in results
        ]

    torch.compiler.reset()
    run = torch.compile(f, backend=lambda module, inputs: trace(module, inputs, build, options), dynamic=False)
    if results := [each for each in tensors(run(*arguments)) if each.requires_grad]:
        torch.autograd.grad(results, wanted, list(map(torch.empty_like, results)), allow_unused=True)
    return plans


def plans_of_seed(seed: int, options: Options) -> list[Plan]:
    names = defined(draw(seed).source.replace("torch.randn(", "torch.empty("))
    arguments = names["inputs"]()
    return plans_of(names["f"], arguments, [each for each in arguments if each.requires_grad], options)


def plans_of_model(name: str, options: Options) -> list[Plan]:
    from zoo_models import ZOO

    case = ZOO[name][1]()
    case.model.train(case.training)
    weights = list(case.model.parameters())
    is_mixed = case.autocast and weights[0].dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed), torch.set_grad_enabled(case.training):
        return plans_of(
            lambda: case.run(case.model, **case.inputs), [], [w for w in weights if w.requires_grad], options
        )


def lost_us(each: Prediction, launches: int) -> float:
    return launches * (each.us - each.floor_us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", nargs="+", default=[], help="model names")
    parser.add_argument("--seeds", nargs="+", type=seeds, default=[], help="as 17 or 0:150")
    parser.add_argument("--target", default="sm_90a")
    parser.add_argument("--worst", type=int, default=25, help="the length of the list")
    given = parser.parse_args()
    options = Options.resolve(given={"target": given.target, "cache": False})
    programs = [(name, plans_of_model, name) for name in given.zoo]
    programs += [(f"seed {seed}", plans_of_seed, seed) for some in given.seeds for seed in some]
    rows = []
    for name, plan, key in programs:
        plans = plan(key, options)
        own = predictions(plans, machine_for("cpu", options))
        calls = {
            str(step.target) for each in plans for step in each.steps if isinstance(step, Call) and step.is_library
        }
        total, lost = sum(each.us for each in own.elements()), sum(starmap(lost_us, own.items()))
        print(f"{name}: {total:.0f} µs in {own.total()} kernels, {lost:.0f} above their floors", *calls, flush=True)
        rows += [(lost_us(each, launches), launches, name, each) for each, launches in own.items()]
    print("\n  lost  launches  µs  floor  used")
    for lost, launches, name, each in sorted(rows, key=lambda row: -row[0])[: given.worst]:
        figures = f"{lost:6.0f} {launches:3} {each.us:6.0f} {each.floor_us:6.0f} {each.used_share:5.0%}"
        print(figures, f"{each.bottleneck:14} {name}: {each.kernel} {each.strategy}")


if __name__ == "__main__":
    main()
