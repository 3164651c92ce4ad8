"""What must run before what, with each root in a group of its own. The host's steps keep their order."""

from collections.abc import Iterable
from typing import Any

from ingot.ir.funcs import Blank, Func, Input, Map
from ingot.ir.graph import Bind, Call, Update, Write
from ingot.ir.values import read
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.group import Group, single
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.fusion.topological_order import Order

Task = Group | Call | Bind


def dependencies(boundary: Boundary) -> Order[Task]:
    builder = _OrderBuilder(boundary)
    for node in boundary.nodes:
        if isinstance(node, Write):
            builder.add_write(node)
        elif isinstance(node, Call | Bind):
            builder.add_host_step(node)
        elif isinstance(node, Input) and node.handle in builder.maker:
            builder.maker[node] = builder.maker[node.handle]
        elif node in boundary.roots and not (isinstance(node, Blank) and node in boundary.writes.memory):
            builder.add_root(node, boundary.roots[node])
    builder.add_updates()
    return builder.order


class _OrderBuilder:
    def __init__(self, boundary: Boundary) -> None:
        self.boundary = boundary
        self.order = Order[Task]()
        self.maker: dict[Any, Task] = {}  # of each Func and handle
        self.readers: dict[Any, list[Task]] = {}
        self.last_on_host: Task | None = None
        self.barrier: Task | None = None  # the latest step that all later kernels wait for

    def add_host_step(self, step: Call | Bind) -> None:
        boundary = self.boundary
        operands = boundary.operands(step) if isinstance(step, Call) else []
        users = self._users(step.destination) if isinstance(step, Update) else []
        if isinstance(step, Call) and step.overwrites and not isinstance(step, Update):
            # The front end took our matmuls for calls, which keep their order. Their results are pinned.
            users = [task for result, task in self.maker.items() if result in boundary.graph.pinned]
        self._add(step, step, operands, [self.last_on_host, *users])
        self.last_on_host = step
        if isinstance(step, Bind) or step.overwrites:
            self.barrier = step

    def add_write(self, write: Write) -> None:
        writes = self.boundary.writes
        root = writes.roots[write]
        for func, definition in writes.definitions(write, self.boundary.roots[root]):
            self.add_root(func, definition, self._users(write.destination) if func is root else ())
        self.maker[write] = self.maker[root]

    def add_root(self, func: Func, definition: Definition, after: Iterable[Task | None] = ()) -> None:
        group = single(func, definition, self.boundary.destinations.get(func))
        self._add(group, func, [access.func for access in group.members[0].reads], [self.barrier, *after])

    def add_updates(self) -> None:
        """An argument is overwritten after all that reads its old contents.

        An update that needs more of the mutated arguments than the one element that it replaces is computed aside
        first, so that no two updates wait for each other.
        """
        updates = self.boundary.updates
        aliases = self.boundary.aliases
        mutated = set(aliases).union(*aliases.values())
        definitions = {update: self.boundary.roots[update] for update in updates}
        for update, target in updates.items():
            own = read(target, update.axes)
            old = (access for access in reads_in(definitions[update].bodies) if access.func in mutated)
            if any(read(access.func, access.indices) is not own for access in old):
                value = Map(name=f"{update.name}_value", axes=update.axes, body=update.bodies[0], device=update.device)
                self.add_root(value, definitions[update])
                definitions[update] = Definition((read(value, value.axes),), {}, reduces=False)
        for update, target in updates.items():
            self.add_root(update, definitions[update], after=self._users(target))

    def _users(self, old: Func) -> list[Task | None]:
        """What must have run before its memory is overwritten."""
        aliases = (*self.boundary.aliases.get(old, ()), *self.boundary.writes.aliases.get(old, ()))
        return [self.maker.get(old), *(task for name in (old, *aliases) for task in self.readers.get(name, ()))]

    def _add(self, task: Task, result: Any, operands: list[Any], after: list[Task | None]) -> None:
        needs = [*map(self.maker.get, operands), *after]
        self.order.append(task, (need for need in needs if need is not None))
        self.maker[result] = task
        for operand in operands:
            self.readers.setdefault(operand, []).append(task)
