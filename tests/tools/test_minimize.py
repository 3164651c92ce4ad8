"""`ingot minimize` on a crash of the compiler: how far it shrinks, and what its trials cost."""

import re
import runpy
from pathlib import Path

import pytest
from torch import fx

from ingot import compiler
from ingot.frontend import private
from ingot.ir.contractions import contractions
from ingot.plan.fusion import fuse
from ingot.targets.cuda import nvrtc
from ingot.tools import scripts
from ingot.tools.minimize.search import fewest_nodes

ADAPTERS = """
    def f(x, *weights):
        triples = zip(weights[::3], weights[1::3], weights[2::3])
        return sum((x @ w + (x.float() @ a @ b) * 0.5).to(x.dtype).tanh() for w, a, b in triples)

    x, shapes = torch.randn(128, 64).bfloat16(), [(64, 64), (64, 16), (16, 64)]
    weights = [torch.randn(shape) for shape in shapes * 3]
    weights[::3] = [w.bfloat16() for w in weights[::3]]
    torch.compile(f, backend="ingot", options={"target": "sm_90a", "matmul": "ingot"})(x, *weights)
"""


def plant_in_planner(monkeypatch):
    def objections(first, second, aliases, context, stock=fuse.objections):
        if first.products and second.products:
            raise KeyError("planted")
        return stock(first, second, aliases, context)

    monkeypatch.setattr(fuse, "objections", objections)


def plant_in_strategy(monkeypatch):
    def automatic(fusion, machine, stock=compiler.automatic):
        if len(contractions(fusion.funcs)) > 1:
            raise KeyError("planted")
        return stock(fusion, machine)

    monkeypatch.setattr(compiler, "automatic", automatic)


@pytest.mark.parametrize("plant_fault", [plant_in_planner, plant_in_strategy])
def test_a_crash_is_shrunk_in_a_few_trials_without_data_or_machine_code(command, monkeypatch, plant_fault):
    is_fake, builds = [], []

    def trace(gm, inputs, *args, stock=scripts.trace, **keywords):
        is_fake.append(all(map(private.is_fake, inputs)))
        return stock(gm, inputs, *args, **keywords)

    def compile_source(source, architecture):
        builds.append(source)
        return nvrtc.Build(b"", "")

    plant_fault(monkeypatch)
    monkeypatch.setattr(scripts, "trace", trace)
    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    output = command("minimize", ADAPTERS).output
    _, *trials = is_fake  # the first is the user's script
    assert int(re.search(r"It still fails with (\d+) ops", output)[1]) > 25
    assert re.findall(r"= aten\.(\w+)", Path("minimized.py").read_text()) == ["mm", "mm"]
    assert all(trials) and len(trials) <= 25
    assert len(builds) <= 1  # the script itself gets as far as the cast of `x`
    with pytest.raises(Exception, match="planted"):
        runpy.run_path("minimized.py")


def test_a_cone_is_found_among_interleaved_chains():
    graph = fx.Graph()
    chains = [[graph.placeholder(f"x{at}")] for at in range(32)]
    for _ in range(32):
        for chain in chains:
            chain.append(graph.call_method("neg", (chain[-1],)))
    needed, trials = frozenset(chains[13][10:16]), []

    def fails(nodes):
        trials.append(nodes)
        return nodes >= needed

    assert fewest_nodes(graph.find_nodes(op="call_method"), fails) == needed
    assert len(set(trials)) == len(trials) <= 40
