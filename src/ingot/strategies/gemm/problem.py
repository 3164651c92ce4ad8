"""What the GEMM strategies need to know about a fusion with matmuls."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ingot.index import ALWAYS, ONE, Expr, Predicate, Var, product, stride_of
from ingot.ir.contractions import Contraction, Role, before_tf32, contractions, promotion_period, split_scale
from ingot.ir.funcs import Func, Reduce
from ingot.ir.fusion import Fusion, Output, domain
from ingot.ir.groups import as_load, leaves_within_group, row_groups
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Apply, Cast, Load, Read, Value, branches_on_gpu, const
from ingot.schedule.im2col import Im2col, as_im2col
from ingot.schedule.strided import coordinates_of, is_mappable, tensor_view
from ingot.schedule.transforms import Merge
from ingot.strategies.gemm.groups import axes_of_rows, group_mask
from ingot.strategies.problem import GlobalAccess, Problem, cost_of, count, most

LINE_VECTORS = SWIZZLE_BYTES // ALIGNED  # what a swizzle permutes
HALF_BYTES = 2  # of a 16-bit float, as which results pass through shared memory
HALF_LINE = SWIZZLE_BYTES // HALF_BYTES  # of those, in one swizzled line
MOST_LANES = ALIGNED // HALF_BYTES  # and in one vector


@dataclass(frozen=True)
class GemmOperand:
    value: Value
    role: Role  # M or N
    k: tuple[Var, ...]
    along_k: bool  # whether its tile lies along K: as memory does, or always for a type that is not 16 bits wide
    suits_tma: bool
    windows: Im2col | None = None  # if TMA copies it in im2col mode

    @cached_property
    def loads(self) -> list[Load]:
        return [part for part in walk([self.value]) if isinstance(part, Load)]

    @property
    def bytes(self) -> int:
        """Of what it is computed from."""
        if self.windows:  # they overlap
            return min(count(self.value.leaves), most(self.windows.buffer.size)) * self.value.dtype.size
        return sum(load.dtype.size * count(load.leaves) for load in self.loads)

    @property
    def is_computed(self) -> bool:
        return not (self.suits_tma or isinstance(before_tf32(self.value) or self.value, Load))


def has_moments(func: Func) -> bool:
    """Whether it is a variance, whose states take too long to merge among a warp's lanes in every tile."""
    return isinstance(func, Reduce) and func.combiner.name == "moments"


def prelude_of(
    sources: Mapping[Func, Iterable[Func]],
    domains: Mapping[Func, Collection[Var]],
    sums: Collection[Func],
    results: Collection[Var],
) -> list[Func]:
    """The Funcs that need no product and do not span its results, as those of a norm before a skinny product.

    `sources` has what each of a kernel's Funcs reads, producers first.
    """
    later = set(sums)
    for func, read in sources.items():
        if not later.isdisjoint(read):
            later.add(func)
    return [func for func in sources if func not in later and not all(axis in domains[func] for axis in results)]


