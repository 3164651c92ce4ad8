"""Our attention against float64: the result and every gradient. A sample runs in the simulator, and all on a card."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from attention_cases import LEAVE_EMPTY_ROWS, MASKS, Case, errors

F16 = torch.float16
MARGIN = 1.1  # between two errors of one size, which are sums of different roundings

SAMPLE = [
    Case("sdpa", "causal", batch=1, group=2),
    Case("sdpa", "window", batch=1, heads=1, queries=300, width=128),
    Case("sdpa", "causal_padding", heads=1, queries=136, dynamic=True),
    Case("sdpa", "filled", heads=8, group=4, queries=1, keys=1000, trains=False),
    Case("sdpa", "causal", heads=8, group=4, queries=4, keys=512, width=128, trains=False),
    Case("sdpa", "causal", batch=1, heads=1, queries=100, width=256, dtype=F16),
    Case("sdpa_additive", "left_padding", heads=1, queries=150),
    Case("matmul", "documents", "soft_cap", batch=1, heads=1, queries=300),
    Case("matmul", "none", "bias", heads=1, queries=136),
    Case("matmul", "none", "relative", batch=3, queries=49, width=32),
    Case("einsum", "band", "alibi", batch=1, width=40, value_width=72, by_token=False),
    Case("flex", "holes", batch=1, heads=1, queries=136, width=16),
]


def _suite():
    """Every spelling with every mask, each at sizes of its own."""
    rng = random.Random(0)
    terms = {"sdpa": ["none", "none", "alibi", "bias"], "sdpa_additive": ["none"]}
    for spelling in ("sdpa", "sdpa_additive", "matmul", "einsum", "flex"):
        for mask in (mask for mask in MASKS if spelling != "einsum" or mask not in LEAVE_EMPTY_ROWS):
            heads, group = rng.choice([(4, 1), (6, 3), (8, 8), (16, 2)])
            width = rng.choice([32, 40, 64, 64, 80, 96, 128, 128, 192, 256])
            queries, keys = rng.choice([(1024, 0), (777, 0), (1500, 0), (197, 0), (300, 1100), (1280, 0)])
            is_hard = spelling in ("sdpa", "einsum", "flex")  # in float16, finfo.min does not absorb a score
            yield Case(
                spelling,
                mask,
                rng.choice(terms.get(spelling, ["none", "none", "soft_cap", "alibi", "bias", "relative"])),
                batch=rng.choice([2, 3]),
                heads=heads,
                group=group,
                queries=queries,
                keys=keys,
                width=width,
                value_width=rng.choice([0, 0, 0, 64]),
                dtype=F16 if is_hard and rng.random() < 0.3 else torch.bfloat16,
                by_token=rng.random() < 0.7,
            )
    for queries, group, keys, width in [(1, 4, 4096, 128), (1, 1, 1000, 64), (5, 8, 2048, 128), (3, 2, 8192, 256)]:
        for spelling, mask in [("sdpa", "filled"), ("matmul", "causal_padding")]:
            yield Case(spelling, mask, heads=16, group=group, queries=queries, keys=keys, width=width, trains=False)
    yield from (replace(case, batch=9, heads=16) for case in SAMPLE)


def assert_accurate(case, device, **options):
    options |= {"attention": "ingot"}
    found = errors(case, partial(torch.compile, backend="ingot", options=options), device)
    assert all(ours <= MARGIN * eager for ours, eager in found), found


@pytest.fixture(autouse=True)
def flex_trains_anywhere(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_in_the_simulator(case):
    assert_accurate(case, "cpu", target="sm_90a")


@pytest.mark.parametrize("case", [SAMPLE[2], SAMPLE[3], SAMPLE[10]], ids=str)
def test_in_the_simulator_with_mma(case):
    assert_accurate(case, "cpu", target="sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(_suite()), ids=str)
def test_on_the_card(case):
    torch.cuda.empty_cache()  # other workers need room for their scores in float64
    assert_accurate(case, "cuda")
