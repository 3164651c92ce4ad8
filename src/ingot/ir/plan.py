"""A plan: the launches and library calls that run a graph, in order, with every layout fixed."""

from dataclasses import dataclass, field
from enum import Enum
from itertools import cycle, repeat
from typing import Any

from ingot.index import Expr, Shape, Symbol
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Origin
from ingot.ir.fusion import Fusion
from ingot.ir.graph import Bind, Call, Handle, Phase, operands_in
from ingot.ir.memory import Buffer


@dataclass(eq=False)
class Tensor(Handle):
    """Memory that the program allocates, just before the launch that fills it."""

    name: str
    shape: Shape
    strides: Shape
    dtype: DType
    device: str
    # It starts as this tensor's elements: in their own memory, if nobody else holds that.
    recycled: Handle | None = None


@dataclass(eq=False)
class RequireStrides(Handle):
    """`source` with the strides that the plan assumes: itself, or else a copy. PyTorch does not promise them."""

    source: Handle
    shape: Shape
    strides: Shape
    dtype: DType
    device: str
    for_kernels: bool = False  # then another shape, type or device is an error; otherwise such a tensor passes as it is


@dataclass(eq=False)
class Strided(Handle):
    """A view of `base`, whose offset counts from that tensor's first element."""

    base: Handle
    shape: Shape
    strides: Shape
    offset: Expr


def owner(handle: Handle) -> Handle:
    """The handle whose memory this one may show."""
    if isinstance(handle, Strided | RequireStrides):
        return owner(handle.base if isinstance(handle, Strided) else handle.source)
    return handle


@dataclass(eq=False)
class Launch:
    fusion: Fusion
    operands: tuple[Handle, ...]  # one for each of the fusion's parameters
    device: str
    origins: tuple[Origin, ...]
    offsets: tuple[int, ...] = ()  # if any, the bytes from each operand's first element to the parameter's
    roots: tuple[str, ...] = ()  # the names of the Funcs that were fused into it

    @property
    def bound(self) -> list[tuple[Buffer, Handle, int]]:
        """Each parameter, with its operand and its offset."""
        return list(zip(cycle(self.fusion.parameters), self.operands, self.offsets or repeat(0), strict=False))

    @property
    def accesses(self) -> tuple[list[Handle], list[Handle]]:
        """The operands that it reads, and those that it writes."""
        stored = {output.buffer for output in self.fusion.outputs}
        read = [handle for buffer, handle, _ in self.bound if buffer not in stored or buffer in self.fusion.updated]
        return read, [handle for buffer, handle, _ in self.bound if buffer in stored]


@dataclass(eq=False, kw_only=True)
class Batch(Launch):
    """Independent launches of one fusion, as *rows*. `operands` has one row after another."""

    lengths: tuple[int, ...]  # for each row, the value of the fusion's symbol, if it has one


@dataclass(eq=False, kw_only=True)
class Merged(Launch):
    """Small independent launches of different fusions, as one."""

    parts: tuple[Launch, ...]


Step = Tensor | RequireStrides | Strided | Call | Bind | Launch


def uses(step: Step) -> list[Handle]:
    match step:
        case RequireStrides(source=source) | Bind(source=source) | Strided(base=source):
            return [source]
        case Call():
            return list(operands_in((step.args, step.kwargs), Handle))
        case Launch():
            return list(step.operands)
    return [step.recycled] if step.recycled else []


class Topic(Enum):
    FUSION = "Not fused"
    LAYOUT = "Layout"
    PADDING = "Padding"
    LIBRARY = "Library call"


@dataclass(frozen=True)
class Note:
    """A decision of the planner, in words. Each subject names a root of a launch, or the traced node of a call."""

    topic: Topic
    subjects: tuple[str, ...]
    text: str
    stays_unaligned: bool = False  # it is about a library call that is left with unaligned operands


@dataclass
class Plan:
    """Operands of calls, and `outputs`, hold `Handle`s and `Expr`s but no `View`s."""

    argument_count: int
    steps: list[Step]
    outputs: list[Any]
    mutated: list[int]  # the positions of the arguments that launches and calls write to
    hints: dict[Symbol, int]
    phase: Phase = "inference"
    notes: list[Note] = field(default_factory=list)
    padded: frozenset[int] = frozenset()  # the backward's arguments that it saves with padded strides
    donated: frozenset[int] = frozenset()  # the arguments that only this plan is expected to hold

    def last_uses(self) -> dict[Handle, int]:
        """For each owner of memory, the position of the last step that needs it. An output outlasts them all."""
        last = {owner(handle): at for at, step in enumerate(self.steps) for handle in uses(step)}
        return last | dict.fromkeys(map(owner, operands_in(self.outputs, Handle)), len(self.steps))

    def escaping(self) -> set[Handle]:
        """The tensors whose memory the caller, or an op's result, may show."""
        calls = [step for step in self.steps if isinstance(step, Call) and step.may_alias]
        return set(map(owner, operands_in((self.outputs, [(call.args, call.kwargs) for call in calls]), Handle)))
