"""The record of a schedule: its steps, which print as the Python that takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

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

    @wraps(method)
    def recorded(subject: Any, *args: Any, **kwargs: Any) -> Any:
        schedule = getattr(subject, "schedule", subject)
        before = len(schedule.steps)
        plain = tuple(map(schedule.spell, args)), tuple((key, schedule.spell(arg)) for key, arg in kwargs.items())
        result = method(subject, *args, **kwargs)
        schedule.steps[before:] = [Step(None if subject is schedule else subject.name, method.__name__, *plain)]
        return result

    recorded.is_step = True  # type: ignore[attr-defined]
    return cast(Method, recorded)
