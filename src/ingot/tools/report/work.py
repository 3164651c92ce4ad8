"""The least that a launch or a library call has to do, at the sizes that were traced."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from ingot.frontend import private
from ingot.ir.contractions import Contraction, contractions
from ingot.ir.fusion import Fusion, domain
from ingot.ir.memory import Buffer
from ingot.ir.ops import OPS
from ingot.ir.plan import Batch, Launch
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Load
from ingot.plan.sizes import Sizes
from ingot.runtime import host
from ingot.strategies.gemm.groups import group_mask


@dataclass(frozen=True)
class LeastWork:
    bytes: int  # each element that is read or written, once
    flops: int  # of matrix products
    operations: int  # all other arithmetic, roughly
    dtype: torch.dtype = torch.float32  # of the products' operands


def launch_work(launch: Launch, sizes: Sizes) -> LeastWork:
    fusion = launch.fusion
    if not isinstance(launch, Batch):
        return _fusion_work(fusion, sizes)
    rows = [_fusion_work(fusion, Sizes(dict.fromkeys(fusion.symbols, length))) for length in launch.lengths]
    bytes, flops, operations = map(sum, zip(*((row.bytes, row.flops, row.operations) for row in rows), strict=True))
    return LeastWork(bytes, flops, operations, rows[0].dtype)


def _fusion_work(fusion: Fusion, sizes: Sizes) -> LeastWork:
    loaded: dict[Buffer, int] = {}
    stored: dict[Buffer, int] = {}
    for load in (value for value in fusion.values if isinstance(value, Load)):
        loaded[load.buffer] = loaded.get(load.buffer, 0) + sizes.count(load.leaves)
    for output in fusion.outputs:
        stored[output.buffer] = stored.get(output.buffer, 0) + sizes.count(output.func.axes)
    moved = sum(min(count, sizes.of(b.size)) * b.dtype.size for b, count in (*loaded.items(), *stored.items()))
    tiled = [product.func for product in contractions(fusion.funcs)]
    others = walk(body for func in fusion.funcs if func not in tiled for body in func.bodies)
    operations = sum(OPS[value.op].cost * sizes.count(value.leaves) for value in others if isinstance(value, Apply))
    operations += sum(sizes.count(domain(func)) for func in fusion.funcs if func not in tiled)
    dtype = next((host.torch_dtype(each.lhs.dtype) for each in contractions(tiled)), torch.float32)
    return LeastWork(moved, sum(_product_flops(each, sizes) for each in contractions(tiled)), operations, dtype)


def _product_flops(product: Contraction, sizes: Sizes) -> int:
    """Groups along K share it out among them."""
    groups = sizes.count(product.roles.batch) if group_mask(product) is not None else 1
    return 2 * sizes.count(domain(product.func)) // groups


def call_work(node: fx.Node) -> LeastWork:
    operands = traced_tensors(node.all_input_nodes)
    results = traced_tensors([node])
    moved = sum(_distinct_elements(tensor) * tensor.element_size() for tensor in (*operands, *results))
    dtype = operands[0].dtype if operands else torch.float32
    return LeastWork(moved, _flops(node), sum(map(_distinct_elements, results)), dtype)


def traced_tensors(nodes: list[fx.Node]) -> list[torch.Tensor]:
    leaves = private.flatten([node.meta.get("val") for node in nodes])[0]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided]


def _distinct_elements(tensor: torch.Tensor) -> int:
    shape = private.hinted(tensor.shape)
    strides = private.hinted(tensor.stride())
    return math.prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)


def _flops(node: fx.Node) -> int:
    def shapes(tree: Any) -> Any:
        return private.hinted(private.map_tensors(tree, lambda tensor: tuple(tensor.shape)))

    args, kwargs = shapes(fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val")))
    name = str(node.target)
    if "scaled_dot_product" in name:
        heads = args[0][1]  # keys and values that several heads share count once for each
        operands = [(shape[0], heads, *shape[2:]) for shape in args[: 4 if "backward" in name else 3]]
        count = sdpa_backward_flop_count if "backward" in name else sdpa_flop_count
        return int(count(*operands)) // (2 if private.named_arguments(node).get("is_causal") else 1)
    if (formula := flop_registry.get(getattr(node.target, "overloadpacket", None))) is None:
        return 0
    try:
        return int(formula(*args, **kwargs, out_val=shapes(node.meta.get("val"))))
    except (AttributeError, TypeError, AssertionError):  # some formulas need more than shapes
        return 0
