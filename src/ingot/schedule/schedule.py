"""A schedule: the stages of one fusion, and the steps taken on them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

from ingot.errors import ScheduleError
from ingot.index import Var
from ingot.ir.contractions import Role, contractions
from ingot.ir.funcs import Func, Map
from ingot.ir.fusion import Fusion
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Value, read
from ingot.machines import Cpu, Machine
from ingot.schedule.inlining import deepest_nesting
from ingot.schedule.stage import LoopsOf, Stage
from ingot.schedule.steps import StageName, Step, step


class Schedule:
    """Starts as one plain loop nest for each Func, on one thread."""

    def __init__(self, fusion: Fusion, machine: Machine, named_as_in: Fusion | None = None) -> None:
        """Values may go by their names in the fusion that this one specialises, where fewer of them are folded."""
        self.fusion = fusion
        self._named_as_in = named_as_in
        self.machine = machine
        self.steps: list[Step] = []
        self.stages = [Stage(self, func) for func in fusion.funcs]  # producers first
        self._stage_of = {stage.func: stage for stage in self.stages}
        self._cached: list[tuple[Value, Value]] = []  # a value, and the read that now stands for it
        for output in fusion.outputs:
            (stage := self._stage_of[output.func]).outputs.append(output)
            if output.scatter and isinstance(machine, Cpu):
                stage.ordered_axes = {axis for axis in stage.axes if axis not in output.address.leaves}
                stage.ordered = set(stage.ordered_axes)

    @step
    def transform_like(self, reference: Stage, stages: Sequence[Stage] | None = None) -> None:
        """Replays the splits, merges, order and bindings of `reference`, on the axes that each other stage shares.

        By default it applies to every stage that has had no step yet.
        """
        untouched = [stage for stage in self.stages if not stage.history and not stage.bindings]
        for stage in untouched if stages is None else stages:
            if stage is not reference:
                stage.follow(reference, reference.loops)

    @step
    def inline_most(self, stages: Sequence[Stage] | None = None) -> None:
        """Lets the stages that are not nested yet share as many loops as is legal, which makes their buffers least."""
        loose = [stage for stage in self.stages if stage.attach_point is None and (stages is None or stage in stages)]
        for stage, parent, depth in deepest_nesting(self, loose):
            stage.attach_point = LoopsOf(parent, tuple(parent.loops[:depth]))

    def replay(self, steps: Iterable[Step]) -> None:
        for taken in steps:
            method = getattr(self if taken.stage is None else self[taken.stage], taken.method, None)
            if not getattr(method, "is_step", False):
                raise ScheduleError(f"{taken.method!r} is not a step of a schedule.")
            assert method is not None
            method(*map(self._unspell, taken.args), **{key: self._unspell(arg) for key, arg in taken.kwargs})

    def __getitem__(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise ScheduleError(f"There is no stage {name!r}. The stages are {', '.join(s.name for s in self.stages)}.")

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))

    # What the steps are made of

    def stage_of(self, func: Func) -> Stage:
        return self._stage_of[func]

    def stages_of(self, funcs: Iterable[Func]) -> list[Stage]:
        return [self._stage_of[func] for func in funcs]

    def producers(self, stage: Stage) -> list[Stage]:
        return list(dict.fromkeys(self._stage_of[access.func] for access in stage.reads))

    def ancestors(self, stage: Stage) -> set[Stage]:
        found = {stage}
        for other in reversed(self.stages):
            if other in found:
                found.update(self.producers(other))
        return found - {stage}

    def attached_to(self, stage: Stage) -> list[Stage]:
        return [other for other in self.stages if other.attach_point and other.attach_point.stage is stage]

    def fresh_name(self, stem: str) -> str:
        taken = {stage.name for stage in self.stages}
        return next(name for n in count() if (name := f"{stem}{n or ''}") not in taken)

    def insert(self, func: Func, before: Stage) -> Stage:
        stage = self._stage_of[func] = Stage(self, func)
        self.stages.insert(self.stages.index(before), stage)
        return stage

    def resolve(self, value: Value | str) -> Value:
        """A value of the fusion, or its name, as the stages' bodies hold it now."""
        current = self._original(value)
        for cached, access in self._cached:
            (current,) = rewrite([current], replace={cached: access})
        return current

    def extract(self, func: Map, apart: Collection[Stage] = ()) -> Stage:
        """Adds a stage for `func`, and has every stage over its axes read that value from there, but those `apart`."""
        users = [s for s in self.stages if set(func.axes) <= set(s.roots) and func.body in walk(s.bodies)]
        users = [user for user in users if user not in apart]
        access = read(func, func.axes)
        self._cached.append((func.body, access))
        for user in users:
            user.bodies = rewrite(user.bodies, replace={func.body: access})
        return self.insert(func, before=users[0])

    def rename(self, value: Value, now: Value) -> None:
        """Has the name of a value of the fusion stand for what a step has made of it."""
        self._cached.append((value, now))

    def substitute(self, value: Value, by: Value) -> None:
        """Has every stage use `by` for `value`."""
        self._cached.append((value, by))
        for stage in self.stages:
            stage.bodies, stage.initial = (rewrite(part, replace={value: by}) for part in (stage.bodies, stage.initial))

    def replace(self, value: Value, by: Value, after: Stage) -> None:
        """Substitutes `by` for `value`. The stage `after` now needs more, so it moves up to its first user."""
        self.substitute(value, by)
        self.stages.remove(after)
        self.stages.insert(next(at for at, stage in enumerate(self.stages) if after in self.producers(stage)), after)

    @cached_property
    def roles(self) -> dict[Var, Role]:
        return {axis: role for each in contractions(self.fusion.funcs) for axis, role in each.roles.by_axis.items()}

    def _original(self, value: Value | str) -> Value:
        if self._named_as_in and self.fusion.counterpart and isinstance(value, str):
            named = {name: candidate for candidate, name in self._named_as_in.value_names.items()}
            if value in named:
                return self.fusion.counterpart(named[value])
        for candidate, name in self.fusion.value_names.items():
            if candidate is value or name == value:
                return candidate
        raise ScheduleError(f"There is no value {value!r}. Print `s.definition` to see them all.")

    def spell(self, argument: Any) -> Any:
        """A step's argument as plain data."""
        if isinstance(argument, Stage):
            if argument not in self.stages:
                raise ScheduleError(
                    f"`{argument.name}` is of another schedule, or from before a restart. Use s[{argument.name!r}]."
                )
            return StageName(argument.name)
        if isinstance(argument, list | tuple | range):
            return [self.spell(item) for item in argument]
        return self.fusion.value_names.get(argument, argument) if isinstance(argument, Value) else argument

    def _unspell(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._unspell(item) for item in argument]
        return self[argument.name] if isinstance(argument, StageName) else argument
