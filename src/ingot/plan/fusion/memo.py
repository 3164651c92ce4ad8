"""Decides once for groups that differ only in which tensors they touch, as those of a model's layers do.

A *signature* says all that can be known of some members, with each Func replaced by its number in order of appearance.
Whatever depends on nothing else is looked up by signature, and the answer is carried over from those Funcs to these.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from ingot.index import Interned, node
from ingot.ir.funcs import Func, Reduce, Scan
from ingot.ir.rewrite import walk
from ingot.ir.values import Value
from ingot.plan.fusion.extract import Extracted
from ingot.plan.fusion.group import Group, Member, Part
from ingot.plan.fusion.inline import Definition
from ingot.strategies.proposal import Objection, TensorAccess

Answers = dict[Hashable, tuple[Any, list[Func]]]  # each with the Funcs that it was first given for


@node
class _Signature(Interned):
    parts: tuple[Hashable, ...]


class Memo:
    """Serves one plan. The next plan of the same graph may share its `answers`."""

    def __init__(self, answers: Answers) -> None:
        self.answers = answers
        self._kinds: dict[Func, _Signature] = {}
        self._definitions: dict[Func, tuple[Definition, _Signature, list[Func]]] = {}

    def joined(
        self, first: Group, second: Group, aliases: Mapping[Func, set[Func]], decide: Callable[[], Group | Objection]
    ) -> Group | Objection:
        """`decide` gives the members of both in one frame, or the reason against it."""
        members = first.members + second.members
        signature, funcs = self._signature(members)
        overlaps = (aliases.get(member.destination, ()) for member in members if member.destination is not None)
        key = "join", signature, len(first.members), *(tuple(func in names for func in funcs) for names in overlaps)
        if key not in self.answers:
            self.answers[key] = decide(), funcs
        answer, theirs = self.answers[key]
        if isinstance(answer, Objection):
            return answer.about(dict(zip(theirs, funcs, strict=True)))
        return Group([_placed_like(*pair) for pair in zip(members, answer.members, strict=True)])

    def extracted(self, group: Group, stored: set[Part], extract: Callable[[], Extracted]) -> Extracted:
        signature, funcs = self._signature(group.members)
        kept = tuple((funcs.index(member.func), part) for member, part in group.writes(stored))
        key = "extract", signature, kept, *((origin.op, origin.whole) for origin in group.origins)
        if key not in self.answers:
            self.answers[key] = extract(), funcs
        answer, theirs = self.answers[key]
        ours = dict(zip(theirs, funcs, strict=True))
        return Extracted(answer.fusion, tuple((ours[func], part) for func, part in answer.tensors))

    def priced(self, key: Hashable, estimate: Callable[[], float]) -> float:
        if key not in self.answers:
            self.answers[key] = estimate(), []
        return float(self.answers[key][0])

    def _signature(self, members: Sequence[Member]) -> tuple[Hashable, list[Func]]:
        numbers: dict[Func | None, int] = {None: -1}
        parts: list[Hashable] = []
        for member in members:
            definition, funcs = self._definition(member)
            parts += definition, *member.placement.values()
            parts += [numbers.setdefault(func, len(numbers)) for func in (*funcs, member.destination)]
        return tuple(parts), [func for func in numbers if func is not None]

    def _definition(self, member: Member) -> tuple[_Signature, list[Func]]:
        """The signature of what a member computes, wherever it is placed, and the Funcs in it."""
        if self._definitions.get(member.func, (None,))[0] is not member.definition:
            funcs: dict[Func, int] = {member.func: 0}
            values: dict[Value, int] = {}

            def numbered(part: Any) -> Hashable:
                if isinstance(part, Value):
                    return values[part]
                if isinstance(part, Func):
                    return funcs.setdefault(part, len(funcs))
                return tuple(map(numbered, part)) if type(part) is tuple else part

            parts: list[Hashable] = []
            for value in walk(member.definition.bodies):
                values[value] = len(values)
                parts.append(numbered(value.key))
            facts = (field.name for field in fields(member.definition) if field.name != "origins")
            parts += [numbered(getattr(member.definition, fact)) for fact in facts]
            parts += map(self._kind, (*funcs, member.destination or member.func))
            self._definitions[member.func] = member.definition, _Signature(tuple(parts)), list(funcs)
        return self._definitions[member.func][1:]

    def _kind(self, func: Func) -> _Signature:
        if func not in self._kinds:
            folds = (func.reduced, func.combiner, func.takes_norm) if isinstance(func, Reduce) else ()
            scans = (func.along, func.combiner) if isinstance(func, Scan) else ()
            self._kinds[func] = _Signature(
                (type(func), func.axes, func.layout, func.dtypes, func.device, *folds, *scans)
            )
        return self._kinds[func]


def _placed_like(member: Member, model: Member) -> Member:
    pairs = zip((*member.reads, member.write), (*model.reads, model.write), strict=True)
    *reads, write = (TensorAccess(own.func, theirs.address, own.size) for own, theirs in pairs)
    return replace(member, placement=model.placement, reads=tuple(reads), write=write)
