"""What the scheduler needs to know about a fusion with matmuls."""

from dataclasses import dataclass
from functools import cached_property

from ingot.index import ALWAYS, ONE, Expr, Var, product, stride_of
from ingot.ir.contractions import Product, Role, before_tf32, products
from ingot.ir.funcs import Func, Reduce
from ingot.ir.fusion import Fusion, Output, domain
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Cast, Load, Read, Value
from ingot.schedule.strided import is_mappable, tensor_view
from ingot.schedule.transforms import Merge
from ingot.strategies.problem import GlobalAccess, Problem, cost_of, count

MOST_LANES = ALIGNED // 2  # of rounded sums


@dataclass(frozen=True)
class Operand:
    value: Value
    role: Role  # M or N
    summed: tuple[Var, ...]
    along_k: bool  # whether memory is contiguous along K
    in_bulk: bool  # whether bulk copies can fetch it

    @cached_property
    def loads(self) -> list[Load]:
        return [part for part in walk([self.value]) if isinstance(part, Load)]

    @property
    def bytes(self) -> int:
        """Of what it is computed from."""
        return sum(load.dtype.size * count(load.leaves) for load in self.loads)

    @property
    def is_computed(self) -> bool:
        return not isinstance(before_tf32(self.value) or self.value, Load)


def prelude_of(fusion: Fusion) -> list[Func]:
    """The Funcs of one operand's own rows, as those of a norm before a thin product are."""
    sums = [each.func for each in products(fusion.funcs)]
    later: set[Func] = set(sums)
    for func in fusion.funcs:
        if any(isinstance(value, Read) and value.func in later for value in walk(func.bodies)):
            later.add(func)
    earlier = [func for func in fusion.funcs if func not in later and not set(sums[0].axes) <= set(domain(func))]
    return earlier if any(not set(domain(func)) <= set(sums[0].axes) for func in earlier) else []


