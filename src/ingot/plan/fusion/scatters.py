"""The kernel of a scatter: its updates are computed where they are written, and never stored."""

from dataclasses import replace

from ingot.index import span
from ingot.ir.funcs import Bundle, View
from ingot.ir.fusion import Output, scattered_address
from ingot.ir.graph import Scatter
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.plan.context import Context
from ingot.plan.fusion.extract import Extracted, extract
from ingot.plan.fusion.group import Part, single
from ingot.plan.fusion.inline import Definition


def updates_of(scatter: Scatter) -> Bundle:
    """Each update's value, its address, and whether it counts."""
    views: list[View] = list(scatter.args[1:])
    model = views[0].func
    axes = views[0].axes
    parts = tuple(view.at(axes) for view in views)
    return Bundle(name=f"{model.name}_updates", axes=axes, parts=parts, device=model.device, origin=scatter.origin)


def extract_scatter(scatter: Scatter, updates: Bundle, definition: Definition, context: Context) -> Extracted:
    """The fusion's last parameter is the destination, which `tensors` leaves out."""
    parts: set[Part] = {(updates, part) for part in range(len(updates.parts))}
    plain = extract(single(updates, definition, None), parts, context)
    bodies = tuple(output.func.bodies[output.part] for output in plain.fusion.outputs)
    func = Bundle(name="scatter0", axes=plain.fusion.funcs[0].axes, parts=bodies)
    size = span(scatter.region.shape, scatter.region.strides)
    inputs = plain.fusion.parameters[: -len(parts)]
    buffer = Buffer(f"out{len(inputs)}", scatter.args[0].dtype, size, Memory.GLOBAL, ALIGNED)
    output = Output(func, 0, buffer, scattered_address(bodies[1], buffer), scatter.op)
    fusion = replace(plain.fusion, parameters=(*inputs, buffer), funcs=(func,), outputs=(output,))
    return Extracted(fusion, plain.tensors[: len(inputs)])
