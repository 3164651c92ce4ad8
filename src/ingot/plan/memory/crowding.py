"""What keeps tensors alive after the program has freed them and allocated others.

Both inlining and fusion move reads later. In `sum(loss(x @ w) for x in chunks)`, every chunk's last steps are small and
fuse into one kernel, which then needs all the chunks' logits at once. The rules here undo that, but only for the
*crowd*: the tensors that an earlier plan had alive while it took too much memory.
"""

from bisect import bisect_right
from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import accumulate

from ingot.ir.funcs import Func, Input, Map
from ingot.ir.graph import is_in_step
from ingot.ir.lifetime import Lifetime
from ingot.plan.aliases import is_fresh
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.group import Group
from ingot.plan.fusion.inline import reads_in
from ingot.plan.memory.lifetimes import AsWritten, operands_of
from ingot.strategies.proposal import Objection


@dataclass(frozen=True)
class EarlyStore:
    """A Func that is to be stored where the program computes it. Names stand for Funcs, since they outlast edits."""

    name: str
    over: str | None  # an operand that it is the last to need, and whose memory it takes
    subjects: tuple[str, ...]  # the traced nodes that this keeps apart
    reason: str


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


class Crowding:
    def __init__(self, boundary: Boundary, crowd: Set[str], figures: str, context: Context) -> None:
        """`figures` tell what the earlier plan took."""
        self.boundary = boundary
        self.context = context
        self.figures = figures
        self.written = AsWritten(boundary, context.sizes)
        self.crowd = {func: each for func, each in self.written.lifetimes.items() if func.name in crowd}
        self._allocated = _Totals((each.first, each.bytes) for each in self.crowd.values())
        self._freed = _Totals((each.last, each.bytes) for each in self.crowd.values())

    def _excess(self, held: Iterable[Lifetime], until: int, spared: Iterable[Lifetime] = ()) -> int:
        """How much it adds to keep tensors until a position: at most their bytes, and at most what is allocated after
        they were due to be freed. The `spared` allocations do not count."""
        end = self._allocated.last_position(until, without={each.first for each in spared})
        late = [each for each in held if each.last < end]
        start = min((each.last for each in late), default=end)
        return min(sum(each.bytes for each in late), self._allocated.between(start, end))

    def _reason(self, excess: int) -> str:
        return f"it would keep {megabytes(excess)} alive that the program has freed by then. {self.figures}"

    # Fusion

    def objection(self, first: Group, second: Group, reorders: bool) -> Objection | None:
        """The union runs where the later group does. It `reorders` if some step before that needs the earlier one."""
        early, late = sorted((first, second), key=self._position)
        start, end = self._position(early), self._position(late)
        excess = self._excess_of(Group(first.members + second.members))
        if excess <= max(self._excess_of(first), self._excess_of(second)):
            excess = 0
        if reorders:  # then any step between them may move
            freed = self._freed.between(start, self._allocated.last_position(end) - 1)
            excess = max(excess, min(freed, self._allocated.between(start, end)))
        else:  # what only passes from one to the other is no longer stored
            passed = (member.func for member in early.members if member.func in late.accesses)
            excess -= sum(each.bytes for each in map(self.crowd.get, passed) if each and each.last <= end)
        least = self.context.costs(first.device).memory.least_crowding_bytes
        return Objection("{}", self._reason(excess)) if excess >= least else None

    def _position(self, group: Group) -> int:
        return max(self.written.position.get(member.func, self.written.end) for member in group.members)

    def _excess_of(self, group: Group) -> int:
        operands = filter(None, map(self.crowd.get, operands_of(group, self.boundary)))
        results = filter(None, (self.crowd.get(member.func) for member in group.members))
        return self._excess(operands, self._position(group), results)

    # Inlining

    def stores(self) -> list[EarlyStore]:
        """The inlined Funcs that wait for a reader, and meanwhile hold more bytes than they would take themselves."""
        written = self.written
        roots = self.boundary.roots
        arguments: set[Func] = set(written.new_contents.values())
        held = dict(self.crowd)
        # For each inlined Func, the stored ones that it reads, and whether only at its own addresses.
        sources: dict[Func, dict[Func, bool]] = {}
        accumulators: set[Func] = set()
        found = []
        for func in self.boundary.graph.funcs():
            if not isinstance(func, Map) or func not in written.lifetimes:
                continue
            own = written.lifetimes[func]
            reached: dict[Func, bool] = {}
            for access in reads_in(func.bodies):
                for source, in_step in sources.get(access.func, {access.func: True}).items():
                    if source in held or source in arguments:
                        reached[source] = reached.get(source, True) and in_step and is_in_step(access, func)
            spent = [source for source, in_step in reached.items() if in_step]
            spent += [written.new_contents[func]] if func in written.new_contents else []
            spent = [each for each in spent if written.last_use.get(each, 0) <= own.first and are_alike(each, func)]
            accumulator = next((each for each in spent if each in accumulators or each in arguments), None)
            excess = 0
            if func not in roots and self._allocated.between(own.first, own.last - 1):
                excess = self._excess(filter(None, map(held.get, reached)), own.last - 1)
            freed = sum(held[each].bytes for each in reached if each in held and held[each].last < own.last)
            gain = freed - (0 if accumulator in arguments else own.bytes)
            if min(excess, gain) >= self.context.costs(func.device).memory.least_crowding_bytes:
                over = accumulator or next(filter(_is_result_of_a_call, spent), None)
            elif func in self.boundary.required and accumulator in accumulators:
                over = accumulator
            else:
                if func not in roots:
                    sources[func] = reached
                continue
            apart = (func, written.last_reader.get(func)) if excess else ()
            subjects = tuple(each.origin.node for each in apart if each and each.origin)
            found.append(EarlyStore(func.name, over.name if over else None, subjects, self._reason(excess)))
            if over in arguments:
                arguments.add(func)
            else:
                held[func] = own
                accumulators.add(func)
        return found


class _Totals:
    """Sums of bytes over ranges of positions."""

    def __init__(self, entries: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(entries)
        self._positions = [at for at, _ in ordered]
        self._sums = list(accumulate((count for _, count in ordered), initial=0))

    def between(self, start: int, end: int) -> int:
        """After `start`, and up to `end`."""
        return max(0, self._sums[bisect_right(self._positions, end)] - self._sums[bisect_right(self._positions, start)])

    def last_position(self, end: int, without: Set[int] = frozenset()) -> int:
        earlier = (self._positions[n] for n in reversed(range(bisect_right(self._positions, end))))
        return next((at for at in earlier if at not in without), -1)


def are_alike(a: Func, b: Func) -> bool:
    return (a.shape, a.layout, a.dtypes, a.device) == (b.shape, b.layout, b.dtypes, b.device)


def _is_result_of_a_call(func: Func) -> bool:
    return isinstance(func, Input) and is_fresh(func.handle)
