"""A whole program, as the front end hands it to the planner: Funcs, and the host's work between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, Literal, Self

from ingot.index import ALWAYS, ZERO, Expr, Shape, Symbol, dot
from ingot.ir.contractions import Role
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Input, Map, Origin, View
from ingot.ir.fusion import Fusion
from ingot.ir.regions import Region
from ingot.ir.values import Read, Value


class Handle:
    """A Python object that exists while the program runs: a tensor, a number, a tuple, anything."""


@dataclass(eq=False)
class Argument(Handle):
    position: int


@dataclass(eq=False)
class Constant(Handle):
    value: Any


@dataclass(eq=False)
class Call(Handle):
    """`target(*args, **kwargs)` on the host. Calls keep their order, and none is dropped.

    Inside lists, tuples, dicts and slices, a `Handle` stands for its object, an `Expr` for its int, and a `View` for
    a tensor that holds those elements.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    is_library: bool = False  # it computes on tensors, so the report lists it; `getitem` and `sym_size` do not
    may_alias: bool = False  # its result may share memory with an operand
    overwrites: bool = False  # it writes to an operand, so no later read may get ahead of it
    takes_mask: bool = False  # some operand holds bools or bytes, which as an index make the host wait for the device

    def mapped(self, change: Callable[[Any], Any], kinds: Any) -> Self:
        """A copy with `change` applied to each of its operands that is one of `kinds`."""
        args, kwargs = map_operands((self.args, self.kwargs), change, kinds)
        return replace(self, args=args, kwargs=kwargs)


class MatmulArg(Enum):
    """Names an operand of a matmul. The value holds the roles of its last two dimensions."""

    ADDEND = Role.M, Role.N
    LHS = Role.M, Role.K
    RHS = Role.K, Role.N

    @property
    def other(self) -> MatmulArg:
        """Of the two factors."""
        return MatmulArg.RHS if self is MatmulArg.LHS else MatmulArg.LHS

    @property
    def free_role(self) -> Role:
        """That of a factor's dimension which is not summed."""
        return Role.M if self is MatmulArg.LHS else Role.N


FACTORS = MatmulArg.LHS, MatmulArg.RHS


@dataclass(eq=False, kw_only=True)
class Matmul(Call):
    """`alpha * lhs @ rhs + beta * addend`, of matrices or of batches of them. Its operands may have any strides.

    The planner may expand it into Funcs. Otherwise the library runs it, as the Call that follows from these fields.
    """

    takes_any_strides: ClassVar[bool] = True  # in the library. If not, that needs eager's, as any other call does

    lhs: View
    rhs: View
    addend: View | None = None  # broadcast to the result's shape
    alpha: Any = 1  # a number, or what stands for one
    beta: Any = 1
    allows_tf32: bool = False
    is_rounded: bool = True  # to its operands' type. Otherwise the result of 16-bit operands is float32
    in_runs: bool = False  # it stands for a float32 product, and must be summed as exactly
    is_library: bool = True
    args: tuple[Any, ...] = field(init=False)
    kwargs: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.args = tuple(self.operands.values())
        self.kwargs = {name: scale for name, scale in (("beta", self.beta), ("alpha", self.alpha)) if scale != 1}

    @property
    def operands(self) -> dict[MatmulArg, View]:
        """In the library's order."""
        factors = {MatmulArg.LHS: self.lhs, MatmulArg.RHS: self.rhs}
        return factors if self.addend is None else {MatmulArg.ADDEND: self.addend} | factors

    def with_operands(self, changes: dict[MatmulArg, View]) -> Matmul:
        views = self.operands | changes
        return replace(self, lhs=views[MatmulArg.LHS], rhs=views[MatmulArg.RHS], addend=views.get(MatmulArg.ADDEND))

    def mapped(self, change: Callable[[Any], Any], kinds: Any) -> Self:
        operands = {name: getattr(self, name) for name in ("addend", "lhs", "rhs", "beta", "alpha")}
        return replace(self, **map_operands(operands, change, kinds))

    @property
    def extents(self) -> dict[Role, Expr]:
        *_, m, k = self.lhs.shape
        return {Role.M: m, Role.K: k, Role.N: self.rhs.shape[-1]}

    @property
    def result_shape(self) -> Shape:
        return (*self.lhs.shape[:-1], self.extents[Role.N])

    @property
    def dtype(self) -> DType:
        return self.lhs.dtype

    @property
    def device(self) -> str:
        return self.lhs.func.device

    @property
    def name(self) -> str:
        """That of the traced node, which stays the same in every edit of the graph."""
        return self.origin.node if self.origin else "matmul"


class GroupedMatmul(Call):
    """A matmul for each group of rows. Its arguments are the two factors, and the row at which each group ends.

    A stack of right factors has one for each group of the left one's rows. Two plain matrices are grouped along K.
    """

    @property
    def name(self) -> str:
        return self.origin.node if self.origin else "grouped_matmul"


@dataclass(eq=False, kw_only=True)
class Update(Call):
    """Writes into a `region` of its first argument. That is a whole Func, which nothing reads afterwards.

    The result is the same memory: a new *version* of the tensor. Unless it is one of the two kernels below, `target` is
    an op of ATen, and gets the region as its first argument.
    """

    region: Region
    may_alias: bool = field(default=True, kw_only=True)

    @property
    def destination(self) -> Func:
        return self.args[0].func  # type: ignore[no-any-return]


