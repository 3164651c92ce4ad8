"""How C combines values with elements of memory that other threads may be combining with too."""

from ingot.ir.memory import Buffer
from ingot.machines import Gpu
from ingot.targets.cuda import scalars


def combine_element(op: str, buffer: Buffer, address: str, value: str) -> str:
    """What has no instruction swaps in its result, and tries again if another thread came first."""
    dtype = buffer.dtype
    word = f"u{dtype.bits}"
    if op == "add":
        kind = scalars.memory_type(dtype) if dtype.is_float else word
        return f"atomicAdd(({kind}*)({address}), ({kind}){value});"
    if op in ("max", "min") and dtype.is_integer:
        return f"atomic{op.title()}({address}, {value});"
    seen = f"({scalars.with_bits('seen', dtype)})"
    combined = scalars.bits_of(f"({scalars.applied(op, [seen, value], dtype)})", dtype)
    return (
        f"{{ {word}* const at = ({word}*)({address}); for ({word} seen = *(volatile {word}*)at;;) {{"
        f" const {word} wanted = {combined}, found = wanted == seen ? seen : atomicCAS(at, seen, wanted);"
        " if (found == seen) break; seen = found; } }"
    )


def combine_vector(op: str, buffer: Buffer, address: str, lanes: str, count: int, gpu: Gpu) -> str:
    values = [f"{lanes}[{lane}]" for lane in range(count)]
    if not gpu.adds_vectors(op, buffer.dtype):
        each = (combine_element(op, buffer, f"{address} + {lane}", value) for lane, value in enumerate(values))
        return f"{{ {' '.join(each)} }}"
    slots = ", ".join(f"%{lane + 1}" for lane in range(count))
    operands = ", ".join([f'"l"(__cvta_generic_to_global({address}))', *(f'"f"({value})' for value in values)])
    return f'asm volatile("red.global.add.v{count}.f32 [%0], {{{slots}}};" :: {operands});'
