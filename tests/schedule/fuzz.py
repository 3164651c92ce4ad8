"""Draws programs, sizes and schedules together. Each case must be refused with a reason, or match eager.

python tests/schedule/fuzz.py --cases 20000                            # the simulator and the CPU
python tests/schedule/fuzz.py --place card --accepted 2000             # a real GPU, from every core
python tests/schedule/fuzz.py --first 4711 --cases 1 --verbose         # one case again
"""

import argparse
import multiprocessing
import os
import random
import re
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from fuzz_graphs import draw_program
from fuzz_steps import Drawer, follow_advice, is_quick

import ingot
from ingot.targets.cuda import CudaTarget

PLACES = {"cpu": ("cpu", "cpu"), "simulator": ("cpu", "sm_90a"), "card": ("cuda", "auto")}
PER_PROGRAM = 5  # cases share a program, since tracing it costs more than a schedule does
REASONED = re.compile(r"`\w+` cannot .+: .+\. [A-Z].+\.$", re.S)


@dataclass
class Subject:
    """A traced program. Its dims of the size `varying` are dynamic."""

    program: object
    s: ingot.Schedule
    place: str
    varying: int | None
    automatic: str | None


def draw_subject(number, place):
    rng = random.Random(f"program {number}")
    place = place if place != "both" else "cpu" if number % 4 == 3 else "simulator"
    device, target = PLACES[place]
    while True:
        planned = rng.random() < 0.25
        program = draw_program(rng, may_mutate=planned)
        args = program.arguments(0, device=device)
        varying = rng.choice(args[0].shape) if rng.random() < 0.2 else None
        most = (varying or 0) + rng.choice([0, 1, 7, 20])
        dynamic = {(at, dim): most for at, x in enumerate(args) for dim, n in enumerate(x.shape) if n == varying}
        make = partial(ingot.Schedule.automatic, kernel=0) if planned else ingot.Schedule
        with suppress(ingot.ScheduleError):  # it only takes views, or fixes the dynamic size
            s = make(program.function, *args, target=target, dynamic=dynamic)
            if len(s.stages) <= 12:
                return Subject(program, s, place, varying, str(s) if planned else None)


def draw_schedule(subject, seed):
    rng, s = random.Random(f"schedule {seed}"), subject.s
    drawer = Drawer(rng, s, subject.place != "cpu")
    styles = [drawer.from_a_reference] * 3 + [drawer.through_tiles] * 2 + [drawer.stage_by_stage, drawer.at_random]
    styles += [partial(drawer.edited, subject.automatic)] * 2 * (subject.automatic is not None)
    for _ in range(8):
        s.restart()
        rng.choice(styles)()
        if subject.place == "cpu" or is_quick(s):
            break


def check(subject, seed):
    """The first words of the refusal's reason, or None if the schedule was accepted and is right."""
    program, s = subject.program, subject.s
    as_planned = subject.automatic is not None and seed % PER_PROGRAM == 0
    s.restart(subject.automatic) if as_planned else draw_schedule(subject, seed)
    for patience in reversed(range(6)):
        try:
            kernel = s.compile()
            break
        except ingot.ScheduleError as refusal:
            assert not as_planned, f"an automatic schedule is refused: {refusal}"
            reason = reason_of(refusal)
            if not (patience and follow_advice(s, refusal)):
                return reason
    sizes = [subject.varying]
    if subject.varying and subject.automatic is None:
        sizes.append(random.Random(seed).randint(2, subject.varying))
    for size in sizes:
        make = partial(program.arguments, seed, resize=lambda n, size=size: size if n == subject.varying else n)
        ours, theirs = make(device=PLACES[subject.place][0]), make()
        try:
            expected = program.function(*theirs)
            found = kernel(*ours)
        except (RuntimeError, IndexError, ingot.Error) as error:
            if size != subject.varying and (type(error) is ingot.Error or "kernel" not in _frames(error)):
                continue  # the program does not take that size
            raise
        tolerance = {"rtol": 0, "atol": 0} if program.is_exact else {}
        torch.testing.assert_close([*found, *ours], [*expected, *theirs], check_device=False, **tolerance)
    return None


