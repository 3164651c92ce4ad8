"""A slice of the fuzzer. fuzz.py is also a command, which spreads many more cases over every core."""

import pytest
from fuzz import run


def assert_sound(seeds, place, **keywords):
    verdicts, failures = run(seeds, place, **keywords)
    assert not failures, "\n".join(failures[:3])
    assert 2 * verdicts["accepted"] >= len(seeds)


def test_each_case_is_refused_with_a_reason_or_matches_eager(place):
    assert_sound(range(200 if place.name == "simulator" else 60), place.name)


def test_accepted_cases_compile_for_a_card():
    assert_sound(range(200, 230), "simulator", nvrtc=True)


def test_a_layout_is_not_undone_into_an_axis_that_the_stage_lacks():
    assert_sound([1525], "simulator")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 20_000, 1000))
def test_twenty_thousand_cases(first):
    assert_sound(range(first, first + 1000), "both")
