"""Which of the CPU's matmuls become kernels of our own: those that are bound by reading one operand."""

from collections.abc import Sequence

from ingot.index import ONE
from ingot.ir.funcs import Map, View
from ingot.ir.graph import Call
from ingot.plan.layout.strides import contiguous_side, strides_for
from ingot.plan.matmul.backend import MatmulBackend
from ingot.plan.matmul.operands import aligned_copy, name_of, opposite, rows_met
from ingot.plan.sizes import Sizes
from ingot.strategies.cpu.products import THIN

LEAST_DEPTH = 128  # of K: a shorter sum is mostly its ends, which only the saving of a computed operand makes up for
LEAST_ELEMENTS = 1 << 16  # of the wide operand: the library is as quick with fewer, and takes no compiling


def is_ours_on_cpu(call: Call, way: MatmulBackend, sizes: Sizes) -> bool:
    assert call.define is not None
    wanted = way in (MatmulBackend.INGOT, MatmulBackend.STORED) or (
        way is MatmulBackend.AUTO and any(_is_wide(call, at, sizes) for at in (-2, -1))
    )
    return wanted and bool(call.define(*call.args, on_cpu=True, **call.kwargs))


def is_read_once(call: Call, position: int, sizes: Sizes) -> bool:
    """Whether an operand meets so few rows of the other that it may as well be computed on the way in.

    Those rows may be symbolic only if it is computed. With many rows, the library would win for a stored one.
    """
    rows = rows_met(call, position)
    return rows.hi <= THIN or (sizes.of(rows) <= THIN and isinstance(call.args[position].func, Map) and position == -1)


def _is_wide(call: Call, position: int, sizes: Sizes) -> bool:
    operand: View = call.args[position]
    is_deep = sizes.of(call.args[-2].shape[-1]) >= LEAST_DEPTH // (4 if isinstance(operand.func, Map) else 1)
    return is_deep and sizes.count(operand.axes) >= LEAST_ELEMENTS and is_read_once(call, position, sizes)


def turned_operand(call: Call, operands: Sequence[View], position: int, sizes: Sizes) -> Map | None:
    """A copy of a small operand that lies along K, if the other does and this one does not."""
    own, other = operands[position], operands[opposite(position)]
    along, other_along = opposite(position), position  # K is a left operand's dimension -1, and a right one's -2
    is_small = THIN * sizes.count(own.axes) <= sizes.count(other.axes) and ONE not in own.shape[-2:]
    if not is_small or contiguous_side(own, None) in (along, None) or contiguous_side(other, None) != other_along:
        return None
    order = list(reversed(range(len(own.shape))))
    strides = strides_for(own.shape, order if along == -1 else [order[1], order[0], *order[2:]], own.dtype)
    return aligned_copy(own, call, f"{name_of(call)}_turned", strides)
