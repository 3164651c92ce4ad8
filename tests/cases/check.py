"""Compare a torch.compile backend with eager PyTorch on a file of cases.

    python check.py FILE --backend NAME [--device cpu] [-k substring] [--import MODULE]

A case is `def case_<name>(device)` returning `(f, [args_tuple, ...])`. It is built twice from
one seed, so both sides get the same strides, offsets and aliasing. All tuples go through one
compiled function (fullgraph=True, so nothing passes by falling back to the interpreter).
Optional attributes on `f`: `f.dynamic = True` compiles with dynamic=True, and
`f.tol = (rtol, atol)` replaces the floating-point tolerance. Integers and bools are exact.

Compared: values, dtypes, shapes, devices, strides of dims > 1, the whole storage behind each
input, which outputs alias which inputs or each other, and gradients. The comparison comes after
the last call, so a result that a later call overwrites is caught too.

Cases run in a worker process: a crash or a hang fails one case and the rest still run.
Prints a line per failure, then `passed P of T`; exits 1 on any failure, 2 on a usage error.
"""

import argparse
import faulthandler
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings

SEED = 20240


def brief(error):
    return " ".join(str(error).split())[:300]


def tensors(tree):
    import torch
    from torch.utils._pytree import tree_leaves

    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]


def compare_values(what, got, want, tol):
    import torch

    if not (want.is_floating_point() or want.is_complex()):
        tol = (0, 0)
    elif tol is None:
        tol = (1e-5, 1e-5) if want.dtype == torch.float32 else (None, None)
    try:
        torch.testing.assert_close(got.detach(), want.detach(), rtol=tol[0], atol=tol[1], equal_nan=True)
    except AssertionError as error:
        yield f"{what} values: {brief(error)}"


def compare(what, got, want, tol, strides=True):
    import torch

    if not (isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor)):
        if type(got) is not type(want) or (got != want and repr(got) != repr(want)):
            yield f"{what} is {brief(repr(got))}, expected {brief(repr(want))}"
        return
    for field in ("dtype", "shape", "device", "requires_grad"):
        if getattr(got, field) != getattr(want, field):
            yield f"{what} {field}: {getattr(got, field)}, expected {getattr(want, field)}"
            return
    yield from compare_values(what, got, want, tol)
    if (
        strides
        and want.numel()
        and any(n > 1 and a != b for n, a, b in zip(want.shape, got.stride(), want.stride(), strict=False))
    ):
        yield f"{what} strides: {got.stride()}, expected {want.stride()}"


