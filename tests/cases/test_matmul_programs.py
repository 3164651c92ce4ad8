"""The first of the programs of matmuls. fuzz_plans.py runs any number of them."""

from functools import partial

import fuzz_plans
import pytest
from matmul_programs import generate

MODES = {"real": partial(fuzz_plans.check_real, 4), "small": partial(fuzz_plans.check_small, "cpu")}
QUICK = {"real": 8, "small": 3}


def check(mode, seeds):
    verdicts = {seed: MODES[mode](seed) for seed in seeds}
    assert not {seed: found["reason"] for seed, found in verdicts.items() if found["status"] == "fail"}
    assert sum(found["status"] == "pass" for found in verdicts.values()) >= 0.8 * len(seeds)


@pytest.mark.parametrize("mode", MODES)
def test_quick(mode):
    check(mode, range(QUICK[mode]))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(10, 210, 25))
@pytest.mark.parametrize("mode", MODES)
def test_sweep(mode, first):
    check(mode, range(first, first + 25))


def test_a_seed_gives_the_same_program_at_both_sizes():
    def outline(program):
        return [(x.dtype, len(x.shape), x.learns) for x in program.inputs], program.source.count("\n")

    for seed in range(300):
        assert outline(generate(seed)) == outline(generate(seed, small=True))
