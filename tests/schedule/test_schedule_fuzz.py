"""Slices of fuzz.py and fuzz_tensor_cores.py. Both are also commands, which spread many more cases over every core."""

import fuzz_tensor_cores
import pytest
from fuzz import PER_PROGRAM, count_accepted, run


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


def assert_tensor_cores_sound(seeds, place):
    verdicts, failures = fuzz_tensor_cores.run(seeds, place)
    assert not failures, "\n".join(failures[:3])
    assert all(count_accepted(verdicts, using=step) for step in ("pipeline", "tensorize", "defer"))


def test_each_tensor_core_case_is_refused_with_a_reason_or_matches_eager():
    assert_tensor_cores_sound(range(15), "simulator")


def test_each_8_bit_case_is_refused_with_a_reason_or_matches_eager():
    seeds = [seed for seed in range(40) if fuzz_tensor_cores.is_eight_bit(seed // PER_PROGRAM)]
    verdicts, failures = fuzz_tensor_cores.run(seeds, "simulator")
    assert not failures, "\n".join(failures[:3])
    assert count_accepted(verdicts, using="tensorize")


@pytest.mark.gpu
def test_tensor_core_cases_on_a_card():
    assert_tensor_cores_sound(range(100), "card")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_a_thousand_tensor_core_cases(first):
    assert_tensor_cores_sound(range(first, first + 250), "simulator")


def test_a_tile_that_is_all_padding_still_stores_its_partial_sums():
    verdicts, failures = fuzz_tensor_cores.run([3561], "simulator")
    assert not failures
    assert count_accepted(verdicts) == 1
