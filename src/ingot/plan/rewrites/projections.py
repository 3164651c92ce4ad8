"""Lets all that a loss needs of a projection's rows be reductions in the matmul's epilogue.

The online softmax is one already. These rules go with it, and so apply only where rows are too long for registers.
"""

from dataclasses import replace
from functools import partial

from ingot.index import ALWAYS, axes_of, less, product
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, Map, Reduce
from ingot.ir.fusion import domain
from ingot.ir.graph import Graph, Matmul
from ingot.ir.rewrite import masked, rewrite
from ingot.ir.values import Checked, Read, Value, apply, cast, checked, const, index_value, read, select, truth
from ingot.machines import Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.editing import Replacements
from ingot.plan.fusion.inline import reads_in
from ingot.plan.matmul.definition import fits_tensor_cores
from ingot.plan.rewrites.matching import like, opened_where, sources
from ingot.plan.rewrites.single_pass import is_online


def reduce_whole_projection(graph: Graph, context: Context) -> Replacements:
    """A reduction along the rows of `z[:-1, :n]` is a slice of one along those of `z`, with its identity from `n` on.

    Tiles of `z` can do that. So labels may be shifted, and the vocabulary padded.
    """
    projections = _projections(graph, context)
    replacements: Replacements = {}
    for func in graph.funcs() if projections else ():
        if isinstance(func, Reduce) and any(access.func in projections for access in sources(*func.elements)):
            replacements |= _over_whole(func, projections, context)
    return replacements


def _over_whole(func: Reduce, projections: set[Func], context: Context) -> Replacements:
    elements = opened_where(func.elements, lambda access: not access.leaves.isdisjoint(func.reduced)) or ()
    access = next((each for each in reads_in(elements) if each.func in projections), None)
    if access is None or access.mask is not ALWAYS or access.loaded or len(func.reduced) != 1:
        return {}
    (step,) = func.reduced
    picked, column = access.indices
    share = context.sizes.count(domain(func)) / context.sizes.count(access.func.axes)
    if column is not step * 1 or step in picked.leaves:
        return {}
    if not context.costs(func.device).rewrites.least_reduced_share <= share < 1:
        return {}
    row, place = axes_of(access.func.shape, "whole")
    elements = rewrite(elements, replace={access: read(access.func, (row, place))})
    if step.extent is place.extent:
        elements = rewrite(elements, indices={step: place})
    else:  # what is read along the row, such as a bias, may end with the slice
        is_kept = less(place, step.extent)
        moved = (masked(each, is_kept) for each in rewrite(elements, indices={step: place}))
        elements = tuple(map(partial(select, truth(is_kept)), moved, func.combiner.identity))
    if any(not each.leaves.isdisjoint(func.axes) for each in elements):
        return {}
    whole = replace(func, name=f"{func.name}_whole", axes=(row,), reduced=(place,), strides=None, elements=elements)
    parts = tuple(read(whole, (picked,), part) for part in range(len(elements)))
    return {func: [whole, replace(func, reduced=(), elements=parts)]}


def pick_in_epilogue(graph: Graph, context: Context) -> Replacements:
    """z[i, t] is the largest of (z[i, j] if j == t else -inf), so `z` need not be stored for the sake of a gather.

    Where it is stored anyway, or fits the cache, the gather's one element of each row costs less.
    """
    projections = {func for func in _projections(graph, context) if _exceeds_cache(func, context)}
    if projections:
        projections -= _stored(graph, projections, context)
    replacements: Replacements = {}
    for func in graph.funcs() if projections else ():
        if isinstance(func, Map) and (alike := {each for each in projections if each.shape[0] is product(func.shape)}):
            replacements |= _with_picks(func, alike)
    return replacements


def _exceeds_cache(func: Func, context: Context) -> bool:
    gpu = context.machine(func.device)
    return isinstance(gpu, Gpu) and context.sizes.count(func.axes) * func.dtypes[0].size > gpu.l2_bytes


def _with_picks(func: Map, projections: set[Func]) -> Replacements:
    bodies = opened_where(func.bodies, lambda access: bool(access.loaded)) or ()
    picks: list[Reduce] = []
    values: dict[Value, Value] = {}
    for access in reads_in(bodies):
        if access.func in projections and (target := _target_of(access)) is not None:
            picks.append(pick := _pick(access, target.value, func, len(picks)))
            values[access] = checked(cast(read(pick, func.axes), access.dtype), target.ok, target.fault)
    return {func: [*picks, Map(**like(func), body=rewrite(bodies, replace=values)[0])]} if picks else {}


def _target_of(access: Read) -> Checked | None:
    """The column that a read takes from data, in a row that it does not."""
    if len(access.loaded) != 1 or access.mask is not ALWAYS:
        return None
    (place,) = access.loaded
    row, column = access.indices
    is_column = column is place * 1 and place not in row.leaves
    return place.source if is_column and isinstance(place.source, Checked) and place.source.mask is ALWAYS else None


def _pick(access: Read, target: Value, reader: Map, number: int) -> Reduce:
    """The reader checks the index. A check is a call, and would have the kernel wait for each wgmma."""
    row, _ = access.indices
    (column,) = axes_of(access.func.shape[1:], "r")
    kind = DType.I32 if column.extent.fits_32_bits else DType.I64
    is_hit = apply("eq", index_value(column, kind), cast(target, kind))
    element = select(is_hit, cast(read(access.func, (row, column)), DType.F32), const(DType.F32.lowest, DType.F32))
    fields = like(reader, name=f"{reader.name}_picked{number or ''}", strides=None)
    return Reduce(**fields, reduced=(column,), combiner=folding("max", DType.F32), elements=(element,))


def _projections(graph: Graph, context: Context) -> set[Func]:
    """The results of matmuls that an online softmax reads, if that can be their epilogue."""
    softmaxes = (func for func in graph.funcs() if isinstance(func, Reduce) and is_online(func))
    found = {access.func for func in softmaxes for access in sources(*func.elements)}
    return {func for func in found if isinstance(func, Input) and _takes_epilogue(func, context)}


def _takes_epilogue(result: Input, context: Context) -> bool:
    gpu = context.machine(result.device)
    matmul = result.handle
    if not (isinstance(gpu, Gpu) and isinstance(matmul, Matmul) and fits_tensor_cores(matmul)):
        return False
    backend = context.backend(matmul)
    is_tried = backend.is_ours or (backend is MatmulBackend.AUTO and gpu.has_wgmma)
    rows, *others = result.shape
    return is_tried and len(others) == 1 and context.sizes.of(rows) > gpu.gemm.skinny.most_n


def _stored(graph: Graph, projections: set[Func], context: Context) -> set[Func]:
    """Those that the host needs, themselves or through work on each element, or that a second pass reads."""
    count = context.sizes.count
    on_host = graph.on_host()
    made_of = {func: {func} for func in projections}
    late: set[Func] = set()  # reductions of those, and what waits for them
    stored = projections & on_host
    for func in graph.funcs():
        read_funcs = {access.func for access in reads_in(func.bodies)}
        origins = set[Func]().union(*(made_of.get(source, ()) for source in read_funcs))
        waits = not late.isdisjoint(read_funcs)
        if isinstance(func, Map) and (wide := {each for each in origins if 2 * count(func.axes) > count(each.axes)}):
            made_of[func] = wide
        if waits or (origins and not isinstance(func, Map)):
            late.add(func)
        if func in on_host:
            stored |= made_of.get(func, set())
        if waits and not isinstance(func, Map):
            stored |= origins
    return stored
