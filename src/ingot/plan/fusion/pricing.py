"""Weighs a kernel against the two that it would replace, by the estimate of their times."""

from functools import partial

from ingot import strategies
from ingot.index import as_expr
from ingot.ir.funcs import Func
from ingot.ir.specialise import specialise
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.extract import extract
from ingot.plan.fusion.group import Group, Part, frame_of
from ingot.plan.fusion.inline import reads_in
from ingot.plan.fusion.memo import Memo
from ingot.strategies.proposal import Objection, Proposal


class Pricer:
    def __init__(self, boundary: Boundary, context: Context, memo: Memo) -> None:
        self.context = context
        self.memo = memo
        self._on_host = {(func, 0) for func in (*boundary.required, *boundary.updates)}
        self._readers: dict[Part, set[Func]] = {}
        for func, definition in boundary.roots.items():
            for access in reads_in(definition.bodies):
                self._readers.setdefault((access.func, access.part), set()).add(func)
        self._times: dict[str, float] = {}  # by a fusion's text

    def objection(self, first: Group, second: Group, joined: Group) -> Objection | None:
        """Most unions plainly save time, and only the others are scheduled and estimated."""
        machine = self.context.machine(joined.device)
        if not isinstance(machine, Gpu):
            return None
        doubt = strategies.doubt(Proposal(joined.members, frame_of(joined, self.context.sizes)), machine)
        if doubt is None:
            return None
        together = self.us(joined, machine)
        apart = self.us(first, machine) + self.us(second, machine)
        if together <= apart:
            return None
        return Objection(
            "one kernel would take about {} µs and the two take {}, since {}", f"{together:.0f}", f"{apart:.0f}", doubt
        )

    def us(self, group: Group, gpu: Gpu) -> float:
        """At the traced sizes."""
        own = {member.func for member in group.members}
        parts = ((func, part) for func in own for part in range(len(func.dtypes)))
        stored = {each for each in parts if each in self._on_host or not self._readers.get(each, own) <= own}
        fusion = self.memo.extracted(group, stored, partial(extract, group, stored, self.context)).fusion
        if fusion.text not in self._times:
            traced = {symbol: as_expr(self.context.sizes.of(symbol)) for symbol in fusion.symbols}
            self._times[fusion.text] = strategies.least_us(specialise(fusion, traced, ()), gpu)
        return self._times[fusion.text]
