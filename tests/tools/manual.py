"""The pages of the manual, and their code blocks."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from clones import ROOT
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from ingot.tools.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def commands(block):
    """The lines of a shell block, without their comments."""
    return [command for line in block.content.splitlines() if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def calls_ingot(command):
    return command.startswith("ingot ")


def ingot(line, status):
    torch.compiler.reset()
    result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def run_blocks(page, capsys, on_output):
    namespace = {"__name__": "__main__"}
    printed = ""
    for block in blocks(page):
        match shlex.split(block.info):
            case ["python"]:
                exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)
                printed = capsys.readouterr().out
            case ["python", title]:
                Path(title.removeprefix("title=")).write_text(block.content)
            case ["sh", *fails]:
                printed = "".join(ingot(line, len(fails)) for line in commands(block) if calls_ingot(line))
            case ["toml", title]:
                Path(title.removeprefix("title=")).write_text(block.content)
            case ["text", "output"]:
                on_output(block.content, printed)
            case ["text", "diagram"]:
                pass
            case _:
                pytest.fail(f"line {block.map[0] + 1} starts a block that nothing checks")
