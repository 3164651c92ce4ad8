"""What every test shares: a cache of its own, a fresh Dynamo, and the places where kernels run."""

import os
import sys
from dataclasses import dataclass, replace

import pytest
import torch


@dataclass(frozen=True)
class Place:
    """Where a compiled function runs: tensors go on `device`, and kernels are made for `target`."""

    name: str
    device: str
    target: str

    @property
    def options(self):
        return {"target": self.target}

    def compile(self, f, options=None, **keywords):
        return torch.compile(f, backend="ingot", options=self.options | (options or {}), **keywords)


PLACES = [
    pytest.param(Place("cpu", "cpu", "cpu"), id="cpu"),
    pytest.param(Place("simulator", "cpu", "sm_90a"), id="simulator"),
    pytest.param(Place("card", "cuda", "auto"), id="card", marks=pytest.mark.gpu),
]


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


@pytest.fixture
def small_donations(monkeypatch):
    """Every machine's table lets a backward overwrite a saved tensor, however small."""
    from ingot import compiler

    def machine_for(device, options, stock=compiler.machine_for):
        machine = stock(device, options)
        memory = replace(machine.planning.memory, least_donated_bytes=0)
        return replace(machine, planning=replace(machine.planning, memory=memory))

    monkeypatch.setattr(compiler, "machine_for", machine_for)


def pytest_configure():
    import ingot.frontend.backend  # noqa: F401  (a module that a test imported first would keep that test's patches)

    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))  # two, so that kernels still share work


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def same_numbers():
    """Whichever tests came before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_dynamo(request):
    """Tests share kernels, but no test gets a whole graph from the cache that another has compiled."""
    with torch.compiler.config.patch(cache_key_tag=request.node.nodeid):
        yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
