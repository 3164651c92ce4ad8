"""What may share a kernel with matrix products: siblings over the same tile of results, and their epilogue."""

from collections.abc import Iterator
from itertools import permutations

from ingot.index import ONE, Var, dot, span, stride_of
from ingot.ir.contractions import factors, sides
from ingot.ir.funcs import Func, Reduce
from ingot.ir.fusion import domain
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Read, Value, load
from ingot.machines import Cpu, Machine
from ingot.plan.fusion.group import Group, Member
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.matmul.sibling_slices import MOST_PIECES, in_pieces
from ingot.plan.sizes import Sizes
from ingot.strategies.problem import count

Roles = frozenset[frozenset[Var]]  # a product's M axes and its N axes, either way round

MOST_PRODUCTS = 4
MOST_WHOLE_TENSORS = 6  # that an epilogue reads or writes at every point
MOST_NORMED_ROWS, MOST_NORMED = 8, 1 << 15  # of a norm that shares a product's kernel: its rows, and its elements


def product_roles(group: Group, machine: Machine) -> dict[Func, Roles]:
    """Those of each product in a group. The CPU has no tiles, so its products are ordinary reductions."""
    roles: dict[Func, Roles] = {}
    for member in () if isinstance(machine, Cpu) else group.members:
        if (pair := _operands(member)) and all(own := sides(pair[0].leaves, pair[1].leaves, member.kept)):
            roles[member.func] = frozenset(own)
    return roles


def _operands(member: Member) -> tuple[Value, ...]:
    """The two factors of a sum as its kernel will see them: over the frame's axes, and with reads as addresses.

    An axis can vanish on the way, under a stride of zero or in a piece that is all padding.
    """
    func, bodies = member.func, member.definition.bodies
    if not (isinstance(func, Reduce) and member.definition.reduces and factors(func.combiner, bodies)):
        return ()
    return factors(func.combiner, _bodies_by_address(member)) or ()


def _bodies_by_address(member: Member) -> tuple[Value, ...]:
    def by_address(_: Value, value: Value) -> Value:
        if not isinstance(value, Read):
            return value
        source = value.func
        size = span(source.shape, source.layout)
        buffer = Buffer(f"{id(source)}.{value.part}", value.dtype, size, Memory.GLOBAL, ALIGNED)
        return load(buffer, dot(value.indices, source.layout), value.mask)

    return rewrite(member.definition.bodies, by_address, member.placement)


def with_equal_products(group: Group, machine: Machine) -> Group:
    roles = product_roles(group, machine)
    return in_pieces(group, [member for member in group.members if member.func in roles]) if roles else group


def product_objections(group: Group, machine: Machine) -> Iterator[str]:
    found = len(product_roles(group, machine))
    group = with_equal_products(group, machine)
    roles = product_roles(group, machine)
    products = [member for member in group.members if member.func in roles]
    others = [member for member in group.members if member.func not in roles]
    if len(products) < found:
        yield "their widths have no common part"
        return
    results, m_and_n = products[0].kept, roles[products[0].func]
    prelude = _prelude(others, products)
    epilogue = [member for member in others if member not in prelude]
    own = {member.func for member in (*products, *epilogue)}
    if prelude and not _is_thin_norm(prelude, products, epilogue, m_and_n):
        yield f"`{prelude[0].func}` is better off in a kernel of its own than repeated for each tile of the product"
    yield from _sibling_objections(products, roles, own)
    if len(products) > 1 and _operands_nest(products, prelude):
        yield "an operand of one is computed from an operand of another, which only the tensor cores could read"
    yield from _epilogue_objections(epilogue, results, m_and_n, own)
    outside = (access for func, (access, *_) in group.accesses.items() if func not in own)
    if sum(access.address.leaves >= results for access in outside) > MOST_WHOLE_TENSORS:
        yield "the epilogue would move more than the tensor cores can hide"


def _sibling_objections(products: list[Member], roles: dict[Func, Roles], own: set[Func]) -> Iterator[str]:
    """`own` are the Funcs of which the kernel has one tile at a time."""
    results = products[0].kept
    # Narrow tiles need operands that are contiguous along K.
    narrow = all(any(stride_of(a.address, k) is ONE for k in m.axes - m.kept) for m in products for a in m.reads)
    if len(products) > (MOST_PIECES if narrow else MOST_PRODUCTS):
        yield "their accumulators would not fit in registers"
    for member in products:
        if member.kept != results or roles[member.func] != roles[products[0].func]:
            yield f"`{member.func}` and `{products[0].func}` give their axes conflicting roles"
        if any(access.func in own for access in member.reads):
            yield f"`{member.func}` needs whole rows of an operand, and the kernel would have one tile of it"
    summed = {member.axes - results for member in products if member.reads}
    if len({_operands(member)[0].dtype for member in products}) > 1:
        yield "their operands differ in type"
    if any(a != b and a & b for a in summed for b in summed):
        yield "they share only some of their summed axes"


