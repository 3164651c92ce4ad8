"""Holds a plan's peak of memory near that of the program as it is written.

A graph is first fused with no thought for memory, which nearly always fits. If not, the tensors that are alive while it
is over the limit join the *crowd*, and it is fused again under the rules of `crowding.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from ingot.index import ZERO
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Graph, Write
from ingot.ir.lifetime import bytes_alive
from ingot.ir.plan import Note, Topic
from ingot.ir.regions import Region
from ingot.plan.context import Context
from ingot.plan.editing import GraphEdit
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.memo import Memo
from ingot.plan.memory.crowding import Crowding, EarlyStore, are_alike, megabytes
from ingot.plan.memory.lifetimes import AsWritten, as_planned

MOST_RETRIES = 3  # kernels that are kept apart store more, which may crowd in turn


@dataclass(frozen=True)
class Fused:
    boundary: Boundary
    tasks: list[Task]  # in the order in which they run
    memo: Memo
    notes: list[Note]


CrowdingOf = Callable[[Boundary], Crowding]


def within_memory(graph: Graph, fuse: Callable[[Graph, CrowdingOf | None], Fused], context: Context) -> Fused:
    best = fused = unlimited = fuse(graph, None)
    lifetimes = as_planned(fused.boundary, fused.tasks, context.sizes)
    if not lifetimes:
        return best
    costs = context.costs(max(lifetimes, key=lambda func: lifetimes[func].bytes).device).memory
    alive = bytes_alive(lifetimes.values())
    least = max(alive)
    if least <= costs.free_peak_bytes:
        return best
    written = AsWritten(fused.boundary, context.sizes).peak
    limit = written + max(costs.free_peak_bytes, costs.free_peak_share * written)
    figures = f"Fused freely, the graph would take {megabytes(least)}, and as written it takes {megabytes(written)}"
    crowd: set[str] = set()
    for _ in range(MOST_RETRIES):
        excesses = list(accumulate((count > limit for count in alive), initial=0))
        names = {func.name for func, each in lifetimes.items() if excesses[each.last + 1] > excesses[each.first]}
        if names <= crowd:
            break
        crowd |= names
        crowding_of = partial(Crowding, crowd=crowd, figures=figures, context=context)
        stores = crowding_of(unlimited.boundary).stores()
        fused = fuse(_with_stores(graph, stores), crowding_of)
        lifetimes = as_planned(fused.boundary, fused.tasks, context.sizes)
        alive = bytes_alive(lifetimes.values())
        if max(alive) + costs.least_crowding_bytes <= least:
            least = max(alive)
            notes = [Note(Topic.FUSION, store.subjects, store.reason) for store in stores]
            best = replace(fused, notes=[*fused.notes, *notes])
    return best


def _with_stores(graph: Graph, stores: list[EarlyStore]) -> Graph:
    over = {store.name: store.over for store in stores}
    edit = GraphEdit(graph)
    named: dict[str | None, Func] = {}
    for node in graph.nodes:
        new = edit.keep(node)
        if not isinstance(node, Func):
            continue
        if isinstance(new, Map) and new.name in over:
            old = named.get(over[new.name])
            if old is None or not are_alike(old, new):
                edit.pin(new)
            else:
                edit.substitute(node, _written_over(edit, edit.current(old), new))
        named[node.name] = node
    return edit.finish()


def _written_over(edit: GraphEdit, old: Func, new: Map) -> Input:
    """As an update of all of a copy of `old`, which `in_place.py` then drops."""
    whole = View.of(old)
    alike: dict[str, Any] = {"axes": new.axes, "device": new.device, "strides": new.strides, "origin": new.origin}
    copy = edit.insert(Map(name=f"{new.name}_memory", body=whole.at(new.axes), **alike))
    region = Region(new.shape, whole.indices, new.layout, ZERO)
    write = edit.insert(Write(args=(View.of(copy), View.of(new)), region=region, origin=new.origin))
    return edit.insert(Input(name=f"{new.name}_stored", handle=write, dtype=new.dtypes[0], **alike))
