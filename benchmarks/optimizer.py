"""Times an AdamW step over the 148 parameters of GPT-2: `python optimizer.py [--against ...] [--clip] [--json FILE]`.

`step_us` is the time for each step when many run back to back, so it is the larger of the host's cost and the
device's. `host_us` is the time until a step returns on an idle device, and `device_us` the time that its kernels take
when they are queued already. Exits 1 if Ingot is slower than `fused=True`, or strays from `foreach`.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch

CONTENDERS = ("foreach", "fused", "ingot", "inductor")
STEPS, ROUNDS = 20, 5
MOST_ERROR = 1e-5


def gpt2_shapes(width, layers):
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [(width,)] * 4 + [shape for rows, columns in linears for shape in ((columns, rows), (rows,))]
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


def make_step(contender, shapes, device, clip):
    """The parameters, and the function that updates them."""
    torch.manual_seed(0)
    parameters = [torch.randn(shape, device=device).mul_(0.02).requires_grad_() for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * 0.01
    optimiser = torch.optim.AdamW(parameters, **{"fused" if contender == "fused" else "foreach": True})

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimiser.step()

    return parameters, step if contender in ("foreach", "fused") else torch.compile(step, backend=contender)


def seconds(step, count, device):
    """For each step: until it has returned, and until it is done."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    returned = time.perf_counter()
    torch.get_device_module(device).synchronize()
    return (returned - start) / count, (time.perf_counter() - start) / count


def device_seconds(step):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(30_000_000)  # the host gets ahead meanwhile
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", nargs="+", choices=CONTENDERS, default=CONTENDERS[:3])
    parser.add_argument("--clip", action="store_true", help="clip the gradients' norm first")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--json", type=Path, help="a file to which a line is added for each contender")
    flags = parser.parse_args()
    shapes, device = gpt2_shapes(flags.width, flags.layers), torch.device(flags.device)

    expected, reference = make_step("foreach", shapes, device, flags.clip)
    seconds(reference, 3, device)
    steps, rows = {}, {}
    for contender in flags.against:
        parameters, steps[contender] = make_step(contender, shapes, device, flags.clip)
        first = seconds(steps[contender], 1, device)[1]
        seconds(steps[contender], 2, device)
        error = max(float((a - b).detach().abs().max()) for a, b in zip(parameters, expected, strict=True))
        rows[contender] = {"contender": contender, "clip": flags.clip, "first_step_s": round(first, 2), "error": error}

    measures = {"step_us": lambda step: seconds(step, STEPS, device)[1]}
    if device.type == "cuda":
        measures |= {"host_us": lambda step: seconds(step, 1, device)[0], "device_us": device_seconds}
    for name, measure in measures.items():
        rounds = [{contender: measure(step) for contender, step in steps.items()} for _ in range(ROUNDS)]
        for contender, row in rows.items():
            row[name] = round(statistics.median(times[contender] for times in rounds) * 1e6)

    lines = "".join(json.dumps(row) + "\n" for row in rows.values())
    print(lines, end="")
    if flags.json:
        with flags.json.open("a") as file:
            file.write(lines)
    if "ingot" not in rows:
        return 0
    ours = rows["ingot"]
    return int(ours["error"] > MOST_ERROR or ours["step_us"] > rows.get("fused", ours)["step_us"])


if __name__ == "__main__":
    sys.exit(main())
