"""Turns fused groups and the host's calls into a plan's steps, with each tensor allocated just before its first use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ingot.index import ZERO
from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import Argument, Bind, Call, Handle, Scatter, map_operands
from ingot.ir.plan import Launch, Plan, RequireStrides, Step, Strided, Tensor
from ingot.machines import Machine
from ingot.plan.fusion.boundary import Outline
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.extract import Extracted, extract
from ingot.plan.fusion.group import Group, Part
from ingot.plan.fusion.inline import reads_in
from ingot.plan.fusion.memo import Precedents
from ingot.plan.fusion.scatters import extract_scatter


def list_steps(
    outline: Outline, tasks: list[Task], machine_of: Callable[[str], Machine], precedents: Precedents
) -> Plan:
    graph, stored = outline.graph, _stored(outline, tasks)
    writer = _Writer(outline, machine_of, precedents)
    for task in tasks:
        if isinstance(task, Group):
            writer.launch(task, stored)
        elif isinstance(task, Scatter):
            writer.scatter(task)
        elif isinstance(task, Call):
            writer.call(task)
        else:
            writer.steps.append(Bind(task.symbol, writer.for_host(task.source)))
    outputs = writer.for_host(graph.outputs, returned=True)
    updated = [target.handle.position for target in outline.updates.values() if isinstance(target.handle, Argument)]
    mutated = sorted({*updated, *graph.overwritten})
    return Plan(graph.argument_count, writer.steps, outputs, mutated, graph.hints, graph.phase)


def _stored(outline: Outline, tasks: list[Task]) -> set[Part]:
    """What is needed outside the kernel that computes it."""
    stored = {(func, 0) for func in (*outline.required, *outline.updates)}
    for group in (task for task in tasks if isinstance(task, Group)):
        own = {member.func for member in group.members}
        reads = (access for member in group.members for access in reads_in(member.definition.bodies))
        stored.update((access.func, access.part) for access in reads if access.func not in own)
    for updates in outline.scattered.values():
        stored.update((access.func, access.part) for access in reads_in(outline.roots[updates].bodies))
    return stored


class _Writer:
    def __init__(self, outline: Outline, machine_of: Callable[[str], Machine], precedents: Precedents) -> None:
        self.outline, self.machine_of, self.precedents = outline, machine_of, precedents
        self.steps: list[Step] = []
        self.handles: dict[Handle | Part, Handle] = {}  # what stands in the plan for the graph's calls and Funcs

    def call(self, call: Call) -> None:
        args, kwargs = self.for_host((call.args, call.kwargs))
        self.handles[call] = step = replace(call, args=args, kwargs=kwargs)
        self.steps.append(step)

    def launch(self, group: Group, stored: set[Part]) -> None:
        results = [(member.func, part) for member, part in group.writes(stored)]
        if all(ZERO in func.shape for func, _ in results):
            for func, part in results:
                self._tensor(self.outline.updates.get(func, func), part)
            return
        cut = partial(extract, group, stored, self.outline.sizes, self.machine_of(group.device))
        extracted = self.precedents.extracted(group, stored, cut)
        roots = tuple(member.func.name for member in group.members)
        self.steps.append(Launch(extracted.fusion, self._operands(extracted), group.device, group.origins, roots=roots))

    def scatter(self, scatter: Scatter) -> None:
        outline = self.outline
        updates, exposed = outline.scattered[scatter], outline.exposed[scatter.args[0]]
        is_ours = exposed.is_whole and not scatter.overwrites
        destination = self._tensor(exposed.func, for_kernels=True) if is_ours else self.for_host(scatter.args[0])
        definition = outline.roots[updates]
        extracted = extract_scatter(scatter, updates, definition, outline.sizes, self.machine_of(updates.device))
        operands = (*self._operands(extracted), destination)
        roots = tuple(node.name for node in outline.nodes if isinstance(node, Input) and node.handle is scatter)
        self.steps.append(Launch(extracted.fusion, operands, updates.device, tuple(definition.origins), roots=roots))
        self.handles[scatter] = destination

    def for_host(self, tree: Any, returned: bool = False) -> Any:
        def convert(operand: View | Handle) -> Handle:
            if isinstance(operand, Handle):
                return self.handles.get(operand, operand)
            exposed = self.outline.exposed[operand]
            func = exposed.func
            if exposed.is_whole and isinstance(func, Input) and (not returned or isinstance(func.handle, Argument)):
                return self.handles.get(func.handle, func.handle)
            if exposed.is_whole:
                return self._tensor(func)
            base = self._tensor(func, for_kernels=True)
            self.steps.append(view := Strided(base, exposed.shape, exposed.strides, exposed.offset))
            return view

        return map_operands(tree, convert, View | Handle)

    def _operands(self, extracted: Extracted) -> tuple[Handle, ...]:
        return tuple(self._tensor(func, part, for_kernels=True) for func, part in extracted.tensors)

    def _tensor(self, func: Func, part: int = 0, for_kernels: bool = False) -> Handle:
        """The memory of a stored Func. It is allocated, or checked, when it is first asked for."""
        if isinstance(func, Input) and isinstance(func.handle, Scatter):
            return self.handles[func.handle]
        if isinstance(func, Input) and func in self.outline.aliases:
            return func.handle
        if (func, part) not in self.handles:
            step: RequireStrides | Tensor
            if isinstance(func, Input):
                step = RequireStrides(self.for_host(func.handle), func.shape, func.layout, func.dtype, func.device)
            else:
                step = Tensor(func.name, func.shape, func.layout, func.dtypes[part], func.device)
            self.steps.append(step)
            self.handles[func, part] = step
        handle = self.handles[func, part]
        if isinstance(handle, RequireStrides):
            handle.for_kernels |= for_kernels
        return handle
