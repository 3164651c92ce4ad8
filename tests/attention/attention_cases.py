"""Attention in many spellings, with many masks and at many sizes, and how it is compared with float64."""

import math
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

# Each says whether query i of sample b sees key j. The queries are the last of the keys' positions.
MASKS = {
    "none": None,
    "causal": lambda d, b, i, j: j <= i,
    "window": lambda d, b, i, j: (j <= i) & (i - j < 100),
    "band": lambda d, b, i, j: (i - j).abs() <= 70,
    "prefix": lambda d, b, i, j: (j <= i) | (j < 40),
    "padding": lambda d, b, i, j: d["right"][b, j] > 0,
    "causal_padding": lambda d, b, i, j: (j <= i) & (d["right"][b, j] > 0),
    "left_padding": lambda d, b, i, j: (j <= i) & (d["left"][b, j] > 0),
    "documents": lambda d, b, i, j: (j <= i) & (d["document"][b, i] == d["document"][b, j]),
    "filled": lambda d, b, i, j: j < d["filled"][b],
    "holes": lambda d, b, i, j: d["holes"][b, i, j],
}
LEAVE_EMPTY_ROWS = ("left_padding", "holes")

# Each gives what the softmax sees, for the score s of head h.
TERMS = {
    "none": None,
    "soft_cap": lambda d, s, h, i, j: 5 * torch.tanh(s / 5),
    "alibi": lambda d, s, h, i, j: s + (d["slope"][h] * (j - i)).to(s.dtype),
    "bias": lambda d, s, h, i, j: s + d["bias"][h, i, j],
    "relative": lambda d, s, h, i, j: s + d["table"][h, (i - j).clamp(-20, 20) + 20],
}
LEARNED = {"bias": "bias", "relative": "table"}


