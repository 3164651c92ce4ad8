"""Draws matmuls with schedules that use `pipeline`, `tensorize` and `defer`, and perturbs those.

Each case must be refused with a reason, or compile under NVRTC and match eager bit for bit.

python tests/schedule/fuzz_tensor_cores.py --cases 5000                        # in the simulator
python tests/schedule/fuzz_tensor_cores.py --place card --accepted 2000        # a real GPU, from every core
python tests/schedule/fuzz_tensor_cores.py --first 4711 --cases 1 --verbose    # one case again
"""

import argparse
import math
import os
import random
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from fuzz import PER_PROGRAM, add_arguments, count_accepted, reason_of, run_in_processes
from fuzz_edits import take_perturbed
from fuzz_eight_bit import draw_eight_bit_program
from fuzz_matmuls import Program, draw_program
from fuzz_steps import loops_around
from fuzz_tilings import draw_tiling

import ingot
from ingot.ir.contractions import contractions
from ingot.schedule import BLOCK_AXES, Schedule

FEATURES = "pipeline", "tensorize", "defer", "rfactor", "mma", "wgmma", "tma", "cluster"
MOST_SECONDS = 120  # of processor time for one case, after which it counts as hung
MOST_ITERATIONS = 1500  # that the simulator takes one after another
MOST_UNROLLED = 250


@dataclass
class Subject:
    program: Program
    s: ingot.Schedule
    device: str
    target: str


def is_eight_bit(number):
    return number % 4 == 3


def draw_subject(number, place):
    rng = random.Random(f"matmul {number}")
    draw, older = (draw_eight_bit_program, "sm_89") if is_eight_bit(number) else (draw_program, "sm_80")
    target = older if number % 5 == 4 else "auto" if place == "card" else "sm_90a"
    device = "cuda" if place == "card" else "cpu"
    while True:
        program = draw(rng)
        with suppress(ingot.ScheduleError), mock.patch.dict(os.environ, INGOT_MATMUL="ingot"):  # it has other kernels
            args = program.arguments(0, device)
            s = ingot.Schedule.automatic(program.function, *args, target=target, dynamic=program.dynamic)
            if contractions(s.stages[0].schedule.fusion.funcs):
                return Subject(program, s, device, target)


def draw_schedule(s, seed):
    rng, model = random.Random(f"tiling {seed}"), s.stages[0].schedule
    while True:
        draft = Schedule(model.fusion, model.machine)
        with suppress(ingot.ScheduleError):  # the steps so far are a schedule too
            draw_tiling(rng, draft)
        take_perturbed(rng, s, draft.steps)
        if is_quick(s):
            return


def is_quick(s):
    """Whether it is short to simulate and to compile. With a pipeline, the simulator takes the blocks one by one."""
    iterations = unrolled = 0
    for stage in s.stages:
        replaced = stage.tensorized.loops if stage.tensorized else ()
        loops = {loop: how for loop, how in loops_around(stage).items() if loop not in replaced}
        in_turn = ["serial", "unroll", "vector", *(BLOCK_AXES if any(each.slots for each in s.stages) else ())]
        iterations += math.prod(loop.extent.hi for loop, how in loops.items() if how in in_turn)
        unrolled += math.prod(loop.extent.hi for loop, how in loops.items() if how in ("unroll", "vector"))
    return iterations <= MOST_ITERATIONS and unrolled <= MOST_UNROLLED


def check(subject, seed):
    """The reason of a refusal, or "accepted" and what the schedule uses."""
    program, s = subject.program, subject.s
    draw_schedule(s, seed)
    try:
        kernel = s.compile()
    except ingot.ScheduleError as refusal:
        return reason_of(refusal)
    ours, theirs = program.arguments(seed, subject.device), program.arguments(seed)
    found, expected = kernel(*ours), program.reference(*theirs)
    torch.testing.assert_close([*found, *ours], [*expected, *theirs], check_device=False, rtol=0, atol=0)
    steps = str(s)
    return " ".join(["accepted", *(name for name in FEATURES if f".{name}(" in steps or f"'{name}'" in steps)])


@contextmanager
def time_limit():
    def interrupt(*_):
        raise TimeoutError(f"the case has taken {MOST_SECONDS} s of processor time")

    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextmanager
def allowing_tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def run(seeds, place="simulator", verbose=False):
    """How often each verdict came up, and a report on each failure."""
    verdicts, failures, subjects = Counter(), [], {}
    for seed in seeds:
        number = seed // PER_PROGRAM
        try:
            with time_limit(), allowing_tf32():
                subjects = {number: subjects.get(number) or draw_subject(number, place)}
                verdict = check(subjects[number], seed)
        except Exception:
            verdict = "failed"
            failures.append(f"case {seed}: {_describe(subjects.get(number))}\n{traceback.format_exc(limit=-4)}")
        verdicts[verdict] += 1
        if verbose and verdict != "failed":
            print(f"case {seed}: {_describe(subjects[number])}\n{verdict}")
    return verdicts, failures


def _describe(subject):
    if subject is None:
        return "could not be traced"
    return "\n".join(map(str, [subject.target, subject.program, subject.s.definition, subject.s, repr(subject.s)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--place", choices=["simulator", "card"], default="simulator")
    add_arguments(parser, cases=5000)
    given = parser.parse_args()
    verdicts = run_in_processes(partial(run, place=given.place, verbose=given.verbose), given)
    uses = ", ".join(f"{count_accepted(verdicts, name)} use {name}" for name in FEATURES)
    print(f"{count_accepted(verdicts)} accepted: {uses}")
    return bool(verdicts["failed"]) or 4 * count_accepted(verdicts) < verdicts.total()


if __name__ == "__main__":
    sys.exit(main())
