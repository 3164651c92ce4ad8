"""Runs seeded random losses after a projection, in chunks of a few rows, against float64.

python fuzz_losses.py --seeds 0:1000 [--workers N] [--record FILE]      on the CPU
python fuzz_losses.py --seeds 0:200 --target sm_90a                     in the simulator
python fuzz_losses.py --seeds 0:200 --device cuda                       on a card
"""

import argparse
import random
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from loss_cases import HEADS, LOSSES, Case, Watched, long_rows

sys.path.insert(0, str(Path(__file__).parents[1] / "cases"))
import sweep
from fuzz_programs import seeds

MARGIN = 1.5  # over eager's error, which on a few elements is noisy


def draw(seed):
    """A case, and the rows of a chunk. One case in five has no chunks."""
    rng = random.Random(seed)
    batch, length = rng.choice([2, 3, 4]), rng.choice([8, 13, 16, 33])
    case = Case(
        rng.choice(list(LOSSES)),
        rng.choice(list(HEADS)),
        batch,
        length,
        width=rng.choice([16, 24, 37, 64]),
        classes=rng.choice([batch * length, 128, 203, 1000]),
        dtype=rng.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16, torch.float64]),
        widens=rng.random() < 0.75,
        has_bias=rng.random() < 0.3,
        shifts=rng.random() < 0.3,
        trained=rng.choice([Case.trained, Case.trained, Case.trained, ("x",), ("weight", "bias"), ()]),
        scale=rng.choice([1.0, 0.37, -3.0]),
        dynamic=rng.random() < 0.25,
    )
    return case, rng.choice([0, 4, 7, 8, batch * length - 1])


def run(seed, target="auto", device="cpu"):
    """Returns the phases that have a loop."""
    case, rows = draw(seed)
    torch.compiler.reset()
    uses_epilogues = seed % 2 and (target, device) != ("auto", "cpu")
    if uses_epilogues:  # with more rows than a skinny matmul has
        case, rows = replace(case, length=case.length + 32), 0 if rows < 8 else 66
    options = {"matmul": "ingot", "cache": False} if uses_epilogues else {}
    compiled = Watched(case.f, target=target, loss_rows=rows, **options)
    with long_rows() if uses_epilogues else nullcontext():
        case.check(compiled, device, seed, MARGIN)
    return compiled.loops


def check(args, name):
    try:
        run(int(name), args.target, args.device)
    except Exception as error:
        return sweep.failure(draw(int(name)), error)
    return sweep.verdict("pass")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0:100", type=seeds)
    parser.add_argument("--target", default="auto")
    sweep.add_arguments(parser)
    args = parser.parse_args()
    return sweep.run(partial(check, args), [str(seed) for seed in args.seeds], args)


if __name__ == "__main__":
    sys.exit(main())