@dataclass(frozen=True)
class Case:
    spelling: str = "sdpa"
    mask: str = "none"
    term: str = "none"
    batch: int = 2
    heads: int = 2
    group: int = 1  # how many heads share their keys and values
    queries: int = 200
    keys: int = 0  # as many as the queries
    width: int = 64
    value_width: int = 0  # the same width
    dtype: torch.dtype = torch.bfloat16
    by_token: bool = True  # the heads of one token lie side by side
    trains: bool = True
    dynamic: bool = False

    def __str__(self):
        own = [
            (each.name, getattr(self, each.name))
            for each in fields(self)[3:]
            if getattr(self, each.name) != each.default
        ]
        words = [self.spelling, self.mask, *[self.term] * (self.term != "none")]
        return "-".join(words + [f"{name}={str(value).removeprefix('torch.')}" for name, value in own])

    def arguments(self, device):
        keys = self.keys or self.queries

        def tensor(heads, length, width):
            x = torch.randn(self.batch, length, heads, width, dtype=self.dtype, device=device).transpose(1, 2)
            return (x if self.by_token else x.contiguous()).requires_grad_(self.trains)

        shared = self.heads // self.group
        q = tensor(self.heads, self.queries, self.width)
        k = tensor(shared, keys, self.width)
        v = tensor(shared, keys, self.value_width or self.width)
        with torch.device(device):
            return q, k, v, self._data(keys)

    def _data(self, keys):
        at = torch.arange(keys)
        filled = torch.linspace(keys // 4 + 1, keys, self.batch).long()
        data = {
            "filled": filled,
            "right": (at < filled[:, None]).long(),
            "left": (at >= keys - filled[:, None]).long(),
            "document": (torch.rand(self.batch, keys) < 3 / keys).cumsum(1),
            "slope": 0.5 ** torch.linspace(3, 8, self.heads),
        }
        if self.mask == "holes":  # whole blocks, single scores, and a few whole rows
            blocks = (torch.rand(self.batch, keys // 128 + 1, keys // 128 + 1) < 0.7)[:, at // 128][..., at // 128]
            data["holes"] = blocks & ((torch.rand(blocks.shape) < 0.8) | (at >= keys // 2)) & (at % 37 != 5)[:, None]
        shapes = {"bias": (self.heads, keys, keys), "table": (self.heads, 41), "sink": (self.heads,)}
        learned = [LEARNED.get(self.term), "sink" if self.spelling == "sinks" else None]
        for name in filter(None, learned):
            data[name] = torch.randn(shapes[name], dtype=self.dtype, requires_grad=self.trains)
        return data

    def function(self, q, k, data):
        """Flex attention's block mask is made here, outside what is compiled."""
        if self.spelling == "flex":
            return self._flex(q, k, data)
        return lambda q, k, v, d: SPELLINGS[self.spelling](self, q, k, v, d).transpose(1, 2).flatten(2)

    def compiled_results(self, compile, device):
        """Its arguments, the gradient of its result, and what `results` gives for those once it is compiled."""
        q, k, v, data = arguments = self.arguments(device)
        tangent = torch.randn(self.batch, self.queries, self.heads * v.shape[-1], dtype=self.dtype, device=device)
        for x in (q, k, v, data["right"], data["left"], data["document"]) if self.dynamic else ():
            torch._dynamo.maybe_mark_dynamic(x, x.dim() // 2)  # the length
        return arguments, tangent, results(compile(self.function(q, k, data), fullgraph=True), arguments, tangent)

    def _flex(self, q, k, data):
        mask, term = MASKS[self.mask], TERMS[self.term]
        first = k.shape[2] - q.shape[2]
        sizes = self.batch, None, q.shape[2], k.shape[2]
        blocks = mask and create_block_mask(lambda b, h, i, j: mask(data, b, i + first, j), *sizes, device=q.device)

        def f(q, k, v, d):
            score_mod = term and (lambda s, b, h, i, j: term(d, s, h, i + first, j))
            return flex_attention(q, k, v, score_mod, blocks, enable_gqa=self.group > 1).transpose(1, 2).flatten(2)

        return f

    def seen(self, q, k, d):
        b, _, i, j = _positions(q, k)
        if self.mask == "holes":
            return d["holes"][:, None, k.shape[2] - q.shape[2] :]
        return MASKS[self.mask] and MASKS[self.mask](d, b, i, j)

    def modified(self, scores, q, k, d):
        _, h, i, j = _positions(q, k)
        if self.term == "bias":
            return scores + d["bias"][:, k.shape[2] - q.shape[2] :]
        return TERMS[self.term](d, scores, h, i, j) if TERMS[self.term] else scores


def _positions(q, k):
    b, h, j = (torch.arange(size, device=q.device) for size in (*q.shape[:2], k.shape[2]))
    i = torch.arange(q.shape[2], device=q.device) + (k.shape[2] - q.shape[2])
    return b[:, None, None, None], h[:, None, None], i[:, None], j


def _sdpa(case, q, k, v, d):
    if case.mask == "causal" and case.term == "none" and not case.keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=case.group > 1)
    mask = case.seen(q, k, d)
    if case.term != "none":
        bias = case.modified(q.new_zeros(()), q, k, d)
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    if case.term in LEARNED:  # eager has no fused kernel for that with shared heads, and would compute in float32
        return F.scaled_dot_product_attention(
            q, _repeated(case, k), _repeated(case, v), mask.expand(len(q), -1, -1, -1)
        )
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=case.group > 1)


def _additive(case, q, k, d):
    """As transformers builds it. A row that sees nothing is then the mean of all the values."""
    seen = case.seen(q, k, d)
    return None if seen is None else torch.where(seen, q.new_zeros(()), torch.finfo(q.dtype).min)


def _repeated(case, x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, case.group, length, width).reshape(batch, -1, length, width)


def _sdpa_additive(case, q, k, v, d):
    return F.scaled_dot_product_attention(q, _repeated(case, k), _repeated(case, v), _additive(case, q, k, d))


def _scores(case, q, k, d):
    scores = case.modified(q @ _repeated(case, k).transpose(2, 3) * q.shape[-1] ** -0.5, q, k, d)
    return scores if case.mask == "none" else scores + _additive(case, q, k, d)


def _matmul(case, q, k, v, d):
    wide = torch.promote_types(q.dtype, torch.float32)
    return F.softmax(_scores(case, q, k, d), -1, dtype=wide).to(q.dtype) @ _repeated(case, v)


def _sinks(case, q, k, v, d):
    scores = _scores(case, q, k, d)
    both = torch.cat([scores, d["sink"].view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ _repeated(case, v)


def _einsum(case, q, k, v, d):
    k, v = (x.repeat_interleave(case.group, 1) for x in (k, v))
    scores = case.modified(torch.einsum("bhid,bhjd->bhij", q / math.sqrt(q.shape[-1]), k), q, k, d)
    if case.mask != "none":
        scores = scores.masked_fill(~case.seen(q, k, d), -math.inf)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def _safe(case, q, k, v, d):
    """What flex attention means."""
    scores = case.modified(q @ _repeated(case, k).mT * q.shape[-1] ** -0.5, q, k, d)
    scores = scores if case.mask == "none" else torch.where(case.seen(q, k, d), scores, -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1) @ _repeated(case, v)


SPELLINGS = {
    "sdpa": _sdpa,
    "sdpa_additive": _sdpa_additive,
    "matmul": _matmul,
    "einsum": _einsum,
    "sinks": _sinks,
    "flex": _safe,
}


def results(f, arguments, tangent):
    """The result, and the gradient of each argument that wants one."""
    *tensors, data = arguments
    result = f(*arguments)
    wanted = [x for x in (*tensors, *data.values()) if x.requires_grad]
    return [result.detach(), *(torch.autograd.grad(result, wanted, tangent.to(result.dtype)) if wanted else ())]


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def errors(case, compile, device):
    """For the result and each gradient: our distance from float64, and eager's, relative to the norm."""
    (q, k, v, data), tangent, ours = case.compiled_results(compile, device)

    def plain(q, k, v, d):
        return SPELLINGS[case.spelling](case, q, k, v, d).transpose(1, 2).flatten(2)

    with sdpa_kernel(SDPBackend.MATH):  # the others get the gradients wrong where a finite mask hides a whole row
        exact = results(plain, [*map(_widened, (q, k, v)), {name: _widened(x) for name, x in data.items()}], tangent)
    eager = results(plain, (q, k, v, data), tangent)
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in eager]
    triples = zip(ours, eager, exact, strict=True)
    return [tuple(float((x.double() - e).norm() / e.norm().clamp(1e-3)) for x in pair) for *pair, e in triples]