@dataclass(eq=False, kw_only=True)
class Write(Update):
    """Fills the region with its second argument."""

    target: Any = None


@dataclass(eq=False, kw_only=True)
class Scatter(Update):
    """Three Views of one shape follow: the updates, their addresses in the region, and whether each counts."""

    target: Any = None
    op: str  # "set", or the scalar op that combines an update with what is there


@dataclass(eq=False, kw_only=True)
class Chain(Call):
    """A kernel of our own that the planner has settled early, as attention's are. Its arguments are its inputs."""

    target: Any = None
    is_library: bool = True
    fusion: Fusion
    results: tuple[Input, ...] = ()  # what its outputs hold


@dataclass(eq=False, kw_only=True)
class RowScatter(Call):
    """A scatter that makes its whole result, row by row, in one kernel of our own. No argument need be stored.

    The first is what the result starts as, shaped as that lies in memory, with a row `along` one dim. Three Views of
    one shape follow, with the other dims first: the updates, their places in the row, and whether each counts.
    """

    target: Any = None
    is_library: bool = True
    op: str
    along: int
    cleared: Value | None = None  # what each element that an update reaches is set to first


@dataclass(eq=False, kw_only=True)
class ChainResult(Call):
    """One output of the `Chain` that is its argument."""

    target: Any = None
    position: int


@dataclass(eq=False)
class Bind:
    """Gives a symbol the value of an int on the host."""

    symbol: Symbol
    source: Handle


@dataclass(eq=False)
class Mutation:
    """Overwrites an argument with `value` once everything has read its old contents."""

    destination: Input
    value: View
    origin: Origin | None = None


Node = Func | Call | Bind
# PyTorch guards the arguments of all but a backward, whose saved tensors a hook may have changed.
Phase = Literal["inference", "forward", "backward", "subgraph"]  # the last is a branch, or the body of a loop


@dataclass(eq=False)
class BackwardInfo:
    """What a forward graph knows of its backward."""

    positions: dict[int, int]  # for each output that is only saved, which of the backward's arguments it becomes
    backward: Callable[[], Graph]  # translated on demand, to see how it uses them
    text: Callable[[], str]  # tells one backward from another
    padded: frozenset[int] = frozenset()  # the arguments that the forward's plan pads, once there is one


@dataclass
class Graph:
    """`nodes` lists each Func, Call and Bind after all that it uses. `outputs` are spelt like a Call's arguments.

    An output that views a mutated argument shows its new contents. Views of one Func share memory.
    """

    argument_count: int
    nodes: list[Node]
    mutations: list[Mutation]
    outputs: list[Any]
    hints: dict[Symbol, int] = field(default_factory=dict)  # each symbol's value when the program was traced
    overwritten: list[int] = field(default_factory=list)  # the positions of the arguments that Calls write to
    phase: Phase = "inference"
    backward_info: BackwardInfo | None = None
    padded_arguments: frozenset[int] = frozenset()  # of a backward graph
    donated: frozenset[int] = frozenset()  # those of its arguments that the forward made only for it
    pinned: frozenset[Func] = frozenset()  # what the planner has decided not to inline

    def on_host(self) -> set[Func]:
        """The Funcs that a Call takes, that are returned, or that overwrite an argument."""
        calls = [(node.args, node.kwargs) for node in self.nodes if isinstance(node, Call)]
        written = [mutation.value for mutation in self.mutations]
        return {view.func for view in operands_in((calls, self.outputs, written), View)}

    def funcs(self) -> list[Func]:
        return [node for node in self.nodes if isinstance(node, Func)]

    def has_foreign_writes(self) -> bool:
        """Whether some call changes a Func under its later readers. An `Update` makes a new version instead."""
        return any(isinstance(node, Call) and node.overwrites and not isinstance(node, Update) for node in self.nodes)

    def matmuls(self) -> dict[Matmul, Input]:
        """Each matmul that has work to do, and its result."""
        return {
            matmul: node
            for node in self.nodes
            if isinstance(node, Input) and isinstance(matmul := node.handle, Matmul)
            if all(ZERO not in view.shape for view in matmul.args)
        }


def copied_func(copy: Func) -> Func | None:
    """The Func that this one repeats, with each element at the same address."""
    if not (isinstance(copy, Map) and isinstance(body := copy.body, Read)):
        return None
    return body.func if body.func.device == copy.device and is_in_step(body, copy) else None


def is_in_step(access: Read, reader: Func) -> bool:
    """Whether it reads a Func that lies as the reader does, at the reader's own address."""
    source = access.func
    is_alike = (source.shape, source.layout) == (reader.shape, reader.layout) and access.mask is ALWAYS
    return is_alike and dot(access.indices, source.layout) is dot(reader.axes, reader.layout)


Operand = Handle | View | Expr


def map_operands(tree: Any, change: Callable[[Any], Any], kinds: Any = Operand) -> Any:
    """`tree` with `change` applied to each of its members that is one of `kinds`."""
    if isinstance(tree, kinds):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_operands(item, change, kinds) for item in tree)
    if type(tree) is dict:
        return {key: map_operands(item, change, kinds) for key, item in tree.items()}
    if type(tree) is slice:
        return slice(*map_operands((tree.start, tree.stop, tree.step), change, kinds))
    return tree


def operands_in(tree: Any, kinds: Any = Operand) -> Iterator[Any]:
    found: list[Any] = []
    map_operands(tree, found.append, kinds)
    return iter(found)
