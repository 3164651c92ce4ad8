"""Runs a Graph with NumPy, one Func at a time, so that lowering rules can be checked without the rest of Ingot."""

import numpy as np
import torch

from ingot.frontend.trace import trace
from ingot.index import evaluate, holds
from ingot.ir.combiners import states
from ingot.ir.dtypes import convert, from_bits, to_bits
from ingot.ir.funcs import Input, Reduce, Scan, View
from ingot.ir.graph import Argument, Bind, Call, Constant, Handle, Scatter, map_operands
from ingot.ir.ops import OPS
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Bitcast, Cast, Checked, Const, Holds, IndexValue, Read


def to_numpy(tensor):
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy().copy()


class Run:
    def __init__(self, graph, arguments):
        self.graph, self.arguments = graph, arguments
        self.symbols, self.results, self.arrays, self.tensors = {}, {}, {}, {}

    def outputs(self):
        for node in self.graph.nodes:
            if isinstance(node, Scatter):
                self.results[node] = self.scattered(node)
            elif isinstance(node, Call):
                self.results[node] = node.target(*self.on_host(node.args), **self.on_host(node.kwargs))
            elif isinstance(node, Bind):
                self.symbols[node.symbol] = value = self.on_host(node.source)
                assert node.symbol.lo <= value <= node.symbol.hi
            elif isinstance(node, Input):
                self.tensors[node] = self.on_host(node.handle)
            else:
                with np.errstate(all="ignore"):
                    compute = {Reduce: self.reduced, Scan: self.scanned}.get(type(node), self.mapped)
                    self.arrays[node] = compute(node)
        for destination, value in [(m.destination, self.on_host(m.value).clone()) for m in self.graph.mutations]:
            self.tensors[destination].copy_(value)
        return self.on_host(self.graph.outputs)

    def array(self, func, part=0):
        if func not in self.arrays:
            assert self.tensors[func].shape == self.sizes(func.shape)
            self.arrays[func] = [to_numpy(self.tensors[func])]
        return self.arrays[func][part]

    def sizes(self, shape):
        return tuple(evaluate(extent, self.symbols) for extent in shape)

    def grid(self, axes):
        shape = self.sizes([axis.extent for axis in axes])
        return shape, self.symbols | dict(zip(axes, np.indices(shape, sparse=True), strict=True))

    def mapped(self, func):
        shape, indices = self.grid(func.axes)
        return [np.broadcast_to(part, shape) for part in self.compute(func.bodies, indices, shape)]

    def reduced(self, func):
        shape, indices = self.grid(func.axes + func.reduced)
        kept, length = shape[: len(func.axes)], int(np.prod(shape[len(func.axes) :]))
        parts = [np.broadcast_to(p, shape).reshape(*kept, length) for p in self.compute(func.bodies, indices, shape)]
        identity = [np.broadcast_to(p, (*kept, 1)) for p in self.compute(func.combiner.identity, {}, ())]
        left, right = states(func.dtypes)
        while parts[0].shape[-1] != 1:
            while parts[0].shape[-1] % 2 or not parts[0].shape[-1]:
                parts = [np.concatenate(pair, -1) for pair in zip(parts, identity, strict=True)]
            halves = [p[..., ::2] for p in parts] + [p[..., 1::2] for p in parts]
            parts = self.compute(func.combiner.result, {}, (), dict(zip(left + right, halves, strict=True)))
        return [part[..., 0] for part in parts]

    def scanned(self, func):
        dim, (left, right) = func.axes.index(func.along[0]), states(func.combiner.dtypes)
        parts = [np.moveaxis(part, dim, 0).copy() for part in self.mapped(func)]
        for at in range(1, len(parts[0])):
            pair = [part[at - 1] for part in parts] + [part[at] for part in parts]
            totals = self.compute(func.combiner.result, {}, (), dict(zip(left + right, pair, strict=True)))
            for part, total in zip(parts, totals, strict=True):
                part[at] = total
        return [convert(np.moveaxis(part, 0, dim), dtype) for part, dtype in zip(parts, func.dtypes, strict=True)]

    def scattered(self, scatter):
        destination, (values, places, counts) = (
            self.on_host(scatter.args[0]),
            (self.array(v.func) for v in scatter.args[1:]),
        )
        memory = destination.as_strided([int(places.max(initial=-1)) + 1], [1])
        elements = to_numpy(memory)
        if scatter.op == "set":
            elements[places[counts]] = values[counts]
        else:
            OPS[scatter.op].meaning.at(elements, places[counts], values[counts])
        memory.copy_(torch.from_numpy(elements))
        self.arrays = {func: parts for func, parts in self.arrays.items() if not isinstance(func, Input)}
        return destination

    def compute(self, roots, indices, shape, given=None):
        known, indices = dict(given or {}), dict(indices)
        if 0 in shape:
            return [np.zeros(shape, root.dtype.numpy) for root in roots]
        for value in walk(roots):
            indices |= {leaf: known[leaf.source].astype(np.int64) for leaf in value.loaded}
            if value not in known:
                known[value] = convert(self.element(value, [known[v] for v in value.operands], indices), value.dtype)
        return [known[root] for root in roots]

    def element(self, value, operands, indices):
        match value:
            case Const():
                return from_bits(value.bits, value.dtype)
            case IndexValue():
                return evaluate(value.expr, indices)
            case Holds():
                return holds(value.predicate, indices)
            case Apply():
                return OPS[value.op].meaning(*operands)
            case Cast():
                return operands[0]
            case Bitcast():
                return from_bits(to_bits(operands[0], value.source.dtype), value.dtype)
            case Checked():
                if np.any(holds(value.mask, indices) & ~operands[1]):
                    raise value.fault.error(value.fault.message)
                return np.where(operands[1], operands[0], np.zeros_like(operands[0]))
            case Read():
                array, mask = self.array(value.func, value.part), holds(value.mask, indices)
                position = [np.where(mask, evaluate(index, indices), 0) for index in value.indices]
                if not np.any(mask):
                    return 0
                for index, extent in zip(position, array.shape, strict=True):
                    assert np.all((index >= 0) & (index < extent)), f"a read of {value.func} is out of bounds"
                return array[tuple(position)]
        raise AssertionError(f"a Graph cannot hold a {type(value).__name__}")

    def on_host(self, tree):
        def resolve(operand):
            if isinstance(operand, Argument):
                return self.arguments[operand.position]
            if isinstance(operand, Handle):
                return operand.value if isinstance(operand, Constant) else self.results[operand]
            return self.viewed(operand) if isinstance(operand, View) else evaluate(operand, self.symbols)

        return map_operands(tree, resolve)

    def stored(self, func):
        if func not in self.tensors:
            dtype = getattr(torch, func.dtypes[0].value)
            self.tensors[func] = torch.empty_strided(self.sizes(func.shape), self.sizes(func.layout), dtype=dtype)
            self.tensors[func].copy_(torch.from_numpy(np.array(self.arrays[func][0])))
        return self.tensors[func]

    def viewed(self, view):
        base, strides = self.stored(view.func), self.sizes(view.strides)
        shape, indices = self.grid(view.axes)
        if view.indices == view.func.axes and view.shape == view.func.shape and view.strides == view.func.strides:
            return base
        if 0 in shape:
            return base.new_empty_strided(shape, strides)
        position = [evaluate(index, indices) for index in view.indices]
        address = sum(i * stride for i, stride in zip(position, base.stride(), strict=True))
        shift = np.unique(address - sum(indices[axis] * s for axis, s in zip(view.axes, strides, strict=True)))
        if len(shift) == 1:
            return base.as_strided(shape, strides, base.storage_offset() + int(shift[0]))
        values = np.broadcast_to(self.array(view.func)[tuple(position)], shape)
        return torch.from_numpy(values.copy()).to(base.dtype)


class Reference:
    """A backend that keeps the graphs that it is given."""

    def __init__(self):
        self.traced = []

    def __call__(self, gm, example_inputs):
        def build(traced):
            self.traced.append(traced)
            return lambda arguments: Run(traced.graph, arguments).outputs()

        return trace(gm, example_inputs, build)

    @property
    def library_calls(self):
        nodes = [node for traced in self.traced for node in traced.graph.nodes]
        return [node.origin.op for node in nodes if isinstance(node, Call) and node.is_library]
