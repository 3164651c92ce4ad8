"""Times a training step of ResNet-18 on contiguous tensors, under autocast: `python channels_last.py [--batch 128]`.

`ingot, as given` switches off the rule that runs convolutions channels-last. `off` is the distance from eager's loss.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from torch import nn

from ingot.frontend.fx_passes import channels_last

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, ROUNDS = 3, 5


def unit(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(unit(inputs, outputs, 3, stride), nn.ReLU(), unit(outputs, outputs, 3))
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet():
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(
        *stem, *map(Block, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    )


def step(run, model, x, labels):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = nn.functional.cross_entropy(run(x), labels)
    torch.autograd.grad(loss, list(model.parameters()))
    return loss


def milliseconds(*step_arguments):
    start = time.perf_counter()
    for _ in range(STEPS):
        loss = step(*step_arguments)
    loss.item()
    return (time.perf_counter() - start) / STEPS * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    batch = parser.parse_args().batch
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, x, labels = resnet(), torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    expected = step(model, model, x, labels).item()
    for name in ("eager", "ingot", "ingot, as given"):
        torch.compiler.reset()
        # A whole graph from the cache would not show the switch.
        run = model if name == "eager" else torch.compile(model, backend="ingot", options={"cache": False})
        with mock.patch.object(
            channels_last, "LEAST_CHANNELS", 1 << 30 if "given" in name else channels_last.LEAST_CHANNELS
        ):
            off = abs(step(run, model, x, labels).item() / expected - 1)
        median = statistics.median(milliseconds(run, model, x, labels) for _ in range(ROUNDS))
        print(f"{name:18}{median:8.2f} ms  off {off:.0e}", flush=True)


if __name__ == "__main__":
    main()
