"""The bias of a library's matmul on the CPU. ATen copies it over the whole result first, and then reads that again."""

from dataclasses import replace

from ingot.ir.contractions import Role
from ingot.ir.funcs import Map
from ingot.ir.graph import Call, Graph, Matmul
from ingot.ir.values import apply, read
from ingot.machines import Cpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.matmul.definition import broadcast_element
from ingot.plan.rewrites.matching import like


def move_biases(graph: Graph, context: Context) -> Replacements:
    """Where only kernels read the product, they add the bias."""
    if any(isinstance(node, Call) and node.overwrites for node in graph.nodes):
        return {}  # the bias would be read later, when it may have changed
    on_host = graph.on_host()
    replacements: Replacements = {}
    for matmul, result in graph.matmuls().items():
        if matmul.addend is not None and result not in on_host and _can_move(matmul, context):
            product = replace(result, name=f"{result.name}_product")
            body = apply("add", read(product, result.axes), broadcast_element(matmul.addend, result.axes))
            replacements[matmul] = [replace(matmul, beta=0)]
            replacements[result] = [product, Map(**like(result), body=body)]
    return replacements


def _can_move(matmul: Matmul, context: Context) -> bool:
    """A 16-bit product would be rounded once more, and a skinny one may become a kernel of ours."""
    machine = context.machine(matmul.device)
    if not isinstance(machine, Cpu) or not matmul.dtype.is_float or matmul.dtype.is_half:
        return False
    shortest = min(context.sizes.of(matmul.extents[role]) for role in (Role.M, Role.N))
    return matmul.alpha == matmul.beta == 1 and shortest > machine.gemm.most_skinny_rows
