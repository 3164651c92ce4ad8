"""The gradient of an embedding table, of which a batch touches few rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ingot.frontend.rules.gathers import Lookup
from ingot.frontend.rules.updates import Updates, scattered
from ingot.frontend.scalars import Scalar, widened
from ingot.frontend.site import Layout, NotLowered, Position, Site, at, lowers
from ingot.index import ONE, Expr, dot, product, row_major
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.rewrite import index_from


@lowers("embedding_dense_backward")
def embedding_backward(site: Site, grad: View, ids: View, rows: Any, padding: Expr | int, by_frequency: bool) -> View:
    if by_frequency or grad.shape[:-1] != ids.shape:
        raise NotLowered

    def row(lookup: Lookup, position: Position) -> Expr:
        return lookup.index(at(ids, position[: len(ids.shape)]), site.shape[0])

    def place(lookup: Lookup, position: Position) -> Position:
        return row(lookup, position), position[-1]

    def counts(position: Position) -> Scalar:
        return at(ids, position[:-1]).ne(padding)

    dims = [0] * len(ids.shape) + [1]
    updates = Updates(grad.shape, dims, place, partial(at, grad))
    updates = updates if padding == -1 else replace(updates, counts=counts)
    most_dense = site.costs.sparse_rows_per_token * site.typical(product(grad.shape))
    is_sparse = site.typical(product(site.shape)) > max(site.costs.most_widened_elements, most_dense)
    is_summed_in_place = site.is_returned and site.dtype.size >= 4
    if is_sparse and not is_summed_in_place:
        return _summed_sparsely(site, updates, row)
    return scattered(site, 0, updates, "add")


def _summed_sparsely(site: Site, updates: Updates, row: Callable[[Lookup, Position], Expr]) -> View:
    """Sums rows of updates into a table that has many more, without making the table.

    The totals have an entry for each row of updates. A row of the table takes the entry of its last update, or else
    entry 0, which stays zero. So the table is a gather, and fuses with its readers:

        rows  3 1 3        entries  0 2 0 3 0        totals  0, 0, u[1], u[0] + u[2]
    """
    rows, width = site.shape
    positions = updates.shape[:-1]
    device = site.results[0].device
    entry_count = product(positions) + 1
    numbering = replace(site, results=[Layout((rows,), (ONE,), DType.I64, device)])
    summing = replace(site, results=[Layout((entry_count, width), (width, ONE), widened(site.dtype), device)])

    def number(position: Position) -> Expr:
        return dot(position, row_major(positions)) + 1

    claims = Updates(positions, updates.dims[:-1], lambda lookup, position: (row(lookup, position),), number)
    entries = scattered(numbering, 0, claims, "max")

    def entry(index: Expr) -> Expr:
        return index_from(at(entries, (index,)).value, entry_count)

    def place(lookup: Lookup, position: Position) -> Position:
        return entry(row(lookup, position)), position[-1]

    totals = scattered(summing, 0, replace(updates, place=place), "add")
    return site.map(lambda position: at(totals, (entry(position[0]), position[1])))
