"""After a warm-up, no request in its ranges compiles or loads anything."""

import random

import pytest
import torch

import ingot
from ingot import compiler
from ingot.errors import NotBuilt, OptionError
from ingot.runtime import variants
from ingot.runtime.variants import COARSE_BITS, FACTORS, FINE_BITS, SizeClasses

FORBIDDEN = {"late_builds": False}


@pytest.fixture
def work(monkeypatch):
    """Lists each kernel that is compiled, fetched from the cache or loaded."""
    done = []
    for owner, name in ((compiler, "compile_fusion"), (variants, "launcher")):
        stock = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, name=name, stock=stock, **rest: done.append(name) or stock(*given, **rest)
        )
    return done


@pytest.mark.parametrize("bits", [FINE_BITS, COARSE_BITS])
@pytest.mark.parametrize("pins_round", [False, True])
def test_the_values_tried_have_every_class_of_a_range(bits, pins_round):
    classes, rng = SizeClasses(bits, FACTORS, pins_round), random.Random(0)
    for _ in range(200):
        least = rng.randrange(-3, rng.choice([10, 200, 3000]))
        most = least + rng.randrange(rng.choice([3, 40, 3000]))
        assert {classes[n] for n in classes.within(least, most)} == {classes[n] for n in range(least, most + 1)}


def small_bert(device):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=48)
    return BertModel(config).eval().to(device)


def serve_bert(device, work, batches, lengths, count):
    model = small_bert(device)
    compiled = torch.compile(model, backend="ingot", dynamic=True, options=FORBIDDEN)

    @torch.no_grad()
    def request(batch, length, f=compiled):
        torch.manual_seed(length)
        ids = torch.randint(99, (batch, length), device=device)
        mask = torch.arange(length, device=device) <= torch.randint(length, (batch, 1), device=device)
        return f(ids, attention_mask=mask.long()).last_hidden_state

    assert ingot.warm_up(request, batch=batches, length=lengths) > 0
    work.clear()
    rng = random.Random(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for number in range(count):
            sizes = rng.randint(*batches), rng.randint(*lengths)
            result = request(*sizes)
            if number % 20 == 0:
                torch.testing.assert_close(result, request(*sizes, model), atol=1e-4, rtol=1e-4)
    assert work == []


def test_a_thousand_requests_to_a_bert_build_nothing(work):
    serve_bert("cpu", work, (1, 5), (2, 70), 1000)


@pytest.mark.slow
def test_a_thousand_requests_over_wide_ranges_build_nothing(work):
    serve_bert("cpu", work, (1, 32), (1, 512), 1000)


@pytest.mark.gpu
def test_a_thousand_requests_on_the_card_build_nothing(work):
    serve_bert("cuda", work, (2, 8), (2, 63), 1000)


@pytest.mark.parametrize("dynamic", [True, None])
def test_every_size_and_alignment_is_ready(place, work, dynamic):
    compiled = place.compile(lambda x: x.softmax(-1), FORBIDDEN, dynamic=dynamic)

    def request(rows, length, offset=0):
        x = torch.randn(rows * length + offset, device=place.device)[offset:].view(rows, length).detach()
        torch.testing.assert_close(compiled(x), x.softmax(-1))

    ingot.warm_up(request, rows=(2, 3), length=(0, 9))
    work.clear()
    for rows in (2, 3):
        for length in range(10):
            request(rows, length)
            request(rows, length, offset=1)
    assert work == []


def test_the_backward_and_the_graphs_after_a_break_are_warmed_up(work):
    def f(x):
        flat = x.sin().flatten()
        torch._dynamo.graph_break()
        return flat.softmax(0).square().sum()

    compiled = torch.compile(f, backend="ingot", dynamic=True, options=FORBIDDEN)

    def request(rows, length):
        x = torch.randn(rows, length, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled, f)))

    ingot.warm_up(request, rows=(2, 6), length=(7, 30))
    work.clear()
    for rows, length in ((6, 30), (5, 13), (2, 7), (4, 16), (3, 29)):
        request(rows, length)
    assert work == []


def test_the_last_chunk_of_a_loss_is_warmed_up(work):
    def loss(x, w, labels):
        return torch.nn.functional.cross_entropy(x @ w, labels)

    compiled = torch.compile(loss, backend="ingot", dynamic=True, options=FORBIDDEN | {"loss_rows": 64})
    w = torch.nn.Parameter(torch.randn(8, 50))

    @torch.no_grad()
    def request(rows):
        inputs = torch.randn(rows, 8), w, torch.randint(50, (rows,))
        torch.testing.assert_close(compiled(*inputs), loss(*inputs))

    ingot.warm_up(request, rows=(100, 150))
    work.clear()
    for rows in range(100, 151):
        request(rows)
    assert work == []


def test_a_size_from_data_is_warmed_up(work):
    compiled = torch.compile(lambda x: x[x > 0].exp().sum(), backend="ingot", fullgraph=True, options=FORBIDDEN)
    ingot.warm_up(lambda: compiled(torch.zeros(300)))
    work.clear()
    for count in (0, 1, 64, 65, 200, 300):
        x = (torch.arange(300) < count).float()
        torch.testing.assert_close(compiled(x), x[x > 0].exp().sum())
    assert work == []


def test_only_what_can_be_reached_is_built():
    compiled = torch.compile(lambda x, y: (x.sum(), y.sum()), backend="ingot", dynamic=True)
    assert ingot.warm_up(lambda n: compiled(torch.ones(n), torch.ones(n + 1)), n=(3, 60)) <= 2
    assert ingot.warm_up(lambda n: compiled(torch.ones(n), torch.ones(n + 1)), n=(3, 200)) <= 6


def test_a_late_build_names_the_sizes_and_the_remedy():
    compiled = torch.compile(lambda x: x.softmax(-1), backend="ingot", dynamic=True, options=FORBIDDEN)
    ingot.warm_up(lambda length: compiled(torch.ones(3, length)), length=(4, 20))
    with pytest.raises(NotBuilt, match=r"a size from 257 to 512.*ingot\.warm_up.*\(3, 301\)"):
        compiled(torch.ones(3, 301))
    with pytest.raises(Exception, match=r"No graph has been compiled.*ingot\.warm_up.*\(3, 1\)"):
        compiled(torch.ones(3, 1))
    ingot.warm_up(lambda length: compiled(torch.ones(3, length)), length=(300, 310))
    torch.testing.assert_close(compiled(torch.ones(3, 301)), torch.full((3, 301), 1 / 301))


@pytest.mark.parametrize("ends", [5, (3,), (4, 2), (-1, 2), (1.0, 2), range(4)])
def test_a_bad_range_is_refused(ends):
    with pytest.raises(OptionError, match=r"length=\(1, 512\)"):
        ingot.warm_up(lambda length: None, length=ends)


def test_a_request_that_runs_nothing_compiled_is_refused():
    with pytest.raises(OptionError, match="ran nothing"):
        ingot.warm_up(lambda: torch.ones(3) + 1)
