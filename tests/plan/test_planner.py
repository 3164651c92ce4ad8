"""What holds for all passes: a graph is never changed, and decisions are about the tensors at hand."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ingot.compiler import plan_graph
from ingot.frontend import private
from ingot.frontend.trace import trace
from ingot.ir.graph import Matmul
from ingot.ir.plan import Launch, Topic
from ingot.machines import gpu_tables
from ingot.options import Options
from ingot.plan import make_plan


def graph_of(f, *shapes, dtype=torch.float32):
    graphs = []

    def build(traced):
        graphs.append(traced.graph)
        return lambda inputs: traced.module(*inputs)

    with private.fake_tensors():
        arguments = [torch.empty(shape, dtype=dtype) for shape in shapes]
        torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build), dynamic=False)(*arguments)
    return graphs[0]


def kernels(plan):
    return [step.fusion.text for step in plan.steps if isinstance(step, Launch)]


def test_a_matmul_names_its_operands():
    graph = graph_of(lambda c, a, b: torch.addmm(c, a, b, alpha=2), (7,), (3, 5), (5, 7))
    (matmul,) = graph.matmuls()
    assert [tuple(map(int, view.shape)) for view in (matmul.addend, matmul.lhs, matmul.rhs)] == [(7,), (3, 5), (5, 7)]
    (step,) = (step for step in plan_graph(graph, Options(target="cpu")).steps if isinstance(step, Matmul))
    assert (step.args, step.kwargs) == ((step.addend, step.lhs, step.rhs), {"alpha": 2})


@pytest.mark.parametrize(("target", "dtype"), [("cpu", torch.float32), ("sm_90a", torch.bfloat16)])
def test_planning_leaves_the_graph_as_it_was(target, dtype):
    """The CPU moves the bias, and a GPU aligns the rows and makes the softmax online."""
    graph = graph_of(lambda x, w, b: F.linear(x * 2, w, b).softmax(-1), (72, 75), (99_999, 75), (99_999,), dtype=dtype)
    before = [(node, dict(vars(node))) for node in graph.nodes]
    plan = plan_graph(graph, Options(target=target))
    assert [(node, vars(node)) for node in graph.nodes] == before
    assert kernels(plan_graph(graph, Options(target=target))) == kernels(plan)


def test_a_remembered_objection_names_the_tensors_of_each_layer():
    def f(*layers):
        sums = [x.cumsum(-1) for x in layers]
        return [y + y.t() for y in sums]

    plan = plan_graph(graph_of(f, (64, 64), (64, 64)), Options(target="cpu"))
    assert sorted(note.text for note in plan.notes if note.topic is Topic.FUSION) == [
        "`add_1` reads `cumsum_1` at other points than its own",
        "`add` reads `cumsum` at other points than its own",
    ]


@pytest.mark.parametrize(("most", "launches"), [(3, 1), (2, 2), (1, 3)])
def test_as_many_siblings_fuse_as_the_strategy_takes(most, launches):
    gpu = gpu_tables()["sm_90a"]
    gpu = replace(gpu, gemm=replace(gpu.gemm, fusion=replace(gpu.gemm.fusion, most_siblings=most)))
    graph = graph_of(lambda x, *weights: [x @ w for w in weights], *[(128, 128)] * 4, dtype=torch.bfloat16)
    assert len(kernels(make_plan(graph, lambda _: gpu, Options(matmul="ingot")))) == launches
