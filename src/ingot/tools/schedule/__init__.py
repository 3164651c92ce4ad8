"""`ingot.Schedule`: steer a kernel yourself. docs/schedules.md describes every step."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from ingot import schedule, strategies
from ingot.compiler import compile_fusion, plan_graph, prepare
from ingot.errors import ScheduleError
from ingot.ir.fusion import Fusion
from ingot.ir.plan import Launch
from ingot.lower import lower
from ingot.options import Options
from ingot.runtime.compiled import Compiled
from ingot.runtime.devices import target_for
from ingot.runtime.program import Program
from ingot.schedule import Stage
from ingot.schedule.reading import take_steps
from ingot.schedule.saved import Saved, definition
from ingot.targets.target import Target
from ingot.tools.schedule.function import Dynamic, Function
from ingot.tools.schedule.kernel import ScheduledKernel
from ingot.tools.schedule.stages import plan_by_op


class Schedule:
    """`f(*args)` as one kernel, with a stage for each computing op. It starts as plain loops on one thread.

    `dynamic={(0, 1): 4096}` lets dim 1 of argument 0 have any size from 2 to 4096. Whatever steps are taken, the kernel
    is right or a `ScheduleError` says why not. Printing a schedule gives its steps, as Python.
    """

    def __init__(
        self, f: Callable[..., Any], *args: Any, target: str | None = None, dynamic: Dynamic | None = None
    ) -> None:
        self._planned = False
        self._trace(f, args, target, dynamic)
        self._plan = plan_by_op(self._function.graph, list(self._function.tensors))
        (launch,) = (step for step in self._plan.steps if isinstance(step, Launch))
        self._device = launch.device
        self._schedule = schedule.Schedule(launch.fusion, self._target_of(launch.device).machine)

    @classmethod
    def automatic(
        cls,
        f: Callable[..., Any],
        *args: Any,
        target: str | None = None,
        dynamic: Dynamic | None = None,
        kernel: int | str | None = None,
    ) -> "Schedule":
        """A kernel as `torch.compile` fuses and schedules it. Of several, `kernel` picks one by name or position."""
        self = cls.__new__(cls)
        self._planned = True
        self._trace(f, args, target, dynamic)
        self._plan = plan_graph(self._function.graph, self._options)
        launches = Program(self._plan, self._target_of, lambda *_: Future()).variants
        distinct = list({id(variants): launch for launch, variants in launches.items()}.values())
        fusions = [launches[each].specialised(launches[each].expected(self._plan.hints)) for each in distinct]
        if isinstance(kernel, str):  # launches that compute the same share a kernel, whatever their ops are called
            twins = (launches[launch] for launch in launches if launch.fusion.title == kernel.strip().lower())
            if len(named := {id(variants) for variants in twins}) == 1:
                kernel = next(at for at, launch in enumerate(distinct) if id(launches[launch]) in named)
        at = _position(kernel, fusions)
        self._device = distinct[at].device
        self._schedule = strategies.automatic(fusions[at], self._target_of(self._device).machine)
        return self

    def _trace(self, f: Callable[..., Any], args: Sequence[Any], target: str | None, dynamic: Dynamic | None) -> None:
        self._options = Options.resolve(given={} if target is None else {"target": target})
        self._target_of = partial(target_for, name=self._options.target)
        self._function = Function(f, args, dynamic or {}, self._options if self._planned else None)

    @property
    def stages(self) -> list[Stage]:
        """Producers first. Those that steps have added are among them."""
        return list(self._schedule.stages)

    def __getitem__(self, name: str) -> Stage:
        return self._schedule[name]

    @property
    def definition(self) -> str:
        """What the kernel computes. It names the buffers for `cache_read`, and the values for `cache`."""
        return "\n".join(definition(self._schedule.fusion))

    def transform_like(self, reference: Stage, stages: Sequence[Stage] | None = None) -> None:
        """Replays the loops of `reference` on `stages`: by default, on every stage that has had no step yet."""
        self._schedule.transform_like(reference, *_if_given(stages))

    def inline_most(self, stages: Sequence[Stage] | None = None) -> None:
        """Lets the stages that are not nested yet share as many loops as is legal."""
        self._schedule.inline_most(*_if_given(stages))

    def restart(self, steps: str | Callable[[Any], object] = "") -> None:
        """Drops every step, and then takes `steps`: a function such as a lesson's, or its text, which is never run."""
        fresh = schedule.Schedule(self._schedule.fusion, self._schedule.machine)
        if callable(steps):
            steps(fresh)
        else:
            take_steps(fresh, steps)
        self._adopt(fresh)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON for `load` and, if this began as `automatic`, for the option `schedules` of `torch.compile`."""
        lower(self._schedule)  # so that a refusal comes now
        Saved.of(self._schedule, Path(path), self._planned).write()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Drops every step, and takes those of a file. The sizes may differ from those that it was saved with."""
        self._adopt(Saved.read(Path(path)).schedule(self._schedule.fusion, self._schedule.machine))

    def _adopt(self, fresh: schedule.Schedule) -> None:
        self._schedule.stages.clear()  # a step on one of those is then refused, rather than lost
        self._schedule = fresh

    def compile(self) -> ScheduledKernel:
        """The whole function, with the steps so far. Later steps do not change it."""
        own = self._schedule.fusion
        machine = self._schedule.machine
        steps = tuple(self._schedule.steps)
        if own.symbols and not self._planned:
            lower(self._schedule)  # a variant knows its sizes better, and could hide a refusal that another would meet
        built: list[Compiled] = []

        def compile_variant(target: Target, fusion: Fusion) -> Future[Compiled]:
            if self._planned and (target.machine, definition(fusion)) != (machine, definition(own)):
                return compile_fusion(self._options, target, fusion)
            variant = schedule.Schedule(fusion, machine, named_as_in=None if self._planned else own)
            variant.replay(steps)
            built.append(prepare(variant, target)())
            done: Future[Compiled] = Future()
            done.set_result(built[-1])
            return done

        program = Program(self._plan, self._target_of, compile_variant)
        return ScheduledKernel(self._function, program, built[0], machine, self._device)

    def __str__(self) -> str:
        return str(self._schedule)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.stages))


def _position(kernel: int | str | None, fusions: Sequence[Fusion]) -> int:
    """The report adds a number to the title for each later launch of a kernel."""
    titles = [fusion.title for fusion in fusions]
    found = [at for at in range(len(fusions)) if kernel in (at, None)]
    if isinstance(kernel, str):
        name = kernel.strip().lower()
        found = [at for at, fusion in enumerate(fusions) if name in (fusion.title, fusion.name)]
        found = found or [at for at, fusion in enumerate(fusions) if re.fullmatch(rf"{fusion.title}_\d", name)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(
        f"kernel={title!r}" if titles.count(title) == 1 else f"kernel={at} for {title}"
        for at, title in enumerate(titles)
    )
    named = f", and {len(found) or 'none'} named {kernel!r}" if isinstance(kernel, str) else ""
    way_out = f" Pass {listed}." if fusions else ""
    raise ScheduleError(f"The function has {len(fusions)} kernel{'s' * (len(fusions) != 1)}{named}.{way_out}")


def _if_given(argument: Any) -> tuple[Any, ...]:
    """A step prints with the arguments that it was passed, so a default is not passed on."""
    return () if argument is None else (argument,)