class GemmProblem:
    """N is the side along which the output of the widest type is contiguous. With `swap_ab`, M is.

    `results`, `batch`, `m`, `n` and `k` are tuples of axes, since one role may have several.
    """

    def __init__(self, fusion: Fusion, swap_ab: bool = False) -> None:
        self.fusion = fusion
        self.swap_ab = swap_ab
        self.products = contractions(fusion.funcs)
        self.results = self.products[0].func.axes
        self.outputs = [out for out in fusion.outputs if out.func.axes == self.results]
        self.row_group = next(iter(row_groups(fusion.values)), None)  # if it is grouped along M
        if self._is_backwards():
            self.products = [each.swapped() for each in self.products]
        roles = self.products[0].roles
        self.batch = roles.batch
        self.m = axes_of_rows(self.row_group) if self.row_group else roles.m
        self.n = roles.n
        self.k = roles.k  # of the first product
        self.dtype = self.products[0].lhs.dtype  # other operands may have another of the same size
        self.is_promoted = promotion_period(self.products[0].func.combiner) is not None
        self.tile_k = SWIZZLE_BYTES // self.dtype.size  # a pipeline stage holds one swizzled line of each row
        self._sums = {each.func for each in self.products}
        others = [func for func in fusion.funcs if func not in self._sums]
        self.epilogue = [func for func in others if set(domain(func)) == set(self.results)]
        self.reductions = [func for func in self.epilogue if isinstance(func, Reduce)]
        self._operands: dict[tuple[Value, Role, tuple[Var, ...]], GemmOperand] = {}
        self._lanes: dict[tuple[Buffer, Expr], int] = {}
        if not self.row_group:
            self._put_channels_last()

    def _put_channels_last(self) -> None:
        """Another tensor may have a window's taps inside its channels, but TMA copies lines of channels."""

        def ordered(operand: Value, axes: tuple[Var, ...], pixels: tuple[Var, ...]) -> tuple[Var, ...]:
            for axis in axes[:-1] if (load := as_load(before_tf32(operand) or operand)) else ():
                if load and axis.extent.divisor % self.tile_k == 0 and as_im2col(load, pixels, axis, self.batch):
                    return (*(other for other in axes if other is not axis), axis)
            return axes

        self.m = ordered(self.products[0].lhs, self.m, self.k)
        self.n = ordered(self.products[0].rhs, self.n, self.k)
        orders = {each.roles.k: each.roles.k for each in self.products}
        for each in self.products:
            k = orders[each.roles.k]
            loads = (value for value in walk([each.lhs, each.rhs]) if isinstance(value, Load))
            if len(k) > 1 and not any(stride_of(load.index, k[-1]) is ONE for load in loads):
                orders[each.roles.k] = ordered(each.rhs, ordered(each.lhs, k, self.m), self.n)
        self.products = [replace(each, roles=replace(each.roles, k=orders[each.roles.k])) for each in self.products]
        self.k = orders[self.k]

    def _is_backwards(self) -> bool:
        """Rows that come in groups are always M."""
        return bool(row_groups([self.products[0].lhs])) if self.row_group else self._lies_along_m() != self.swap_ab

    def _lies_along_m(self) -> bool:
        largest = max(self.outputs, key=lambda out: out.buffer.dtype.size, default=None)
        return largest is not None and any(stride_of(largest.address, axis) is ONE for axis in self.products[0].roles.m)

    @cached_property
    def prelude(self) -> list[Func]:
        """The Funcs of a norm before the products. There are none unless one ranges over K, in loops of its own."""
        funcs = self.fusion.funcs
        sources = {func: [value.func for value in walk(func.bodies) if isinstance(value, Read)] for func in funcs}
        found = prelude_of(sources, {func: domain(func) for func in funcs}, self._sums, self.results)
        return found if any(not set(domain(func)) <= set(self.results) for func in found) else []

    def axes_of(self, role: Role) -> tuple[Var, ...]:
        """M's or N's."""
        return self.m if role is Role.M else self.n

    def extent(self, axes: tuple[Var, ...]) -> Expr:
        return product(axis.extent for axis in axes)

    def operands_of(self, products: Iterable[Contraction]) -> list[GemmOperand]:
        """One that several of them share is listed once."""
        keys = dict.fromkeys(
            (value, role, each.roles.k) for each in products for value, role in ((each.lhs, Role.M), (each.rhs, Role.N))
        )
        for key in keys:
            if key not in self._operands:
                self._operands[key] = self._operand(*key)
        return [self._operands[key] for key in keys]

    @cached_property
    def operands(self) -> list[GemmOperand]:
        return self.operands_of(self.products)

    def scales_of(self, products: Iterable[Contraction]) -> list[Value]:
        """Their block scales. Other scales are part of the epilogue."""
        scales = (split_scale(each.func.combiner, each.func.elements[0])[1] for each in products)
        return [scale for scale in scales if scale is not None]

    @cached_property
    def column_scales(self) -> int:
        """How many block scales differ from each column to the next."""
        loads = (value for value in walk(self.scales_of(self.products)) if isinstance(value, Load))
        return sum(self.lies_along_n(load.index) for load in loads)

    @property
    def shares_operands(self) -> bool:
        return len(self.operands) < 2 * len(self.products)

    def _operand(self, value: Value, role: Role, k: tuple[Var, ...]) -> GemmOperand:
        own = self.axes_of(role)
        loads = [part for part in walk([value]) if isinstance(part, Load)]
        main = max(loads, key=lambda load: count(load.leaves), default=None)
        along_k = main is None or stride_of(main.index, own[-1]) is not ONE or not self.dtype.is_half
        if main is None or main is not as_load(before_tf32(value) or value):
            return GemmOperand(value, role, k, along_k, suits_tma=False)
        if self.row_group and role is Role.M and not along_k:  # a tile starts at any row, and a box only at a vector
            return GemmOperand(value, role, k, along_k, suits_tma=False)
        line, rows = (k, own) if along_k else (own, k)
        if self._has_one_corner(main) and self.is_mappable(main.buffer, main.index, line, rows, main.mask):
            return GemmOperand(value, role, k, along_k, suits_tma=True)
        if self.row_group or not self._has_whole_lines(line):
            return GemmOperand(value, role, k, along_k, suits_tma=False)
        # Axes that do not merge are dims of their own, if no box spans two of their runs.
        if main.mask is ALWAYS and not main.loaded and main.leaves >= {*line, *rows}:
            boxed = rows[-1:] if not along_k and self._has_whole_lines(rows) else rows
            rest = tuple(axis for axis in (*line[:-1], *rows) if axis not in boxed)
            if self.is_mappable(main.buffer, main.index, line[-1:], boxed, rest=rest):
                return GemmOperand(value, role, k, along_k, suits_tma=True)
        windows = as_im2col(main, rows, line[-1], self.batch)
        return GemmOperand(value, role, k, along_k, windows is not None, windows)

    def _has_whole_lines(self, axes: tuple[Var, ...]) -> bool:
        return len(axes) == 1 or axes[-1].extent.divisor % self.tile_k == 0

    @property
    def has_windows(self) -> bool:
        return any(operand.windows for operand in self.operands)

    @property
    def sums_windows(self) -> bool:
        """Whether they lie along K, as in a filter's gradient."""
        return any(operand.windows and not operand.along_k for operand in self.operands)

    @property
    def has_inner_batch(self) -> bool:
        """Whether the batch is of groups of channels, which share sectors and so should run side by side."""
        return any(operand.windows and operand.windows.group is not None for operand in self.operands)

    def _has_one_corner(self, load: Load) -> bool:
        """Whether its indices from data are the same for a whole tile, and a mask is one that groups K."""
        varying = {leaf for index in load.loaded for leaf in leaves_within_group(index.source)}  # type: ignore[arg-type]
        is_fixed = all(leaf in self.batch for leaf in varying if isinstance(leaf, Var))
        return is_fixed and load.mask in (ALWAYS, self.k_mask)

    @cached_property
    def k_mask(self) -> Predicate | None:
        """If it is grouped along K, where K is in the group."""
        masks = set(map(group_mask, self.products))
        return masks.pop() if len(masks) == 1 else None

    def is_mappable(
        self,
        buffer: Buffer,
        address: Expr,
        contiguous: tuple[Var, ...],
        other: tuple[Var, ...],
        mask: Predicate = ALWAYS,
        rest: tuple[Var, ...] = (),
    ) -> bool:
        """Whether TMA can copy tiles of a tensor, once the axes of each role are merged. The `rest` stay apart."""
        if (found := coordinates_of(address, mask)) is None:
            return False
        merges = [Merge(axes) for axes in dict.fromkeys((self.batch, contiguous, other)) if len(axes) > 1]
        view = tensor_view(merges, found.axes((*self.batch, *contiguous, *other, *rest)), found.address)
        inner, outer = (Merge(axes).results[0] if len(axes) > 1 else axes[0] for axes in (contiguous, other))
        if view is None or view[1].get(inner) is not ONE or outer not in view[1] or buffer.memory is not Memory.GLOBAL:
            return False
        return is_mappable(buffer, *view)

    def lanes(self, buffer: Buffer, address: Expr) -> int:
        """In elements, the longest vector along N that is aligned in every row."""
        if (buffer, address) not in self._lanes:
            self._lanes[buffer, address] = GlobalAccess(buffer, address, 0, None, None).longest_vector(self.n)
        return self._lanes[buffer, address]

    @cached_property
    def epilogue_lanes(self) -> int:
        """The longest vector along N that is aligned in all the outputs."""
        return min([MOST_LANES, *(self.lanes(output.buffer, output.address) for output in self.outputs)])

    def lies_along_n(self, address: Expr) -> bool:
        return stride_of(address, self.n[-1]) is ONE

    def is_staged(self, output: Output) -> bool:
        """Whether an output leaves through shared memory. Aligned pairs of 4-byte results fill sectors as they are."""
        is_alone = len(output.func.bodies) == 1 and self.lies_along_n(output.address)
        size = output.buffer.dtype.size
        return is_alone and (size == HALF_BYTES or (size == 2 * HALF_BYTES and self._is_ragged(output)))

    def _is_ragged(self, output: Output) -> bool:
        """Whether its rows are long and start anywhere, as those of logits may."""
        return self.lanes(output.buffer, output.address) == 1 and self.extent(self.n).lo >= HALF_LINE

    @cached_property
    def traffic(self) -> int:
        images: dict[Value | None, int] = {each.loads[0]: each.bytes for each in self.operands if each.windows}
        return sum(images.get(access.value, access.bytes) for access in Problem(self.fusion).accesses)

    @cached_property
    def epilogue_values(self) -> list[Value]:
        return walk(body for func in self.epilogue for body in func.bodies)

    @cached_property
    def full_inputs(self) -> list[Load]:
        """What the epilogue loads afresh at every point."""
        loads = [value for value in self.epilogue_values if isinstance(value, Load)]
        return [load for load in loads if not load.leaves.isdisjoint(self.m) and not load.leaves.isdisjoint(self.n)]

    @cached_property
    def gathers(self) -> list[Load]:
        """Those of them that have an index of its own for each result."""
        sides = set(self.m), set(self.n)
        sources = ((load, index.source.leaves) for load in self.full_inputs for index in load.loaded)  # type: ignore[attr-defined]
        return [load for load, leaves in sources if all(side & leaves for side in sides)]

    @cached_property
    def prefetchable(self) -> list[Load]:
        """Those of them that can be fetched into shared memory while the tensor cores work."""
        return [
            load
            for load in self.full_inputs
            if load.dtype.size == HALF_BYTES and load.mask is ALWAYS and not load.loaded
            if self.lies_along_n(load.index) and load.buffer not in self.fusion.updated
        ]

    @cached_property
    def roundings(self) -> list[Value]:
        """The 16-bit values through which alone the epilogue sees the sums, one for each. Or else there are none."""
        sums = self._sums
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
        is_early = needed.isdisjoint([*found, *self.full_inputs, *late])
        return found if is_early and not escapes and len(found) <= len(sums) else []

    @cached_property
    def can_defer(self) -> bool:
        """Whether the epilogue can work from the rounded sums, along the rows of its outputs."""
        if self.fusion.updated or (self.reductions and self.epilogue_lanes < MOST_LANES):
            return False
        return bool(self.roundings) and all(self.lies_along_n(output.address) for output in self.outputs)

    @cached_property
    def can_carry(self) -> bool:
        """Whether its reductions are statistics of the columns of outputs that pass through shared memory."""
        if not self.reductions or any(set(func.reduced) != set(self.m) for func in self.reductions):
            return False
        staged = {out.func.bodies[0]: const(0, out.func.bodies[0].dtype) for out in self.outputs if self.is_staged(out)}
        rest = walk(rewrite([body for func in self.reductions for body in func.bodies], replace=dict(staged)))
        return not any(isinstance(value, Read) for value in rest) and all(has_moments(f) for f in self.reductions)

    @property
    def only_rounds(self) -> bool:
        """Whether each sum is stored as it is, in its operands' type and in any layout."""
        are_sums = all(isinstance(value, Read | Cast) for value in self.epilogue_values) and not self.reductions
        return are_sums and [out.buffer.dtype for out in self.outputs] == [self.dtype] * len(self.products)

    @property
    def is_plain(self) -> bool:
        """Whether each product is only rounded and stored, perhaps with a bias, as the library can do too."""
        ops = [value.op for value in self.epilogue_values if isinstance(value, Apply)]
        apart = len(self.outputs) == len(self.epilogue) == len(self.products)
        if self.dtype.size == 1:
            is_dense = all(self.lies_along_n(out.address) for out in self.outputs)
            return apart and is_dense and not self.full_inputs and all(map(self._is_only_scaled, self.outputs))
        rounded = all(out.buffer.dtype is self.dtype and self.lies_along_n(out.address) for out in self.outputs)
        only_biases = not self.full_inputs and set(ops) <= {"add"} and len(ops) <= len(self.products)
        return apart and rounded and only_biases

    def _is_only_scaled(self, output: Output) -> bool:
        """Whether it is a sum of integers as it is, or one of 8-bit floats with its two scales, a bias and a cast."""
        value = output.func.bodies[0]
        if self.dtype.is_float:
            value = value.source if isinstance(value, Cast) and value.dtype.is_half else value
            for op in ("add", "mul", "mul"):
                if isinstance(value, Apply) and value.op == op:
                    value = max(value.operands, key=lambda operand: operand.leaves >= set(self.results))
        return isinstance(value, Read) and value.func in self._sums

    @cached_property
    def epilogue_cost(self) -> int:
        return cost_of(self.epilogue_values)

    @cached_property
    def epilogue_branches(self) -> int:
        """For each result. Where only a dividend varies, the work on the divisor is shared."""
        branching = filter(branches_on_gpu, self.epilogue_values)
        return sum(value.children[-1].leaves >= {*self.m, *self.n} for value in branching)
