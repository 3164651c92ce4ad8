"""Finds cliffs without a card: `python wasted.py --zoo swin_train --seeds 0:150`.

It plans models of the zoo, or programs of `cliffs.py`, for a GPU, and runs nothing. It then lists the kernels whose
estimated time is furthest above their floor, with the share of the touched sectors that they use, and what bounds them.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from cliff_programs import draw
from cliff_worker import defined
from cliffs import seeds
from scoreboard import tensors

from ingot import strategies
from ingot.compiler import machine_for, plan_graph
from ingot.frontend.trace import trace
from ingot.ir.contractions import contractions
from ingot.ir.graph import Call
from ingot.ir.plan import Launch, Plan
from ingot.options import Options
from ingot.plan.sizes import Sizes
from ingot.strategies.estimate import estimate
from ingot.tools.report.work import launch_work


@dataclass
class Row:
    program: str
    kernel: str
    strategy: str
    floor_us: float
    us: float
    used_share: float
    bottleneck: str
    launches: int = 0

    @property
    def lost_us(self) -> float:
        return self.launches * (self.us - self.floor_us)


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


def rows_of(program: str, plans: list[Plan], options: Options) -> Iterator[Row]:
    gpu = machine_for("cpu", options)
    found: dict[str, Row] = {}
    for plan in plans:
        for launch in (step for step in plan.steps if isinstance(step, Launch)):
            fusion = launch.fusion
            if contractions(fusion.funcs):
                continue
            if fusion.text not in found:
                recipe = strategies.recipes(fusion, gpu)[0]
                parts = estimate(recipe.schedule(fusion, gpu))
                main = max(parts, key=lambda part: part.us)
                floor = (
                    gpu.rates.launch_us + launch_work(launch, Sizes(plan.hints)).bytes / gpu.rates.memory_bytes_per_us
                )
                us = sum(part.us for part in parts)
                found[fusion.text] = Row(
                    program, fusion.title, repr(recipe), floor, us, main.used_share, main.bottleneck
                )
            found[fusion.text].launches += 1
    return iter(found.values())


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
        own = list(rows_of(name, plans, options))
        calls = {
            str(step.target) for each in plans for step in each.steps if isinstance(step, Call) and step.is_library
        }
        total, lost = sum(row.launches * row.us for row in own), sum(row.lost_us for row in own)
        print(
            f"{name}: {total:.0f} µs in {sum(row.launches for row in own)} kernels, {lost:.0f} above their floors",
            *calls,
            flush=True,
        )
        rows += own
    print("\n  lost  launches  µs  floor  used")
    for row in sorted(rows, key=lambda row: -row.lost_us)[: given.worst]:
        figures = f"{row.lost_us:6.0f} {row.launches:3} {row.us:6.0f} {row.floor_us:6.0f} {row.used_share:5.0%}"
        print(figures, f"{row.bottleneck:14} {row.program}: {row.kernel} {row.strategy}")


if __name__ == "__main__":
    main()
