"""Runs a float32 matmul on 16-bit tensor cores without rounding an operand, where few products make that up.

A float32 is the sum of three bfloat16 *terms*, and the product of two terms is exact. Two cases need few products:

    a factor was widened from 16 bits     x.float() @ w  ==  x @ w0 + (x @ w1 + x @ w2)      three siblings
    K is short                            a @ b  ==  [a2 a1 ... a0] @ [b1; b2; ... b0]        one, with a longer K

Tensor cores truncate as they add, and that bias would grow with K. So the first is summed in short runs, and the second
takes its smallest products first. Adapters and routers that keep float32 weights in a 16-bit model are of these kinds.

bfloat16 ends at 2**-133 and float32 at 2**-149, so the low bits of a tiny number are *lifted* by a power of two. A
sibling's sum is lowered again. Pairs share one sum, so there the lifted term's partner is lowered instead.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from ingot.index import Shape, as_expr, axes_of, equal, row_major
from ingot.ir.contractions import Role
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import FACTORS, Graph, Matmul, MatmulArg
from ingot.ir.values import Apply, Cast, Const, Read, Value, apply, bitcast, cast, const, read, select, truth
from ingot.machines import Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.editing import GraphEdit
from ingot.plan.layout.strides import matrix_order, padded_strides
from ingot.plan.matmul.definition import fits_vector_units, result_of, scaled
from ingot.plan.matmul.operands import Terms
from ingot.plan.matmul.selection import is_tiny
from ingot.plan.rewrites.matching import as_view, opened

TERMS = 3
MOST_SCALE = 2.0**16  # a larger one may be there to keep the sum in range, so it stays inside
SIBLING_LIFTS = 1.0, 2.0**7, 2.0**16  # as far as leaves each term below the number itself
PAIRED_LIFTS = 1.0, 1.0, 1.0, 2.0**16, 2.0**16  # the last two terms are zero, unless the number is below 2**-110
# Which term of each factor meets which, the smallest products first. The rest add less than the sum's own rounding.
PAIRS = (4, 0), (0, 4), (3, 1), (1, 3), (3, 0), (0, 3), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)


@dataclass(frozen=True)
class _Narrow:
    """A factor as 16-bit elements times a number."""

    view: View
    scale: float


def split_matmuls(graph: Graph, context: Context) -> tuple[Graph, Context]:
    """The context also tells that the new matmuls are ours, since the library would not keep their runs short."""
    chosen = {matmul for matmul in graph.matmuls() if _pays(matmul, context)}
    if not chosen or graph.has_foreign_writes():  # a narrow factor may have changed since it was widened
        return graph, context
    edit = GraphEdit(graph)
    for node in graph.nodes:
        if isinstance(node, Input) and isinstance(node.handle, Matmul) and node.handle in chosen:
            matmul = edit.rebuilt(node.handle)
            body = scaled(matmul, _Splitter(matmul, edit, context).product(), axes_of(matmul.result_shape))
            is_as_it_is = isinstance(body, Read) and body.func.layout == node.layout
            result = body.func if is_as_it_is else edit.insert(replace(result_of(matmul, body), strides=node.strides))  # type: ignore[attr-defined]
            edit.substitute(node, result)
        elif node not in chosen:
            edit.keep(node)
    backends = {**context.backends, **{matmul.name: MatmulBackend.STORED for matmul in chosen}}
    return edit.finish(), replace(context, backends=backends)


def _narrow(factor: View) -> _Narrow | None:
    value, scale = opened(factor.at(factor.axes)), 1.0
    if isinstance(value, Apply) and value.op == "mul":
        value, number = sorted(map(opened, value.operands), key=lambda operand: isinstance(operand, Const))
        if not (isinstance(number, Const) and 1 / MOST_SCALE <= abs(scale := number.value) <= MOST_SCALE):
            return None
    view = as_view(value.source, factor.shape) if isinstance(value, Cast) and value.source.dtype.is_half else None
    return None if view is None else _Narrow(view, scale)


def _narrow_factors(matmul: Matmul) -> dict[MatmulArg, _Narrow]:
    """Those that tensor cores can take as they are. Terms are bfloat16, so float16 needs its like on the other side."""
    found = {arg: narrow for arg in FACTORS if (narrow := _narrow(matmul.operands[arg]))}
    if len(found) == len(FACTORS) and len({each.view.dtype for each in found.values()}) == 1:
        return found
    return {arg: narrow for arg, narrow in found.items() if narrow.view.dtype is DType.BF16}


def _pays(matmul: Matmul, context: Context) -> bool:
    gpu = context.machine(matmul.device)
    if type(matmul) is not Matmul or matmul.dtype is not DType.F32 or matmul.allows_tf32:
        return False
    if not (isinstance(gpu, Gpu) and gpu.has_wgmma and fits_vector_units(matmul)) or is_tiny(matmul, context):
        return False
    backend = context.backend(matmul)
    if (
        not (backend.is_ours or backend is MatmulBackend.AUTO)
        or min(map(context.sizes.of, matmul.extents.values())) < 2
    ):
        return False
    narrow = _narrow_factors(matmul)
    is_short = matmul.extents[Role.K].hi <= gpu.gemm.splitting.most_short_k
    return (bool(narrow) or is_short) and _is_faster(matmul, narrow, gpu, context)


def _is_faster(matmul: Matmul, narrow: Collection[MatmulArg], gpu: Gpu, context: Context) -> bool:
    costs = gpu.gemm.splitting
    m, k, n = (context.sizes.of(matmul.extents[role]) for role in (Role.M, Role.K, Role.N))
    batch = context.sizes.elements(matmul.result_shape[:-2])
    elements = {MatmulArg.LHS: batch * m * k, MatmulArg.RHS: batch * k * n}
    products = TERMS ** (len(FACTORS) - len(narrow)) if narrow else len(PAIRS)
    wide, half = DType.F32.size, DType.BF16.size

    def us(flops_per_us: float, waste: int, moved: int, launches: int) -> float:
        flops = 2 * batch * math.prod(extent + waste for extent in (m, k, n))
        moving = (moved + wide * batch * m * n) / gpu.rates.memory_bytes_per_us
        return launches * gpu.rates.launch_us + max(flops / (flops_per_us * gpu.sms), moving)

    if us(costs.library_flops_per_us, costs.library_waste, 0, 0) < gpu.gemm.library.gap_us:
        return False  # too short to make up for another launch
    # The library needs a widened factor written first, and we the terms of any other.
    theirs = sum(count * (wide + wide * (arg in narrow)) for arg, count in elements.items())
    ours = sum(count * (half if arg in narrow else wide + 2 * half * products) for arg, count in elements.items())
    library_us = us(costs.library_flops_per_us, costs.library_waste, theirs, 1) + gpu.gemm.library.gap_us
    return us(costs.flops_per_us / products, 0, ours, 1 + (len(narrow) < len(FACTORS))) * costs.least_gain < library_us


class _Splitter:
    def __init__(self, matmul: Matmul, edit: GraphEdit, context: Context) -> None:
        self.matmul = matmul
        self.edit = edit
        self.context = context

    def product(self) -> Value:
        narrow = _narrow_factors(self.matmul)
        if not narrow:
            return self._multiplied(self._paired_terms(MatmulArg.LHS), self._paired_terms(MatmulArg.RHS), in_runs=False)
        lefts, rights = ([narrow[arg].view] if arg in narrow else self._each_term(arg) for arg in FACTORS)
        first, *rest = (self._multiplied(lhs, rhs, in_runs=True) for lhs in lefts for rhs in rights)
        total = first
        if rest:
            lowered = (_times(part, 1 / lift) for part, lift in zip(rest, SIBLING_LIFTS[1:], strict=True))
            # An infinite element of the narrow factor makes NaN of a term that is zero.
            total = select(_is_finite(first), apply("add", first, apply("add", *lowered)), first)
        for each in narrow.values():
            total = _times(total, each.scale)
        return total

    def _multiplied(self, lhs: View, rhs: View, in_runs: bool) -> Value:
        model = self.matmul
        matmul = Matmul(target=model.target, origin=model.origin, lhs=lhs, rhs=rhs, is_rounded=False, in_runs=in_runs)
        result = Input(
            name=f"{model.name}_part",
            axes=axes_of(matmul.result_shape),
            dtype=DType.F32,
            handle=self.edit.insert(matmul),
            strides=row_major(matmul.result_shape),
            device=model.device,
            origin=model.origin,
        )
        return read(self.edit.insert(result), result.axes)

    def _each_term(self, arg: MatmulArg) -> list[View]:
        view = self.matmul.operands[arg]

        def stored(at: int) -> Func:
            return self._along_k(arg, view.shape, _terms(view.at(view.axes), SIBLING_LIFTS)[at], f"term{at}")

        key = arg, view.func, view.shape, view.indices
        return [View.of(self.edit.insert_once((*key, at), lambda at=at: stored(at))) for at in range(TERMS)]  # type: ignore[misc]

    def _paired_terms(self, arg: MatmulArg) -> View:
        """What is not finite meets only the other factor's first term, which is zero only if all its terms are."""
        view = self.matmul.operands[arg]
        dim = len(view.shape) - (1 if arg is MatmulArg.LHS else 2)
        depth = view.shape[dim]
        shape = (*view.shape[:dim], depth * len(PAIRS), *view.shape[dim + 1 :])
        at = [axis * 1 for axis in axes_of(shape)]
        pair, at[dim] = at[dim] // depth, at[dim] % depth
        terms = _terms(element := view.at(tuple(at)), PAIRED_LIFTS)
        finite = (select(_is_finite(element), terms[0], const(0, DType.BF16)), *terms[1:])
        body = terms[0]
        for number, both in enumerate(PAIRS[:-1]):
            own, partner = both if arg is MatmulArg.LHS else reversed(both)
            term = _times(cast(finite[own], DType.F32), 1 / PAIRED_LIFTS[partner])
            body = select(truth(equal(pair, as_expr(number))), cast(term, DType.BF16), body)
        return View.of(self.edit.insert(self._along_k(arg, shape, body, "terms")))

    def _along_k(self, arg: MatmulArg, shape: Shape, body: Value, word: str) -> Map:
        matmul = self.matmul
        order = matrix_order(len(shape), column_major=arg is MatmulArg.RHS)
        strides = padded_strides(shape, order, DType.BF16, self.context.costs(matmul.device).layout)
        name = f"{matmul.name}_operand{FACTORS.index(arg)}_{word}"
        return Terms(
            name=name, axes=axes_of(shape), body=body, strides=strides, device=matmul.device, origin=matmul.origin
        )


def _terms(x: Value, lifts: Iterable[float]) -> list[Value]:
    """The first is truncated, so that it never overflows. It alone holds an infinity or a NaN."""
    leading = bitcast(apply("and", bitcast(x, DType.U32), const(0xFFFF0000, DType.U32)), DType.F32)
    terms = [cast(select(_is_finite(x), leading, x), DType.BF16)]
    rest = select(_is_finite(x), apply("sub", x, leading), const(0, DType.F32))
    for before, lift in pairwise(lifts):
        rest = _times(rest, lift / before)
        terms.append(cast(rest, DType.BF16))
        rest = apply("sub", rest, cast(terms[-1], DType.F32))
    return terms


def _times(x: Value, number: float) -> Value:
    return x if number == 1 else apply("mul", x, const(number, DType.F32))


def _is_finite(x: Value) -> Value:
    return apply("lt", apply("abs", x), const(math.inf, DType.F32))
