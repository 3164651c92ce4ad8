"""Scatters that stay within their rows, and so need no pass over memory before their own, nor after it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ingot.index import ONE, ZERO, Expr, Var, axes_of, exact_quotient, product, provably_within, stride_of, unflatten
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Argument, Graph, Node, RowScatter, Scatter, copied_func
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import TRUE, Cast, Checked, Const, IndexValue, Value, index_value, read
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.strides import dense_strides, memory_order
from ingot.plan.rewrites.matching import like, sources
from ingot.strategies.gpu.row_scatters import can_scatter_rows


def scatter_by_rows(graph: Graph, context: Context) -> Replacements:
    """If each update of a row lands in that row, a GPU's block starts the row, updates it and stores it once.

    cast(scatter(copy(base), updates))[row] == cast(scatter(base[row], updates[row]))
    """
    mutated = {each.destination for each in graph.mutations}  # these are updated in place
    scatters = (node for node in graph.nodes if isinstance(node, Scatter) and _covers_all(node))
    into = {node.destination: node for node in scatters if copied_func(node.destination) not in mutated}
    fresh = [base for base in into if isinstance(base, Map) and isinstance(context.machine(base.device), Gpu)]
    if not fresh:
        return {}
    results = {node.handle: node for node in graph.nodes if isinstance(node, Input)}
    on_host = graph.on_host()
    others = replace(graph, nodes=[node for node in graph.nodes if not isinstance(node, Scatter)]).on_host()
    readers: dict[Func, set[Func]] = defaultdict(set)
    for func in graph.funcs():
        for access in reads_in(func.bodies):
            readers[access.func].add(func)
    replacements: Replacements = {}
    for base in fresh:
        first = scatter = into[base]
        between = results[first]
        is_passed_on = between in into and not readers[between] and between not in others
        if cleared := _clearing(first, into[between]) if is_passed_on else None:
            scatter = into[between]
        totals = results[scatter]
        cast = None if totals in on_host else _only_cast(totals, readers[totals])
        rows = _find_rows(base, scatter, context)
        if rows is None or not _pays(base, scatter, rows, cast or totals, context):
            continue
        replacements[scatter] = _by_rows(base, scatter, rows, cleared)
        if cleared:
            replacements |= {first: [], between: []}
        if cast is not None:
            replacements |= {totals: [], cast: [Input(**like(cast), handle=scatter, dtype=cast.dtypes[0])]}
    return replacements


def _covers_all(scatter: Scatter) -> bool:
    region, base = scatter.region, scatter.destination
    return (region.shape, region.strides, region.offset) == (base.shape, base.layout, ZERO)


def _clearing(first: Scatter, second: Scatter) -> Const | None:
    """The constant that the first puts wherever the second will reach, as `include_self=False` has it do."""
    (value,) = first.args[1].func.bodies
    pairs = zip(first.args[2:], second.args[2:], strict=True)
    is_alike = all((a.shape, a.func.bodies) == (b.shape, b.func.bodies) for a, b in pairs)
    return value if first.op == "set" and is_alike and isinstance(value, Const) else None


def _only_cast(totals: Func, readers: set[Func]) -> Map | None:
    (reader,) = readers if len(readers) == 1 else (None,)
    if not (isinstance(reader, Map) and isinstance(reader.body, Cast)):
        return None
    is_alike = (reader.shape, reader.layout, reader.device) == (totals.shape, totals.layout, totals.device)
    return reader if is_alike and reader.body.source is read(totals, tuple(axis * 1 for axis in reader.axes)) else None


@dataclass(frozen=True)
class _Rows:
    """The result's dims in memory order. Those of the row lie between the others, each of which an axis walks."""

    outer: dict[int, Var]
    dims: list[int]
    inner: dict[int, Var]
    length: Expr
    place: Expr  # of an update in its row