def whole_storage(t):
    return t.detach().as_strided((t.untyped_storage().nbytes() // t.element_size(),), (1,), 0)


def aliases(outputs, inputs):
    """For each output, {name of an input or earlier output on the same storage: byte distance}."""
    seen = [(f"input {i}", t) for i, t in enumerate(inputs)]
    found = []
    for i, out in enumerate(outputs):
        base = out.untyped_storage().data_ptr()
        found.append(
            {
                name: out.data_ptr() - t.data_ptr()
                for name, t in seen
                if out.numel() and t.numel() and t.untyped_storage().data_ptr() == base
            }
        )
        seen.append((f"output {i}", out))
    return found


def call(f, args):
    """Run forward and, where inputs require grad, backward with seeded cotangents."""
    import torch

    out = f(*args)
    leaves = [t for t in tensors(args) if t.requires_grad]
    roots = [t for t in tensors(out) if t.requires_grad]
    grads = ()
    if leaves and roots:
        rng = torch.Generator().manual_seed(SEED)
        seeds = [(torch.randint(1, 9, t.shape, generator=rng) / 4).to(t.device, t.dtype) for t in roots]
        grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True, materialize_grads=True)
    for device in {t.device for t in tensors((args, out)) if t.is_cuda}:
        torch.cuda.synchronize(device)
    return args, out, grads


def compare_call(got, want, tol):
    from torch.utils._pytree import tree_flatten

    (got_args, got_out, got_grads), (want_args, want_out, want_grads) = got, want
    (got_flat, got_spec), (want_flat, want_spec) = tree_flatten(got_out), tree_flatten(want_out)
    if got_spec != want_spec:
        yield f"output structure: {brief(got_spec)}, expected {brief(want_spec)}"
        return
    for i, (g, w) in enumerate(zip(got_flat, want_flat, strict=False)):
        yield from compare(f"output {i}", g, w, tol)
    got_in, want_in = tensors(got_args), tensors(want_args)
    for i, (g, w) in enumerate(zip(got_in, want_in, strict=False)):
        problems = list(compare(f"input {i}", g, w, tol))
        yield from problems or compare_values(f"input {i} storage", whole_storage(g), whole_storage(w), tol)
    for i, (g, w) in enumerate(
        zip(aliases(tensors(got_out), got_in), aliases(tensors(want_out), want_in), strict=False)
    ):
        if g != w:
            yield f"output {i} aliases {g or 'nothing'}, expected {w or 'nothing'}"
    if len(got_grads) != len(want_grads):
        yield f"{len(got_grads)} gradients, expected {len(want_grads)}"
    for i, (g, w) in enumerate(zip(got_grads, want_grads, strict=False)):
        yield from compare(f"gradient {i}", g, w, tol, strides=False)


def run_case(case, backend, device):
    """Return (problems, whether an exception was raised)."""
    import torch

    stage = "eager"
    try:
        torch.compiler.reset()
        torch.manual_seed(SEED)
        f, calls = case(device)
        if not calls:
            return ["the case has no argument tuples"], False
        want = [call(f, args) for args in calls]
        torch.manual_seed(SEED)
        f, calls = case(device)
        compiled = torch.compile(f, backend=backend, fullgraph=True, dynamic=getattr(f, "dynamic", None))
        got = []
        for i, args in enumerate(calls):
            stage = f"call {i}"
            got.append(call(compiled, args))
        stage = "comparison"
        tol = getattr(f, "tol", None)
        return [
            f"call {i}: {p}" for i, pair in enumerate(zip(got, want, strict=False)) for p in compare_call(*pair, tol)
        ], False
    except Exception as error:
        return [f"{stage} raised {type(error).__name__}: {brief(error)}"], True


def worker(opts):
    """Write the case names, then one list of problems per finished case, as JSON lines."""
    import torch

    warnings.simplefilter("ignore")
    sys.path.append(os.getcwd())
    for module in opts.imports:
        importlib.import_module(module)
    torch._dynamo.lookup_backend(opts.backend)
    torch._dynamo.config.suppress_errors = False
    spec = importlib.util.spec_from_file_location("cases_under_check", opts.file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cases = [(n[5:], c) for n, c in vars(module).items() if n.startswith("case_") and callable(c) and opts.k in n]
    with open(opts.worker, "w", buffering=1) as report:
        print(json.dumps([name for name, _ in cases]), file=report)
        for _, case in cases[opts.skip :]:
            faulthandler.dump_traceback_later(opts.timeout, exit=True)
            problems, raised = run_case(case, opts.backend, opts.device)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(problems), file=report)
            if raised and opts.device != "cpu":  # a device error can poison the context: start afresh
                print(json.dumps(None), file=report)
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--backend", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-k", default="", metavar="SUBSTRING", help="only cases whose name contains this")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import first, e.g. to register the backend (repeatable)",
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds per case (default 300)")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--skip", type=int, default=0, help=argparse.SUPPRESS)
    opts = parser.parse_args()
    if opts.worker:
        return worker(opts)

    names, done, passed, unclean = None, 0, 0, False
    while names is None or done < len(names):
        with tempfile.NamedTemporaryFile("r") as report:
            command = [sys.executable, __file__, *sys.argv[1:], "--worker", report.name, "--skip", str(done)]
            code = subprocess.run(command).returncode
            lines = [json.loads(line) for line in report]
        if not lines or not lines[0]:
            parser.error("no case matches" if lines else "could not load the cases or the backend")
        names, results = lines[0], [r for r in lines[1:] if r is not None]
        how = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"
        if lines[-1] is not None and done + len(results) < len(names):
            results.append([f"the process crashed or timed out ({how})"])
        elif code:
            unclean = True
            print(f"FAIL: the process crashed after its last case ({how})", flush=True)
        for name, problems in zip(names[done:], results, strict=False):
            passed += not problems
            if problems:
                more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
                print(f"FAIL {name}: {problems[0]}{more}", flush=True)
        done += len(results)
    print(f"passed {passed} of {len(names)}")
    return int(unclean or passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
