"""Reductions that need no loop, and those that are quicker as two."""

from itertools import islice

from ingot.index import ONE, Var, equal, stride_of
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map, Reduce
from ingot.ir.fusion import domain
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import (
    FALSE,
    TRUE,
    Apply,
    Holds,
    IndexValue,
    Read,
    Value,
    apply,
    cast,
    const,
    index_value,
    read,
    select,
)
from ingot.machines import Cpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.rewrites.matching import (
    MOST_OPENED,
    like,
    main_address,
    opened_where,
    operands,
    sources,
    whole_sources,
)
from ingot.strategies.gpu import interleaved


def fold_one_hot_sum(func: Reduce, context: Context) -> Replacements:
    """sum(f(r == t) for r < n) is f(True) + (n - 1) * f(False) if 0 <= t < n, and n * f(False) otherwise.

    The gradient of a cross-entropy is such a sum, with or without label smoothing, and so is that of a gather.
    """
    varying = [axis for axis in func.reduced if axis.extent is not ONE]
    if func.combiner.name != "add" or len(varying) != 1 or varying[0].extent.lo < 2:
        return {}
    (axis,) = varying
    (element,) = func.elements
    if not _tests_equality(func) or any(axis in access.leaves for access in sources(element)):
        return {}
    spelt = opened_where([element], lambda access: axis in access.leaves)
    if spelt is None or any(isinstance(value, Read) and axis in value.leaves for value in walk(spelt)):
        return {}
    (element,) = spelt
    test, target = next(((v, t) for v in walk([element]) if (t := _compared_with(axis, v)) is not None), (FALSE, None))
    hit, miss = (rewrite([element], replace={test: known})[0] for known in (TRUE, FALSE))
    if target is None or not (hit.leaves | miss.leaves).isdisjoint(func.reduced):
        return {}
    target = cast(target, DType.I64)
    length = index_value(axis.extent)
    inside = apply("and", apply("le", const(0, DType.I64), target), apply("lt", target, length))
    rest = apply("mul", cast(index_value(axis.extent - 1), func.dtypes[0]), miss)
    return {func: [Map(**like(func), body=apply("add", select(inside, hit, miss), rest))]}


def _tests_equality(func: Func) -> bool:
    """Whether it or one of the nearest Maps beneath it does. That is far quicker to see than what they compare."""
    queue = [func]
    for each in islice(queue, 2 * MOST_OPENED):
        for value in walk(each.bodies):
            if (isinstance(value, Apply) and value.op == "eq") or (isinstance(value, Holds) and value.loaded):
                return True
            if isinstance(value, Read) and isinstance(value.func, Map) and value.func not in queue:
                queue.append(value.func)
    return False


def _compared_with(axis: Var, test: Value) -> Value | None:
    """The `t` of a test `axis == t`."""
    if isinstance(test, Holds):  # as a scatter with one update in each row has it
        places = (place for place in test.loaded if axis not in place.leaves)
        return next((index_value(place) for place in places if test.predicate is equal(place, axis)), None)
    pair = () if isinstance(test, Read) else operands(test, "eq")
    for index, other in zip(pair, pair[::-1], strict=True):
        if isinstance(index, IndexValue) and index.expr is axis and axis not in other.leaves:
            return other
    return None


def reduce_across_memory_first(func: Reduce, context: Context) -> Replacements:
    """Where a row is many short runs, with other rows' runs between them, the lines are added up before the runs.

    A group norm in channels-last then sums each channel over the pixels, in whole vectors, and afterwards each group.
    """
    if (run := short_run(func, context)) is None or _is_tiled(func, run, context):
        return {}
    return _in_two_steps(func, "lines", last=(run,))


def reduce_rows_first(func: Reduce, context: Context) -> Replacements:
    """A reduction of a whole tensor that comes from a norm or a softmax goes along each of its rows first.

    That step shares the kernel that holds the rows, so the maximum for a tensor's scale takes no pass of its own.
    """
    sizes = context.sizes
    costs = context.costs(func.device).rewrites
    if sizes.count(func.axes) > 1 or sizes.count(func.reduced) < costs.least_two_step_elements:
        return {}
    for access in sources(*func.elements):
        if isinstance(statistic := access.func, Reduce) and not statistic.is_tiled and not access.loaded:
            rows = tuple(axis for axis in func.reduced if axis in access.leaves)
            length = sizes.count(statistic.reduced)
            is_alike = sizes.count(rows) * length == sizes.count(func.reduced)
            if is_alike and min(length, sizes.count(rows)) >= costs.least_two_step_lines:
                return _in_two_steps(func, "rows", last=rows)
    return {}


def _in_two_steps(func: Reduce, name: str, last: tuple[Var, ...]) -> Replacements:
    first = tuple(axis for axis in func.reduced if axis not in last)
    axes = (*func.axes, *last)
    fields = like(func, name=f"{func.name}_{name}", axes=axes, strides=None)
    partial = Reduce(**fields, reduced=first, combiner=func.combiner, elements=func.elements)
    parts = tuple(read(partial, axes, part) for part in range(len(func.elements)))
    return {func: [partial, Reduce(**like(func), reduced=last, combiner=func.combiner, elements=parts)]}


def _is_tiled(func: Reduce, run: Var, context: Context) -> bool:
    """Whether the rows can stay on the chip instead, which saves a norm its second read."""
    machine = context.machine(func.device)
    sizes = context.sizes
    if isinstance(machine, Cpu):
        return False
    address = main_address(func)
    tensors = list(dict.fromkeys(whole_sources(func)))
    assert address is not None
    row = next(axis for axis in func.axes if stride_of(address, axis) is run.extent)
    if any(axis.extent.constant is None for axis in (row, *func.reduced)):
        return False
    length = int(run.extent)
    size = max(access.dtype.size for access in tensors)
    lines = sizes.count(func.reduced) // length
    return bool(
        interleaved.tilings(machine, int(row.extent), sizes.count(func.axes), lines, length * size, len(tensors))
    )


def short_run(func: Reduce, context: Context) -> Var | None:
    """The reduced axis that lies along memory, if it is worth leaving to a second reduction."""
    sizes = context.sizes
    costs = context.costs(func.device).rewrites
    if len(func.reduced) < 2 or sizes.count(domain(func)) < costs.least_two_step_elements:
        return None
    if (address := main_address(func)) is None:
        return None
    run = next((axis for axis in func.reduced if stride_of(address, axis) is ONE), None)
    if run is None or not any(stride_of(address, axis) is run.extent for axis in func.axes):
        return None
    length = sizes.of(run.extent)
    has_many_lines = sizes.count(func.reduced) >= costs.least_two_step_lines * length
    return run if length <= context.machine(func.device).kernels.short_run_elements and has_many_lines else None
