"""What the chain strategy needs to know about a fusion.

A block keeps a tile of *rows*, and goes through the *streamed* axes a tile of *columns* at a time:

    forward      scores[q, k] = Q @ K.T          result[q, :] += weights(scores) @ V          rows q, columns k
    backward     scores[k, q] = K @ Q.T          dV[k, :]     += weights(scores) @ dO         rows k, columns q

The *first* products make that tile. Their left operands stay in shared memory, and their right ones stream through it.
The *second* products take their left operands from the tile's registers.
"""

from dataclasses import dataclass
from functools import cached_property

from ingot.index import ALWAYS, ONE, Var, stride_of
from ingot.ir.contractions import factors
from ingot.ir.funcs import Func, Map, Reduce
from ingot.ir.fusion import Fusion, Output
from ingot.ir.values import Apply, Holds, Load, Value
from ingot.schedule.strided import is_mappable, tensor_view

GROUP_ROWS = 64  # of one warp group, as wgmma has them


@dataclass(frozen=True)
class Product:
    func: Reduce
    lhs: Value
    rhs: Load
    width: Var  # the axis that is neither rows nor columns: a first product sums over it, and a second keeps it


@dataclass(frozen=True)
class Addend:
    user: Func
    sides: tuple[Var, ...]  # the rows, the columns or both, with the contiguous one last


class ChainProblem:
    def __init__(self, fusion: Fusion) -> None:
        assert fusion.tile is not None
        self.fusion = fusion
        self.rows = fusion.tile.rows
        self.columns = fusion.tile.columns
        self.mask = fusion.tile.mask
        self.is_sorted = fusion.tile.order is not None
        self.first: list[Product] = []
        self.second: list[Product] = []
        sums = [func for func in fusion.funcs if isinstance(func, Reduce)]
        for func in sums:
            if pair := factors(func.combiner, func.elements):
                lhs, rhs = pair if self.rows in pair[0].leaves else pair[::-1]
                assert isinstance(rhs, Load)
                if self.columns in func.axes:
                    self.first.append(Product(func, lhs, rhs, func.reduced[0]))
                else:
                    self.second.append(Product(func, lhs, rhs, func.axes[-1]))
        spanned = self.first[0].func.axes
        self.streamed = tuple(axis for axis in spanned if any(axis in func.reduced for func in sums))
        self.batch = tuple(axis for axis in spanned if axis not in (*self.streamed, self.rows, self.columns))
        self.maximum = next((func for func in sums if func.combiner.name == "max"), None)

    @cached_property
    def operands(self) -> dict[Load, Product]:
        """What goes through shared memory, each with a product that takes it."""
        taken = [(side, product) for product in self.first + self.second for side in (product.lhs, product.rhs)]
        return {side: product for side, product in reversed(taken) if isinstance(side, Load)}

    @cached_property
    def addends(self) -> dict[Load, Addend]:
        """What the elementwise work loads anew in each step, as a bias is, where TMA could fetch it.

        That leaves out a whole tile of a mask, which only some steps need. So it does a matrix that is one tile: all
        SMs would ask the L2 cache for the same few lines, where a plain load finds them in L1.
        """
        found: dict[Load, Addend] = {}
        is_small = max(self.rows.extent.hi, self.columns.extent.hi) <= GROUP_ROWS
        for func in self.fusion.funcs:
            if not isinstance(func, Map) or self.columns not in func.axes:
                continue
            always = _loads(func.body, in_masks=False)
            for load in _loads(func.body, in_masks=True):
                view = tensor_view([], func.axes, load.index)
                if view is None or not self.is_streamed(load) or not is_mappable(load.buffer, *view):
                    continue
                sides = sorted(view[1].keys() & {self.rows, self.columns}, key=lambda axis: view[1][axis] is ONE)
                if sides and view[1][sides[-1]] is ONE and (len(sides) == 1 or (load in always and not is_small)):
                    found.setdefault(load, Addend(func, tuple(sides)))
        return found

    def is_streamed(self, operand: Load) -> bool:
        return not operand.leaves.isdisjoint(self.streamed)

    @property
    def lead(self) -> Func:
        """A Func that has all the streamed axes, and in whose loops the others can be nested."""
        return (self.second or self.first)[0].func

    @cached_property
    def tile_sums(self) -> list[Func]:
        """Sums of whole tiles over the batch, as the gradient of a bias is."""
        products = [product.func for product in self.first]
        sums = (func for func in self.fusion.funcs if isinstance(func, Reduce) and func not in products)
        return [func for func in sums if self.columns in func.axes]

    @cached_property
    def tiled_outputs(self) -> list[Output]:
        """Those that are a whole tile of results, and lie so that TMA could store it."""
        found = []
        for output in self.fusion.outputs:
            *_, across = axes = output.func.axes
            view = tensor_view([], axes, output.address)
            is_tile = across is not self.rows and view is not None and self.rows in view[1]
            if view and is_tile and view[1].get(across) is ONE and is_mappable(output.buffer, *view):
                found.append(output)
        return found

    @property
    def grows_with_rows(self) -> bool:
        """Whether a mask leaves later rows more columns, as a causal one does the queries."""
        margins = self.mask.margins
        slopes = [(stride_of(margin, self.rows), stride_of(margin, self.columns)) for margin in margins]
        return any(down is not None and across is not None and down.lo > 0 > across.hi for down, across in slopes)


def _loads(value: Value, in_masks: bool) -> list[Load]:
    """Its plain loads, with or without those that count only where a predicate fails."""
    found: dict[Value, None] = {}
    stack = [value]
    while stack:
        if (each := stack.pop()) not in found and not isinstance(each, Holds):
            found[each] = None
            is_masking = isinstance(each, Apply) and each.op == "select" and isinstance(each.operands[0], Holds)
            stack += (
                [] if isinstance(each, Load) else each.operands[1:2] if is_masking and not in_masks else each.operands
            )
    return [each for each in found if isinstance(each, Load) and each.mask is ALWAYS and not each.loaded]