def _epilogue_objections(
    epilogue: list[Member], results: frozenset[Var], m_and_n: Roles, own: set[Func]
) -> Iterator[str]:
    kept = {member.kept for member in epilogue if member.kept != results}
    late: set[Func] = set()  # its reductions, and what waits for them
    for member in epilogue:
        reduces, waits = member.definition.reduces, any(access.func in late for access in member.reads)
        if (member.axes == results) == waits or (reduces and waits) or not member.axes <= results:
            yield f"`{member.func}` ranges over other axes than a tile of the product"
        if waits and any(access.func in own - late for access in member.reads):
            yield f"`{member.func}` needs all of a result, which is complete only when the kernel ends"
        if reduces and (member.definition.wants_rows or not member.kept or len(kept) > 1):
            yield f"`{member.func}` is better off in a kernel that has whole rows"
        if reduces and any(side & member.kept and side - member.kept for side in m_and_n):
            yield f"`{member.func}` reduces over only part of M or N"
        if reduces or waits:
            late.add(member.func)


def _prelude(others: list[Member], products: list[Member]) -> list[Member]:
    """The members that need no product, and range over other axes than a tile of results."""
    later = {member.func for member in products}
    while grown := {m.func for m in others if m.func not in later and any(a.func in later for a in m.reads)}:
        later |= grown
    return [member for member in others if member.func not in later and member.axes != products[0].kept]


def _is_thin_norm(prelude: list[Member], products: list[Member], epilogue: list[Member], m_and_n: Roles) -> bool:
    """Whether it normalises an operand of so few rows that each block can repeat that in less time than a launch."""
    funcs, results, summed = {member.func for member in prelude}, products[0].kept, products[0].axes - products[0].kept
    wide = max(m_and_n, key=count)
    rows = results - wide
    streams = all(
        member.axes - results == summed and any(stride_of(access.address, k) is ONE for k in summed)
        for member in products
        for access in member.reads
        if summed | wide <= access.address.leaves
    )
    return (
        streams
        and all(isinstance(member.func, Reduce) and member.func.takes_norm for member in products)
        and all(axis.extent.constant is not None for axis in rows | summed)
        and count(rows) <= MOST_NORMED_ROWS
        and count(rows | summed) <= MOST_NORMED
        and any(member.definition.reduces for member in prelude)
        and any(access.func in funcs for member in products for access in member.reads)
        and all(member.axes in (rows, rows | summed) and member.destination is None for member in prelude)
        # An axis that a member only broadcasts along would vanish from the operand once that member is inlined.
        and all(any(axis in a.address.leaves for a in member.reads) for member in prelude for axis in member.axes)
        and all(member.kept == rows for member in prelude if member.definition.reduces)
        and not any(m.definition.reduces or any(access.func in funcs for access in m.reads) for m in epilogue)
    )


def _operands_nest(products: list[Member], prelude: list[Member]) -> bool:
    """Whether one operand is part of another, as `x` is of `2 * x`. The prelude's Maps are inlined into operands."""
    operands = {(side, member.axes - member.kept) for member in products for side in _operands(member)}
    maps = [member for member in prelude if not member.definition.reduces]
    inlined = set(walk(body for member in maps for body in _bodies_by_address(member)))
    if any(operand in inlined for operand, _ in operands):
        return True
    return any(inner in walk([outer]) for (inner, _), (outer, _) in permutations(operands, 2))


def mark_row_work(roots: dict[Func, Definition], sizes: Sizes) -> None:
    """Notes the roots whose results are broadcast again, as a norm's statistics are.

    A reduction of the same tensor goes with them, since it rides along in their kernel at no cost.
    """
    reads = {func: {access.func for access in reads_in(definition.bodies)} for func, definition in roots.items()}
    points = {func: sizes.count(domain(func) if each.reduces else func.axes) for func, each in roots.items()}
    for func, definition in reversed(roots.items()):
        for source in reads[func] & roots.keys():
            size = sizes.count(source.axes)
            roots[source].wants_rows |= points[func] > size or (definition.wants_rows and not definition.reduces)
    reductions = [func for func, definition in roots.items() if definition.reduces]
    held = {
        s for func in reductions if roots[func].wants_rows for s in reads[func] if sizes.count(s.axes) == points[func]
    }
    for func in reductions:
        roots[func].wants_rows |= not held.isdisjoint(reads[func])
