"""How long `max-autotune` takes over the scoreboard's workloads: `python autotune_time.py [--only NAME ...]`.

One fresh process compiles and calls every workload from an empty cache, and a second does so again. Each figure is the
sum of the first calls, PyTorch's tracing included. It fails if the second process times anything.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time

from compile_time import expand


class Races(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.getMessage().startswith("Seconds for")


def first_calls(names):
    import scoreboard
    import torch
    from workloads import WORKLOADS, Make

    device, seconds = "cuda" if torch.cuda.is_available() else "cpu", {}
    logging.getLogger("ingot.tuning").setLevel(logging.DEBUG)
    logging.getLogger("ingot.tuning").addHandler(races := Races())
    for name in names:
        f, args = WORKLOADS[name].build(Make(device))
        tangents = [torch.randn_like(o) for o in scoreboard.tensors(f(*args)) if o.requires_grad]
        torch.compiler.reset()
        start = time.perf_counter()
        scoreboard.step(scoreboard.compiled(f, "ingot:max-autotune-no-cudagraphs"), args, tangents)
        seconds[name] = time.perf_counter() - start
    return {"seconds": seconds, "races": races.count}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="workload or group names")
    parser.add_argument("--json", help="append a line per process to this file")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = expand(options.only)
    if options.child:
        print(json.dumps(first_calls(names)))
        return False
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"INGOT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for process in ("cold", "second"):
            command = [sys.executable, __file__, "--child", "--only", *names]
            output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
            row = json.loads(output.splitlines()[-1])
            total = sum(row["seconds"].values())
            print(f"{process:7}{total:7.1f} s for {len(names)} workloads, with {row['races']} races", flush=True)
            if options.json:
                with open(options.json, "a") as file:
                    print(json.dumps({"process": process} | row), file=file)
    return row["races"] > 0


if __name__ == "__main__":
    sys.exit(main())
