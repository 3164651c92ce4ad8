"""Drops the copy that an update goes to, where nothing needs the old contents afterwards.

Up to here a graph is functional, so no rewrite has to know about writes:

    copy = old;  new = update(copy)        becomes        new = update(old)

`old` must be memory that the program owns: a library's operand or result, an earlier update's result, or an argument
that is overwritten in the end. Funcs that read it and are needed after the update are pinned, and
`fusion/dependencies.py` runs them first.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from ingot.index import dot
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Argument, Call, Graph, Mutation, Update, Write, copied_func
from ingot.ir.regions import address_of
from ingot.ir.values import Read, Value, read
from ingot.plan.aliases import aliases_of, is_fresh, taken_by
from ingot.plan.editing import GraphEdit
from ingot.plan.fusion.inline import reads_in

NEAREST_WRITES = 4  # that a read is compared with, which keeps planning linear


def forward_writes(graph: Graph) -> Graph:
    """A read of what was just written takes the value itself, so that a loop's steps can share a kernel."""
    if not any(isinstance(node, Write) for node in graph.nodes):
        return graph
    edit = GraphEdit(graph)

    def written(access: Read) -> Value | None:
        version: Func | None = access.func
        for _ in range(NEAREST_WRITES):
            if not (isinstance(version, Input) and isinstance(write := version.handle, Write)):
                break
            if (position := write.region.position_of(access.indices)) is not None and not access.loaded:
                value: View = write.args[1]
                return read(edit.current(value.func), value.indices_at(position), 0, access.mask)
            version = copied_func(write.destination) if write.region.misses(access.indices) else None
        return None

    copies = {node.destination for node in graph.nodes if isinstance(node, Update)}
    for node in graph.nodes:
        edit.keep(node, None if node in copies else written)
    return edit.finish()


def update_in_place(graph: Graph) -> Graph:
    copied = ((node, copied_func(node.destination)) for node in graph.nodes if isinstance(node, Update))
    sources = {update: source for update, source in copied if source is not None}
    if not sources:
        return graph
    versions = _results(graph)
    uses = _Uses(graph, [*sources.values(), *versions.values()])
    # The mutated arguments, by the version that each holds.
    arguments: dict[Any, Input] = {each.destination: each.destination for each in graph.mutations}
    dropped: dict[Func, Func] = {}
    pinned: set[Func] = set()
    for update, old in sources.items():
        new = versions[update]
        is_ours = uses.is_private(new) if old in arguments else uses.is_owned(old)
        if is_ours and (pending := uses.pending(old, update)) is not None:
            dropped[update.destination] = old
            pinned |= pending
            if old in arguments:
                arguments[new] = arguments.pop(old)
    if not dropped:
        return graph
    latest = {argument: version for version, argument in arguments.items()}
    mutations = [replace(each, destination=latest[each.destination]) for each in graph.mutations]
    handles = (argument.handle for argument, version in latest.items() if version is not argument)
    overwritten = {*graph.overwritten, *(handle.position for handle in handles if isinstance(handle, Argument))}
    remaining = [each for each in mutations if not _changes_nothing(each)]
    edit = GraphEdit(replace(graph, mutations=remaining, overwritten=sorted(overwritten), pinned=graph.pinned | pinned))
    for node in graph.nodes:
        if node in dropped:
            edit.substitute(node, edit.current(dropped[node]))
        else:
            edit.keep(node)
    return edit.finish()


def _results(graph: Graph) -> dict[Update, Input]:
    """What each update leaves. A scatter in several steps goes on without a copy, and leaves what its last one does."""
    results: dict[Update, Input] = {}
    continued: dict[Func, Input] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, Input) and isinstance(update := node.handle, Update):
            results[update] = continued[update.destination] = continued.get(node, node)
    return results


def _changes_nothing(mutation: Mutation) -> bool:
    value = mutation.value
    return value.func is mutation.destination and address_of(value) is dot(value.axes, value.func.layout)


class _Uses:
    """Who uses each Func and handle of a graph, and when."""

    def __init__(self, graph: Graph, versions: list[Func]) -> None:
        self.pinned = graph.pinned
        self.aliases = aliases_of(versions, graph.nodes)
        self.position: dict[Any, int] = {node: at for at, node in enumerate(graph.nodes)}
        self.position[None] = len(graph.nodes)  # stands for the end, at which results are returned or written back
        self.returned = set(taken_by(graph.outputs))
        # An output that views a mutated argument shows its new contents.
        last = self.returned - {each.destination for each in graph.mutations}
        last |= {each.value.func for each in graph.mutations}
        self.users: dict[Any, list[Any]] = {each: [None] for each in last}  # the latest first
        for node in reversed(graph.nodes):
            if isinstance(node, Call):
                used: list[Any] = taken_by((node.args, node.kwargs))
            elif isinstance(node, Func) and (node in self.users or node in graph.pinned):
                used = [access.func for access in reads_in(node.bodies)]
            else:
                continue
            for each in used:
                self.users.setdefault(each, []).append(node)
        handles = (node.handle for node in graph.nodes if isinstance(node, Input))
        self.picks = Counter(handle.args for handle in handles if _is_pick(handle))  # type: ignore[attr-defined]

    def is_owned(self, func: Func) -> bool:
        """Whether it is stored anyway, in memory that is the program's alone."""
        if not isinstance(func, Input):
            return func in self.pinned or any(isinstance(user, Call) for user in self.users.get(func, ()))
        handle: Any = func.handle
        is_picked_twice = _is_pick(handle) and self.picks[handle.args] > 1
        return isinstance(handle, Update) or (is_fresh(handle) and not is_picked_twice)

    def is_private(self, func: Input) -> bool:
        """Whether the caller never gets its memory as a tensor of its own."""
        return self.returned.isdisjoint([func, *self.aliases.get(func, ())])

    def pending(self, old: Func, update: Update) -> set[Func] | None:
        """The Funcs that must be computed from `old` before the update. None if something reads it too late."""
        end = self.position[update]
        users = [user for each in (old, *self.aliases.get(old, ())) for user in self.users.get(each, ())]
        if self.users[update.destination] != [update] or any(self.position[user] >= end for user in users):
            return None
        if isinstance(update, Write):
            end += 1  # its own kernel knows which old elements it may read
        found: set[Func] = set()
        seen = {update.destination}
        while users:
            func = users.pop()
            if isinstance(func, Func) and func not in seen:
                seen.add(func)
                later = self.users.get(func, ())
                if isinstance(func, Map) and all(self.position[user] < end for user in later):
                    users += later
                else:
                    found.add(func)
        return found


def _is_pick(handle: object) -> bool:
    """Whether it takes one result of a call that has several."""
    return (
        isinstance(handle, Call) and not handle.is_library and not isinstance(handle, Update) and len(handle.args) == 2
    )
