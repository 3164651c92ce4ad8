"""The programs of the first release's manual, lessons and example still run. They are taken from git's history."""

import runpy
from pathlib import Path

import pytest
import torch
from clones import ROOT, run
from manual import run_blocks

pytestmark = pytest.mark.slow

RELEASE = "eda7c95"
PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in ("architecture", "debugging", "extending", "options", "schedules", "tuning", "use")
    ),
]
# The upgrade steps of CHANGELOG.md. Nothing else may need a change.
UPGRADES = {
    "from ingot.ir.machine import GPUS": "from ingot.machines import gpu_tables",
    "GPUS[": "gpu_tables()[",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if run("git", "cat-file", "-e", f"{RELEASE}^{{commit}}", cwd=ROOT, check=False).returncode:
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    run("git", "archive", "--output", folder / "all.tar", RELEASE, "README.md", "docs", "examples", cwd=ROOT)
    run("tar", "-xf", "all.tar", cwd=folder)
    return folder


def test_no_page_with_a_program_is_left_out(release):
    with_programs = {page for page in release.rglob("*.md") if "```python" in page.read_text("utf-8")}
    assert with_programs == {release / name for name in PAGES}


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.usefixtures("command", "plant", "logging_restored")
def test_a_pages_programs_run(release, name, capsys):
    """They make their own assertions. What they print of the compiler's insides is free to change."""
    text = (release / name).read_text("utf-8")
    for old, new in UPGRADES.items():
        text = text.replace(old, new)
    page = Path("page.md")
    page.write_text(text, "utf-8")
    run_blocks(page, capsys, on_output=lambda shown, printed: None)


@pytest.mark.parametrize("name", ["pointwise", "reduction", "softmax", "matmul"])
def test_a_lessons_schedules_match_eager(release, name, place):
    checked_kernels = runpy.run_path(str(release / "docs/lessons/run.py"))["checked_kernels"]
    _, kernels = checked_kernels(name, place.device, place.target, small=True)
    assert len(kernels) > 1


def test_the_example_gives_eagers_tokens(release):
    from transformers import GPT2Config, GPT2LMHeadModel

    example = runpy.run_path(str(release / "examples/gpt2_generate.py"))
    sizes = {"vocab_size": 211, "n_positions": 32, "n_embd": 48, "n_layer": 1, "n_head": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None)).eval()
    prompt = torch.randint(1, 211, (1, 5))
    expected = example["greedy"](model, prompt, 6)
    assert example["unfused"](example["library_calls"](model, prompt)) == []
    example["compile_in_place"](model)
    assert torch.equal(example["greedy"](model, prompt, 6), expected)
