"""Recognises products that are grouped along M or K (`ir/groups.py`), and limits what shares their kernels."""

from collections.abc import Iterator, Sequence

from ingot.index import Loaded, Predicate, Var, flatten, stride_of
from ingot.ir.contractions import Contraction
from ingot.ir.groups import RowGroup, row_groups, zeroed_outside
from ingot.strategies.proposal import Objection, Placed


def axes_of_rows(group: RowGroup) -> tuple[Var, ...]:
    """The axes that run through the rows, outermost first. There are none if the rows are taken any other way."""
    strides = {leaf: stride_of(group.row, leaf) for leaf in group.row.leaves if isinstance(leaf, Var)}
    axes = sorted(strides, key=lambda axis: (-(stride.lo if (stride := strides[axis]) is not None else 0), str(axis)))
    return tuple(axes) if flatten([axis * 1 for axis in axes], [axis.extent for axis in axes]) is group.row else ()


def group_mask(product: Contraction) -> Predicate | None:
    """The mask that zeroes both operands along K, if data decides it for each batch."""
    left, right = map(zeroed_outside, (product.lhs, product.rhs))
    if left is None or right is None or left[0] is not right[0] or len(left[0].margins) != 1:
        return None
    mask = left[0]
    bounds = [leaf.source.leaves for leaf in mask.leaves if isinstance(leaf, Loaded)]  # type: ignore[attr-defined]
    axes = {leaf for leaves in bounds for leaf in leaves if isinstance(leaf, Var)}
    is_along_k = tuple(leaf for leaf in mask.leaves if isinstance(leaf, Var)) == product.roles.k
    return mask if bounds and is_along_k and axes <= set(product.roles.batch) else None


def group_objections(members: Sequence[Placed]) -> Iterator[Objection]:
    products = [each for member in members if (each := member.contraction)]
    groups = [tuple(row_groups([each.lhs, each.rhs])) for each in products]
    masks = [group_mask(each) for each in products]
    if len(set(groups)) > 1 or len(set(masks)) > 1:
        yield Objection("their products are not grouped alike")
    if any(not axes_of_rows(group) for group in groups[0]):
        yield Objection("they take the grouped rows in another order")
    for member in (member for member in members if groups[0] and member.reduces and not member.contraction):
        yield Objection("{} would reduce over tiles that only the device can count", member.func)
