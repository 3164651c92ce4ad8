"""What the long sweeps share: worker processes that may crash, a time limit, and a record that a later run resumes."""

import faulthandler
import gc
import json
import logging
import multiprocessing
import queue
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch


def add_arguments(parser):
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", default=1, type=int, help="processes; 0 runs the cases in this one")
    parser.add_argument("--seconds", default=float("inf"), type=float, help="start no case after this long")
    parser.add_argument("--record", type=Path, help="a file of verdicts to add to; only its failures run again")
    parser.add_argument("-v", action="store_true", help="print every verdict")


def verdict(status, reason="", **facts):
    """`status` is "pass", "fail" or "skip"."""
    return {"status": status, "reason": reason, **facts}


def brief(error):
    text = " ".join(str(error).split()).split("Set TORCHDYNAMO_VERBOSE")[0]
    return f"{type(error).__name__}: {text[:300]}"


def failure(case, error):
    """The verdict on a case that raised, with the line that did."""
    cause = getattr(error, "inner_exception", error)  # which Dynamo wraps
    place = traceback.extract_tb(cause.__traceback__)[-1]
    return verdict("fail", f"{case}, {Path(place.filename).name}:{place.lineno}: {brief(cause)}")


def read_record(path):
    """The latest verdict on each case."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {entry["case"]: entry for entry in map(json.loads, lines)}


def run(check, cases, args):
    """Prints the failures and the totals of `check(case)` over the named cases, and returns the exit status."""
    deadline, recorded = time.monotonic() + args.seconds, read_record(args.record)
    verdicts = {case: recorded[case] for case in cases if case in recorded}
    waiting = queue.SimpleQueue()
    for case in cases:
        if case not in verdicts or verdicts[case]["status"] == "fail":
            waiting.put(case)

    def serve(judge):
        while time.monotonic() < deadline:
            try:
                case = waiting.get_nowait()
            except queue.Empty:
                return
            found = verdicts[case] = {"case": case} | judge(case)
            if args.v or found["status"] == "fail":
                print(f"{found['status'].upper()} {case}: {found['reason']}\n", end="", flush=True)
            if args.record:
                with args.record.open("a") as record:
                    record.write(json.dumps(found) + "\n")

    if args.workers:
        with ThreadPoolExecutor(args.workers) as threads:
            list(threads.map(serve, [_Worker(check) for _ in range(args.workers)]))
    else:
        _quieten()
        serve(check)
    counts = Counter(found["status"] for found in verdicts.values())
    print(f"skipped {counts['skip']}, not reached {len(cases) - len(verdicts)}")
    print(f"passed {counts['pass']} of {counts['pass'] + counts['fail']}")
    return int(counts["fail"] > 0 or not counts["pass"])


class _Worker:
    """A process of its own, so that a crash is blamed on the right case. It is replaced when it dies."""

    def __init__(self, check):
        self.check, self.pool = check, None

    def __call__(self, case):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten)
        try:
            return self.pool.submit(_check_in_worker, self.check, case).result()
        except BrokenProcessPool:
            reason = "the process died"
        except Exception as error:
            reason = brief(error)
        self.pool.shutdown()
        self.pool = None
        return verdict("fail", reason)


def _check_in_worker(check, case):
    started = time.process_time()
    found = check(case)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises after an assertion on the device, which spoils the process
    if not gc.get_freeze_count():
        gc.freeze()  # the first case has imported a great deal, which no collection need visit again
    return found | {"seconds": round(time.process_time() - started, 2)}


def _quieten():
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(min(2, torch.get_num_threads()))
