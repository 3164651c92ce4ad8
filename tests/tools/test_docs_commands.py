"""The manual's lines that install, test or time the project. They run in bash, in a clone, with no network."""

import os
import re
import shlex
import sysconfig
from pathlib import Path

import pytest
from clones import ROOT, clone, environment, run
from manual import PAGES, blocks, calls_ingot, commands

# One quick test and one slow one stand for the suite, which would otherwise run itself.
ONE_FILE = "PYTEST='.venv/bin/pytest -q tests/tools/test_install.py -k \"every_file or kernel_diff\"'"
# What is added to a line that holds these words, to make it as small as it gets. The last of two equal flags wins.
SMALLEST = {
    "make test": ONE_FILE,
    "make sweep": ONE_FILE,
    "benchmarks/cliffs.py": "--seeds 0:2",
    "benchmarks/models.py": "--against eager ingot --only bert_infer --rounds 1",
    "benchmarks/scoreboard.py": "--against eager ingot --only add_row_sum",
    "scripts/kernel_diff.py": "--only bias_gelu",
    "tests/attention/fuzz_attention.py": "--seeds 1:2 --workers 0",
    "tests/losses/fuzz_losses.py": "--seeds 0:1 --workers 0",
    "tests/cases/fuzz_plans.py": "--seeds 0:2 --workers 0",
    "tests/schedule/fuzz_tensor_cores.py": "--cases 5 --jobs 1",
    "tests/cases/accuracy.py": "--every 1000003 --dtype float32",
    "tests/cases/fuzz_programs.py": "--seeds 0:3 --workers 0",
    "tests/cases/opinfo.py": "--shard 0/2000 --samples 2 --workers 0",
    "tests/schedule/fuzz.py": "--cases 20 --jobs 1",
    "tests/strategies/test_cpu_strategies.py": "-k equal_terms",
    "tests/targets/cpu/test_cpu_math.py": "-k tanh",
}
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "false", "HF_HUB_OFFLINE": "1"}  # to pip, "false" means off
TOOLS = ("lint-imports", "mypy", "pytest", "ruff")

BLOCKS = [
    lines
    for page in PAGES
    for block in blocks(page)
    if block.info == "sh" and (lines := [line for line in commands(block) if not calls_ingot(line)])
]


def marks_of(line):
    if "scripts/gpu.sh" in line:
        return [pytest.mark.skip(reason="needs an NVIDIA GPU to itself, since it holds its times against targets")]
    return [pytest.mark.gpu, pytest.mark.slow] if re.search("--device cuda|--place card", line) else []


def runs():
    """A line that needs a card stands alone. The others of a block go together, since one may read another's file."""
    for lines in BLOCKS:
        yield from (pytest.param([line], id=line, marks=marks_of(line)) for line in lines if marks_of(line))
        if anywhere := [line for line in lines if not marks_of(line)]:
            yield pytest.param(anywhere, id=anywhere[0], marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "checkout"
    clone(folder, "Makefile", "benchmarks", "docs", "examples", "requirements", "tests")
    programs = environment(folder / ".venv") / "bin"
    for tool in TOOLS:  # a borrowed package does not bring its programs along
        (programs / tool).symlink_to(Path(sysconfig.get_path("scripts"), tool))
    (programs / "pip").write_text(f'#!/bin/sh\nexec "{programs}/python" -m pip "$@"\n')  # it must install here
    (programs / "pip").chmod(0o755)
    return folder


@pytest.mark.parametrize("lines", list(runs()))
def test_the_lines_run(lines, checkout):
    paths = {"PATH": f"{checkout / '.venv/bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(checkout / "src")}
    for line in lines:
        smaller = " ".join([line, *(flags for words, flags in SMALLEST.items() if words in line)])
        done = run("bash", "-c", smaller, cwd=checkout, **paths, **OFFLINE)
        assert "FAILED" not in done.stdout  # a benchmark says so, and goes on


@pytest.mark.parametrize("line", sorted({line for lines in BLOCKS for line in lines if not line.startswith("pip ")}))
def test_what_a_line_names_exists(line):
    """Quick, and the only check of a line that cannot run here."""
    words = [word for word in shlex.split(line) if not re.match("[A-Z_]+=", word)]
    if words[0] == "make":
        run(*words, "--dry-run", cwd=ROOT)
    elif words[0] == "scripts/gpu.sh":
        run(*words, "--help", cwd=ROOT)  # it stops at a word before this that is no stage
    else:
        script = next(ROOT / word for word in words if word.endswith(".py"))
        text = script.read_text()
        text += "".join(each.read_text() for each in script.parent.glob("*.py") if f"import {each.stem}\n" in text)
        assert [word for word in words if word.startswith("--") and word not in text] == []
