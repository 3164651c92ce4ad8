"""Lists fused groups and the host's calls as a plan's steps, with each tensor allocated just before its first use."""

from dataclasses import replace
from functools import partial
from typing import Any

from ingot.index import ZERO
from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import (
    Argument,
    Bind,
    Call,
    Chain,
    ChainResult,
    Handle,
    RowScatter,
    Scatter,
    Update,
    Write,
    map_operands,
)
from ingot.ir.plan import Launch, Plan, RequireStrides, Step, Strided, Tensor
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.extract import Extracted, extract
from ingot.plan.fusion.group import Group, Part
from ingot.plan.fusion.inline import reads_in
from ingot.plan.fusion.memo import Memo
from ingot.plan.fusion.row_scatters import extract_rows
from ingot.plan.fusion.scatters import extract_scatter


def list_steps(boundary: Boundary, tasks: list[Task], context: Context, memo: Memo) -> Plan:
    graph = boundary.graph
    stored = _stored(boundary, tasks)
    writer = _Writer(boundary, context, memo)
    for task in tasks:
        if isinstance(task, Group):
            writer.launch(task, stored)
        elif isinstance(task, Scatter):
            writer.scatter(task)
        elif isinstance(task, Update):
            writer.update(task)
        elif isinstance(task, Chain):
            writer.chain(task)
        elif isinstance(task, RowScatter):
            writer.scatter_rows(task)
        elif isinstance(task, ChainResult):
            writer.pick(task)
        elif isinstance(task, Call):
            writer.call(task)
        else:
            writer.steps.append(Bind(task.symbol, writer.for_host(task.source)))
    outputs = writer.for_host(graph.outputs, returned=True)
    updated = [target.handle.position for target in boundary.updates.values() if isinstance(target.handle, Argument)]
    mutated = sorted({*updated, *graph.overwritten})
    return Plan(graph.argument_count, writer.steps, outputs, mutated, graph.hints, graph.phase)


def _stored(boundary: Boundary, tasks: list[Task]) -> set[Part]:
    """What is needed outside the kernel that computes it."""
    stored = {(func, 0) for func in (*boundary.required, *boundary.destinations)}
    for group in (task for task in tasks if isinstance(task, Group)):
        own = {member.func for member in group.members}
        reads = (access for member in group.members for access in reads_in(member.definition.bodies))
        stored.update((access.func, access.part) for access in reads if access.func not in own)
    for scatter in (*boundary.scattered, *boundary.by_rows):
        stored.update((access.func, access.part) for access in boundary.read_by_kernel(scatter))
    return stored


class _Writer:
    def __init__(self, boundary: Boundary, context: Context, memo: Memo) -> None:
        self.boundary = boundary
        self.context = context
        self.memo = memo
        self.steps: list[Step] = []
        self.handles: dict[Handle | Part, Handle] = {}  # what stands in the plan for the graph's calls and Funcs
        self.results: dict[Chain, list[Tensor]] = {}

    def call(self, call: Call) -> None:
        step = call.mapped(self.for_host, View | Handle)
        self.handles[call] = step
        self.steps.append(step)

    def launch(self, group: Group, stored: set[Part]) -> None:
        results = [(member.func, part) for member, part in group.writes(stored)]
        if all(ZERO in func.shape for func, _ in results):
            for func, part in results:
                self._tensor(self.boundary.destinations.get(func, func), part)
            return
        placed = self.boundary.writes.in_shared_buffers(group)
        cut = partial(extract, placed, stored, self.context)
        extracted = self.memo.extracted(group, stored, cut) if placed is group else cut()  # it knows no offsets
        roots = tuple(member.func.name for member in group.members)
        self.steps.append(Launch(extracted.fusion, self._operands(extracted), group.device, group.origins, roots=roots))

    def scatter(self, scatter: Scatter) -> None:
        boundary = self.boundary
        updates = boundary.scattered[scatter]
        destination = self._region(scatter) if scatter.region.offset is not ZERO else self._tensor(scatter.destination)
        definition = boundary.roots[updates]
        extracted = extract_scatter(scatter, updates, definition, self.context)
        operands = (*self._operands(extracted), destination)
        roots = tuple(node.name for node in boundary.nodes if isinstance(node, Input) and node.handle is scatter)
        self.steps.append(Launch(extracted.fusion, operands, updates.device, tuple(definition.origins), roots=roots))

    def update(self, update: Update) -> None:
        args, kwargs = self.for_host((update.args[1:], update.kwargs))
        self.steps.append(replace(update, args=(self._region(update), *args), kwargs=kwargs))

    def chain(self, chain: Chain) -> None:
        exposed = {view: self.boundary.exposed[view] for view in chain.args}
        inputs = [
            self._tensor(exposed[view].func, for_kernels=True) if exposed[view].is_whole else self.for_host(view)
            for view in chain.args
        ]
        outputs = [Tensor(each.name, each.shape, each.layout, each.dtype, each.device) for each in chain.results]
        self.results[chain] = outputs
        origins = tuple(filter(None, [chain.origin]))
        roots = tuple(each.name for each in chain.results)
        self.steps += [*outputs, Launch(chain.fusion, (*inputs, *outputs), outputs[0].device, origins, roots=roots)]

    def scatter_rows(self, scatter: RowScatter) -> None:
        boundary = self.boundary
        result = next(node for node in boundary.nodes if isinstance(node, Input) and node.handle is scatter)
        computed = {bundle: boundary.roots[bundle] for bundle in boundary.by_rows[scatter]}
        extracted = extract_rows(scatter, computed, result.dtype)
        origins = tuple(dict.fromkeys(origin for each in computed.values() for origin in each.origins))
        self.handles[scatter] = tensor = Tensor(result.name, result.shape, result.layout, result.dtype, result.device)
        operands = (*self._operands(extracted), tensor)
        self.steps += [tensor, Launch(extracted.fusion, operands, result.device, origins, roots=(result.name,))]

    def pick(self, result: ChainResult) -> None:
        self.handles[result] = self.results[result.args[0]][result.position]

    def for_host(self, tree: Any, returned: bool = False) -> Any:
        def convert(operand: View | Handle) -> Handle:
            if isinstance(operand, Handle):
                return self.handles.get(operand, operand)
            exposed = self.boundary.exposed[operand]
            func = exposed.func
            if exposed.is_whole and func in self.boundary.writes.memory:
                return self._tensor(func)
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

    def _region(self, update: Update) -> Handle:
        region = update.region
        view = Strided(self._tensor(update.destination), region.shape, region.strides, region.offset)
        self.steps.append(view)
        return view

    def _tensor(self, func: Func, part: int = 0, for_kernels: bool = False) -> Handle:
        """The memory of a stored Func. It is allocated, or checked, when it is first asked for."""
        versions = self.boundary.writes.memory
        if isinstance(func, Input) and isinstance(func.handle, Write) and func not in versions:
            return self._region(func.handle)
        is_updated = func in versions
        func = versions.get(func, func)
        if isinstance(func, Input) and isinstance(func.handle, ChainResult | RowScatter):
            return self.handles[func.handle]
        is_mutated = is_updated or func in self.boundary.aliases
        if is_mutated and isinstance(func, Input) and isinstance(func.handle, Argument):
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
            handle.for_kernels |= for_kernels or is_updated
        return handle
