"""Turns a draft into a Fusion. For attention's forward, its Funcs are:

    product[b, r, c] = sum over w of Q[b, r, w] * K[b, c, w]
    score[b, r, c]   = whatever lies between the products
    top[b, r]        = max over c of score
    total[b, r]      = sum over c of exp(score - top)
    operand[b, r, c] = exp(score - top), rounded
    sum[b, r, w]     = sum over c of operand * V[b, c, w]

That is a plain program of several passes. It is the schedule that makes them one.
"""

from dataclasses import replace

from ingot.index import ALWAYS, ONE, Expr, Var, dot, span
from ingot.ir.combiners import folding
from ingot.ir.funcs import Func, Map, Reduce
from ingot.ir.fusion import ChainTile, Fusion, Output
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.softmax import softmax_weight
from ingot.ir.values import Holds, Read, Value, apply, cast, const, load, read, truth
from ingot.plan.chain.draft import Draft
from ingot.plan.chain.scores import F32, peel_scale
from ingot.plan.chain.tables import Definitions
from ingot.schedule.strided import tensor_view


class ChainKernel:
    def __init__(self, draft: Draft, definitions: Definitions) -> None:
        self.draft = draft
        self.frame = draft.frame
        self.device = draft.sinks[0].func.device
        self.inputs: dict[Func, Buffer] = {}
        self.outputs: list[Output] = []
        self.statistics: dict[Value, Value] = {}  # the draft's maximum and total, as the kernel has them
        self._definitions = definitions
        self._funcs: list[Func] = []
        self._known: dict[Value, Value] = {}  # what stands for the draft's values
        self.row_axes = (*self.frame.outer, self.frame.rows)
        self._define_products()
        self._hoist_row_values()
        self._align_addends()
        if draft.softmax:
            self._define_softmax()
        self.sums = self._define_sums()
        self._order = draft.order and replace(draft.order, entry=self.lowered(draft.order.entry))

    def fusion(self) -> Fusion:
        mask = self.lowered(truth(self.draft.mask))
        predicate = mask.predicate if isinstance(mask, Holds) else ALWAYS
        tile = ChainTile(self.frame.rows, self.frame.columns, predicate, self._order)
        parameters = (*self.inputs.values(), *(output.buffer for output in self.outputs))
        name = "ingot_attention" if self.draft.softmax else "ingot_attention_backward"
        return Fusion(name, parameters, tuple(self._funcs), tuple(self.outputs), tile=tile)

    def store(self, value: Value, axes: tuple[Var, ...], strides: tuple[Expr, ...]) -> None:
        size = span(tuple(axis.extent for axis in axes), strides)
        buffer = Buffer(f"out{len(self.outputs)}", value.dtype, size, Memory.GLOBAL, ALIGNED)
        self._map("result", axes, value)
        self.outputs.append(Output(self._funcs[-1], 0, buffer, dot(axes, strides)))

    def lowered(self, value: Value) -> Value:
        """A value of the draft, with loads for the graph's tensors."""

        def loaded(_: Value, access: Value) -> Value:
            if not isinstance(access, Read):
                return access
            func = access.func
            if len(func.dtypes) > 1 or func.device != self.device:  # neither is a tensor that a launch can take
                whole = read(func, tuple(axis * 1 for axis in func.axes), access.part)
                func = self._definitions.copied(whole, list(func.axes), self.device).func  # type: ignore[attr-defined]
            if func not in self.inputs:
                size = span(func.shape, func.layout)
                self.inputs[func] = Buffer(f"in{len(self.inputs)}", access.dtype, size, Memory.GLOBAL, ALIGNED)
            return load(self.inputs[func], dot(access.indices, func.layout), access.mask)

        return rewrite([value], loaded, replace=self._known)[0]

    def _define_products(self) -> None:
        frame = self.frame
        for access, factors in self.draft.products.items():
            left = self._operand(factors.left, frame.rows, factors.width)
            right = self._operand(factors.right, frame.columns, factors.width)
            product = self._reduce("product", frame.axes, (factors.width,), "add", _times(left, right))
            self._known[cast(access, F32)] = product
            self._known[access] = cast(product, access.dtype)

    def _hoist_row_values(self) -> None:
        """What is loaded for a row is loaded once, and not for each block of columns."""
        frame = self.frame
        if frame.summed != {frame.columns}:
            return
        for access in self._elementwise_reads():
            if frame.rows in access.leaves and frame.columns not in access.leaves:
                self._known[access] = self._map("row", self.row_axes, self.lowered(access))

    def _align_addends(self) -> None:
        """What each step loads is laid out so that TMA can fetch it, if it is a vector or a tile that many share."""
        frame = self.frame
        for access in self._elementwise_reads():
            sides = [side for side in (frame.rows, frame.columns) if side in access.leaves]
            outer = [axis for axis in frame.outer if axis in access.leaves]
            is_shared_tile = len(sides) == 2 and len(outer) < len(frame.outer) and access.dtype.is_float
            is_fetched = is_shared_tile or (len(sides) == 1 and access.leaves & frame.summed)
            if is_fetched and not any(_lies_in_lines(access, frame.outer, *order) for order in (sides, sides[::-1])):
                aligned = self._definitions.copied(access, outer + sides, self.device, ALIGNED // access.dtype.size)
                self._known[access] = self.lowered(aligned)

    def _elementwise_reads(self) -> list[Read]:
        softmax = self.draft.softmax
        roots = [softmax.score] if softmax else self.draft.summands
        values = walk(roots, lambda each: each not in self._known and not isinstance(each, Holds))
        return [each for each in values if isinstance(each, Read) and each not in self._known]

    def _define_softmax(self) -> None:
        softmax = self.draft.softmax
        assert softmax is not None
        along = (self.frame.columns,)
        unscaled, scale = peel_scale(softmax.score)
        score = self._map("score", self.frame.axes, self.lowered(unscaled))
        top = self._reduce("top", self.row_axes, along, "max", score)
        self._known[softmax.weight] = weight = softmax_weight(score, top, scale)
        self.statistics[softmax.top] = apply("mul", top, const(scale, F32))
        if softmax.total is not None:
            self.statistics[softmax.total] = self._reduce("total", self.row_axes, along, "add", weight)
        self._known |= self.statistics

    def _define_sums(self) -> list[Value]:
        """All the elementwise work comes before the second products, which then run together."""
        frame = self.frame
        draft = self.draft
        summed = tuple(axis for axis in frame.axes if axis in frame.summed)
        operands = [self._map("operand", frame.axes, self.lowered(summand)) for summand in draft.summands]
        sums = []
        for sink, operand, right in zip(draft.sinks, operands, draft.rights, strict=True):
            if sink.product is None or right is None:
                sums.append(self._reduce("sum", frame.kept, summed, "add", operand))
                continue
            width = sink.product.width
            term = _times(operand, self._operand(right, frame.columns, width))
            sums.append(self._reduce("sum", (*frame.kept, width), summed, "add", term))
        return sums

    def _operand(self, value: Value, own: Var, width: Var) -> Value:
        """A load that TMA can make. A tensor that lies otherwise is copied first."""
        if not _lies_in_lines(value, self.frame.outer, own, width):
            axes = [*(axis for axis in self.frame.outer if axis in value.leaves), own, width]
            value = self._definitions.copied(value, axes, self.device)
        return self.lowered(value)

    def _map(self, stem: str, axes: tuple[Var, ...], body: Value) -> Value:
        self._funcs.append(Map(name=f"{stem}{len(self._funcs)}", axes=axes, body=body))
        return read(self._funcs[-1], tuple(axis * 1 for axis in axes))

    def _reduce(self, stem: str, axes: tuple[Var, ...], reduced: tuple[Var, ...], op: str, element: Value) -> Value:
        name = f"{stem}{len(self._funcs)}"
        func = Reduce(name=name, axes=axes, reduced=reduced, combiner=folding(op, F32), elements=(element,))
        self._funcs.append(func)
        return read(func, tuple(axis * 1 for axis in axes))


def _times(left: Value, right: Value) -> Value:
    return apply("mul", cast(left, F32), cast(right, F32))


def _lies_in_lines(value: Value, outer: tuple[Var, ...], *sides: Var) -> bool:
    """Whether it is an aligned tensor that has these sides, and is contiguous along the last."""
    if not isinstance(value, Read) or value.mask is not ALWAYS or value.loaded:
        return False
    view = tensor_view([], (*outer, *sides), dot(value.indices, value.func.layout))
    if view is None or not view[1].keys() >= set(sides) or view[1][sides[-1]] is not ONE:
        return False
    offset, strides = view
    others = (offset, *(stride for axis, stride in strides.items() if axis is not sides[-1]))
    return all(each.lo >= 0 and each.divisor * value.dtype.size % ALIGNED == 0 for each in others)
