"""The host's time for one call of a graph that is one small kernel: `python call_cost.py`.

The kernel takes less time than its launch, so the card is never waited for. It fails if Ingot takes more than 0.6 of
Inductor's time.
"""

import argparse
import sys
import time

import torch
from scoreboard import compiled, race

CALLS = 500
MOST_SHARE = 0.6


def f(x, y):
    return (x + y).relu()


def microseconds_per_call(run, args):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        run(*args)
    return (time.perf_counter() - start) * 1e6 / CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["eager", "inductor", "ingot"])
    options = parser.parse_args()
    args = [torch.randn(64, 64, device="cuda" if torch.cuda.is_available() else "cpu") for _ in range(2)]
    # Each gets a code object of its own, so that none pays for checking another's guards.
    runs = {name: compiled(type(f)(f.__code__.replace(), globals()), name) for name in options.against}
    for run in runs.values():
        torch.testing.assert_close(run(*args), f(*args))
    us = race({name: lambda run=run: microseconds_per_call(run, args) for name, run in runs.items()})
    for name, own in us.items():
        print(f"{name:26}{own:6.1f} us")
    return us.get("ingot", 0) > MOST_SHARE * us.get("inductor", float("inf"))


if __name__ == "__main__":
    sys.exit(main())