def _find_rows(base: Func, scatter: Scatter, context: Context) -> _Rows | None:
    addresses = scatter.args[2].func
    order = memory_order(base.shape, base.layout, context.sizes)
    dims = [dim for dim in reversed(order) if base.shape[dim] is not ONE]
    dense = dense_strides(base.shape, order)
    if not isinstance(body := addresses.bodies[0], IndexValue) or any(base.layout[d] is not dense[d] for d in dims):
        return None
    walkers = {(stride_of(body.expr, axis), axis.extent): axis for axis in addresses.axes}
    walked = {dim: walkers[key] for dim in dims if (key := (dense[dim], base.shape[dim])) in walkers}
    chosen = [at for at, dim in enumerate(dims) if dim not in walked]
    if not chosen:
        return None
    row = dims[chosen[0] : chosen[-1] + 1]
    outer, inner = ({dim: walked[dim] for dim in part} for part in (dims[: chosen[0]], dims[chosen[-1] + 1 :]))
    within = body.expr.substitute(dict.fromkeys((outer | inner).values(), ZERO))
    place = exact_quotient(within, dense[row[-1]])
    length = product(base.shape[dim] for dim in row)
    return _Rows(outer, row, inner, length, place) if place is not None and provably_within(place, length) else None


def _pays(base: Func, scatter: Scatter, rows: _Rows, result: Func, context: Context) -> bool:
    gpu = context.machine(base.device)
    assert isinstance(gpu, Gpu)
    sizes = context.sizes
    length = sizes.of(rows.length)
    count = sizes.count(base.axes) // max(1, length)
    per_row = sizes.count(scatter.args[1].axes) // max(1, count)
    # A base that is computed anyway can be stored by that kernel, and a few updates of it then cost little.
    is_given = all(
        isinstance(each.func, Input) and isinstance(each.func.handle, Argument) for each in sources(*base.bodies)
    )
    is_sparse = per_row * gpu.kernels.scatter.most_places_per_update < length
    if is_sparse and not is_given and result.dtypes == base.dtypes:
        return False
    side_by_side = result.dtypes[0].size if rows.inner else None
    return can_scatter_rows(gpu, count, length, base.dtypes[0].size, per_row, side_by_side)


def _by_rows(base: Func, scatter: Scatter, rows: _Rows, cleared: Value | None) -> list[Node]:
    values, addresses, counts = (view.func for view in scatter.args[1:])
    walking = rows.outer | rows.inner
    extents = [axis.extent for axis in walking.values()]
    shape = (*extents[: len(rows.outer)], rows.length, *extents[len(rows.outer) :])
    others = list(axes_of(shape))
    along = others.pop(len(rows.outer))
    position: dict[int, Expr] = dict(zip(walking, others, strict=True))
    position |= zip(rows.dims, unflatten(along * 1, [base.shape[dim] for dim in rows.dims]), strict=True)
    start = View(base, shape, tuple(position.get(dim, ZERO) * 1 for dim in range(len(base.axes))))

    place = index_value(rows.place, DType.I32 if rows.length.fits_32_bits else DType.I64)
    # An index that fails its check raises, and the result is fresh, so the update need not be left out as well.
    passed = {value.ok: TRUE for value in walk([place]) if isinstance(value, Checked)}
    places = Map(**like(addresses, name=f"{addresses.name}_in_row"), body=place)
    flags = Map(**like(counts, name=f"{counts.name}_in_row"), body=rewrite(counts.bodies, replace=passed)[0])
    order = [*walking.values(), *(axis for axis in values.axes if axis not in walking.values())]
    own = axes_of([axis.extent for axis in order] + [ONE] * (len(order) == len(walking)))  # a row has some updates
    indices = tuple(own[order.index(axis)] * 1 for axis in values.axes)
    updates = (View(func, tuple(axis.extent for axis in own), indices) for func in (values, places, flags))
    whole = RowScatter(args=(start, *updates), op=scatter.op, along=len(rows.outer), cleared=cleared)
    return [places, flags, replace(whole, origin=scatter.origin)]
