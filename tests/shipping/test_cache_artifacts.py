"""`torch.compiler.save_cache_artifacts` and `load_cache_artifacts`."""

import shutil

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from ingot.runtime import cache


@pytest.fixture(autouse=True)
def nothing_recorded(monkeypatch):
    monkeypatch.setattr(cache, "_received", {})
    with CacheArtifactManager.with_fresh_cache():
        yield


def f(x):
    return (x * 3).softmax(-1).square().sum()


def step(place, folder):
    x = torch.randn(4, 9, device=place.device, requires_grad=True)
    compiled = place.compile(f, {"cache_dir": folder})
    torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled, f)))
    torch.compiler.reset()


@pytest.mark.parametrize("is_warm", [False, True])
def test_another_folder_needs_no_trace_and_no_build(place, tmp_path, monkeypatch, is_warm):
    if is_warm:
        step(place, tmp_path / "first")
        CacheArtifactManager.clear()
    step(place, tmp_path / "first")
    data, info = torch.compiler.save_cache_artifacts()
    assert info.ingot_artifacts
    monkeypatch.setattr("ingot.codegen.lower", None)
    monkeypatch.setattr("ingot.frontend.private.trace_autograd", None)
    assert torch.compiler.load_cache_artifacts(data).ingot_artifacts == info.ingot_artifacts
    step(place, tmp_path / "second")


def test_a_damaged_entry_is_a_miss(tmp_path):
    disk = cache.DiskCache(tmp_path / "first")
    disk.put("key", b"value")
    (entry,) = disk.entries()
    other = cache.DiskCache(tmp_path / "second")
    other.receive(entry.path.name, entry.path.read_bytes()[:-1] + b"x")
    other.receive("../name", entry.path.read_bytes())
    assert other.get("key") is None
    other.receive(entry.path.name, entry.path.read_bytes())
    assert other.get("key") == b"value"


SAVING = """
import pathlib, torch
torch.compile(lambda x: (x * 3).softmax(-1), backend="ingot")(torch.ones(4, 5))
pathlib.Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
"""
LOADING = """
import pathlib, torch
compiled = torch.compile(lambda x: (x * 3).softmax(-1), backend="ingot")
assert torch.compiler.load_cache_artifacts(pathlib.Path("artifacts").read_bytes()).ingot_artifacts
import ingot.codegen
ingot.codegen.lower = ingot.frontend.private.trace_autograd = None
torch.testing.assert_close(compiled(torch.ones(4, 5)), torch.full((4, 5), 0.2))
"""


def test_a_new_process_needs_no_import(tmp_path, new_process):
    """Both are new, since other tests leave marks on PyTorch's settings, which are in the key."""
    new_process(SAVING, with_nvrtc=True)
    shutil.rmtree(tmp_path / "absent")
    new_process(LOADING, with_nvrtc=True)
