"""What can share a GEMM's kernel: sibling products over one tile of results, their epilogue, and a small prelude."""

from collections.abc import Iterator, Sequence
from itertools import permutations

from ingot.index import ONE, Loaded, Var, stride_of
from ingot.ir.contractions import AxisRoles, Contraction
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func
from ingot.ir.rewrite import walk
from ingot.machines import Gpu
from ingot.strategies.gemm.groups import group_objections
from ingot.strategies.gemm.problem import HALF_BYTES, has_moments, prelude_of
from ingot.strategies.gpu import can_revisit
from ingot.strategies.problem import count
from ingot.strategies.proposal import Objection, Placed, TensorAccess

Products = list[tuple[Placed, Contraction]]


def objections(members: Sequence[Placed], gpu: Gpu) -> Iterator[Objection]:
    products = [(member, member.contraction) for member in members if member.contraction]
    lead, contraction = products[0]
    results = lead.kept
    before = prelude_of(
        sources={member.func: [access.func for access in member.reads] for member in members},
        domains={member.func: member.axes for member in members},
        sums={member.func for member, _ in products},
        results=results,
    )
    prelude = [member for member in members if member.func in before]
    epilogue = [member for member in members if member.func not in before and not member.contraction]
    tiled = {member.func for member in members if member.func not in before}  # the kernel has one tile of each

    if prelude and not (_is_small_norm(prelude, products, epilogue, gpu) and _streams_weights(products)):
        reason = "{} is better off in a kernel of its own than repeated for each tile of the product"
        yield Objection(reason, prelude[0].func)
    yield from group_objections(members)
    yield from _sibling_objections(products, tiled, gpu)
    if len(products) > 1 and _operands_nest(products, prelude):
        yield Objection("an operand of one is computed from an operand of another, which only tensor cores could read")
    yield from _epilogue_objections(epilogue, results, contraction.roles, tiled, gpu)
    if _full_tensors(members, results, tiled) + _gathered_rows(epilogue, results) > gpu.gemm.fusion.most_full_tensors:
        yield Objection("the epilogue would move more than the tensor cores can hide")


def doubt(members: Sequence[Placed], gpu: Gpu) -> str | None:
    """Why products that could share a kernel might be faster apart."""
    depths = [member.contraction.roles.k for member in members if member.contraction]
    is_mixed = len(set(depths)) > 1 and max(map(count, depths)) > gpu.gemm.fusion.most_depth_ratio * min(
        map(count, depths)
    )
    return "each accumulator of a short product makes the long one's tiles smaller" if is_mixed else None


def _sibling_objections(products: Products, tiled: set[Func], gpu: Gpu) -> Iterator[Objection]:
    lead, first = products[0]
    costs = gpu.gemm.fusion
    can_be_narrow = all(_lies_along(access, each.roles.k) for member, each in products for access in member.reads)
    if len(products) > (costs.most_narrow_siblings if can_be_narrow else costs.most_siblings):
        yield Objection("their accumulators would not fit in registers")
    for member, each in products:
        if member.kept != lead.kept or {each.roles.m, each.roles.n} != {first.roles.m, first.roles.n}:
            yield Objection("{} and {} give their axes conflicting roles", member.func, lead.func)
        if any(access.func in tiled for access in member.reads):
            yield Objection("{} needs whole rows of an operand, and the kernel would have one tile of it", member.func)
    if any(_types(each) != _types(first) or each.func.combiner is not first.func.combiner for _, each in products):
        yield Objection("their operands differ in type, or in how they are summed")
    summed = {frozenset(each.roles.k) for member, each in products if member.reads}
    if any(a & b for a, b in permutations(summed, 2)):
        yield Objection("they share only some of their summed axes")


def _epilogue_objections(
    epilogue: list[Placed], results: frozenset[Var], roles: AxisRoles, tiled: set[Func], gpu: Gpu
) -> Iterator[Objection]:
    shapes = {member.kept for member in epilogue if member.kept != results}  # of its reductions' results
    late: set[Func] = set()  # its reductions, and what waits for them
    for member in epilogue:
        sources = {access.func for access in member.reads}
        waits = not sources.isdisjoint(late)
        # What follows a reduction runs in a second launch, which has only that reduction's results.
        fits = member.axes < results and not member.reduces if waits else member.axes == results
        if not fits:
            yield Objection("{} ranges over other axes than a tile of the product", member.func)
        if waits and not sources.isdisjoint(tiled - late):
            yield Objection("{} needs all of a result, which is complete only when the kernel ends", member.func)
        is_better_apart = member.wants_rows if member.kept else count(results) < gpu.gemm.fusion.least_totalled_results
        is_better_apart &= not _are_long_statistics(member, epilogue, gpu)
        if member.reduces and (is_better_apart or len(shapes) > 1):
            yield Objection("{} is better off in a kernel that has whole rows", member.func)
        if member.reduces and any(0 < len(member.kept.intersection(side)) < len(side) for side in (roles.m, roles.n)):
            yield Objection("{} reduces over only part of M or N", member.func)
        if member.reduces or waits:
            late.add(member.func)