def reason_of(refusal):
    """Without its names and numbers, so that like refusals can be counted."""
    assert REASONED.match(str(refusal)), f"a refusal names no stage, reason or way out: {refusal}"
    return re.sub(r"`\w+`|\S*\d\S*|\S+\.[xyz]", "_", str(refusal).split(": ")[1].split(". ")[0])


def _frames(error):
    return " ".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))


def run(seeds, place, nvrtc=False, verbose=False):
    """How often each verdict came up, and a report on each failure."""
    verdicts, failures, subjects = Counter(), [], {}
    # The simulator needs no machine code, and NVRTC would take most of the time.
    with nullcontext() if nvrtc or place == "card" else mock.patch.object(CudaTarget, "build", lambda *_: b""):
        for seed in seeds:
            number, problem = seed // PER_PROGRAM, None
            try:
                subjects = {number: subjects.get(number) or draw_subject(number, place)}
                verdicts[check(subjects[number], seed) or "accepted"] += 1
            except Exception:
                verdicts["failed"] += 1
                problem = traceback.format_exc(limit=-4)
            if problem or verbose:
                report = f"case {seed}: {_describe(subjects.get(number))}\n{problem or ''}"
                failures.append(report) if problem else print(report)
    return verdicts, failures


def _describe(subject):
    if subject is None:
        return "could not be traced"
    kind = "automatic" if subject.automatic is not None else "by op"
    head = f"{subject.place}, {kind}, dynamic size {subject.varying}"
    parts = [head, *subject.program.operands, subject.program.source, subject.s.definition, subject.s, repr(subject.s)]
    return "\n".join(map(str, parts))


def _use_one_core():
    torch.set_num_threads(1)


def add_arguments(parser, cases):
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=cases)
    parser.add_argument("--accepted", type=int, help="stop once this many have been accepted")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count()))
    parser.add_argument("--verbose", action="store_true")


def run_in_processes(work, given):
    """Prints the failures and the totals of `work(seeds)`, and returns the totals."""
    seeds, size = range(given.first, given.first + given.cases), 2 * PER_PROGRAM
    batches = [seeds[at : at + size] for at in range(0, len(seeds), size)]
    verdicts, start = Counter(), time.monotonic()
    with multiprocessing.get_context("spawn").Pool(given.jobs, _use_one_core) as pool:
        for counts, failures in pool.imap_unordered(work, batches):
            verdicts += counts
            print(*failures, sep="\n", end="\n" * bool(failures), flush=True)
            if verdicts.total() % 1000 == 0:
                print(f"{verdicts.total()} cases so far, {count_accepted(verdicts)} accepted", flush=True)
            if given.accepted and count_accepted(verdicts) >= given.accepted:
                break
    for verdict, count in verdicts.most_common():
        print(f"{count:6} {verdict}")
    print(f"{verdicts.total()} cases in {time.monotonic() - start:.0f} s, of which {verdicts['failed']} failed")
    return verdicts


def count_accepted(verdicts, using=""):
    """A verdict may go on to list what the accepted schedule used."""
    accepted = (verdict for verdict in verdicts if verdict.startswith("accepted"))
    return sum(verdicts[verdict] for verdict in accepted if not using or using in verdict.split())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--place", choices=["both", *PLACES], default="both", help="both: the simulator and the CPU")
    parser.add_argument("--nvrtc", action="store_true", help="also compile what the simulator runs")
    add_arguments(parser, cases=20_000)
    given = parser.parse_args()
    verdicts = run_in_processes(partial(run, place=given.place, nvrtc=given.nvrtc, verbose=given.verbose), given)
    return bool(verdicts["failed"]) or 2 * verdicts["accepted"] < verdicts.total()


if __name__ == "__main__":
    sys.exit(main())
