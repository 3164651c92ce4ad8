"""Writes docs/ops.md from the record of an OpInfo sweep: `python op_page.py RECORD > docs/ops.md`."""

import sys
import textwrap
from collections import Counter
from pathlib import Path

import torch
from sweep import read_record

HEAD = """\
# Ops: what is fused and what is called

Ingot turns an op into code of its own, which fuses with its neighbours, or calls ATen for it. This page is generated
from a run of PyTorch's OpInfo samples on the CPU with torch {version}. On a GPU, Ingot also generates
[matmuls](internals/gemm.md). For your own program, `ingot.explain(f, *args).library_calls` lists the calls.

```sh
python tests/cases/opinfo.py --dtype float32 --variant plain,gradients --record ops.jsonl
python tests/cases/op_page.py ops.jsonl > docs/ops.md
```

| Dtype | Variant | Pass | Fail | Left out |
|---|---|---|---|---|
{totals}

[Testing](testing.md#opinfo) says what a variant is, and what is left out.

## Fused

These {count} entries make no library call in float32, and nor do {foreach} of the `_foreach_` ops.

{fused}

## Fused, but for the gradient

| Entry | The backward calls |
|---|---|
{backward}

## Called

| Entry | Calls |
|---|---|
{called}
"""


def calls_by_entry(verdicts, variant):
    passes = (
        found for found in verdicts if found["status"] == "pass" and found["case"].endswith(f" float32 {variant}")
    )
    return dict(sorted((found["case"].split()[0], found["calls"]) for found in passes))


def rows(calls_of):
    def short(call):
        return call.removeprefix("aten.").removesuffix(".default")

    return "\n".join(f"| `{name}` | `{'`, `'.join(map(short, calls))}` |" for name, calls in calls_of.items() if calls)


def page(verdicts):
    forward, backward = (calls_by_entry(verdicts, variant) for variant in ("plain", "gradients"))
    fused = [name for name, calls in forward.items() if not calls]
    single = [name for name in fused if not name.startswith("_foreach_")]
    counts = Counter((*found["case"].split()[1:], found["status"]) for found in verdicts)
    sweeps = sorted({key[:2] for key in counts}, key=lambda key: (key[1] != "plain", key[::-1]))
    totals = ([*key, *(str(counts[*key, status]) for status in ("pass", "fail", "skip"))] for key in sweeps)
    return HEAD.format(
        version=torch.__version__.partition("+")[0],
        totals="\n".join(f"| {' | '.join(cells)} |" for cells in totals),
        count=len(single),
        foreach=len(fused) - len(single),
        fused=textwrap.fill(", ".join(f"`{name}`" for name in single), 130, break_long_words=False),
        backward=rows({name: backward.get(name) for name in fused}),
        called=rows(forward),
    )


if __name__ == "__main__":
    print(page(read_record(Path(sys.argv[1])).values()), end="")