def _are_long_statistics(member: Placed, epilogue: list[Placed], gpu: Gpu) -> bool:
    """Whether it is a variance down the columns of a 16-bit result, which no kernel could hold whole and revisit."""
    sources = {access.func for access in member.reads}
    results = [each.write for each in epilogue if each.func in sources]
    if not (has_moments(member.func) and results and gpu.has_wgmma):
        return False
    are_staged = all(write.size == HALF_BYTES and _lies_along(write, tuple(member.kept)) for write in results)
    return are_staged and not can_revisit(gpu, count(member.kept), count(member.axes - member.kept), along_rows=False)


def _full_tensors(members: Sequence[Placed], results: frozenset[Var], tiled: set[Func]) -> int:
    """How many tensors from outside have an element for each result."""
    first: dict[Func, TensorAccess] = {member.func: member.write for member in members}
    for access in (access for member in members for access in member.reads):
        first.setdefault(access.func, access)
    return sum(access.address.leaves >= results for func, access in first.items() if func not in tiled)


def _gathered_rows(epilogue: list[Placed], results: frozenset[Var]) -> int:
    """How many rows that data picks go into each row of results. Each costs as much as a whole tensor."""
    addresses = {access.address for member in epilogue for access in member.reads}
    picked = (each for each in addresses if any(isinstance(leaf, Loaded) for leaf in each.leaves))
    return sum(0 < len(results & each.leaves) < len(results) for each in picked)


def _is_small_norm(prelude: list[Placed], products: Products, epilogue: list[Placed], gpu: Gpu) -> bool:
    """Whether it normalises an operand of so few rows that each block can repeat that in less time than a launch."""
    lead, first = products[0]
    rows = lead.kept.difference(_wide_side(first.roles))
    elements = rows.union(first.roles.k)
    if any(axis.extent.constant is None for axis in elements) or not all(each.func.takes_norm for _, each in products):
        return False
    if count(rows) > gpu.gemm.skinny.most_norm_rows or count(elements) > gpu.gemm.skinny.most_norm_elements:
        return False
    funcs = {member.func for member in prelude}

    def reads_prelude(member: Placed) -> bool:
        return any(access.func in funcs for access in member.reads)

    def works_on_rows(member: Placed) -> bool:
        # An axis that a member only broadcasts along would vanish from the operand once that member is inlined.
        varies = all(any(axis in access.address.leaves for access in member.reads) for axis in member.axes)
        fits = member.axes in (rows, elements) and (member.kept == rows or not member.reduces)
        return varies and fits and member.destination is None

    is_norm = any(member.reduces for member in prelude) and all(map(works_on_rows, prelude))
    feeds_operand = any(reads_prelude(member) for member, _ in products)
    return is_norm and feeds_operand and not any(member.reduces or reads_prelude(member) for member in epilogue)


def _streams_weights(products: Products) -> bool:
    """Only the skinny kernel has a prelude. It needs one K, along which every wide operand is contiguous."""
    _, first = products[0]
    spanned = {*first.roles.k, *_wide_side(first.roles)}
    return all(
        each.roles.k == first.roles.k and _lies_along(access, first.roles.k)
        for member, each in products
        for access in member.reads
        if spanned <= access.address.leaves
    )


def _operands_nest(products: Products, prelude: list[Placed]) -> bool:
    """Whether one operand is part of another, as `x` is of `2 * x`. The prelude's Maps are inlined into operands."""
    operands = {(side, each.roles.k) for _, each in products for side in (each.lhs, each.rhs)}
    inlined = set(walk(body for member in prelude if not member.reduces for body in member.bodies))
    if any(operand in inlined for operand, _ in operands):
        return True
    return any(inner in walk([outer]) for (inner, _), (outer, _) in permutations(operands, 2))


def _types(product: Contraction) -> dict[tuple[Var, ...], DType]:
    return {product.roles.m: product.lhs.dtype, product.roles.n: product.rhs.dtype}


def _wide_side(roles: AxisRoles) -> tuple[Var, ...]:
    return max(roles.n, roles.m, key=count)


def _lies_along(access: TensorAccess, axes: tuple[Var, ...]) -> bool:
    return any(stride_of(access.address, axis) is ONE for axis in axes)
