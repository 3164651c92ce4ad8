"""`ingot demo`: one small GPT, trained eager and compiled from the same seed on the same batches."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor

from ingot.frontend import private
from ingot.tools.demo.model import Gpt, Size, python_reference
from ingot.tools.explain import explain

SIZES = {
    "cpu": Size(layers=2, width=128, context=64, batch=16),
    "cuda": Size(layers=6, width=384, context=256, batch=128),
}


@dataclass
class Trainee:
    model: Any
    optimizer: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @staticmethod
    def fresh(size: Size, device: str, compiled: bool) -> "Trainee":
        torch.manual_seed(0)
        model = Gpt(size).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.4 / size.width, fused=True)
        return Trainee(torch.compile(model, backend="ingot", fullgraph=True) if compiled else model, optimizer)

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # which waits for the device
        self.seconds.append(time.perf_counter() - start)

    @property
    def typical_seconds(self) -> float:
        return statistics.median(self.seconds[1:])


def computing_ops(work: Callable[[], object]) -> int:
    """How many ops it runs, besides those that only view or allocate."""
    ops: list[Any] = []
    with private.watching_ops(ops.append):
        work()
    return sum(not (op.is_view or "empty" in op.name() or op is torch.ops.aten._unsafe_view.default) for op in ops)


def compare(steps: int) -> None:
    console = Console(highlight=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]
    text = python_reference().to(device)
    eager, compiled = (Trainee.fresh(size, device, compiled) for compiled in (False, True))
    parameters = sum(parameter.numel() for parameter in eager.model.parameters())
    place = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    console.print(f"A GPT of {parameters:,} parameters learns Python's reference manual on the {place}.", markup=False)

    windows = text.unfold(0, size.context + 1, 1)
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("compiling", total=steps)
        for rows in torch.randint(len(windows), (steps, size.batch), device=device):
            batch = windows[rows]
            eager.step(batch)  # in turn, so that both meet the same noise
            compiled.step(batch)
            losses = f"loss: eager {eager.losses[-1]:.3f}, Ingot {compiled.losses[-1]:.3f}"
            progress.update(task, advance=1, description=losses)
        progress.update(task, description="counting kernels")
        report = explain(eager.model, batch)
        eager_calls = computing_ops(lambda: torch.autograd.grad(eager.model(batch), list(eager.model.parameters())))

    table = Table("", "eager", "Ingot", caption="Counts are of one forward and backward pass.")
    table.add_row("loss at step 1", *(f"{side.losses[0]:.4f}" for side in (eager, compiled)))
    table.add_row(f"loss at step {steps}", *(f"{side.losses[-1]:.4f}" for side in (eager, compiled)))
    table.add_row("first step, with any compiling", *(f"{side.seconds[0]:.2f} s" for side in (eager, compiled)))
    table.add_row("median step", *(f"{side.typical_seconds * 1e3:.1f} ms" for side in (eager, compiled)))
    table.add_row("generated kernels", "0", str(len(report.kernels)))
    table.add_row("library calls", str(eager_calls), str(len(report.library_calls)))
    console.print(table)
    console.print(f"Ingot's step runs at {eager.typical_seconds / compiled.typical_seconds:.2f}x eager's speed.")
