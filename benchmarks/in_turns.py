"""Times many small programs. Several processes compile side by side, and then time theirs one process at a time.

A case has a `name`, a function `f`, and `arguments(t)`, which takes a `Make`. The timing is that of `scoreboard.py`.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from scoreboard import ROTATED_BYTES, compiled, error, race, sampler, size_of, tensors
from workloads import Make

JOBS = max(1, min(12, (os.cpu_count() or 1) * 3 // 4))
MOST_SLOWDOWN = 1.03


def card():
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def prepare(case, contenders, device):
    """The case as each contender compiles it, and how far each is from float64."""
    torch.manual_seed(0)
    args = case.arguments(Make(device))
    exact = tensors(case.f(*(a.double() if a.is_floating_point() else a for a in args)))
    runs = {name: compiled(case.f, contender) for name, contender in contenders.items()}
    return runs, {name: error(tensors(run(*args)), exact) for name, run in runs.items()}


def measure(case, runs, device):
    sets = [case.arguments(Make(device))]
    least_bytes = size_of((sets[0], case.f(*sets[0])))
    copies = 1 if device == "cpu" else max(2, min(12, math.ceil(ROTATED_BYTES / least_bytes)))
    sets += [case.arguments(Make(device)) for _ in range(copies - 1)]
    return race({name: sampler([partial(run, *args) for args in sets], device) for name, run in runs.items()})


def work(cases, contenders, prepare, measure, all_compiled, device_lock):
    """One process's share. A case that fails must not cost the rest of the run."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    limit = len(cases) * len(contenders) + 1
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = limit
    rows, ready = {case: {"name": case.name} for case in cases}, {}
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    for case in cases:
        try:
            ready[case], rows[case]["error"] = prepare(case, contenders, device)
            torch.cuda.empty_cache()
        except Exception as failure:
            rows[case]["failure"] = f"{failure!r:.300}"
    all_compiled.wait()
    with device_lock:
        for case, runs in ready.items():
            try:
                rows[case]["us"] = measure(case, runs, device)
                torch.cuda.empty_cache()
            except Exception as failure:
                rows[case]["failure"] = f"{failure!r:.300}"
    return list(rows.values())


def time_cases(cases, contenders, jobs, prepare=prepare, measure=measure):
    """A row for each case, with `us` and `error` under the names that `contenders` has as keys, or with `failure`."""
    jobs, context = min(jobs, len(cases)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        turns = {"all_compiled": manager.Barrier(jobs), "device_lock": manager.Lock()}
        share = partial(work, contenders=contenders, prepare=prepare, measure=measure, **turns)
        found = {row["name"]: row for rows in pool.map(share, [cases[at::jobs] for at in range(jobs)]) for row in rows}
    return [found[case.name] for case in cases]


def compare_choices(description, option, cases, is_wrong, **hooks):
    """The command line of a benchmark that holds an option's "auto" against its "library". Returns the exit status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--against", nargs="+", default=[], choices=["auto", "library", "ingot"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of cases")
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--json", help="append a line per case to this file")
    options = parser.parse_args()
    choices = list(dict.fromkeys(["auto", "library", *options.against]))
    cases = [case for case in cases if any(part in case.name for part in options.only)]
    if not cases or options.jobs < 1:
        parser.error("--only must match a case, and --jobs must be at least 1")

    def verdict(row):
        if "failure" in row:
            return f"FAILED {row['failure']}"
        if is_wrong(row["error"]):
            return f"WRONG {row['error']}"
        return "SLOWER" if row["us"]["auto"] > MOST_SLOWDOWN * row["us"]["library"] else ""

    rows = time_cases(cases, {choice: f"ingot:{option}={choice}" for choice in choices}, options.jobs, **hooks)
    print(f"{card()}, torch {torch.__version__}. Microseconds of {', '.join(choices)}; the speed-up of auto")
    width = max(len(case.name) for case in cases)
    for row in rows:
        times = "".join(f"{us:10.1f}" for us in row.get("us", {}).values())
        gain = f"{row['us']['library'] / row['us']['auto']:7.2f}" if "us" in row else ""
        print(f"{row['name']:{width}}{times}{gain} {verdict(row)}".rstrip())
    if gains := [row["us"]["library"] / row["us"]["auto"] for row in rows if "us" in row]:
        print(f"geometric mean {statistics.geometric_mean(gains):.3f}, least {min(gains):.3f}, of {len(gains)} cases")
    if options.json:
        with open(options.json, "a") as file:
            file.writelines(json.dumps(row | {"card": card()}) + "\n" for row in rows)
    return any(map(verdict, rows))
