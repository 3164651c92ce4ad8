"""Remembers answers about a fusion. The planner asks when it weighs one, and the compiler when it schedules that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from ingot.ir.fusion import Fusion

Question = TypeVar("Question", bound=Callable[..., Any])


@dataclass(frozen=True)
class _ByText:
    text: str
    fusion: Fusion = field(compare=False)


def by_text(most: int) -> Callable[[Question], Question]:
    """For a function whose first argument is a fusion, and whose answer holds no part of it."""

    def decorate(question: Question) -> Question:
        @lru_cache(most)
        def answer(known: _ByText, *rest: Any) -> Any:
            return question(known.fusion, *rest)

        return cast(Question, wraps(question)(lambda fusion, *rest: answer(_ByText(fusion.text, fusion), *rest)))

    return decorate
