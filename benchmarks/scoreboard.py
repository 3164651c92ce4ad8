"""Times workloads side by side: `python scoreboard.py --against eager inductor inductor:max-autotune-no-cudagraphs`.

A contender is `eager`, `BACKEND`, `BACKEND:MODE` or `BACKEND:OPTION=VALUE,...` (`dynamic=true` goes to
`torch.compile` itself). On a GPU, each contender's calls are captured in a CUDA graph over input sets
that together exceed the L2 cache, and the graphs are replayed in turn, so the figure is device time.
`error` is the distance from a float64 run, relative to its norm, for the first call and for a replay
into spoilt outputs. `!` marks outputs whose dtypes or strides are not eager's. `floor` is the larger of
the least bytes over the measured copy rate and the matmul FLOPs over the measured peak.

A workload's function may state its own `flops` and `bytes`, where a mask or a narrow type makes them fewer. It may
also have an `expert`: the same computation as a specialist would write it. `CONTENDER@expert` runs that instead.
"""

import argparse
import ctypes
import gc
import importlib
import json
import math
import statistics
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Make

ROUNDS = 15
ROTATED_BYTES = 300e6


def keep_freed_memory():
    """Stops glibc from unmapping large blocks. Otherwise a CPU timing is mostly page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def size_of(tree):
    return sum(t.numel() * t.element_size() for t in tensors(tree))


def step(f, args, tangents):
    outputs = tensors(f(*args))
    wanted = [a for a in tensors(args) if a.requires_grad]
    if not wanted:
        return outputs
    gradients = torch.autograd.grad(outputs, wanted, [t.to(o.dtype) for t, o in zip(tangents, outputs)])
    return [o.detach() for o in outputs] + list(gradients)


def error(results, exact):
    distances = [((r.double() - e).norm() / e.double().norm()).item() for r, e in zip(results, exact, strict=True)]
    return max(math.inf if math.isnan(d) else d for d in distances)


def layouts(outputs):
    return [(t.dtype, t.shape, [s for s, n in zip(t.stride(), t.shape) if n > 1]) for t in tensors(outputs)]


def sampler(calls, device):
    """A function that runs `calls` once and returns microseconds per call."""
    if device == "cpu":

        def sample():
            start = time.perf_counter()
            for call in calls:
                call()
            return (time.perf_counter() - start) * 1e6 / len(calls)

        return sample

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        graph.kept = [call() for call in calls]

    def sample():
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    sample.results = graph.kept[0]
    return sample


def race(samplers, count=ROUNDS):
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(count)]
    return {name: statistics.median(r[name] for r in rounds) for name in samplers}


def ceilings(device):
    """Bytes and FLOPs per microsecond."""
    t = Make(device)
    source, a, b = t(t.rows(2**29)), t(t.rows(8192), t.rows(8192)), t(t.rows(8192), t.rows(8192))
    target = torch.empty_like(source)
    a @ b
    us = race(
        {"copy": sampler([lambda: torch.neg(source, out=target)], device), "mm": sampler([lambda: a @ b], device)}
    )
    return 2 * size_of(source) / us["copy"], 2 * len(a) ** 3 / us["mm"]


def compiled(f, contender, fullgraph=True):
    if contender == "eager":
        return f
    backend, _, rest = contender.partition(":")
    if "=" not in rest:
        return torch.compile(f, backend=backend, mode=rest or None, fullgraph=fullgraph, dynamic=False)
    pairs = (pair.split("=") for pair in rest.split(","))
    options = {
        key: json.loads(value) if value.isdigit() or value in ("true", "false") else value for key, value in pairs
    }
    dynamic = bool(options.pop("dynamic", False))
    return torch.compile(f, backend=backend, options=options or None, fullgraph=fullgraph, dynamic=dynamic)


def measure(build, contenders, device, rates):
    torch.manual_seed(0)
    f, args = build(Make(device))
    training = any(a.requires_grad for a in tensors(args))
    tangents = [torch.randn_like(o) for o in tensors(f(*args))] if training else []
    with nullcontext() if hasattr(f, "flops") else FlopCounterMode(display=False) as counter:
        results = step(f, args, tangents)
    least_bytes = getattr(f, "bytes", size_of((args, tangents, results)) + (size_of(args) if training else 0))
    widens = [a.is_floating_point() and a.element_size() > 1 for a in args]
    wide = [a.detach().double().requires_grad_(a.requires_grad) if w else a for a, w in zip(args, widens)]
    exact = step(f, wide, tangents)
    copies = 1 if device == "cpu" else max(4, min(12, math.ceil(ROTATED_BYTES / least_bytes)))
    sets = [args] + [build(Make(device))[1] for _ in range(copies - 1)]

    floor = max(least_bytes / rates[0], (counter.get_total_flops() if counter else f.flops) / rates[1])
    row = {"floor_us": floor, "first_call_s": {}, "error": {}, "layout_kept": {}}
    samplers = {}
    torch.compiler.reset()
    for contender in contenders:
        name, _, spelling = contender.partition("@")
        if spelling and not hasattr(f, spelling):
            continue
        run = compiled(getattr(f, spelling) if spelling else f, name)
        start = time.perf_counter()
        try:
            results = step(run, args, tangents)
        except Exception as failure:
            print(f"{contender} FAILED {failure!r:.300}", flush=True)
            continue
        row["first_call_s"][contender] = time.perf_counter() - start
        row["error"][contender] = error(results, exact)
        row["layout_kept"][contender] = layouts(run(*args)) == layouts(f(*args))
        step(run, args, tangents)
        sample = samplers[contender] = sampler([partial(step, run, s, tangents) for s in sets], device)
        if device == "cuda":
            for result in sample.results:
                result.fill_(77)
            sample()
            row["error"][contender] = max(row["error"][contender], error(sample.results, exact))
    return row | {"us": race(samplers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["eager", "inductor"])
    parser.add_argument("--only", nargs="+", help="workload or group names")
    parser.add_argument("--import", dest="modules", nargs="+", default=[], help="modules to import first")
    parser.add_argument("--json", help="append a line per workload to this file")
    options = parser.parse_args()
    for module in options.modules:
        importlib.import_module(module)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        keep_freed_memory()
    rates = ceilings(device)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}: copy {rates[0] / 1e3:.0f} GB/s, matmul {rates[1] / 1e6:.2f} TFLOP/s")
    print("per contender: microseconds, first call in seconds, error:", *options.against)
    for name, workload in WORKLOADS.items():
        if options.only and not {name, workload.group} & set(options.only):
            continue
        try:
            row = measure(workload.build, options.against, device, rates)
        except Exception as failure:  # one broken workload must not cost the rest of the run
            print(f"{name:22} FAILED {failure!r:.300}", flush=True)
            continue
        finally:
            gc.collect()
            torch.cuda.empty_cache()
        cells = (
            f"{row['us'][c]:9.1f} {row['first_call_s'][c]:5.1f}s {row['error'][c]:.0e}{' ' if row['layout_kept'][c] else '!'}"
            if c in row["us"]
            else f"{'-':>23}"
            for c in options.against
        )
        print(f"{name:22} floor {row['floor_us']:7.1f} |", " | ".join(cells), flush=True)
        if options.json:
            with open(options.json, "a") as file:
                print(
                    json.dumps({"name": name, "group": workload.group, "card": card, "gb_s": rates[0] / 1e3} | row),
                    file=file,
                )


if __name__ == "__main__":
    main()
