"""The kernel of a scatter within rows: it computes the base and the updates, and stores only the result."""

from collections.abc import Mapping
from functools import partial

from ingot.index import Var, axes_of, flatten, product
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Bundle, Func, Map, Scattered, View
from ingot.ir.fusion import Fusion, Output
from ingot.ir.graph import RowScatter
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Value, cast, read
from ingot.plan.fusion.extract import Extracted, Parameters, kernel_name
from ingot.plan.fusion.inline import Definition


def computed_by(scatter: RowScatter) -> list[Bundle]:
    """The base, and the updates."""

    def bundle(views: tuple[View, ...]) -> Bundle:
        model = views[0].func
        axes = views[0].axes
        parts = tuple(view.at(axes) for view in views)
        return Bundle(name=f"{model.name}_by_rows", axes=axes, parts=parts, device=model.device, origin=scatter.origin)

    return [bundle(scatter.args[:1]), bundle(scatter.args[1:])]


def extract_rows(scatter: RowScatter, computed: Mapping[Bundle, Definition], dtype: DType) -> Extracted:
    """The fusion's last parameter is the result, of that dtype, which `tensors` leaves out."""
    start, updates = computed
    axes = axes_of(start.shape)
    along = axes[scatter.along]
    rows = tuple(axis for axis in axes if axis is not along)
    reduced = axes_of(updates.shape[len(rows) :], "r")
    buffers = Parameters(updates.device)

    def bodies(bundle: Bundle, own: tuple[Var, ...]) -> tuple[Value, ...]:
        moved = {old: new * 1 for old, new in zip(bundle.axes, own, strict=True)}
        return rewrite(computed[bundle].bodies, lambda _, value: buffers.loaded(value), moved)

    funcs: list[Func] = [Map(name="base0", axes=axes, body=bodies(start, axes)[0])]
    update, *where = bodies(updates, rows + reduced)
    scattered = partial(Scattered, axes=axes, along=along, reduced=reduced)
    for op, value in (("set", scatter.cleared), (scatter.op, update)):
        if value is not None:
            funcs.append(scattered(name=f"scatter{len(funcs)}", base=funcs[-1], op=op, parts=(value, *where)))
    result = Map(name=f"result{len(funcs)}", axes=axes, body=cast(read(funcs[-1], axes), dtype))
    buffer = Buffer(f"out{len(buffers)}", dtype, product(start.shape), Memory.GLOBAL, ALIGNED)
    output = Output(result, 0, buffer, flatten(axes, start.shape))
    name = kernel_name(tuple(origin for each in computed.values() for origin in each.origins))
    return Extracted(Fusion(name, (*buffers.values(), buffer), (*funcs, result), (output,)), tuple(buffers))
