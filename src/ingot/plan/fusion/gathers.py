"""What the CPU stores around a gather of single elements, which costs it as much as many plain loads."""

from collections.abc import Collection

from ingot.index import dot
from ingot.ir.funcs import Func, Map, Reduce
from ingot.ir.rewrite import walk
from ingot.ir.values import Read, Value
from ingot.machines import Cpu
from ingot.plan.context import Context
from ingot.strategies.cpu.limits import gathers_elements


def large_gathers(bodies: tuple[Value, ...], device: str, context: Context) -> list[Read]:
    """None on a GPU, whose threads each have their own address anyway."""
    cpu = context.machine(device)
    if not isinstance(cpu, Cpu):
        return []
    return [
        value
        for value in walk(bodies)
        if isinstance(value, Read) and value.loaded
        if context.sizes.count(value.leaves) > cpu.kernels.most_transposed_points
        if gathers_elements(dot(value.indices, value.func.layout))
    ]


def is_gathered_once(func: Func, uses: int, readers: Collection[Func], context: Context) -> bool:
    """Whether it is a gather that would be repeated, or done in the order of a reduction and not in its own."""
    folds = any(not isinstance(each, Map) and not (isinstance(each, Reduce) and each.is_tiled) for each in readers)
    return (uses > 1 or folds) and bool(large_gathers(func.bodies, func.device, context))
