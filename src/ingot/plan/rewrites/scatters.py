"""Scatters that need no pass over memory before their own, nor after it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ingot import strategies
from ingot.index import ONE, ZERO, Expr, Var, axes_of, exact_quotient, product, stride_of, unflatten
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Argument, Graph, Node, RowScatter, Scatter
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import TRUE, Cast, Checked, IndexValue, index_value, read
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.strides import dense_strides, memory_order
from ingot.plan.rewrites.matching import like, sources

_UNSET = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "empty_permuted"}


def skip_unset_bases(graph: Graph, _: Context) -> Replacements:
    """`empty(...).scatter(...)` may hold anything where no update lands, so nothing fills it first."""

    def is_unset(base: Func) -> bool:
        found = [access.func for access in reads_in(base.bodies)]
        return (
            len(found) == 1 and isinstance(found[0], Map) and bool(found[0].origin and found[0].origin.word in _UNSET)
        )

    return {
        scatter: [replace(scatter, allocates=True)] for scatter in _into_copies(graph) if is_unset(scatter.args[0].func)
    }


def scatter_by_rows(graph: Graph, context: Context) -> Replacements:
    """If each update of a row lands in that row, a GPU's block starts the row, updates it and stores it once.

    cast(scatter(copy(base), updates))[row] == cast(scatter(base[row], updates[row]))
    """
    scatters = [each for each in _into_copies(graph) if isinstance(context.machine(each.args[0].func.device), Gpu)]
    if not scatters:
        return {}
    results = {node.handle: node for node in graph.nodes if isinstance(node, Input)}
    on_host = graph.on_host()
    readers: dict[Func, set[Func]] = defaultdict(set)
    for func in graph.funcs():
        for access in reads_in(func.bodies):
            readers[access.func].add(func)
    replacements: Replacements = {}
    for scatter in scatters:
        totals = results[scatter]
        cast = None if totals in on_host else _only_cast(totals, readers[totals])
        rows = _find_rows(scatter, context)
        if rows is None or not _pays(scatter, rows, cast or totals, context):
            continue
        replacements[scatter] = _by_rows(scatter, rows)
        if cast is not None:
            replacements |= {totals: [], cast: [Input(**like(cast), handle=scatter, dtype=cast.dtypes[0])]}
    return replacements


def _into_copies(graph: Graph) -> list[Scatter]:
    """Those that write into memory which a Map fills for them alone."""
    scatters = (node for node in graph.nodes if isinstance(node, Scatter) and not node.allocates)
    return [each for each in scatters if not each.overwrites and isinstance(each.args[0].func, Map)]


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


def _find_rows(scatter: Scatter, context: Context) -> _Rows | None:
    base, _, addresses, _ = (view.func for view in scatter.args)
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
    if len(outer) + len(inner) == len(addresses.axes):  # one update for each row is no work for a block
        return None
    within = body.expr.substitute(dict.fromkeys((outer | inner).values(), ZERO))
    place = exact_quotient(within, dense[row[-1]])
    return None if place is None else _Rows(outer, row, inner, product(base.shape[dim] for dim in row), place)


def _pays(scatter: Scatter, rows: _Rows, result: Func, context: Context) -> bool:
    base, updates = (view.func for view in scatter.args[:2])
    gpu = context.machine(base.device)
    assert isinstance(gpu, Gpu)
    sizes = context.sizes
    length = sizes.of(rows.length)
    count = sizes.count(base.axes) // max(1, length)
    per_row = sizes.count(updates.axes) // max(1, count)
    # A base that is computed anyway can be stored by that kernel, and a few updates of it then cost little.
    is_given = all(
        isinstance(each.func, Input) and isinstance(each.func.handle, Argument) for each in sources(*base.bodies)
    )
    is_sparse = per_row * gpu.kernels.scatter.most_places_per_update < length
    if is_sparse and not is_given and result.dtypes == base.dtypes:
        return False
    side_by_side = result.dtypes[0].size if rows.inner else None
    return strategies.can_scatter_rows(gpu, count, length * base.dtypes[0].size, per_row, side_by_side)


def _by_rows(scatter: Scatter, rows: _Rows) -> list[Node]:
    base, values, addresses, counts = (view.func for view in scatter.args)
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
    own = axes_of([axis.extent for axis in order])
    indices = tuple(own[order.index(axis)] * 1 for axis in values.axes)
    updates = (View(func, tuple(axis.extent for axis in own), indices) for func in (values, places, flags))
    return [
        places,
        flags,
        RowScatter(args=(start, *updates), op=scatter.op, origin=scatter.origin, along=len(rows.outer)),
    ]
