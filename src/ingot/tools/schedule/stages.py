"""Makes a whole graph one fusion with a Func for each computing op, which leaves every choice to the schedule.

What computes nothing gets no stage: casts, copies and constants fold into their readers, or into the store.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ingot.errors import ScheduleError
from ingot.index import ONE, ZERO, Expr, Var, dot, span
from ingot.ir.funcs import Func, Input, Map, Reduce, Scan, View
from ingot.ir.fusion import Fusion, Output, domain
from ingot.ir.graph import Argument, Bind, Call, Graph, Handle, Update, map_operands, operands_in
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.plan import Launch, Plan, Step, Strided, Tensor
from ingot.ir.rewrite import masked, rewrite, walk
from ingot.ir.values import Cast, Read, Value, cast, load, read
from ingot.plan.fusion.extract import MOST_NAMED_OPS
from ingot.plan.fusion.group import Part
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.host_views import expose

Axis = tuple[Func, Var]
Bodies = dict[Func, tuple[Value, ...]]
_WAY_OUT = "Move it out of the function, or use Schedule.automatic, which steers one kernel of any function."


def plan_by_op(graph: Graph, positions: Sequence[int]) -> Plan:
    """A plan of one launch. `positions` tells where each of the graph's arguments is among the user's."""
    _require_pure(graph)
    exposed = {view: expose(view) for view in operands_in(graph.outputs, View)}
    results = [func for func in dict.fromkeys(e.func for e in exposed.values()) if not isinstance(func, Input)]
    if not results or any(ZERO in func.shape for func in results):
        raise ScheduleError("There is nothing to schedule: the function only takes views, or a result is empty.")
    funcs = [node for node in graph.nodes if isinstance(node, Func) and not isinstance(node, Input)]
    bodies = _fold([*funcs, *(func for func in results if func not in funcs)])
    stores = {result: _store(result, bodies) for result in results}
    bodies = _needed(bodies, {func for func, _ in stores.values()})
    device = results[0].device
    if stray := next((func for func in bodies if func.device != device), None):
        raise ScheduleError(f"{_op(stray)} runs on {stray.device}, and the kernel on {device}. {_WAY_OUT}")

    fusion, parameters = _fusion(bodies, stores, device, positions)
    tensors = {func: Tensor(func.name, func.shape, func.layout, func.dtypes[0], device) for func in results}
    steps: list[Step] = [*(node for node in graph.nodes if isinstance(node, Call | Bind)), *tensors.values()]

    def handle(func: Func) -> Handle:
        return func.handle if isinstance(func, Input) else tensors[func]

    def returned(view: View) -> Handle:
        seen = exposed[view]
        if seen.is_whole:
            return handle(seen.func)
        steps.append(strided := Strided(handle(seen.func), seen.shape, seen.strides, seen.offset))
        return strided

    origins = tuple(dict.fromkeys(func.origin for func in bodies if func.origin))
    steps.append(Launch(fusion, tuple(map(handle, parameters)), device, origins))
    return Plan(graph.argument_count, steps, map_operands(graph.outputs, returned, View), [], graph.hints)


def _fusion(
    bodies: Bodies, stores: Mapping[Func, Part], device: str, positions: Sequence[int]
) -> tuple[Fusion, list[Func]]:
    """Also gives what each of its parameters stands for."""
    axes = _common_axes(bodies)
    staged: dict[Func, Func] = {}
    buffers: dict[Func, Buffer] = {}

    def buffer_of(func: Func, name: str) -> Buffer:
        memory = Memory.GLOBAL if func.device == device else Memory.ARGUMENT
        return buffers.setdefault(func, Buffer(name, func.dtypes[0], span(func.shape, func.layout), memory, ALIGNED))

    def relink(_: Value, value: Value) -> Value:
        if not isinstance(value, Read):
            return value
        if not isinstance(source := value.func, Input):
            return cast(read(staged[source], value.indices, value.part, value.mask), value.dtype)
        name = f"in{positions[source.handle.position]}" if isinstance(source.handle, Argument) else f"c{len(buffers)}"
        return load(buffer_of(source, name), dot(value.indices, source.layout), value.mask)

    for at, func in enumerate(bodies):
        renamed = {axis: axes[func, axis] for axis in domain(func)}
        staged[func] = _stage(func, f"{_word(func)}_{at}", renamed, rewrite(bodies[func], relink, renamed))
    outputs = [
        Output(staged[func], part, buffer_of(result, f"out{at}"), _address(staged[func], result))
        for at, (result, (func, part)) in enumerate(stores.items())
    ]
    words = list(dict.fromkeys(map(_word, bodies)))
    name = "_".join(["ingot", *words[-MOST_NAMED_OPS:]])
    return Fusion(name, tuple(buffers.values()), tuple(staged.values()), tuple(outputs)), list(buffers)


def _stage(func: Func, name: str, renamed: Mapping[Var, Var], values: tuple[Value, ...]) -> Func:
    axes = tuple(renamed[axis] for axis in func.axes)
    if isinstance(func, Reduce):
        reduced = tuple(renamed[axis] for axis in func.reduced)
        return replace(func, name=name, axes=axes, reduced=reduced, elements=values)
    if isinstance(func, Scan):
        along = tuple(renamed[axis] for axis in func.along)
        return replace(func, name=name, axes=axes, along=along, elements=values, rounded_to=())
    return Map(name=name, axes=axes, body=values[0])


def _address(stage: Func, result: Func) -> Expr:
    """Where a stage's elements go in a result, whose shape is the same but for dims of one element."""
    strides = iter(stride for stride, n in zip(result.layout, result.shape, strict=True) if n is not ONE)
    return dot(stage.axes, [ZERO if n is ONE else next(strides) for n in stage.shape])


