"""Values and kernels as text, for people and for cache keys."""

from collections.abc import Callable, Iterator, Sequence

from ingot.index import ALWAYS, Predicate, Symbol
from ingot.ir.groups import RowGroup
from ingot.ir.loops import Barrier, Block, Declare, For, If, Kernel, Let, LoopKind, Move, Specialise, Store
from ingot.ir.memory import Buffer
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Bitcast, Cast, Checked, Const, Holds, IndexValue, Load, Read, Shuffle, Temp, Value


def _when(mask: Predicate) -> str:
    return "" if mask is ALWAYS else f" if {mask}"


def _node_text(value: Value, name: Callable[[Value], str] = repr) -> str:
    """One node, given the names of its children."""
    named = {leaf: Symbol(name(leaf.source), leaf.lo, leaf.hi) for leaf in value.loaded}  # type: ignore[arg-type]
    match value:
        case Const():
            return f"{value.dtype}({value})"
        case IndexValue():
            return f"{value.dtype}({value.expr.substitute(named)})"
        case Holds():
            return f"({value.predicate.substitute(named)})"
        case Apply():
            return f"{value.op}({', '.join(map(name, value.operands))})"
        case Cast():
            return f"{value.dtype}({name(value.source)})"
        case Bitcast():
            return f"bits_as_{value.dtype}({name(value.source)})"
        case Read():
            part = f".{value.part}" if len(value.func.dtypes) > 1 else ""
            indices = ", ".join(str(index.substitute(named)) for index in value.indices)
            return f"{value.func}{part}[{indices}]{_when(value.mask.substitute(named))}"
        case Load():
            return f"{value.buffer}[{value.index.substitute(named)}]{_when(value.mask.substitute(named))}"
        case Checked():
            fault = f"{value.fault.error.__name__}({value.fault.message!r})"
            return f"check({name(value.value)}, {name(value.ok)}, {fault}){_when(value.mask.substitute(named))}"
        case RowGroup():
            return f"group({value.row.substitute(named)}, of {value.groups}, tiles from {name(value.table)})"
        case Shuffle():
            return f"shuffle({name(value.source)}, {value.distance})"
    return repr(value)


def values_text(roots: Sequence[Value]) -> tuple[list[str], dict[Value, str]]:
    """A line for each node under `roots`, and the name that each goes by."""
    names: dict[Value, str] = {}
    lines: list[str] = []
    for value in walk(roots):
        if isinstance(value, Const | Temp):
            names[value] = _node_text(value)
        else:
            names[value] = f"v{len(lines)}"
            lines.append(f"{names[value]} = {_node_text(value, names.__getitem__)}")
    return lines, names


def buffer_text(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{buffer.size}] in {buffer.memory.value}"


def kernel_text(kernel: Kernel) -> str:
    head = f"kernel {kernel.name}: {kernel.block.extent} blocks of {kernel.thread.extent} threads"
    buffers = [f"  {buffer_text(buffer)}" for buffer in kernel.parameters + kernel.shared]
    return "\n".join([head, *buffers, *block_lines(kernel.body, "  ")])


def block_lines(block: Block, indent: str = "") -> Iterator[str]:
    for statement in block:
        match statement:
            case For(var, kind, body, bounds):
                span = ", ".join(map(str, bounds or (var.extent,)))
                yield f"{indent}for {var} in {'range' if kind is LoopKind.SERIAL else kind.value}({span}):"
                yield from block_lines(body, indent + "  ")
            case If(condition, then, otherwise):
                yield f"{indent}if {condition}:"
                yield from block_lines(then, indent + "  ")
                if otherwise:
                    yield f"{indent}else:"
                    yield from block_lines(otherwise, indent + "  ")
            case Declare(buffer):
                yield indent + buffer_text(buffer)
            case Let(temp, value):
                yield f"{indent}{temp} = {_node_text(value)}"
            case Store(buffer, index, value, mask, scatter):
                yield f"{indent}{buffer}[{index}] {scatter or ''}= {value}{_when(mask)}"
            case Move(destination, to, source, start, count, mask, scatter=scatter):
                moved = f"{source}[{start} :+ {count}]{_when(mask)}"
                yield f"{indent}{destination}[{to} :+ {count}] {scatter or ''}= {moved}"
            case Barrier(cluster=True):
                yield f"{indent}barrier of the cluster"
            case Barrier(threads):
                yield f"{indent}barrier of {threads} threads" if threads else f"{indent}barrier"
            case Specialise(roles):
                for role in roles:
                    yield f"{indent}as {role.thread} < {role.thread.extent}:"
                    yield from block_lines(role.body, indent + "  ")
            case _:
                yield f"{indent}{statement}"
