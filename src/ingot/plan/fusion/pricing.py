"""How long the kernel of a group would take on a GPU, at the traced sizes."""

from collections.abc import Callable, Hashable
from functools import partial

from ingot import strategies
from ingot.ir.funcs import Func
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.extract import extract
from ingot.plan.fusion.group import Group, Part, frame_of
from ingot.plan.fusion.inline import reads_in
from ingot.plan.fusion.memo import Memo
from ingot.strategies.proposal import Objection, Proposal


class Prices:
    def __init__(self, context: Context, memo: Memo) -> None:
        self.context = context
        self.memo = memo

    def us(self, group: Group, stored: set[Part], gpu: Gpu, enough_us: float = 0) -> float:
        """The search for a schedule may end at any time within `enough_us`."""
        return self._asked(strategies.least_us, group, stored, gpu, enough_us)

    def floor_us(self, group: Group, stored: set[Part], gpu: Gpu) -> float:
        return self._asked(strategies.floor_us, group, stored, gpu)

    def _asked(self, question: Callable[..., float], group: Group, stored: set[Part], *rest: Hashable) -> float:
        fusion = self.memo.extracted(group, stored, partial(extract, group, stored, self.context)).fusion
        if not fusion.outputs:  # every read of it has folded away
            return 0
        return self.memo.priced(
            (question, fusion.text, *rest), lambda: question(self.context.sizes.traced(fusion), *rest)
        )

    def alone(self, group: Group, gpu: Gpu) -> float:
        """If all its results are stored."""
        return self.us(group, _results(group), gpu)


class JoinPricer:
    """Weighs a kernel against the two that it would replace."""

    def __init__(self, boundary: Boundary, prices: Prices) -> None:
        self.prices = prices
        self._on_host = {(func, 0) for func in (*boundary.required, *boundary.destinations)}
        self._readers: dict[Part, set[Func]] = {}
        for func, definition in boundary.roots.items():
            for access in reads_in(definition.bodies):
                self._readers.setdefault((access.func, access.part), set()).add(func)

    def objection(self, first: Group, second: Group, joined: Group) -> Objection | None:
        """Most unions plainly save time, and only the others are scheduled and estimated."""
        context = self.prices.context
        gpu = context.machine(joined.device)
        if not isinstance(gpu, Gpu):
            return None
        if (doubt := strategies.doubt(Proposal(joined.members, frame_of(joined, context.sizes)), gpu)) is None:
            return None
        floor = sum(self.prices.floor_us(group, self._stored(group), gpu) for group in (first, second))
        if self.prices.us(joined, self._stored(joined), gpu, floor) <= floor:
            return None
        together, *parts = (self.prices.us(group, self._stored(group), gpu) for group in (joined, first, second))
        leeway = gpu.gemm.fusion.union_leeway if strategies.is_gemm(joined.members, gpu) else 1
        if together <= leeway * sum(parts):
            return None
        reason = "one kernel would take about {} µs and the two take {}, since {}"
        return Objection(reason, f"{together:.0f}", f"{sum(parts):.0f}", doubt)

    def _stored(self, group: Group) -> set[Part]:
        own = {member.func for member in group.members}
        return {part for part in _results(group) if part in self._on_host or not self._readers.get(part, own) <= own}


def _results(group: Group) -> set[Part]:
    return {(member.func, part) for member in group.members for part in range(len(member.func.dtypes))}