def _require_pure(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, Update):
            name = node.origin.op if node.origin else "A scatter"
            raise ScheduleError(f"{name} needs a launch of its own. {_WAY_OUT}")
        if isinstance(node, Call) and (node.is_library or list(operands_in(node.args, View))):
            op = node.origin.op if node.origin else node.target
            raise ScheduleError(f"{op} is a library call, which has no loops to schedule. {_WAY_OUT}")
    if graph.mutations:
        raise ScheduleError(f"The function updates an argument in place, which a stage cannot. {_WAY_OUT}")


def _fold(funcs: list[Func]) -> Bodies:
    """The bodies of every Func, with those that compute nothing inlined."""
    bodies: Bodies = {}
    idle: set[Func] = set()

    def inline(_: Value, value: Value) -> Value:
        if not isinstance(value, Read) or value.func not in idle:
            return value
        moved = dict(zip(value.func.axes, value.indices, strict=True))
        return masked(rewrite(bodies[value.func], indices=moved)[0], value.mask)

    for func in funcs:
        bodies[func] = rewrite(func.bodies, inline)
        only_moves = all(isinstance(value, Read | Cast) for value in walk(func.bodies))
        if isinstance(func, Map) and (only_moves or not reads_in(bodies[func])):
            idle.add(func)
    return bodies


def _store(result: Func, bodies: Bodies) -> Part:
    """The Func and the part that a result is stored from: its own, unless it only casts another's."""
    body = bodies[result][0]
    source = body.source if isinstance(body, Cast) else body
    if isinstance(result, Map) and isinstance(source, Read) and source.func in bodies and not source.mask.margins:
        walked = [(i, n) for i, n in zip(source.indices, source.func.shape, strict=True) if n is not ONE]
        if walked == [(axis, axis.extent) for axis in result.axes if axis.extent is not ONE]:
            return source.func, source.part
    return result, 0


def _needed(bodies: Bodies, stored: set[Func]) -> Bodies:
    needed = set(stored)
    for func in reversed(bodies):
        if func in needed:
            needed.update(access.func for access in reads_in(bodies[func]))
    return {func: body for func, body in bodies.items() if func in needed}


def _common_axes(bodies: Bodies) -> Mapping[Axis, Var]:
    """One Var for the axes that walk in step. No Func gets the same Var twice, so `y + y.T` follows its first read."""
    sets: dict[Axis, dict[Func, Var]] = {}
    accesses = [(func, access) for func in bodies for access in reads_in(bodies[func])]
    for reader, access in sorted(accesses, key=lambda pair: isinstance(pair[1].func, Input)):
        for theirs, mine in _in_step(reader, access):
            a, b = (sets.setdefault(axis, dict([axis])) for axis in ((reader, mine), (access.func, theirs)))
            if a.keys().isdisjoint(b):
                a.update(b)
                sets.update(dict.fromkeys(b.items(), a))
    common: dict[Axis, Var] = {}
    numbers = {"i": count(), "r": count()}
    for func in bodies:
        for axis in (axis for axis in domain(func) if (func, axis) not in common):
            members = sets.get((func, axis), {func: axis})
            prefix = "i" if all(own in member.axes for member, own in members.items()) else "r"
            common |= dict.fromkeys(members.items(), Var(f"{prefix}{next(numbers[prefix])}", axis.extent))
    return common


def _in_step(reader: Func, access: Read) -> list[tuple[Var, Any]]:
    """Pairs of the producer's axis and the reader's. An axis of one element leaves no trace, so those pair by order."""
    own = domain(reader)
    pairs = [(a, i) for a, i in zip(access.func.axes, access.indices, strict=True) if i in own and i.extent is a.extent]
    units = ([axis for axis in axes if axis.extent is ONE] for axes in (access.func.axes, own))
    return pairs + list(zip(*units, strict=False))


def _op(func: Func) -> str:
    return func.origin.op if func.origin else "copy"


def _word(func: Func) -> str:
    """What a stage is named for: its op, or how it reduces."""
    if isinstance(func, Reduce):
        return {"add": "sum", "mul": "prod", "and": "all", "or": "any"}.get(func.combiner.name, func.combiner.name)
    return re.sub(r"[^A-Za-z0-9]+", "_", (_op(func).split(".") * 2)[1]).strip("_")
