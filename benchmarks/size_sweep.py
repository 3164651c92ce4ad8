"""Times a matmul at every N, and at every K, from 1481 to 1544: `python size_sweep.py --plot sweep.svg`.

The operand that is contiguous along the swept size is cast from float32, so the compiler produces it. The run fails
if Ingot is ever more than 1.25 times slower than it is at the next multiple of 64.
"""

import argparse
import json
import sys
from dataclasses import dataclass

import torch
from in_turns import JOBS, card, time_cases

SIZES = range(1481, 1545)
MOST_SLOWDOWN = 1.25
MOST_EXCESS_ERROR = 2  # as a multiple of eager's distance from float64
TITLES = {"N": "512 x 4608 by 4608 x N", "K": "4608 x K by K x 512"}


def along_n(a, b):
    return (a.t() @ b.to(a.dtype)).float()


def along_k(a, b):
    return (a.to(b.dtype) @ b).float()


@dataclass(frozen=True)
class Point:
    swept: str
    size: int

    @property
    def name(self):
        return f"{self.swept}={self.size}"

    @property
    def f(self):
        return along_n if self.swept == "N" else along_k

    @property
    def rounded(self):
        return Point(self.swept, -(-self.size // 64) * 64)

    def arguments(self, t):
        wide = t(t.rows(4608), self.size, dtype=torch.float32)
        return (t(t.rows(4608), 512), wide) if self.swept == "N" else (wide, t(self.size, 512))


def plot(rows, contenders, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (swept, title) in zip(figure.subplots(1, 2, sharey=True), TITLES.items()):
        points = [point for point in rows if point.swept == swept and point.size in SIZES]
        for contender in contenders:
            times = [rows[point]["us"][contender] for point in points]
            axes.plot([point.size for point in points], times, marker=".", linewidth=1, label=contender)
        axes.set(title=title, xlabel=swept)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="microseconds", ylim=(0, None))
    figure.axes[0].legend(loc="lower left", ncols=len(contenders))
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["inductor"], help="beside eager and ingot")
    parser.add_argument("--step", type=int, default=1, help="take only every so many sizes")
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--json", help="append a line per size to this file")
    parser.add_argument("--plot", help="an image file to draw, which needs matplotlib")
    options = parser.parse_args()
    if options.jobs < 1 or options.step < 1:
        parser.error("--jobs and --step must be at least 1")
    contenders = {contender: contender for contender in ("eager", *options.against, "ingot")}
    swept = [Point(name, size) for name in TITLES for size in SIZES[:: options.step]]
    points = list(dict.fromkeys([*swept, *(point.rounded for point in swept)]))
    rows = dict(zip(points, time_cases(points, contenders, options.jobs)))
    if options.json:
        with open(options.json, "a") as file:
            file.writelines(json.dumps(row | {"card": card()}) + "\n" for row in rows.values())
    for point, row in rows.items():
        if "failure" in row or row["error"]["ingot"] > MOST_EXCESS_ERROR * row["error"]["eager"] + 1e-6:
            sys.exit(f"{point.name} FAILED {row}")
    print(f"{card()}, torch {torch.__version__}. The worst time, as a multiple of that at the next multiple of 64:")
    worst = {}
    for contender in contenders:
        for name in TITLES:
            own = (point for point in swept if point.swept == name)
            ratios = {point.name: rows[point]["us"][contender] / rows[point.rounded]["us"][contender] for point in own}
            worst[contender, name] = ratios[at := max(ratios, key=ratios.get)]
            print(f"{contender:12}{ratios[at]:5.2f} at {at}")
    if options.plot:
        plot(rows, contenders, options.plot)
    return any(worst["ingot", name] > MOST_SLOWDOWN for name in TITLES)


if __name__ == "__main__":
    sys.exit(main())
