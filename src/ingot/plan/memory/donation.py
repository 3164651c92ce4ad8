"""Lets a backward write a large result over the saved tensor that it is made from, as the logits' gradient can be.

The start of a backward is when memory is fullest, since all that the forward saved is still there.
"""

from dataclasses import replace

from ingot.index import span
from ingot.ir.funcs import Reduce
from ingot.ir.graph import Argument, Handle
from ingot.ir.memory import Buffer
from ingot.ir.plan import Launch, Plan, RequireStrides, Step, Tensor, owner
from ingot.ir.specialise import rebuilt
from ingot.plan.context import Context


def overwrite_saved(plan: Plan, context: Context) -> Plan:
    escaping = plan.escaping()
    saved: dict[Handle, int] = {
        step: context.sizes.of(span(step.shape, step.strides))
        for step in plan.steps
        if isinstance(step, RequireStrides) and isinstance(step.source, Argument)
        if step.source.position in plan.donated
    }
    last_uses = plan.last_uses()
    launches = [step for step in plan.steps if type(step) is Launch and not step.offsets]
    held = {handle: buffer for launch in launches for buffer, handle, _ in launch.bound if handle in saved}
    room = {handle: saved[handle] * buffer.dtype.size for handle, buffer in held.items()}
    saved_bytes = sum(room.values())
    steps: list[Step] = []
    for at, step in enumerate(plan.steps):
        if type(step) is Launch and not step.offsets and steps and isinstance(result := steps[-1], Tensor):
            costs = context.costs(step.device).memory
            least = max(costs.least_donated_bytes, costs.least_donated_share * saved_bytes)
            for buffer, handle, _ in step.bound:
                is_last = handle in room and room[handle] >= least and last_uses[owner(handle)] == at
                if is_last and owner(handle) not in escaping and (merged := _in_place(step, buffer, result)):
                    result.recycled = handle
                    step = merged
                    break
        steps.append(step)
    return replace(plan, steps=steps)


def _in_place(launch: Launch, source: Buffer, result: Tensor) -> Launch | None:
    """The launch with its one result updating `source`, if each element of that is read only where it is replaced."""
    fusion = launch.fusion
    operands = {buffer: handle for buffer, handle, _ in launch.bound}
    func, *others = fusion.funcs
    output, *more = fusion.outputs
    if others or more or isinstance(func, Reduce) or operands[output.buffer] is not result or fusion.updated:
        return None
    is_alike = (source.dtype, source.size) == (output.buffer.dtype, output.buffer.size)
    if not is_alike or set(fusion.addresses(source.name)) != {output.address}:
        return None
    buffers = {buffer: output.buffer if buffer is source else buffer for buffer in fusion.parameters}
    del operands[source]
    merged = replace(rebuilt(fusion, {}, {axis: axis for axis in func.axes}, buffers), parameters=tuple(operands))
    return replace(launch, fusion=merged, operands=tuple(operands.values()))
