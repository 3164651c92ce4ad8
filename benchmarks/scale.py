"""Compile time and memory against the size of a graph: `python scale.py --target sm_90a`.

The graphs are written out in ATen ops, so the figures are Ingot's own, without PyTorch's tracing. Each comes from a
fresh process with no cache. The run fails if a node of the largest graph costs over 1.5 times one of the smallest.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count

import torch
from torch import fx

from ingot.compiler import compile_graph
from ingot.frontend.translate import translate
from ingot.gc import collection_paused
from ingot.options import Options

aten = torch.ops.aten
MOST_GROWTH = 1.5
LEAST_MEASURED_MB = 64  # a smaller peak is lost among the allocator's own


class Writer:
    def __init__(self):
        self.graph, self.inputs, self.nodes = fx.Graph(), [], 0

    def input(self, *shape):
        self.inputs.append(torch.randn(shape))
        return self._noted(self.graph.placeholder(f"x{len(self.inputs)}"), self.inputs[-1])

    def __call__(self, op, *args):
        value = op(*fx.map_arg(args, lambda node: node.meta["val"]))
        return self._noted(self.graph.create_node("call_function", op, args, name=f"n{self.nodes}"), value)

    def _noted(self, node, value):
        node.meta["val"], self.nodes = value, self.nodes + 1
        return node


def chain(op, nodes):
    """Elementwise ops, each on the result of the last."""
    x, y = op.input(8, 32), op.input(8, 32)
    while op.nodes < nodes:
        x = op(aten.add.Tensor, op(aten.mul.Tensor, op(aten.abs.default, x), 0.5), y)
    return [x]


def diamonds(op, nodes):
    """Each result is read at two places, so inlining everything would double the work at every step."""
    x = op.input(16, 16)
    while op.nodes < nodes:
        left, right = op(aten.roll.default, x, [1], [1]), op(aten.permute.default, x, [1, 0])
        x = op(aten.mul.Tensor, op(aten.add.Tensor, left, right), 0.5)
    return [x]


def layers(op, nodes):
    """A residual stream through norms and matmuls."""
    x = op.input(16, 64)
    while op.nodes < nodes:
        square = op(aten.mean.dim, op(aten.mul.Tensor, x, x), [1], True)
        normed = op(aten.mul.Tensor, x, op(aten.rsqrt.default, op(aten.add.Tensor, square, 1e-6)))
        x = op(aten.add.Tensor, x, op(aten.tanh.default, op(aten.mm.default, normed, op.input(64, 64))))
    return [x]


def updates(op, nodes):
    """Independent tensors that are each updated in place by one shared factor, as in an optimiser."""
    rate, pairs = op.input(), []
    for size in count():
        if op.nodes + len(pairs) >= nodes:
            break
        x, step = op.input(64 + size % 4 * 64), op.input(64 + size % 4 * 64)
        pairs.append((x, op(aten.sub.Tensor, x, op(aten.mul.Tensor, step, rate))))
    for x, new in pairs:
        op(aten.copy_.default, x, new)
    return []


def fan(op, nodes):
    """Many readers of one tensor, whose results are all added up, and all concatenated."""
    x, pieces = op.input(8, 32), []
    total = x
    while op.nodes < nodes:
        pieces.append(op(aten.mul.Tensor, op(aten.add.Tensor, x, op.input(8, 32)), x))
        total = op(aten.add.Tensor, total, pieces[-1])
    return [total, op(aten.cat.default, pieces, 0)]


def taps(op, nodes):
    """A chain with a result of its own at every step, so that early values go into all later ones."""
    x, y, results = op.input(8, 32), op.input(8, 32), []
    while op.nodes < nodes:
        x = op(aten.add.Tensor, op(aten.tanh.default, x), y)
        results.append(op(aten.sum.dim_IntList, x, [1]))
    return results


def shuffles(op, nodes):
    """Copies that only move elements, whose indices would grow without end if they were all composed."""
    x = op.input(6, 35)
    while op.nodes < nodes:
        for shape in ([10, 21], [14, 15], [6, 35]):
            x = op(aten.view.default, op(aten.permute_copy.default, x, [1, 0]), shape)
    return [x]


GRAPHS = {build.__name__: build for build in (chain, diamonds, layers, updates, fan, taps, shuffles)}


def written(name, nodes):
    """A module of about so many nodes, and its arguments."""
    writer = Writer()
    writer.graph.output(GRAPHS[name](writer, nodes))
    return fx.GraphModule({}, writer.graph), writer.inputs


def compiled(module, inputs, target):
    with collection_paused():
        graph = translate(module, inputs)
        return compile_graph(graph, Options.resolve(given={"target": target, "cache": False}))


def measure(name, nodes, target):
    """Processor seconds, megabytes by which the peak rose, and launches."""
    compiled(*written("chain", 9), target).describe()
    module, inputs = written(name, nodes)
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    launches = len(compiled(module, inputs, target).describe().kernels)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024, launches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(GRAPHS), choices=list(GRAPHS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[2000, 20000])
    parser.add_argument("--target", default="sm_90a")
    options = parser.parse_args()
    failed = False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.only:
            rows = {nodes: pool.submit(measure, name, nodes, options.target).result() for nodes in options.nodes}
            print(f"{name:9}", *("| {} nodes {:5.1f} s {:4.0f} MB {:5} kernels".format(n, *rows[n]) for n in rows))
            small, large = rows[min(rows)], rows[max(rows)]
            most = MOST_GROWTH * max(rows) / min(rows)
            failed |= large[0] > most * small[0] or large[1] > max(most * small[1], LEAST_MEASURED_MB)
    return failed


if __name__ == "__main__":
    sys.exit(main())
