"""Large windows that overlap are reduced one axis at a time."""

from ingot.index import ZERO, Shape, Var, ceildiv, exact_quotient, span, stride_of, within
from ingot.ir.funcs import Func, Reduce
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import masked, rewrite, walk
from ingot.ir.values import Masked, Read, read
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.layout.strides import dense_strides, memory_order
from ingot.plan.rewrites.matching import like, main_address

LEAST_OVERLAP = 3  # windows that hold each line. With fewer, storing the lines saves no work
LANES = ALIGNED // 2  # of a vector of the narrowest floats


def separate_window(func: Reduce, context: Context) -> Replacements:
    """sum(f(q, s*i + r) for q, r) is sum(g(s*i + r) for r), where g(j) is sum(f(q, j) for q). So for any combiner.

    A window of n by n then takes 2n steps for each result, and a pass through memory.
    """
    funcs = _separated(func, context)
    return {func: funcs} if len(funcs) > 1 else {}


def _separated(func: Reduce, context: Context) -> list[Func]:
    is_large = context.sizes.count(func.reduced) > context.costs(func.device).rewrites.most_window_elements
    if len(func.reduced) < 2 or not is_large or (sliding := _sliding(func)) is None:
        return [func]
    *outer, tap = func.reduced
    axis, step, access, dim = sliding
    # `j` starts early and ends late, so that the vectors of `g` are those of its source.
    lead = int(access.indices[dim].substitute({axis: ZERO, tap: ZERO}).constant or 0) % LANES
    place = Var(f"{axis}_place", ceildiv(lead + (axis.extent - 1) * step + tap.extent, LANES) * LANES)
    position = lead + axis * step + tap
    elements = rewrite(func.elements, indices={axis: ZERO, tap: place - lead})
    if rewrite(elements, indices={place: position}) != func.elements:
        return [func]
    inside = within(access.indices[dim].substitute({axis: ZERO, tap: place - lead}), access.func.shape[dim])
    elements = rewrite(elements, lambda _, v: masked(v, inside) if isinstance(v, Read) and place in v.leaves else v)
    axes = tuple(place if each is axis else each for each in func.axes)
    fields = like(func, name=f"{func.name}_lines", axes=axes, strides=_in_source_order(func, axes, context))
    first = Reduce(**fields, reduced=tuple(outer), combiner=func.combiner, elements=elements)
    *earlier, lines = _separated(first, context)
    at = tuple(position if each is axis else each for each in func.axes)
    parts = tuple(read(lines, at, part) for part in range(len(elements)))
    return [*earlier, lines, Reduce(**like(func), reduced=(tap,), combiner=func.combiner, elements=parts)]


def _sliding(func: Reduce) -> tuple[Var, int, Read, int] | None:
    """The axis along which the window's last one slides, its step in taps, a read that moves, and in which dim."""
    tap = func.reduced[-1]
    moving = [value for value in walk(func.elements) if isinstance(value, Masked) and tap in value.leaves]
    if not moving or not all(isinstance(each, Read) and not each.loaded for each in moving):
        return None
    reads = [each for each in moving if isinstance(each, Read)]
    dims = [dim for dim, index in enumerate(reads[0].indices) if tap in index.leaves]
    if len(dims) != 1 or len({(each.indices, each.func.shape) for each in reads}) != 1:
        return None
    index = reads[0].indices[dims[0]]
    for axis in (axis for axis in func.axes if axis in index.leaves):
        along, across = stride_of(index, axis), stride_of(index, tap)
        ratio = None if along is None or across is None else exact_quotient(along, across)
        if ratio is not None and 0 < LEAST_OVERLAP * (ratio.constant or 0) <= tap.extent.lo:
            return axis, int(ratio), reads[0], dims[0]
    return None


def _in_source_order(func: Reduce, axes: tuple[Var, ...], context: Context) -> Shape | None:
    """Strides for `axes`, which stand for those of `func`, that run through memory as its largest source does."""
    if (address := main_address(func)) is None:
        return None
    moves = (stride_of(address, axis) for axis in func.axes)
    strides = tuple(span(func.shape, func.layout) if move is None else move for move in moves)
    shape = tuple(axis.extent for axis in axes)
    return dense_strides(shape, memory_order(shape, strides, context.sizes))
