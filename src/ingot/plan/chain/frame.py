"""The axes of a chain's kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ingot.index import ONE, Binary, Expr, FloorDiv, Mod, Var, exact_quotient


@dataclass(frozen=True)
class Frame:
    outer: tuple[Var, ...]  # the batch, and the heads
    rows: Var
    columns: Var
    summed: frozenset[Var]  # the columns, some of the outer axes, or both

    @property
    def axes(self) -> tuple[Var, ...]:
        return (*self.outer, self.rows, self.columns)

    @property
    def kept(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis not in self.summed)


@dataclass(frozen=True)
class Reframing:
    """A change of axes, both ways."""

    frame: Frame  # the new one
    placement: dict[Var, Expr]  # each old axis, in terms of the new ones
    inverse: dict[Var, Expr]  # and the other way round

    @staticmethod
    def none(frame: Frame) -> "Reframing":
        same: dict[Var, Expr] = {axis: axis * 1 for axis in frame.axes}
        return Reframing(frame, same, same)

    def then(self, frame: Frame, placement: dict[Var, Expr], inverse: dict[Var, Expr]) -> "Reframing":
        """A further change, which names only the axes that it replaces and those that it brings."""
        forwards = {axis: place.substitute(placement) for axis, place in self.placement.items()}
        backwards = {axis: place.substitute(self.inverse) for axis, place in inverse.items()}
        return Reframing(frame, forwards, self.inverse | backwards)

    def split(self, axis: Var, factor: Expr) -> "Reframing":
        """Makes two outer axes of one, if the factor divides it."""
        quotient = exact_quotient(axis.extent, factor)
        if quotient is None or ONE in (quotient, factor):
            return self
        high = Var(f"{axis}a", quotient)
        low = Var(f"{axis}b", factor)
        frame = self.frame
        outer = tuple(new for old in frame.outer for new in ((high, low) if old is axis else (old,)))
        summed = frame.summed - {axis} | {high, low} if axis in frame.summed else frame.summed
        inverse = {high: axis // factor, low: axis % factor}
        return self.then(replace(frame, outer=outer, summed=summed), {axis: high * factor + low}, inverse)

    def without_divisions(self, indices: Iterable[Expr]) -> "Reframing":
        """Splits the outer axes where these divide them, so that a flattened batch and grouped heads have strides."""
        indices = list(indices)
        for division in (each for index in indices for each in _divisions(index.substitute(self.placement))):
            axis = division.left
            if isinstance(axis, Var) and axis in self.frame.outer:
                finer = self.split(axis, division.right)
                if finer is not self:
                    return finer.without_divisions(indices)
        return self


def _divisions(e: Expr) -> list[Binary]:
    inside = [atom for monomial, _ in e.terms for atom in monomial if isinstance(atom, FloorDiv | Mod)]
    return [each for atom in inside for each in (*_divisions(atom.left), atom)]
