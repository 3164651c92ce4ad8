"""The kernel of a scatter: its updates are computed where they are written, and never stored."""

from dataclasses import replace

from ingot.index import Var, axes_of, flatten, product, span
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Bundle, Map, Scattered, View
from ingot.ir.fusion import Fusion, Output, scattered_address
from ingot.ir.graph import RowScatter, Scatter
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Value, cast, read
from ingot.plan.context import Context
from ingot.plan.fusion.extract import Extracted, Parameters, extract, kernel_name
from ingot.plan.fusion.group import Part, single
from ingot.plan.fusion.inline import Definition


def computed_by(scatter: Scatter) -> list[Bundle]:
    """Each update's value, its address, and whether it counts. Then the base, if the kernel makes that too."""
    groups = {"updates": scatter.args[1:]} | ({"base": scatter.args[:1]} if isinstance(scatter, RowScatter) else {})
    return [_bundle(views, role, scatter) for role, views in groups.items()]


def _bundle(views: tuple[View, ...], role: str, scatter: Scatter) -> Bundle:
    model = views[0].func
    axes = views[0].axes
    parts = tuple(view.at(axes) for view in views)
    return Bundle(name=f"{model.name}_{role}", axes=axes, parts=parts, device=model.device, origin=scatter.origin)


def extract_scatter(scatter: Scatter, computed: dict[Bundle, Definition], dtype: DType, context: Context) -> Extracted:
    """The fusion's last parameter is the destination, of that dtype, which `tensors` leaves out."""
    if isinstance(scatter, RowScatter):
        return _by_rows(scatter, computed, dtype)
    ((updates, definition),) = computed.items()
    parts: set[Part] = {(updates, part) for part in range(len(updates.parts))}
    plain = extract(single(updates, definition, None), parts, context)
    bodies = tuple(output.func.bodies[output.part] for output in plain.fusion.outputs)
    func = Bundle(name="scatter0", axes=plain.fusion.funcs[0].axes, parts=bodies)
    destination: View = scatter.args[0]
    size = span(destination.shape, destination.strides or destination.func.layout)
    inputs = plain.fusion.parameters[: -len(parts)]
    buffer = Buffer(f"out{len(inputs)}", dtype, size, Memory.GLOBAL, ALIGNED)
    output = Output(func, 0, buffer, scattered_address(bodies[1], buffer), scatter.op)
    fusion = replace(plain.fusion, parameters=(*inputs, buffer), funcs=(func,), outputs=(output,))
    return Extracted(fusion, plain.tensors[: len(inputs)])


def _by_rows(scatter: RowScatter, computed: dict[Bundle, Definition], dtype: DType) -> Extracted:
    updates, start = computed
    axes = axes_of(start.shape)
    along = axes[scatter.along]
    rows = tuple(axis for axis in axes if axis is not along)
    reduced = axes_of(updates.shape[len(rows) :], "r")
    buffers = Parameters(updates.device)

    def bodies(bundle: Bundle, own: tuple[Var, ...]) -> tuple[Value, ...]:
        moved = {old: new * 1 for old, new in zip(bundle.axes, own, strict=True)}
        return rewrite(computed[bundle].bodies, lambda _, value: buffers.loaded(value), moved)

    base = Map(name="base0", axes=axes, body=bodies(start, axes)[0])
    parts = bodies(updates, rows + reduced)
    totals = Scattered(name="scatter1", axes=axes, base=base, along=along, reduced=reduced, op=scatter.op, parts=parts)
    result = Map(name="result2", axes=axes, body=cast(read(totals, axes), dtype))
    buffer = Buffer(f"out{len(buffers)}", dtype, product(start.shape), Memory.GLOBAL, ALIGNED)
    output = Output(result, 0, buffer, flatten(axes, start.shape))
    name = kernel_name(tuple(origin for each in computed.values() for origin in each.origins))
    return Extracted(Fusion(name, (*buffers.values(), buffer), (base, totals, result), (output,)), tuple(buffers))
