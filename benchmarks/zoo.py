"""Times the zoo: `python zoo.py --against eager inductor ingot --jobs 8 --json zoo.jsonl`.

Each model has a process. `--jobs` of them compile side by side, and are then measured one at a time. A case that
wants CUDA graphs gets `reduce-overhead`. `off` is the distance of the result, or of all gradients, from a float32
eager run, relative to its norm. `busy` is the time in kernels, `kinds` splits it by who wrote them, and `top` lists
the longest. `estimates` is for `estimates.py`. `first` includes tracing, and is rough because the processes share the cores.
A model that takes over `--seconds` to compile, or to be measured, prints its threads' stacks and fails.
"""

import argparse
import copy
import faulthandler
import importlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter

import torch
from estimates import beside_measured, predicting
from scoreboard import compiled
from zoo_models import ZOO

ROUNDS, STEPS = 7, 3
KINDS = {
    "generated": r"^(ingot_|triton_)",
    "attention": r"sdpa|fmha|flash|[aA]ttention|cudnn::fusion",
    "convolution": r"conv|fprop|dgrad|wgrad|cudnn|nchw|nhwc",
    "matmul": r"nvjet|gemm|gemv|cutlass|cublas|splitK",
    "other": r"",
}


def stepper(case, contender, model=None, inputs=None):
    model, inputs = case.model if model is None else model, inputs or case.inputs
    mixed = case.autocast and model is case.model and next(model.parameters()).dtype == torch.float32
    if case.cuda_graphs and contender != "eager" and ":" not in contender:
        contender += ":reduce-overhead"
    run = compiled(lambda: case.run(model, **inputs), contender, fullgraph=False)
    weights = [p for p in model.parameters() if p.requires_grad]

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed), torch.set_grad_enabled(case.training):
            result = run()
        return (
            [g for g in torch.autograd.grad(result, weights, allow_unused=True) if g is not None]
            if case.training
            else [result]
        )

    return step


def timed(step, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def distance(results, exact):
    errors = torch.stack([(r.float() - e).norm() for r, e in zip(results, exact, strict=True)])
    return (errors.norm() / torch.stack([e.norm() for e in exact]).norm()).item()


def extra_gb(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def kernel_times(step, predicted):
    """A kernel may start while its predecessor drains, so it counts from when that has ended."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, STEPS)
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    ms, counts, kinds, ended = Counter(), Counter(), Counter(), 0
    for event in sorted(events, key=lambda e: e.time_range.end):
        ms[event.key] += (event.time_range.end - max(event.time_range.start, ended)) / 1e3 / STEPS
        counts[event.key] += 1
        ended = event.time_range.end
    for name, own in ms.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += own
    launches = {name: count // STEPS for name, count in counts.items()}
    top = [(round(own, 3), launches[name], name[:130]) for name, own in ms.most_common(12)]
    estimates = beside_measured(predicted, {name: 1e3 * own for name, own in ms.items()}, launches)
    return {"busy": ms.total(), "launches": len(events) // STEPS, "kinds": kinds, "top": top, "estimates": estimates}


def work(name, contenders, seconds):
    faulthandler.dump_traceback_later(seconds, exit=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        case = ZOO[name][1]()
    case.model.train(case.training)
    steps, rows, predicted = {}, {}, {}
    for contender in contenders:
        try:
            step = stepper(case, contender)
            with predicting("cuda") as predicted[contender]:
                rows[contender] = {"first": 0 if contender == "eager" else timed(step, 1)}
            steps[contender] = step
        except Exception as failure:
            rows[contender] = {"failed": f"{failure!r:.1500}"}
        torch.cuda.empty_cache()
    faulthandler.cancel_dump_traceback_later()
    print("READY", flush=True)
    input()
    faulthandler.dump_traceback_later(seconds, exit=True)
    wide = {key: t.float() if t.is_floating_point() else t for key, t in case.inputs.items()}
    exact = stepper(case, "eager", copy.deepcopy(case.model).float(), wide)()
    for contender, step in steps.items():
        timed(step, 3)
        rows[contender] |= {"off": distance(step(), exact), "extra_gb": extra_gb(step)}
    rounds = [
        {contender: timed(step, 20 if case.cuda_graphs else STEPS) for contender, step in steps.items()}
        for _ in range(ROUNDS)
    ]
    for contender, step in steps.items():
        rows[contender] |= {"ms": statistics.median(r[contender] for r in rounds) * 1e3}
        rows[contender] |= kernel_times(step, predicted[contender])
    print(
        "RESULT",
        json.dumps({"name": name, "group": ZOO[name][0], "card": torch.cuda.get_device_name(), "rows": rows}),
        flush=True,
    )


def line_with(word, worker):
    return next((line[len(word) :] for line in worker.stdout if line.startswith(word)), None)


def cell(row):
    if "failed" in row:
        return "FAILED " + row["failed"][:80]
    return f"{row['ms']:7.2f} {row['busy']:7.2f} {row['first']:4.0f}s {row['extra_gb']:4.1f} {row['off']:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["eager", "inductor"])
    parser.add_argument("--only", nargs="+", help="model or group names")
    parser.add_argument("--import", dest="modules", nargs="+", default=[], help="modules to import first")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--json", help="append a line per model to this file")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for module in options.modules:
        importlib.import_module(module)
    if options.worker:
        work(options.worker, options.against, options.seconds)
        return

    names = [name for name, (group, _) in ZOO.items() if not options.only or {name, group} & set(options.only)]
    print("per contender: ms, ms busy, first step, extra GB, off:", *options.against)
    for start in range(0, len(names), options.jobs):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {
            n: subprocess.Popen([sys.executable, *sys.argv, "--worker", n], **pipes)
            for n in names[start : start + options.jobs]
        }
        ready = {name: line_with("READY", worker) for name, worker in workers.items()}
        for name, worker in workers.items():
            if ready[name]:
                print(file=worker.stdin, flush=True)
            result = line_with("RESULT", worker)
            worker.wait()
            print(
                f"{name:26}",
                " | ".join(map(cell, json.loads(result)["rows"].values())) if result else "FAILED",
                flush=True,
            )
            if result and options.json:
                with open(options.json, "a") as file:
                    file.write(result.lstrip())


if __name__ == "__main__":
    main()
