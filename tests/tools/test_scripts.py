"""The scripts around the benchmarks, with stand-ins for the processes that they start."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpu_script(tmp_path):
    """Runs scripts/gpu.sh with a `python` that prints its arguments, and fails when it is asked to run pytest."""
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "python $*"\n[ "$2" != pytest ]\n')
    python.chmod(0o755)
    settings = {"PYTHON": str(python), "RESULTS": "my results", "JOBS": "3", "AGAINST": "eager ingot"}

    def run(*words):
        command = ["bash", ROOT / "scripts/gpu.sh", *words]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)

    return run


def test_names_go_to_the_stage_before_them(gpu_script, tmp_path):
    done, results = (
        gpu_script("scoreboard", "rope", "memory", "models", "compile-time", "rope"),
        tmp_path / "my results",
    )
    assert done.returncode == 0
    install, *commands = (line for line in done.stdout.splitlines() if line.startswith("python"))
    assert "--no-index --no-deps --no-build-isolation" in install
    assert commands == [
        f"python benchmarks/scoreboard.py --json {results}/scoreboard.jsonl --against eager ingot --import frontier"
        " --only rope memory",
        f"python benchmarks/judge.py {results}/scoreboard.jsonl rope memory",
        f"python benchmarks/models.py --json {results}/models.jsonl --against eager ingot",
        f"python benchmarks/compile_time.py --json {results}/compile_time.jsonl --jobs 3 --against ingot --only rope",
    ]
    assert (results / "log.txt").read_text() == done.stdout


def test_only_a_zoo_with_names_knows_the_other_models(gpu_script):
    whole, named = (line for line in gpu_script("zoo", "zoo", "unseen").stdout.splitlines() if "zoo.py" in line)
    assert "more_models" not in whole
    assert named.endswith("--import more_models --only unseen")


def test_a_model_that_stalls_shows_where_and_fails(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "stalling.py").write_text(
        "import threading\nfrom zoo_models import member\n@member('odd')\ndef stuck():\n    threading.Event().wait()\n"
    )
    command = [sys.executable, ROOT / "benchmarks/zoo.py", "--import", "stalling", "--only", "odd", "--seconds", "2"]
    settings = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert done.stdout.split()[-2:] == ["stuck", "FAILED"]
    assert 'stalling.py", line 5 in stuck' in done.stderr


def test_a_failed_stage_fails_the_run_and_spares_the_others(gpu_script):
    done = gpu_script()
    assert done.returncode == 1
    assert "compile_time.py" in done.stdout
    assert done.stdout.endswith("failed stages: tests\n")


@pytest.mark.parametrize("words", [["scorebord"], ["tests", "rope"]])
def test_an_unknown_stage_stops_everything(gpu_script, words):
    done = gpu_script(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"unknown stage: {words[-1]}" in done.stderr


def test_compile_times_are_measured_side_by_side_and_reported_in_order(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import compile_time

    together = threading.Barrier(2, timeout=60)

    def in_fresh_process(name, contender, folder):
        if name == "broken":
            raise subprocess.CalledProcessError(1, name)
        if contender == "tracing":
            together.wait()
        return 1.0 if contender == "tracing" else 1.0 + len(name)

    monkeypatch.setattr(compile_time, "in_fresh_process", in_fresh_process)
    flags = ["--jobs", "2", "--against", "ingot", "--json", str(tmp_path / "out"), "--only", "rope", "broken", "swiglu"]
    monkeypatch.setattr(sys, "argv", ["compile_time.py", *flags])
    assert compile_time.main() == 1
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [(row["name"], row["cold"]) for row in rows] == [("rope", 4.0), ("swiglu", 6.0)]
