"""Merges neighbouring launches that are small, elementwise and independent, whatever their shapes.

Starting such a kernel takes longer than running it. The merged one has an axis as long as the longest. A shorter
part goes round again, and stores only its first round:

    q[i] = f(i)  for i < 2048             for i < 2048:   q[i] = f(i)
    cache[at(j)] = g(j)  for j < 512                      cache[at(i % 512)] = g(i % 512)  if i < 512
"""

from collections.abc import Iterator
from dataclasses import replace

from ingot.index import Var, as_expr, less, unflatten
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Bundle, Map
from ingot.ir.fusion import Fusion, Output, scattered_address
from ingot.ir.graph import Handle
from ingot.ir.memory import Buffer
from ingot.ir.plan import Launch, Merged, Plan, RequireStrides, Step, Strided, Tensor
from ingot.ir.rewrite import rewrite
from ingot.ir.values import TRUE, Load, Read, Value, apply, index_value, load, truth
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.extract import kernel_name
from ingot.plan.memory.multi_tensor import memory_of
from ingot.strategies.problem import count


def merge_small_launches(plan: Plan, context: Context) -> Plan:
    known: dict[tuple[object, ...], Fusion] = {}
    steps: list[Step] = []
    for others, launches in _runs(plan.steps, context):
        steps += [*others, _merged(launches, known)] if launches[1:] else [*others, *launches]
    return replace(plan, steps=steps)


def _runs(steps: list[Step], context: Context) -> Iterator[tuple[list[Step], list[Launch]]]:
    """Launches that can merge, with the steps that may all come before them."""
    others: list[Step] = []
    launches: list[Launch] = []
    since: list[Step] = []  # the last launch
    for step in steps:
        if isinstance(step, Tensor | Strided) or (isinstance(step, RequireStrides) and not _meets(step, launches)):
            since.append(step)
        elif isinstance(step, Launch) and _is_small(step, context):
            if not _can_join(step, launches, context):
                yield others, launches
                others, launches = [], []
            others, launches, since = others + since, [*launches, step], []
        else:
            yield from ((others, launches), ([*since, step], []))
            others, launches, since = [], [], []
    yield from ((others, launches), (since, []))


def _places(handles: list[Handle]) -> set[Handle]:
    return {place for handle in handles for place in memory_of(handle)}


def _meets(check: RequireStrides, launches: list[Launch]) -> bool:
    return any(memory_of(check) & _places(launch.accesses[1]) for launch in launches)


def _points(fusion: Fusion) -> int:
    return count(fusion.funcs[0].axes)


def _is_small(launch: Launch, context: Context) -> bool:
    fusion = launch.fusion
    if not isinstance(context.machine(launch.device), Gpu) or type(launch) is not Launch or launch.offsets:
        return False
    if fusion.symbols or fusion.updated or any(isinstance(value, Read) for value in fusion.values):
        return False
    if not all(isinstance(func, Map | Bundle) and func.axes == fusion.funcs[0].axes for func in fusion.funcs):
        return False
    most = context.costs(launch.device).fusion.most_merged_elements
    return 0 < _points(fusion) <= most and not context.is_steered(launch.fusion, launch.device)


def _can_join(launch: Launch, launches: list[Launch], context: Context) -> bool:
    tensors = {handle for each in (*launches, launch) for handle in each.operands}
    if len(tensors) > context.costs(launch.device).fusion.most_horizontal_tensors:
        return False
    reads, writes = map(_places, launch.accesses)
    for earlier in launches:
        its_reads, its_writes = map(_places, earlier.accesses)
        if earlier.device != launch.device or its_writes & (reads | writes) or its_reads & writes:
            return False
    return True


def _merged(launches: list[Launch], known: dict[tuple[object, ...], Fusion]) -> Launch:
    """Layers repeat, so `known` has the fusions that were merged before."""
    buffers: dict[tuple[Handle, bool, object], Buffer] = {}
    renamed: list[dict[Buffer, Buffer]] = []
    for launch in launches:
        stored = {output.buffer for output in launch.fusion.outputs}
        renamed.append({})
        for buffer, handle, _ in launch.bound:
            name = f"{'out' if buffer in stored else 'in'}{len(buffers)}"
            facts = buffer.dtype, buffer.size, buffer.memory, buffer.alignment
            renamed[-1][buffer] = buffers.setdefault((handle, buffer in stored, facts), Buffer(name, *facts))
    origins = tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins))
    fusions = [launch.fusion for launch in launches]
    key = kernel_name(origins), *(fusion.text for fusion in fusions), *(tuple(each.values()) for each in renamed)
    if key not in known:
        known[key] = _side_by_side(kernel_name(origins), fusions, renamed, tuple(buffers.values()))
    roots = tuple(root for launch in launches for root in launch.roots)
    operands = tuple(handle for handle, *_ in buffers)
    return Merged(known[key], operands, launches[0].device, origins, roots=roots, parts=tuple(launches))


def _side_by_side(
    name: str, fusions: list[Fusion], renamed: list[dict[Buffer, Buffer]], parameters: tuple[Buffer, ...]
) -> Fusion:
    """Every output becomes a scatter, since only a scatter may leave out some of its points."""
    axis = Var("i0", as_expr(max(map(_points, fusions))))
    parts: list[Value] = []
    stores: list[tuple[Buffer, str]] = []
    for fusion, buffers in zip(fusions, renamed, strict=True):

        def relink(_: Value, value: Value, buffers: dict[Buffer, Buffer] = buffers) -> Value:
            return load(buffers[value.buffer], value.index, value.mask) if isinstance(value, Load) else value

        axes = fusion.funcs[0].axes
        indices = dict(zip(axes, unflatten(axis % _points(fusion), [each.extent for each in axes]), strict=True))
        for output in fusion.outputs:
            value, *target = output.func.bodies[output.part : output.part + (3 if output.scatter else 1)]
            target = target or [index_value(output.address, DType.I64), TRUE]
            value, address, counts = rewrite([value, *target], relink, indices)
            parts += value, address, apply("and", counts, truth(less(axis, as_expr(_points(fusion)))))
            stores.append((buffers[output.buffer], output.scatter or "set"))
    func = Bundle(name="scatter0", axes=(axis,), parts=tuple(parts))
    outputs = [
        Output(func, 3 * at, buffer, scattered_address(parts[3 * at + 1], buffer), op)
        for at, (buffer, op) in enumerate(stores)
    ]
    return Fusion(name, parameters, (func,), tuple(outputs))
