"""The bias of a library's matmul on the CPU. ATen copies it over the whole result first, and then reads that again."""

from collections.abc import Callable
from dataclasses import replace

from ingot.index import ONE, ZERO
from ingot.ir.funcs import Input, Map
from ingot.ir.graph import Call, Graph
from ingot.ir.values import apply, read
from ingot.machines import Cpu, Machine
from ingot.plan.matmul.backend import matmuls_in
from ingot.plan.rewrites.editing import Replacements, like, replace_funcs
from ingot.plan.sizes import Sizes
from ingot.strategies.cpu.products import THIN


def move_biases(graph: Graph, sizes: Sizes, machine_of: Callable[[str], Machine]) -> None:
    """Where only kernels read the product, they add the bias. A 16-bit product would be rounded once more."""
    calls = [node for node in graph.nodes if isinstance(node, Call)]
    on_host = graph.on_host()
    if any(call.overwrites for call in calls):  # the bias would be read later, when it may have changed
        return
    replacements: Replacements = {}
    for call, result in matmuls_in(graph):
        is_plain = len(call.args) == 3 and not call.kwargs and result.dtype.is_float and not result.dtype.is_half
        is_wide = min(map(sizes.of, result.shape[-2:])) > THIN
        if is_plain and is_wide and result not in on_host and isinstance(machine_of(result.device), Cpu):
            bias, call.kwargs = call.args[0], {"beta": 0}
            axes = zip(result.axes[len(result.axes) - len(bias.shape) :], bias.shape, strict=True)
            position = tuple(ZERO if extent is ONE else axis * 1 for axis, extent in axes)
            product: Input = replace(result, name=f"{result.name}_product")
            body = apply("add", read(product, result.axes), bias.at(position))
            replacements[result] = [product, Map(**like(result), body=body)]
    if replacements:
        replace_funcs(graph, replacements)
