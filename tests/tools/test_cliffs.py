"""The cliff finder's programs, and its verdict on results."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("cliff_programs"), importlib.import_module("cliff_worker")


def test_a_seed_gives_the_same_program_in_another_process_without_torch(modules):
    script = "import sys, cliff_programs as p; print([p.draw(s) for s in range(60)], 'torch' in sys.modules)"
    settings = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", script], cwd=BENCHMARKS, env=settings, capture_output=True, text=True)
    assert done.stdout == f"{[modules[0].draw(seed) for seed in range(60)]} False\n"


def test_the_programs_run_and_use_every_op(modules):
    programs, worker = modules
    drawn = [programs.draw(seed, scale=0.001) for seed in range(150)]
    for program in drawn:
        names = worker.defined(program.source)
        args = names["inputs"]()
        outputs = worker.tensors(names["f"](*args))
        results = worker.step(names["f"], args, [torch.ones_like(output) for output in outputs])
        assert (len(results) > len(outputs)) == program.trains
    assert {name for program in drawn for name in program.ops} == {op.__name__ for op in programs.OPS}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(torch.clone, ""), (lambda y: y * 1.01, "from float64"), (lambda y: y.mT.contiguous().mT, "layouts")],
)
def test_wrong_results_are_told_from_right_ones(modules, spoil, reason):
    programs, worker = modules
    program, x = programs.Program(0, (), False, "import torch\nf = lambda x: x.to(torch.float32) + 1"), torch.eye(4)
    found = worker.disagreement(program, [x], [], [spoil(x + 1)], [x + 1], 1)
    assert reason in found and bool(found) == bool(reason)
