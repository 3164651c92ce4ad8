"""How C spells a `Move`: one wide access, or element by element where its mask cuts the vector."""

from ingot.index import ALWAYS, Predicate, extreme, nonnegative
from ingot.ir.loops import Move
from ingot.ir.memory import Memory
from ingot.machines import Gpu
from ingot.targets.cuda.atomics import combine_element, combine_vector
from ingot.targets.cuda.indices import condition, guarded, index
from ingot.targets.cuda.registers import RegisterLayouts
from ingot.targets.cuda.scalars import memory_type

_WIDE = {2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}


def is_asynchronous(move: Move) -> bool:
    """Only a copy of 16 bytes can bypass the L1 cache. A narrower one is left to the thread."""
    return (move.source.memory, move.destination.memory) == (Memory.GLOBAL, Memory.SHARED) and move.bytes == 16


def move_text(move: Move, registers: RegisterLayouts, gpu: Gpu) -> str:
    op = None if move.scatter == "set" else move.scatter
    to = f"&{move.destination}[{index(move.to)}]"
    start = f"&{move.source}[{index(move.start)}]"
    if move.destination.memory is Memory.REGISTERS:
        return _into_registers(move, registers, start)
    if is_asynchronous(move):
        return _masked(move, f"copy_async_16({to}, {start});", to, start)
    wide = _WIDE[move.bytes]
    vector = _vector(move, registers, start)
    if op is not None:
        whole = combine_vector(op, move.destination, to, "lanes", move.count, gpu)
    elif move.source.memory is Memory.REGISTERS and move.lane is not None:
        whole = f"*({wide}*){to} = v;"
    else:
        return _masked(move, f"*({wide}*){to} = {vector};", to, start)
    return f"{{ {_union(move)} v = {vector}; {_masked(move, whole, to, 'lanes', op)} }}"


def _vector(move: Move, registers: RegisterLayouts, start: str) -> str:
    wide = _WIDE[move.bytes]
    if move.source.memory is not Memory.REGISTERS:
        return f"*(const {wide}*){start}"
    words = registers.words(move.source, move.start, move.count)
    return words[0] if move.bytes <= 4 else f"make_{wide}({', '.join(words)})"


def _into_registers(move: Move, registers: RegisterLayouts, start: str) -> str:
    wide = _WIDE[move.bytes]
    fetch = f"v = {_vector(move, registers, start)};"
    if move.bytes == 2:
        unpack = f"put_half({move.destination}, {index(move.to // 2)}, v);"
    else:
        fields = ["v"] if move.bytes == 4 else [f"v.{field}" for field in "xyzw"[: move.bytes // 4]]
        words = registers.words(move.destination, move.to, move.count)
        unpack = " ".join(f"{word} = {field};" for word, field in zip(words, fields, strict=True))
    if move.mask is ALWAYS:
        return f"{{ {wide} {fetch} {unpack} }}"
    declared = wide if move.lane is None else _union(move)
    return f"{{ {declared} v = {{}}; {_masked(move, fetch, 'lanes', start)} {unpack} }}"


def _union(move: Move) -> str:
    """Declares the vector `v`, and its elements as `lanes`."""
    return f"union {{ {_WIDE[move.bytes]} v; {memory_type(move.source.dtype)} lanes[{move.count}]; }};"


def _masked(move: Move, whole: str, to: str, start: str, op: str | None = None) -> str:
    """Runs `whole` if the mask holds for every element. If it holds for some, those go from `start` to `to`."""
    lane = move.lane
    if lane is None:
        return guarded(move.mask, whole)
    element = f"({start})[{lane}]"
    if op is None:
        part = f"({to})[{lane}] = {element};"
    else:
        part = combine_element(op, move.destination, f"{to} + {lane}", element)
    loop = f'_Pragma("unroll") for (int {lane} = 0; {lane} < {move.count}; {lane}++) {guarded(move.mask, part)}'
    return f"if ({condition(move.whole_mask)}) {whole} else if ({condition(_reaches(move))}) {{ {loop} }}"


def _reaches(move: Move) -> Predicate:
    """Holds wherever the mask does for some element."""
    best = [extreme(margin, lambda leaf: leaf is move.lane, upper=True) for margin in move.mask.margins]
    return nonnegative(margin for margin in best if margin is not None)
