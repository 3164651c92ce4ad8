"""Cuts a group loose from its graph, as a Fusion in canonical form.

Maps are inlined, tensors become flat buffers, and the frame's axes give way to canonical ones.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ingot import strategies
from ingot.index import Expr, Predicate, Var, dot, span
from ingot.ir.funcs import Bundle, Func, Map, Origin, Reduce, Scan
from ingot.ir.fusion import Fusion, Output
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Read, Temp, Value, cast, load, read
from ingot.plan.context import Context
from ingot.plan.fusion.canonical_axes import canonical_axes
from ingot.plan.fusion.group import Group, Member, Part
from ingot.plan.fusion.slices import in_equal_slices

MOST_NAMED_OPS = 4  # in a kernel's name
_COPIES = {"to_copy", "convert_element_type", "clone", "copy", "copy_"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "where", "full", "scalar_tensor", "arange"}


@dataclass(frozen=True)
class Extracted:
    fusion: Fusion
    tensors: tuple[Part, ...]  # what each parameter stands for


def extract(group: Group, stored: set[Part], context: Context) -> Extracted:
    machine = context.machine(group.device)
    sliced = in_equal_slices(group, machine)
    writes = sliced.writes(stored)
    builder = _FusionBuilder(sliced.device)
    for member in sliced.members:
        builder.inline(member)
    writers = [member for member, _ in writes]
    builder.renaming, builder.axes, columns = canonical_axes(sliced, builder.indexing(writes), writers, context)
    for member in sliced.members:
        if member.func in builder.folds:
            builder.add_fold(member)
    whole = sliced.products[0].kept if strategies.is_gemm(sliced.members, machine) else frozenset(sliced.axes)
    for bundle in _bundles(writes, whole):
        builder.add_outputs(bundle)
    parameters = tuple(builder.buffers.values())
    fusion = Fusion(kernel_name(group.origins), parameters, tuple(builder.funcs), tuple(builder.outputs), columns)
    return Extracted(fusion, tuple(builder.buffers))


class Parameters(dict[Part, Buffer]):
    """The buffer that stands for each tensor of a kernel, numbered by first use."""

    def __init__(self, device: str) -> None:
        self.device = device

    def of(self, func: Func, part: int, prefix: str) -> Buffer:
        if (func, part) not in self:
            memory = Memory.GLOBAL if func.device == self.device else Memory.ARGUMENT
            size = span(func.shape, func.layout)
            self[func, part] = Buffer(f"{prefix}{len(self)}", func.dtypes[part], size, memory, ALIGNED)
        return self[func, part]

    def loaded(self, value: Value) -> Value:
        if not isinstance(value, Read):
            return value
        return load(self.of(value.func, value.part, "in"), dot(value.indices, value.func.layout), value.mask)


@dataclass(frozen=True)
class _Fold:
    """A reduction or a scan. Placeholders stand for its results until the axes are final and it can be a Func."""

    elements: tuple[Value, ...]
    placeholders: tuple[Value, ...]


class _FusionBuilder:
    def __init__(self, device: str) -> None:
        self.buffers = Parameters(device)
        # Over the frame's axes:
        self.results: dict[Func, tuple[Value, ...]] = {}
        self.folds: dict[Func, _Fold] = {}  # of those that fold the same elements alike, only the first
        self._distinct: dict[Hashable, _Fold] = {}
        # Over the final axes:
        self.axes: list[Var] = []
        self.renaming: dict[Var, Expr] = {}
        self.funcs: list[Func] = []
        self.outputs: list[Output] = []
        self._reads: dict[Value, Value] = {}  # what each placeholder has become

    def inline(self, member: Member) -> None:
        func = member.func
        bodies = rewrite(member.definition.bodies, self._resolve, member.placement)
        if isinstance(func, Scan) or (isinstance(func, Reduce) and member.reduces):
            key = func.combiner, bodies, member.kept
            if key not in self._distinct:
                placeholders = tuple(Temp(f"{len(self.folds)}.{at}", body.dtype) for at, body in enumerate(bodies))
                self._distinct[key] = self.folds[func] = _Fold(bodies, placeholders)
            bodies = tuple(map(cast, self._distinct[key].placeholders, func.dtypes))
        self.results[func] = bodies

    def indexing(self, writes: list[tuple[Member, int]]) -> list[Expr | Predicate]:
        """Every index and mask that the kernel will compute."""
        values = [element for fold in self.folds.values() for element in fold.elements]
        values += [self.results[member.func][part] for member, part in writes]
        addresses = [member.write.address for member, _ in writes]
        return [*(part for value in walk(values) for part in value.indexing), *addresses]

    def add_fold(self, member: Member) -> None:
        assert isinstance(member.func, Reduce | Scan)
        fold = self.folds[member.func]
        combiner = member.func.combiner
        kept = self._final_axes(member.kept)
        name = f"{'sum' if combiner.name == 'add' else combiner.name}{len(self.funcs)}"
        elements = self._final_values(fold.elements)
        func: Func
        if member.scanned is not None:
            func = Scan(name=f"running_{name}", axes=kept, along=kept[-1:], combiner=combiner, elements=elements)
        else:
            reduced = self._final_axes(member.axes - member.kept)
            func = Reduce(name=name, axes=kept, reduced=reduced, combiner=combiner, elements=elements)
        self.funcs.append(func)
        self._reads |= {placeholder: read(func, kept, at) for at, placeholder in enumerate(fold.placeholders)}

    def add_outputs(self, bundle: list[tuple[Member, int]]) -> None:
        name = f"result{len(self.funcs)}"
        axes = self._final_axes(bundle[0][0].kept)
        bodies = self._final_values([self.results[member.func][part] for member, part in bundle])
        func = Bundle(name=name, axes=axes, parts=bodies) if bundle[1:] else Map(name=name, axes=axes, body=bodies[0])
        self.funcs.append(func)
        for at, (member, part) in enumerate(bundle):
            buffer = self.buffers.of(member.destination or member.root, part, "out")
            self.outputs.append(Output(func, at, buffer, member.write.address.substitute(self.renaming)))

    def _resolve(self, _: Value, value: Value) -> Value:
        if not isinstance(value, Read):
            return value
        if value.func in self.results:
            return self.results[value.func][value.part]
        return self.buffers.loaded(value)

    def _final_axes(self, old: frozenset[Var]) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if any(self.renaming[before] is axis for before in old))

    def _final_values(self, old: Sequence[Value]) -> tuple[Value, ...]:
        return rewrite(old, indices=self.renaming, replace=self._reads)


def _bundles(writes: list[tuple[Member, int]], whole: frozenset[Var]) -> list[list[tuple[Member, int]]]:
    """Each new tensor of full size alone, and then the rest together, by their axes.

    An update in place may need what another overwrites, and a value for each row belongs to the launch that ends its
    row.
    """
    alone: list[list[tuple[Member, int]]] = []
    together: dict[frozenset[Var], list[tuple[Member, int]]] = {}
    for member, part in writes:
        if member.destination is None and member.kept == whole:
            alone.append([(member, part)])
        else:
            together.setdefault(member.kept, []).append((member, part))
    return alone + list(together.values())


def kernel_name(origins: tuple[Origin, ...]) -> str:
    """Its most telling ops, in their order. Arithmetic says less than other ops, and casts and copies say least."""
    counts = Counter(origin.word for origin in origins)
    # The partitioner moves a few ops between a forward and its backward. They should not name both.
    rivals = {word: word.removesuffix("_backward") if "_backward" in word else f"{word}_backward" for word in counts}
    words = [word for word in counts if (counts[word], word) >= (counts[rivals[word]], rivals[word])]
    words = [word for word in words if word not in _COPIES] or words
    telling = sorted(words, key=lambda word: word not in _ARITHMETIC)[-MOST_NAMED_OPS:]
    return "_".join(["ingot", *(word for word in words if word in telling)])
