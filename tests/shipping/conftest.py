import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ingot
from ingot import codegen
from ingot.frontend import private
from ingot.targets.cuda import nvrtc


@pytest.fixture(autouse=True)
def aot_compile_enabled():
    with torch._dynamo.config.patch(enable_aot_compile=True):  # it is off in torch 2.11
        yield


@pytest.fixture
def no_compiler(monkeypatch):
    """From its call on, tracing, compiling a kernel and NVRTC all fail."""

    def refuse(*_, **__):
        raise AssertionError("a loaded function needed the compiler")

    def remove():
        for owner, name in ((private, "trace_autograd"), (codegen, "lower"), (nvrtc, "_library")):
            monkeypatch.setattr(owner, name, refuse)

    return remove


@pytest.fixture
def new_process(tmp_path):
    """Runs Python in `tmp_path`, with no NVRTC unless it is asked for, and a cache folder that does not exist."""

    def run(script, with_nvrtc=False):
        paths = [str(Path(ingot.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        settings = {"INGOT_CACHE_DIR": str(tmp_path / "absent"), "PYTHONPATH": os.pathsep.join(paths)}
        settings["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # PyTorch's saved guards hold it
        start = "" if with_nvrtc else "import sys; sys.modules['cuda.bindings.nvrtc'] = None\n"
        done = subprocess.run(
            [sys.executable, "-c", start + script],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    return run
