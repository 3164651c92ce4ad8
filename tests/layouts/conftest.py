import pytest
import torch

import ingot.compiler
from ingot.runtime import host


@pytest.fixture(autouse=True)
def nan_in_fresh_memory(monkeypatch):
    """A pad that is read, or a zero that is never written, then shows in the result."""
    allocator = host.allocator

    def poisoning(device):
        def allocate(*layout):
            tensor = allocator(device)(*layout)
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
            return tensor

        return allocate

    monkeypatch.setattr(host, "allocator", poisoning)


@pytest.fixture
def programs(monkeypatch):
    """The programs that `torch.compile` makes during a test."""
    made, program = [], ingot.compiler.Program
    monkeypatch.setattr(ingot.compiler, "Program", lambda *given: made.append(program(*given)) or made[-1])
    return made
