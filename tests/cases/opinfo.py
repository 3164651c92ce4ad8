"""Run PyTorch's OpInfo samples through a torch.compile backend and compare with eager.

    python opinfo.py --backend NAME [--device cpu] [--dtype float32] [--samples 2]
                     [--shard I/N] [-k substring] [--import MODULE] [-v]

One OpInfo entry counts once and passes when all its chosen samples pass. A sample is left
out when it is random, uninitialised or sparse, or when eager or `aot_eager` fails on it, so
the total does not depend on the backend. Outputs and the inputs after the call are compared
(value, shape, dtype, device); strides and gradients are not. Compilation uses
fullgraph=True, so a graph break cannot pass as eager. The last line is `passed P of T`;
the exit status is 1 on any failure or when nothing ran. Needs numpy and expecttest.
"""

import argparse
import copy
import faulthandler
import importlib
import itertools
import logging
import os
import sys
import warnings

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

UNINITIALISED = ("empty", "new_empty", "resize_")  # name prefixes
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class RandomWatch(TorchDispatchMode):
    """Notes whether random numbers are drawn; the tag alone marks dropout-free attention too."""

    def __init__(self, device):
        super().__init__()
        self.rng = torch if device.type == "cpu" else torch.get_device_module(device)
        self.drew = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = self.rng.get_rng_state()
        out = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, self.rng.get_rng_state())
        return out


def choose_samples(op, device, dtype, count):
    """Evenly spread samples: the first ones of an entry are often 0-d or empty."""
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs(str(device), dtype), max(count, 200)))
    samples = [(i, s) for i, s in enumerate(samples) if not s.kwargs.get("dropout_p")]
    count = min(count, len(samples))
    return [samples[(2 * i + 1) * len(samples) // (2 * count)] for i in range(count)]


def run(op, sample, backend=None):
    """Call the op on a copy of the sample that keeps strides, offsets and aliasing."""
    args, kwargs = copy.deepcopy(((sample.input, *sample.args), sample.kwargs))
    target = op.op

    def call(args, kwargs):
        return target(*args, **kwargs)

    if backend is not None:
        torch.compiler.reset()
        call = torch.compile(call, backend=backend, fullgraph=True, dynamic=False)
    out = call(args, kwargs)
    return {"outputs": pytree.tree_leaves(out), "inputs": tensors_in((args, kwargs))}


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def compare(actual, expected, dtype):
    for kind in expected:
        for i, (got, want) in enumerate(zip(actual[kind], expected[kind], strict=True)):
            tol = 0.0
            if not isinstance(want, torch.Tensor):
                tol = TOLERANCE.get(dtype.to_real(), 1e-7) if type(want) is float else 0.0
            elif want.is_floating_point() or want.is_complex():
                tol = max(TOLERANCE.get(d.to_real(), 0.0) for d in (dtype, want.dtype))
            try:
                torch.testing.assert_close(got, want, rtol=tol, atol=tol, equal_nan=True)
            except (AssertionError, TypeError) as error:
                raise AssertionError(f"{kind}[{i}]: {error}") from None


def brief(error):
    text = " ".join(str(error).split()).split("Set TORCHDYNAMO_VERBOSE")[0]
    return f"{type(error).__name__}: {text[:300]}"


def check(op, name, args):
    """Return (samples run, failure lines, last reason for leaving a sample out)."""
    if op.name.startswith(UNINITIALISED):
        return 0, [], "uninitialised"
    try:
        samples = choose_samples(op, args.device, args.dtype, args.samples)
    except Exception as error:
        return 0, [], f"no samples: {brief(error)}"
    ran, failures, reason = 0, [], "no samples"
    for index, sample in samples:
        inputs = tensors_in((sample.input, sample.args, sample.kwargs))
        if any(t.layout != torch.strided for t in inputs):
            reason = "sparse"
            continue
        try:
            with RandomWatch(args.device) as watch:
                run(op, sample)
            if watch.drew:
                reason = "random"
                continue
            expected = run(op, sample)
            compare(run(op, sample, "aot_eager"), expected, args.dtype)
        except Exception as error:
            reason = f"eager or aot_eager fails: {brief(error)}"
            continue
        ran += 1
        try:
            compare(run(op, sample, args.backend), expected, args.dtype)
        except Exception as error:
            shapes = [tuple(t.shape) for t in inputs]
            failures.append(f"FAIL {name} sample {index} {shapes}: {brief(error)}")
    return ran, failures, reason


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", default=2, type=int, help="samples for each entry")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="I counts from 0")
    parser.add_argument("-k", default="", metavar="substring", help="filter on the entry's name")
    parser.add_argument("--import", dest="modules", action="append", default=[], metavar="MODULE")
    parser.add_argument("-v", action="store_true", help="name every entry and why it is skipped")
    args = parser.parse_args()
    args.dtype = getattr(torch, args.dtype, None)
    if not isinstance(args.dtype, torch.dtype):
        parser.error("--dtype is not a torch dtype")
    index, _, count = args.shard.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        parser.error("--shard takes I/N with 0 <= I < N")
    args.shard = slice(int(index), None, int(count))
    if args.samples < 1:
        parser.error("--samples is at least 1")
    sys.path.append(os.getcwd())
    for module in args.modules:
        importlib.import_module(module)
    if args.backend not in torch.compiler.list_backends(exclude_tags=()):
        parser.error(f"no backend named {args.backend!r}; --import loads a module that registers it")
    return args


def main():
    args = parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    from torch.testing._internal import common_methods_invocations as database

    # Dynamo cannot trace this reseeding wrapper, which would leave out attention, among others.
    database.wrapper_set_seed = lambda fn, *a, **k: fn(*a, **k)
    if not args.v:
        logging.disable(logging.CRITICAL)
    entries = sorted(
        ((".".join(filter(None, (op.name, op.variant_test_name))), op) for op in database.op_db),
        key=lambda entry: entry[0],
    )
    entries = [(name, op) for name, op in entries if args.k in name and op.supports_dtype(args.dtype, args.device.type)]
    passed = total = skipped = 0
    for name, op in entries[args.shard]:
        if args.v:
            print(f"run  {name}", flush=True)
        ran, failures, reason = check(op, name, args)
        for line in failures:
            print(line, flush=True)
        if ran:
            total += 1
            passed += not failures
        else:
            skipped += 1
            if args.v:
                print(f"skip {name}: {reason}", flush=True)
    print(f"skipped {skipped}")
    print(f"passed {passed} of {total}")
    return 0 if 0 < passed == total else 1


if __name__ == "__main__":
    sys.exit(main())
