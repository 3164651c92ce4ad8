"""The record of a schedule: its steps, which print as the Python that takes them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from ingot.errors import ScheduleError

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class StageName:
    """A stage as the argument of a step."""

    name: str

    def __repr__(self) -> str:
        return f"s[{self.name!r}]"


@dataclass(frozen=True)
class Step:
    stage: str | None  # None for a step of the whole schedule
    method: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs)]
        return f"{'s' if self.stage is None else StageName(self.stage)}.{self.method}({', '.join(arguments)})"


def step(method: Method) -> Method:
    """Marks a method of `Schedule` or `Stage` as a step. It is recorded if it succeeds, unless another step took it."""
    signature = inspect.signature(method)
    passed: set[tuple[object, ...]] = set()  # the types of arguments that need no second check

    @wraps(method)
    def recorded(subject: Any, *args: Any, **kwargs: Any) -> Any:
        schedule = getattr(subject, "schedule", subject)
        stage = None if subject is schedule else schedule.spell(subject).name
        named = tuple((key, schedule.spell(arg)) for key, arg in kwargs.items())
        taken = Step(stage, method.__name__, tuple(map(schedule.spell, args)), named)
        kinds = *map(type, taken.args), *((key, type(arg)) for key, arg in named)
        if kinds not in passed:
            _check_arguments(taken, signature)
            if not any(type(arg) is list for arg in (*taken.args, *dict(named).values())):
                passed.add(kinds)
        before = len(schedule.steps)
        result = method(subject, *args, **kwargs)
        schedule.steps[before:] = [taken]
        return result

    recorded.is_step = True  # type: ignore[attr-defined]
    return cast(Method, recorded)


def _check_arguments(taken: Step, signature: inspect.Signature) -> None:
    try:
        given = signature.bind(None, *taken.args, **dict(taken.kwargs)).arguments
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[1:])
        raise ScheduleError(f"Cannot take {taken}: {error}. The step is {taken.method}({names}).") from None
    for name, argument in list(given.items())[1:]:
        kinds = str(signature.parameters[name].annotation)
        if not any(_is_of_kind(argument, kind) for kind in kinds.split(" | ")):
            raise ScheduleError(f"Cannot take {taken}: `{name}` is {argument!r}. Give a value of type {kinds}.")


_KINDS = {"Stage": StageName, "Value": str, "str": str, "int": int, "bool": bool, "None": type(None)}


def _is_of_kind(spelt: Any, kind: str) -> bool:
    if kind.startswith("Sequence["):
        return type(spelt) is list and all(_is_of_kind(item, kind.removeprefix("Sequence[")[:-1]) for item in spelt)
    return type(spelt) is _KINDS.get(kind, type(spelt))
