"""Draws small programs that are bound by memory, as people write them and at the sizes that they run.

A program is Python source that defines `inputs()` and `f`. Shapes are followed without asking PyTorch,
so a seed gives the same text on any machine.
"""

import copy
import math
import random
from dataclasses import dataclass

from cliff_ops import ITEM_BYTES, MAY_ONLY_VIEW, OPS, Draft

LEAST_BYTES, MOST_BYTES = 10e6, 150e6
WIDTHS = (64, 128, 256, 512, 768, 1024, 1280, 2048, 3072, 4096, 8192, 80, 197, 384, 1000, 1500, 2730, 5120, 11008)
LENGTHS = (128, 256, 512, 1024, 2048, 4096, 49, 77, 197, 333, 577, 1500)
CHANNELS = (3, 16, 24, 32, 64, 96, 128, 160, 256, 320, 512)
SIDES = (14, 16, 28, 32, 56, 64, 112, 128, 224, 256, 19, 37, 75, 150)
# The sizes to choose from for each dim after the batch.
FAMILIES = {
    "rows": [(*WIDTHS, 3, 10, 21, 32000, 50257)],
    "tokens": [LENGTHS, WIDTHS],
    "heads": [LENGTHS, (4, 8, 12, 16, 32), (32, 40, 64, 80, 96, 128)],
    "images": [CHANNELS, SIDES],
}


@dataclass(frozen=True)
class Program:
    seed: int
    ops: tuple[str, ...]
    trains: bool
    source: str


def first_draft(seed: int, scale: float) -> Draft:
    draws = random.Random(seed)
    family = draws.choice(["rows", "tokens", "tokens", "heads", "images", "images"])
    dtype = draws.choice(["bfloat16", "bfloat16", "float16", "float32"])
    elements = scale * LEAST_BYTES * (MOST_BYTES / LEAST_BYTES) ** draws.random() / ITEM_BYTES[dtype]
    sizes = [draws.choice(choices) for choices in FAMILIES[family]]
    if family == "images":
        sizes.append(int(sizes[1] * draws.choice([1, 1, 1, 1.5, 2])))
    while 2 * math.prod(sizes) > elements and max(sizes) > 3:
        sizes[sizes.index(max(sizes))] //= 2
    batch = max(2, int(elements / math.prod(sizes)))
    if draws.random() < 0.6:
        batch -= batch % (1 << max(0, batch.bit_length() - 2))
    draft = Draft(draws, family, [batch, *sizes], dtype, trains=draws.random() < 0.4)
    draft.operand(draft.shape)
    return draft


def draw(seed: int, scale: float = 1.0) -> Program:
    """`scale` multiplies the bytes of the tensors. An op that does not fit the new sizes is replaced by another."""
    draft, ops = first_draft(seed, scale), []
    count, most = draft.random.randint(2, 6), max(scale * MOST_BYTES, draft.size_in_bytes())
    least, largest_input = draft.size_in_bytes() / 4, max(most, draft.largest_input)
    while len(ops) < count:
        (apply,) = draft.random.choices(list(OPS), list(OPS.values()))
        trial, is_last = copy.deepcopy(draft, {id(draft.random): draft.random}), len(ops) == count - 1
        if apply in ops[-1:] or not apply(trial) or trial.size_in_bytes() > most or trial.largest_input > largest_input:
            continue
        goes_on = trial.size_in_bytes() >= least and len(trial.shape) > 1
        if any(each not in MAY_ONLY_VIEW for each in (*ops, apply)) if is_last else goes_on:
            draft, ops = trial, [*ops, apply]
    names = ", ".join(draft.inputs)
    inputs = [*(f"{name} = {source}" for name, source in draft.inputs.items()), f"return [{names}]"]
    body = [*draft.lines, f"return {', '.join([draft.y, *draft.outputs])}"]
    functions = ("\n    ".join(["def inputs():", *inputs]), "\n    ".join([f"def f({names}):", *body]))
    source = "\n\n\n".join(["import torch\nimport torch.nn.functional as F", *functions]) + "\n"
    return Program(seed, tuple(apply.__name__ for apply in ops), draft.trains, source)