class Matmuls:
    """The sides are turned so that N is the way the largest output lies in memory, unless `turned`."""

    def __init__(self, fusion: Fusion, turned: bool = False) -> None:
        self.fusion, self.products, self.turned = fusion, products(fusion.funcs), turned
        self.results = self.products[0].func.axes
        self.outputs = [out for out in fusion.outputs if out.func.axes == self.results]
        largest = max(self.outputs, key=lambda out: out.buffer.dtype.size, default=None)
        is_along_m = largest is not None and any(stride_of(largest.address, axis) is ONE for axis in self._axes(Role.M))
        if is_along_m != turned:
            self.products = [each.swapped() for each in self.products]
        self.batch, self.m, self.n = (self._axes(role) for role in (Role.BATCH, Role.M, Role.N))
        self.dtype = self.products[0].left.dtype
        self.line = SWIZZLE_BYTES // self.dtype.size  # also the length of K in one slot of the ring
        self._operands: dict[Product, tuple[Operand, Operand]] = {}
        self._lanes: dict[tuple[Buffer, Expr], int] = {}
        own = {each.func for each in self.products}
        self.epilogue = [func for func in fusion.funcs if func not in own and set(domain(func)) == set(self.results)]
        self.prelude = prelude_of(fusion)
        self.reductions = [func for func in self.epilogue if isinstance(func, Reduce)]

    def _axes(self, role: Role) -> tuple[Var, ...]:
        return tuple(axis for axis in self.results if self.products[0].roles[axis] is role)

    def extent(self, axes: tuple[Var, ...]) -> Expr:
        return product(axis.extent for axis in axes)

    def operands_of(self, each: Product) -> tuple[Operand, Operand]:
        if each not in self._operands:
            summed = each.func.reduced
            self._operands[each] = self._operand(each.left, Role.M, summed), self._operand(each.right, Role.N, summed)
        return self._operands[each]

    @cached_property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(operand for each in self.products for operand in self.operands_of(each)))

    def _operand(self, value: Value, role: Role, summed: tuple[Var, ...]) -> Operand:
        own = self.m if role is Role.M else self.n
        loads = [part for part in walk([value]) if isinstance(part, Load)]
        main = max(loads, key=lambda load: count(load.leaves), default=None)
        along_k = main is None or stride_of(main.index, own[-1]) is not ONE or not self.dtype.is_half
        if main is None or main is not (before_tf32(value) or value) or main.mask is not ALWAYS:
            return Operand(value, role, summed, along_k, in_bulk=False)
        sides = (summed, own) if along_k else (own, summed)
        return Operand(value, role, summed, along_k, in_bulk=self.is_mappable(main.buffer, main.index, *sides))

    def is_mappable(self, buffer: Buffer, address: Expr, contiguous: tuple[Var, ...], other: tuple[Var, ...]) -> bool:
        """Whether boxes of a tensor can be copied in bulk, once the axes of each role are merged."""
        merges = [Merge(axes) for axes in dict.fromkeys((self.batch, contiguous, other)) if len(axes) > 1]
        view = tensor_view(merges, (*self.batch, *contiguous, *other), address)
        inner, outer = (Merge(axes).results[0] if len(axes) > 1 else axes[0] for axes in (contiguous, other))
        if view is None or view[1].get(inner) is not ONE or outer not in view[1] or buffer.memory is not Memory.GLOBAL:
            return False
        return is_mappable(buffer, *view)

    def lanes(self, buffer: Buffer, address: Expr) -> int:
        """The longest vector along N that is aligned in every row."""
        if (buffer, address) not in self._lanes:
            width = GlobalAccess(buffer, address, 0, None, None).width(self.n, ALIGNED // buffer.dtype.size)
            self._lanes[buffer, address] = width // buffer.dtype.size
        return self._lanes[buffer, address]

    @cached_property
    def epilogue_lanes(self) -> int:
        """The longest vector along N that is aligned in all the outputs."""
        return min([MOST_LANES, *(self.lanes(output.buffer, output.address) for output in self.outputs)])

    def lies_along_n(self, address: Expr) -> bool:
        return stride_of(address, self.n[-1]) is ONE

    def is_staged(self, output: Output) -> bool:
        """Whether an output leaves through shared memory. Pairs of 4-byte results fill sectors as they are."""
        is_alone = len(output.func.bodies) == 1 and self.lies_along_n(output.address)
        return is_alone and output.buffer.dtype.size == 2

    @cached_property
    def traffic(self) -> int:
        return sum(access.bytes for access in Problem(self.fusion).accesses)

    @cached_property
    def epilogue_values(self) -> list[Value]:
        return walk(body for func in self.epilogue for body in func.bodies)

    @cached_property
    def whole_inputs(self) -> list[Load]:
        """What the epilogue loads afresh at every point."""
        loads = [value for value in self.epilogue_values if isinstance(value, Load)]
        return [load for load in loads if not load.leaves.isdisjoint(self.m) and not load.leaves.isdisjoint(self.n)]

    @cached_property
    def prefetchable(self) -> list[Load]:
        """Those of them that can be fetched into shared memory while the tensor cores work."""
        return [
            load
            for load in self.whole_inputs
            if load.dtype.size == 2 and load.mask is ALWAYS and not load.loaded and self.lies_along_n(load.index)
            if load.buffer not in self.fusion.updated
        ]

    @cached_property
    def roundings(self) -> list[Value]:
        """The 16-bit values through which alone the epilogue sees the sums, one for each. Or else there are none."""
        sums = {each.func for each in self.products}
        exact: set[Value] = set()  # what holds a sum that is not rounded yet
        found: list[Value] = []
        for value in self.epilogue_values:
            if (isinstance(value, Read) and value.func in sums) or not exact.isdisjoint(value.children):
                if isinstance(value, Cast) and value.dtype.is_half:
                    found.append(value)
                else:
                    exact.add(value)
        bodies = [body for func in self.epilogue for body in func.bodies]
        escapes = not exact.isdisjoint(bodies) or any(output.func in sums for output in self.outputs)
        # All are computed before any of the epilogue's own work, so none may wait for that or for another.
        needed = set(walk(child for value in found for child in value.children))
        late = [value for value in needed if isinstance(value, Read) and value.func not in sums]
        is_early = needed.isdisjoint([*found, *self.whole_inputs, *late])
        return found if is_early and not escapes and len(found) <= len(sums) else []

    @cached_property
    def can_defer(self) -> bool:
        """Whether the epilogue can work from the rounded sums, along the rows of its outputs."""
        if self.fusion.updated or (self.reductions and self.epilogue_lanes < MOST_LANES):
            return False
        return bool(self.roundings) and all(self.lies_along_n(output.address) for output in self.outputs)

    @property
    def is_plain(self) -> bool:
        """Whether each product is only rounded and stored, perhaps with a bias, as the library can do too."""
        ops = [value.op for value in self.epilogue_values if isinstance(value, Apply)]
        apart = len(self.outputs) == len(self.epilogue) == len(self.products)
        rounded = all(out.buffer.dtype is self.dtype and self.lies_along_n(out.address) for out in self.outputs)
        only_biases = not self.whole_inputs and set(ops) <= {"add"} and len(ops) <= len(self.products)
        return apart and rounded and only_biases

    @cached_property
    def epilogue_cost(self) -> int:
        return cost_of(self.epilogue_values)
