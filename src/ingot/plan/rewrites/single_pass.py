"""A sum that waits for another reduction of the same row reads the row twice, unless the row stays in registers.

For long rows, these rules carry enough state to do both in one pass. They cost more arithmetic, so short rows keep two.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ingot.index import ONE, Expr, product, stride_of
from ingot.ir.combiners import Combiner, states
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map, Reduce
from ingot.ir.rewrite import substitute
from ingot.ir.values import Const, Read, Value, apply, cast, const, index_value, read, select
from ingot.machines import Cpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.rewrites.matching import is_widened, like, main_address, opened, operands, same, sources, whole_sources
from ingot.plan.rewrites.moments import Moments
from ingot.plan.rewrites.reductions import short_run
from ingot.strategies import can_revisit
from ingot.strategies.gpu import fits_a_block

LOG2_E = math.log2(math.e)
LARGEST_FLOAT32 = 2.0**128 - 2.0**104


def online_softmax(func: Reduce, context: Context) -> Replacements:
    """sum(exp(x - c)) is sum(exp(x - m)) * exp(m - c), and the first factor can follow the maximum `m` as it grows."""
    if isinstance(context.machine(func.device), Cpu):  # its cache holds the row, and its exp is dear
        return {}
    if func.combiner.name != "add":
        return {}
    power, rate = _exponent(func.elements[0])
    if not (difference := operands(power, "sub")) or not 0 < rate < math.inf:
        return {}
    x, shift = difference
    top = _reduction_under(shift, "max", x, func)
    if top is None or not _has_dear_passes(func, context):
        return {}
    maximum = top.func
    dtype = x.dtype
    assert isinstance(maximum, Reduce)
    fields = like(maximum, name=f"{func.name}_online", strides=None, origin=func.origin)
    elements = (*maximum.elements, const(1, dtype))
    state = Reduce(**fields, reduced=maximum.reduced, combiner=_rescaling(dtype, rate), elements=elements)
    correction = _exp2(apply("sub", read(state, top.indices), shift), rate)
    return {
        maximum: [state, Map(**like(maximum), body=read(state, maximum.axes))],
        func: [Map(**like(func), body=apply("mul", read(state, top.indices, 1), correction))],
    }


def is_online(func: Reduce) -> bool:
    return func.combiner.name.startswith("online_")


def sum_below_maximum(func: Reduce, context: Context) -> Replacements:
    """sum(x - m - c) is sum(x) - n * (m + c), which need not wait for the online softmax that finds `m` and `c`.

    Label smoothing sums log-probabilities so. With a 16-bit source, float32 has the bits that the difference cancels.
    """
    if func.combiner.name != "add" or func.dtypes != (DType.F32,):
        return {}
    (x,) = func.elements
    shifts = []
    while (difference := operands(x, "sub")) and difference[1].leaves.isdisjoint(func.reduced):
        x, shift = difference
        shifts.append(shift)
    if not shifts or _reduction_under(shifts[-1], _rescaling(DType.F32, LOG2_E).name, x, func) is None:
        return {}
    if not all(access.dtype.is_half for access in whole_sources(func)):
        return {}
    total = replace(func, name=f"{func.name}_unshifted", strides=None, elements=(x,))
    count = cast(index_value(product(axis.extent for axis in func.reduced)), DType.F32)
    body = apply("fma", apply("neg", count), reduce(partial(apply, "add"), shifts), read(total, func.axes))
    return {func: [total, Map(**like(func), body=body)]}


def _rescaling(dtype: DType, rate: float) -> Combiner:
    """A state is a maximum, and the sum of 2 ** (rate * (x - maximum)). Only the smaller side needs rescaling."""
    (a, a_sum), (b, b_sum) = states([dtype, dtype])
    gap = apply("abs", apply("sub", a, b))
    scale = select(apply("eq", a, b), const(1, dtype), _exp2(gap, -rate))  # equal infinities have no difference
    total = select(apply("lt", a, b), apply("fma", a_sum, scale, b_sum), apply("fma", b_sum, scale, a_sum))
    identity = const(-math.inf, dtype), const(0, dtype)
    largest = const(sys.float_info.max if dtype is DType.F64 else LARGEST_FLOAT32, dtype)
    finite = apply("max", apply("min", b, largest), apply("neg", largest))  # so that the difference is a number
    second_pass = apply("fma", a_sum, _exp2(apply("sub", a, finite), rate), b_sum)
    return Combiner(f"online_{const(rate, dtype).bits:x}_", identity, (apply("max", a, b), total), second_pass)


def _exp2(x: Value, rate: float) -> Value:
    """The rounding of the product matters only in terms that are too small to count in the sum."""
    return apply("fast_exp2" if x.dtype is DType.F32 else "exp2", apply("mul", x, const(rate, x.dtype)))


def _exponent(value: Value) -> tuple[Value, float]:
    """The `x` and `rate` for which `value` is 2 ** (rate * x). The rate is zero if it is no exponential."""
    if power := operands(value, "exp"):
        return power[0], LOG2_E
    if not (power := operands(value, "exp2", "fast_exp2")):
        return value, 0
    factors = operands(power[0], "mul")
    if factors and isinstance(rate := opened(factors[1]), Const):
        return factors[0], rate.value
    return power[0], 1


def running_variance(func: Reduce, context: Context) -> Replacements:
    """sum((x - c)**2) is sum((x - m)**2) + n * (m - c)**2, and the first term can follow the mean `m` as it moves."""
    if func.combiner.name != "add" or not func.dtypes[0].is_float:
        return {}
    factors = operands(func.elements[0], "mul")
    length = product(axis.extent for axis in func.reduced)
    if not (factors and length.lo > 0 and same(factors[0], factors[1]) and (difference := operands(factors[0], "sub"))):
        return {}
    x, center = difference if difference[1].leaves.isdisjoint(func.reduced) else difference[::-1]
    summed = _reduction_under(center, "add", x, func)
    if summed is None or not _has_dear_passes(func, context):
        return {}
    total = summed.func
    assert isinstance(total, Reduce)
    moments = Moments(x.dtype, has_pivot=not is_widened(x))
    fields = like(total, name=f"{func.name}_moments", strides=None)
    state = Reduce(**fields, reduced=total.reduced, combiner=moments.combiner, elements=moments.of(*total.elements))
    count = cast(index_value(length), x.dtype)
    offset = moments.mean_less(center, count, _parts(state, summed.indices))
    squares = apply("fma", apply("mul", count, offset), offset, _parts(state, summed.indices)[-1])
    return {
        total: [state, Map(**like(total), body=moments.total(count, _parts(state, total.axes)))],
        func: [Map(**like(func), body=squares)],
    }


def sum_of_distances(func: Reduce, context: Context) -> Replacements:
    """sum(x - c) is n * (m - c), so it needs no pass of its own beside a running variance, which has the mean `m`."""
    if func.combiner.name != "add" or not (difference := operands(func.elements[0], "sub")):
        return {}
    x, center = difference
    moments = Moments(x.dtype, has_pivot=True)
    if (found := _reduction_under(center, moments.name, x, func, part=1)) is None:
        return {}
    count = cast(index_value(product(axis.extent for axis in func.reduced)), x.dtype)
    offset = moments.mean_less(center, count, _parts(found.func, found.indices))
    return {func: [Map(**like(func), body=apply("mul", count, offset))]}


def _parts(state: Func, indices: Sequence[Expr]) -> list[Value]:
    return [read(state, tuple(indices), part) for part in range(len(state.dtypes))]


def _reduction_under(value: Value, op: str, x: Value, func: Reduce, part: int = 0) -> Read | None:
    """The read, under a value that is constant along the rows of `func`, of `x` folded by `op` along those rows."""
    extents = [axis.extent for axis in func.reduced]
    for access in sources(value) if value.leaves.isdisjoint(func.reduced) else ():
        other = access.func
        if isinstance(other, Reduce) and other.combiner.name == op and [r.extent for r in other.reduced] == extents:
            place = dict(zip(other.axes + other.reduced, access.indices + func.reduced, strict=True))
            if not access.loaded and same(substitute(other.elements[part], place), x):
                return access
    return None


def _has_dear_passes(func: Reduce, context: Context) -> bool:
    """Whether each pass over a row would read memory, or wait for other blocks."""
    machine = context.machine(func.device)
    rows = context.sizes.count(func.axes)
    columns = context.sizes.count(func.reduced)
    address = main_address(func)
    along_rows = address is None or not any(stride_of(address, axis) is ONE for axis in func.axes)
    if not can_revisit(machine, rows, columns, along_rows) or short_run(func, context) is not None:
        return True
    return not isinstance(machine, Cpu) and not fits_a_block(machine, columns, along_rows)
