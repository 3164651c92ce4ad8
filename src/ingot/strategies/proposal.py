"""How the planner asks about a kernel that it has not made yet, and how a strategy refuses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ingot.index import Expr, Var
from ingot.ir.contractions import Contraction
from ingot.ir.funcs import Func
from ingot.ir.values import Value


@dataclass(frozen=True)
class TensorAccess:
    func: Func
    address: Expr  # in terms of the kernel's axes
    size: int  # of an element, in bytes


class Placed(Protocol):
    """A Func of the graph, placed in the kernel's axes."""

    @property
    def func(self) -> Func: ...

    @property
    def axes(self) -> frozenset[Var]:
        """All that it ranges over."""

    @property
    def kept(self) -> frozenset[Var]:
        """Those that it does not reduce."""

    @property
    def scanned(self) -> Expr | None: ...

    @property
    def reduces(self) -> bool: ...

    @property
    def wants_rows(self) -> bool:
        """Whether its result is broadcast again, as a norm's statistics are."""

    @property
    def reads(self) -> tuple[TensorAccess, ...]: ...

    @property
    def write(self) -> TensorAccess: ...

    @property
    def destination(self) -> Func | None:
        """The input that it overwrites."""

    @property
    def bodies(self) -> tuple[Value, ...]:
        """As the kernel will see them, with reads as loads."""

    @property
    def contraction(self) -> Contraction | None: ...


@dataclass(frozen=True)
class Frame:
    """A kernel's axes. Its reductions or scans fold the columns."""

    rows: frozenset[Var]
    columns: frozenset[Var]
    leading: Var | None  # along which most of the traffic is contiguous
    row_count: int  # at the traced sizes
    column_count: int

    @property
    def axes(self) -> frozenset[Var]:
        return self.rows | self.columns


@dataclass(frozen=True)
class Proposal:
    members: Sequence[Placed]  # producers first
    frame: Frame


class Objection:
    """A reason against a kernel. `text` has a `{}` for each subject, so that it can be said of other Funcs too."""

    def __init__(self, text: str, *subjects: object) -> None:
        self.text = text
        self.subjects = subjects

    def about(self, others: Mapping[Func, Func]) -> "Objection":
        subjects = (others.get(each, each) if isinstance(each, Func) else each for each in self.subjects)
        return Objection(self.text, *subjects)

    def __str__(self) -> str:
        return self.text.format(*(f"`{each}`" if isinstance(each, Func) else each for each in self.subjects))


TOO_LARGE = Objection("the kernel would be too large")
