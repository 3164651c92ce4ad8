"""Our choice of attention against the library's: `python attention_choice.py [--against ingot]`.

It times masks, lengths, widths and spellings that no rule was written for. The run fails if `attention="auto"` is over
3% slower than `"library"` on any of them, or gives another result.
"""

import sys
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from in_turns import compare_choices
from scoreboard import compiled, error, race, sampler, step
from workloads import Make

MOST_DISTANCE = 0.03  # between two results in bfloat16, relative to the norm

# Whether query i sees key j, given the document of each token. Document 0 is padding.
MASKS = {
    "none": None,
    "causal": lambda i, j, document: j <= i,
    "window": lambda i, j, document: (j <= i) & (i - j < document.shape[1] // 4),
    "band": lambda i, j, document: (i - j).abs() <= 64,
    "prefix": lambda i, j, document: (j <= i) | (j < document.shape[1] // 3),
    "padded": lambda i, j, document: document[:, None, None] > 0,
    "causal_padded": lambda i, j, document: (j <= i) & (document[:, None, None] > 0),
    "packed": lambda i, j, document: (j <= i) & (document[:, None, :, None] == document[:, None, None]),
}


@dataclass(frozen=True)
class Attention:
    spelling: str  # "sdpa", "tensor" for a mask that arrives as one, "alibi", "bias" or "matmul". Two have "dropout"
    mask: str
    batch: int
    heads: int
    group: int
    queries: int
    keys: int
    width: int
    trains: bool

    @property
    def name(self):
        sizes = f"{self.batch}x{self.heads}/{self.group}x{self.queries}x{self.keys}x{self.width}"
        return f"{self.spelling}_{self.mask}_{sizes}{'_train' * self.trains}"

    def seen(self, document):
        j = torch.arange(self.keys, device=document.device)
        return MASKS[self.mask] and MASKS[self.mask](j[-self.queries :, None], j, document)

    def arguments(self, t):
        def heads(count, length):
            return t(self.batch, length, count, self.width).transpose(1, 2).requires_grad_(self.trains)

        at = torch.arange(self.keys, device=t.device)
        lengths = torch.linspace(self.keys, self.keys // 2, self.batch, device=t.device)[:, None]
        document = (1 + (3 * at / lengths).long()) * (at < lengths)
        extra = self.seen(document) if self.spelling == "tensor" else document
        if self.spelling == "bias":
            extra = t(1, self.heads, self.queries, self.keys, grad=self.trains)
        shared = self.heads // self.group
        return heads(self.heads, self.queries), heads(shared, self.keys), heads(shared, self.keys), extra

    def f(self, q, k, v, extra):
        mask = extra if self.spelling in ("tensor", "bias") else self.seen(extra)
        if self.spelling == "alibi":
            at = torch.arange(self.keys, device=q.device)
            slopes = 0.5 ** torch.linspace(1, 8, self.heads, device=q.device)[:, None, None]
            mask = torch.where(mask, slopes * (at - at[:, None]), -torch.inf).to(q.dtype)[None]
        k, v = (x.repeat_interleave(self.group, 1) for x in (k, v))
        dropout = 0.1 * ("dropout" in self.spelling)
        if "matmul" not in self.spelling:
            return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2).flatten(2)
        scores = q @ k.mT * self.width**-0.5
        scores = scores if mask is None else scores + torch.where(mask, 0, torch.finfo(q.dtype).min).to(q.dtype)
        return (F.dropout(scores.softmax(-1), dropout) @ v).transpose(1, 2).flatten(2)


def square(spelling, mask, batch, heads, length, width, group=1, trains=True):
    return Attention(spelling, mask, batch, heads, group, length, length, width, trains)


CASES = [
    square("sdpa", "none", 32, 12, 197, 64),
    square("sdpa", "none", 4, 16, 1024, 72),
    square("sdpa", "none", 2, 16, 4096, 128, trains=False),
    square("sdpa", "none", 8, 16, 1024, 128),
    square("sdpa", "none", 2, 16, 4096, 64),
    square("sdpa", "none", 2, 16, 4096, 128),
    square("sdpa", "none", 1, 16, 8192, 128),
    square("sdpa", "none", 1, 16, 16384, 64, trains=False),
    square("sdpa", "none", 64, 12, 50, 64, trains=False),
    square("sdpa", "causal", 1, 32, 8, 64, group=4, trains=False),
    square("sdpa", "causal", 1, 12, 512, 64),
    square("sdpa", "causal", 1, 16, 8192, 128, trains=False),
    square("sdpa", "causal", 1, 16, 16384, 128),
    square("sdpa", "causal", 16, 12, 1024, 64),
    square("sdpa", "causal", 2, 32, 2048, 128, group=4),
    square("sdpa", "causal", 1, 8, 4096, 256),
    square("sdpa", "padded", 256, 12, 32, 64),
    square("sdpa", "padded", 64, 12, 77, 64, trains=False),
    square("sdpa", "padded", 64, 12, 128, 64),
    square("sdpa", "padded", 32, 12, 384, 64),
    square("sdpa", "padded", 1, 12, 384, 64, trains=False),
    square("sdpa", "padded", 32, 12, 512, 32, trains=False),
    square("sdpa", "padded", 8, 16, 1500, 80),
    square("sdpa", "causal_padded", 32, 14, 150, 64, group=7),
    square("sdpa", "causal_padded", 8, 32, 700, 96),
    square("sdpa", "causal_padded", 1, 32, 512, 128, group=4),
    square("sdpa", "causal_padded", 2, 8, 3000, 256, group=2),
    square("sdpa", "causal_padded", 4, 32, 1024, 128, group=8, trains=False),
    square("sdpa", "window", 4, 16, 512, 64),
    square("sdpa", "window", 1, 16, 4096, 192),
    square("sdpa", "band", 8, 12, 2048, 64, trains=False),
    square("sdpa", "prefix", 4, 16, 1200, 128),
    square("sdpa", "packed", 2, 16, 4096, 64, group=4),
    square("sdpa", "packed", 8, 16, 640, 128),
    square("tensor", "causal_padded", 8, 12, 1024, 64),
    square("tensor", "causal_padded", 16, 12, 333, 64),
    square("tensor", "packed", 2, 16, 2048, 128, trains=False),
    square("alibi", "causal", 4, 16, 1024, 128),
    square("bias", "none", 32, 8, 114, 64),
    square("bias", "none", 64, 12, 197, 64, trains=False),
    square("bias", "none", 16, 16, 576, 64),
    square("bias", "none", 1, 16, 2048, 64),
    square("bias", "none", 1024, 6, 64, 32),
    square("matmul", "none", 512, 8, 16, 32),
    square("matmul", "none", 64, 12, 197, 64),
    square("matmul", "none", 2, 8, 4096, 40, trains=False),
    square("matmul", "causal", 8, 12, 1024, 64),
    square("matmul", "causal_padded", 4, 8, 1000, 256, group=2),
    square("dropout", "causal_padded", 16, 12, 512, 64),
    square("matmul_dropout", "padded", 16, 12, 512, 64),
    Attention("sdpa", "none", 16, 8, 1, 4096, 77, 40, True),
    Attention("sdpa", "none", 4, 32, 4, 1, 3000, 128, False),
    Attention("sdpa", "padded", 16, 8, 1, 4096, 77, 40, False),
    Attention("sdpa", "padded", 16, 12, 1, 100, 1500, 64, True),
    Attention("sdpa", "padded", 1, 32, 4, 1, 256, 128, False),
    Attention("sdpa", "padded", 1, 32, 4, 1, 5000, 128, False),
    Attention("sdpa", "padded", 64, 12, 1, 1, 1024, 64, False),
    Attention("sdpa", "causal_padded", 8, 32, 4, 5, 4096, 128, False),
    Attention("matmul", "padded", 16, 16, 2, 1, 2048, 64, False),
    Attention("matmul", "none", 8, 12, 1, 1, 300, 64, False),
]


def inputs(case, device):
    torch.manual_seed(0)
    t = Make(device)
    return case.arguments(t), [t(case.batch, case.queries, case.heads * case.width)]


def prepare(case, contenders, device):
    runs = {name: compiled(case.f, contender) for name, contender in contenders.items()}
    results = {name: step(run, *inputs(case, device)) for name, run in runs.items()}
    is_random = "dropout" in case.spelling  # each kernel draws a mask of its own
    return runs, {name: 0 if is_random else error(own, results["library"]) for name, own in results.items()}


def measure(case, runs, device):
    sets = [inputs(case, device) for _ in range(3)]
    return race({name: sampler([partial(step, run, *each) for each in sets], device) for name, run in runs.items()}, 7)


def is_wrong(errors):
    return max(errors.values()) > MOST_DISTANCE


if __name__ == "__main__":
    sys.exit(compare_choices(__doc__, "attention", CASES, is_wrong, prepare=prepare, measure=measure))
