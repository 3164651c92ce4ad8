"""A backend's own compile time: `python compile_time.py --against inductor ingot --only softmax_4k gpt2_train`.

Each figure comes from a fresh process that has compiled one throwaway function. Cold starts from empty
caches; warm reuses them. What is subtracted is the time of a backend that only traces, decomposes and
partitions, so a warm figure can be negative where a cache skips some of that. `--jobs` runs
several processes side by side; they then compete for cores, so keep it well under their number. A name's
processes start together, and the warm ones when all the others have ended, so that they meet the same load.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "INGOT_CACHE_DIR")
LINE = "{name:22}{contender:12} tracing {tracing:5.2f} s, then cold {cold:+6.2f} s, warm {warm:+6.2f} s"


class Turns:
    """An unfused training step takes so much memory that the processes side by side run theirs one at a time."""

    def __init__(self):
        self.file, self.is_needed, self.waited = open(__file__), False, 0.0  # noqa: SIM115

    def take(self):
        if self.is_needed:
            start = time.perf_counter()
            fcntl.flock(self.file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - start

    def end(self):
        import torch

        torch.cuda.empty_cache()
        fcntl.flock(self.file, fcntl.LOCK_UN)
        self.waited = 0.0


def register_tracing_only(turns):
    import torch
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._decomp import core_aten_decompositions
    from torch._dynamo.backends.common import aot_autograd

    def as_it_stands(graph, _):
        turns.take()
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=as_it_stands,
        decompositions=core_aten_decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )
    torch._dynamo.register_backend(backend, name="tracing")


def first_call(name, contender, turns):
    import scoreboard
    import torch
    from workloads import WORKLOADS, Make

    device = "cuda" if torch.cuda.is_available() else "cpu"
    throwaway = torch.ones(8, 8, device=device, requires_grad=True)
    scoreboard.compiled(lambda x: (x @ x).cos().sum(), contender)(throwaway).backward()
    if name in WORKLOADS:
        f, args = WORKLOADS[name].build(Make(device))
        tangents = [torch.randn_like(o) for o in scoreboard.tensors(f(*args)) if o.requires_grad]
        eager, step = (
            lambda run=run: scoreboard.step(run, args, tangents) for run in (f, scoreboard.compiled(f, contender))
        )
    else:
        import models

        with torch.device(device):
            model, inputs = models.MODELS[name]()
        eager, step = (models.stepper(model, inputs, c) for c in ("eager", contender))
    turns.is_needed = name.endswith("_train")
    turns.take()
    eager()
    turns.end()
    start = time.perf_counter()
    step()
    first = time.perf_counter()
    step()
    seconds = (first - start - turns.waited) - (time.perf_counter() - first)
    turns.end()
    return seconds


def in_fresh_process(name, contender, caches):
    folder = os.path.join(caches, name[:200], contender)
    env = os.environ | {cache: os.path.join(folder, cache) for cache in CACHES} | {"CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, __file__, "--child", "--only", name, "--against", contender]
    seconds = float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])
    print(f"({name}, {contender}: {seconds:.2f} s)", file=sys.stderr, flush=True)  # in case the run is cut short
    return seconds


def first_calls(pairs, caches, jobs):
    """A finished future of the seconds for each name and contender."""
    with ThreadPoolExecutor(jobs) as pool:
        return {(name, contender): pool.submit(in_fresh_process, name, contender, caches) for name, contender in pairs}


def expand(names):
    """Each group becomes its workloads. No names at all mean every workload."""
    from workloads import WORKLOADS

    def members(name):
        return [member for member, workload in WORKLOADS.items() if workload.group == name] or [name]

    return [member for name in names or WORKLOADS for member in members(name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["inductor"])
    parser.add_argument("--only", nargs="+", help="workload, group or model names (default: every workload)")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run side by side")
    parser.add_argument("--together", action="store_true", help="one process compiles all the names, for one sum")
    parser.add_argument("--json", help="append a line per name and contender to this file")
    parser.add_argument("--caches", help="a new folder that keeps the caches, under NAME/CONTENDER")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        register_tracing_only(turns := Turns())
        print(sum(first_call(name, options.against[0], turns) for name in expand(options.only[0].split("+"))))
        return 0
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.caches and os.path.exists(options.caches):
        parser.error("--caches must not exist yet, or nothing would be cold")
    names, failed = ["+".join(options.only or expand(None))] if options.together else expand(options.only), False
    with tempfile.TemporaryDirectory() if options.caches is None else nullcontext(options.caches) as caches:
        cold = first_calls(product(names, (*options.against, "tracing")), caches, options.jobs)
        warm = first_calls(product(names, options.against), caches, options.jobs)
    for name, contender in warm:
        try:
            tracing = cold[name, "tracing"].result()
            row = {"name": name, "contender": contender, "tracing": tracing}
            row |= {"cold": cold[name, contender].result() - tracing, "warm": warm[name, contender].result() - tracing}
        except subprocess.CalledProcessError as failure:  # one broken name must not cost the rest of the run
            print(f"{name:22}FAILED {failure}", flush=True)
            failed = True
            continue
        print(LINE.format(**row), flush=True)
        if options.json:
            with open(options.json, "a") as file:
                print(json.dumps(row), file=file)
    return failed


if __name__ == "__main__":
    sys.exit(main())
