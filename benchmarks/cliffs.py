"""Finds programs on which Ingot is slow: `python cliffs.py --seeds 0:150 --json cliffs.jsonl`.

It draws a program from each seed (`--show SEED` prints one), times it as `scoreboard.py` does, and lists the worst
against eager, Inductor and the floor. The floor is the bytes of the inputs, outputs and gradients over the measured
copy rate. `--against ingot --peers cliffs.jsonl` takes the others' times from an earlier run, and
`ingot:max-autotune-no-cudagraphs` is a further contender. The run fails if Ingot raises, crashes or disagrees with eager.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import cache
from pathlib import Path

from cliff_programs import Program, draw

PEERS = ("eager", "inductor")


@cache
def worker(*settings: object):
    from cliff_worker import Worker  # only workers import torch, so they start at once

    return Worker(*settings)


def in_worker(settings: tuple, method: str, *args: object) -> dict:
    return getattr(worker(*settings), method)(*args)


class Workers:
    """A long-lived process for each thread that asks. One that dies, or whose card is in doubt, is replaced."""

    def __init__(self, *settings: object) -> None:
        self.settings, self.pools = settings, {}

    def ask(self, method: str, *args: object) -> dict:
        thread = threading.get_ident()
        if thread not in self.pools:
            self.pools[thread] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            answer = self.pools[thread].submit(in_worker, self.settings, method, *args).result()
        except Exception as failure:
            answer = {"fatal": f"{failure!r:.600}"}
        if "fatal" in answer:
            self.pools.pop(thread).shutdown()
        return answer

    def close(self) -> None:
        with ThreadPoolExecutor(len(self.pools) or 1) as threads:  # a process takes seconds to end
            threads.map(ProcessPoolExecutor.shutdown, self.pools.values())


def read_rows(paths: Sequence[str]) -> list[dict]:
    return [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]


def measured(programs: Sequence[Program], options: argparse.Namespace) -> Iterator[dict]:
    """A row for each program, as they finish."""
    earlier = read_rows(options.peers)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool as wide as the machine
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each profile logs its start and its end
    jobs = options.jobs or (1 if options.device == "cpu" else max(1, min(14, len(os.sched_getaffinity(0)) - 2)))
    with tempfile.NamedTemporaryFile() as lock:
        workers = Workers(options.device, tuple(options.against), lock.name, options.timeout)
        threads = ThreadPoolExecutor(jobs)
        try:
            asked = threads.submit(workers.ask, "machine")
            pending = {threads.submit(workers.ask, "measure", each, options.against): each for each in programs}
            if "fatal" in (machine := asked.result()):
                sys.exit(f"cannot time on {options.device}: {machine['fatal']}")
            print(f"{machine['card']}, torch {machine['torch']}: copy {machine['gb_s']:.0f} GB/s", flush=True)
            for done in as_completed(pending):
                row = vars(pending[done]) | machine | done.result()
                if "us" in row:
                    row["floor_us"] = row["bytes"] / machine["gb_s"] / 1e3
                    row["us"] = peers_times(row, earlier) | row["us"]
                yield row
        finally:
            threads.shutdown(cancel_futures=True)
            workers.close()


def peers_times(row: dict, earlier: Sequence[dict]) -> dict[str, float]:
    """Earlier times of the same text on the same kind of card."""
    same = (old for old in earlier if (old["source"], old["card"]) == (row["source"], row["card"]))
    return {name: us for old in same for name, us in old.get("us", {}).items() if not name.startswith("ingot")}


def faults(row: dict) -> dict[str, str]:
    found = {name: f"FAILED {why}" for name, why in row.get("failures", {}).items()}
    found |= {name: f"WRONG {why}" for name, why in row.get("wrong", {}).items()}
    return found | ({"the process": f"FAILED {row['fatal']}"} if "fatal" in row else {})


def line(row: dict) -> str:
    times = {"floor": row["floor_us"], **row["us"]} if "us" in row else {}
    cells = " ".join(f"{name} {us:7.1f}" for name, us in times.items())
    return f"{row['seed']:6} {cells}  {' '.join(row['ops'])}{' +backward' * row['trains']}"


def ratios(rows: Sequence[dict], other: Callable[[dict], float | None]) -> list[tuple[float, dict]]:
    """Ingot's time over another, the worst first."""
    found = [(row["us"]["ingot"] / other(row), row) for row in rows if "ingot" in row.get("us", {}) and other(row)]
    return sorted(found, key=lambda pair: -pair[0])


def summarise(rows: Sequence[dict], count: int) -> None:
    others = dict.fromkeys(name for row in rows for name in row.get("us", {}) if name != "ingot")
    for name in (*others, "floor"):
        if found := ratios(rows, lambda row, name=name: row["us"].get(name) if name in others else row["floor_us"]):
            mean, slower = statistics.geometric_mean(r for r, _ in found), sum(r > 1 for r, _ in found)
            print(f"\ningot's time over {name}: geometric mean {mean:.2f}, above 1 in {slower} of {len(found)}")
            print(*(f"{ratio:6.2f} {line(row)}" for ratio, row in found[:count]), sep="\n")
    print()
    for row in rows:
        for name, fault in faults(row).items():
            print(f"seed {row['seed']}, {name}: {fault:.300}")
    if found := ratios(rows, lambda row: min((us for name, us in row["us"].items() if name in PEERS), default=None)):
        gain = 1 / statistics.geometric_mean(ratio for ratio, _ in found)
        print(f"speed-up over the better peer: geometric mean {gain:.3f}, least {1 / found[0][0]:.3f}, of {len(found)}")


def seeds(word: str) -> range:
    first, _, end = word.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", "--only", nargs="+", type=seeds, default=[range(150)], help="as 17 or 0:150")
    parser.add_argument("--show", nargs="+", type=int, help="print these seeds' programs, and time nothing")
    parser.add_argument("--summary", nargs="+", help="list the worst of these files, and time nothing")
    parser.add_argument("--against", nargs="+", default=[*PEERS, "ingot"])
    parser.add_argument("--peers", nargs="+", default=[], help="earlier files, for the peers that are not timed")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the bytes of the tensors")
    parser.add_argument("--jobs", type=int, help="processes: all cores but two for a card, and one for the CPU")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a process counts as hung")
    parser.add_argument("--worst", type=int, default=10, help="the length of each list")
    parser.add_argument("--json", help="append a line per program to this file")
    options = parser.parse_args()
    if options.show:
        print(*(f"# seed {seed}\n{draw(seed, options.scale).source}" for seed in options.show), sep="\n")
        return 0

    rows, start = read_rows(options.summary or []), time.perf_counter()
    if not options.summary:
        for row in measured([draw(seed, options.scale) for some in options.seeds for seed in some], options):
            rows.append(row)
            print(f"{time.perf_counter() - start:4.0f}s {line(row)}", *faults(row).values(), flush=True)
            if options.json:
                with open(options.json, "a") as file:
                    print(json.dumps(row), file=file)
    summarise(rows, options.worst)
    return any(not name.startswith(PEERS) for row in rows for name in faults(row))


if __name__ == "__main__":
    sys.exit(main())
