"""When tensors are allocated and freed: in the program as it is written, and in a plan."""

from typing import Any

from ingot.index import span
from ingot.ir.funcs import Func, Input, Map
from ingot.ir.graph import Argument, Call, Scatter, Update, Write
from ingot.ir.lifetime import Lifetime, bytes_alive
from ingot.plan.aliases import taken_by
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.group import Group
from ingot.plan.fusion.inline import reads_in
from ingot.plan.sizes import Sizes

Lifetimes = dict[Func, Lifetime]


def bytes_of(func: Func, sizes: Sizes) -> int:
    return sizes.of(span(func.shape, func.layout)) * sum(dtype.size for dtype in func.dtypes)


class AsWritten:
    """Each op has its result allocated, and that is freed after the last op that takes it, as in eager."""

    def __init__(self, boundary: Boundary, sizes: Sizes) -> None:
        nodes = boundary.nodes
        memory = boundary.writes.memory
        self.position: dict[Any, int] = {node: at for at, node in enumerate(nodes)}
        self.position |= {root: self.position[write] for write, root in boundary.writes.roots.items()}
        self.end = len(nodes)
        self.new_contents = {each.value.func: each.destination for each in boundary.graph.mutations}
        self.last_use = dict.fromkeys([*_returned(boundary), *self.new_contents], self.end)
        self.last_reader: dict[Func, Func] = {}
        results = set(self.last_use)  # as opposed to what stays inside one op
        for at, node in reversed(list(enumerate(nodes))):
            if isinstance(node, Call):
                used = [each for each in taken_by((node.args, node.kwargs)) if isinstance(each, Func)]
                results.update(used[:1] if isinstance(node, Scatter | Write) else used)
            elif isinstance(node, Func) and node in self.last_use:
                used = [access.func for access in reads_in(node.bodies)]
                results.update(func for func in used if not _are_of_one_op(func, node))
                self.last_reader |= {func: node for func in used if func not in self.last_use}
                at = self.last_use[node] if isinstance(node, Map) and node not in results else at
            else:
                continue
            for func in used:
                for each in (func, memory.get(func, func)):
                    self.last_use[each] = max(at, self.last_use.get(each, at))
        self.lifetimes: Lifetimes = {
            func: Lifetime(self.position[func], last, bytes_of(func, sizes))
            for func, last in self.last_use.items()
            if _is_allocated(func, boundary)
        }
        counted = (func for func in self.lifetimes if func in results or isinstance(func, Input))
        self.peak = max(bytes_alive(self.lifetimes[func] for func in counted if func not in self.new_contents))


def as_planned(boundary: Boundary, tasks: list[Task], sizes: Sizes) -> Lifetimes:
    first: dict[Any, int] = {}
    last: dict[Func, int] = {}
    for at, task in enumerate(tasks):
        first[task] = at
        if isinstance(task, Group):
            first |= {member.func: at for member in task.members}
        for func in operands_of(task, boundary):
            last[func] = at
            first.setdefault(func, first.get(func.handle, 0) if isinstance(func, Input) else at)
    last |= dict.fromkeys(_returned(boundary), len(tasks))
    return {
        func: Lifetime(first.get(func, first.get(getattr(func, "handle", None), 0)), at, bytes_of(func, sizes))
        for func, at in last.items()
        if _is_allocated(func, boundary)
    }


def operands_of(task: Task, boundary: Boundary) -> set[Func]:
    """The memory that a task needs, other than its new results."""
    used: list[Any] = []
    if isinstance(task, Group):
        own = {member.func for member in task.members}
        used = [func for func in task.accesses if func not in own]
        used += [write.destination for write in map(boundary.writes.of_root.get, own) if write]
    elif isinstance(task, Call):
        used = boundary.operands(task)
    return {boundary.writes.memory.get(func, func) for func in used if isinstance(func, Func)}


def _returned(boundary: Boundary) -> list[Func]:
    ends = [func for func in taken_by(boundary.graph.outputs) if isinstance(func, Func)]
    return [*ends, *(boundary.writes.memory.get(func, func) for func in ends)]


def _is_allocated(func: Func, boundary: Boundary) -> bool:
    """Whether it has memory of its own, which the program can free."""
    if not isinstance(func, Input):
        return func not in boundary.destinations
    if isinstance(func.handle, Argument):
        return func.handle.position in boundary.graph.donated
    return isinstance(func.handle, Call) and not isinstance(func.handle, Update)


def _are_of_one_op(func: Func, reader: Func) -> bool:
    if func.origin is None or reader.origin is None:
        return func.strides is None
    return func.origin.node == reader.origin.node or func.origin.whole == reader.origin.whole != ""
