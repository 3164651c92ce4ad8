"""A warm start neither traces nor plans, and only what would compile alike gets one."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ingot
from ingot.frontend import backend
from ingot.frontend.private import caching


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Compiles as a new process would. `start.traces` counts the graphs that AOTAutograd has traced since."""
    trace = backend.trace

    def counted(*given, **named):
        run.traces += 1
        return trace(*given, **named)

    def run(f, dynamic=False, **options):
        torch.compiler.reset()
        run.traces = 0
        return torch.compile(f, backend="ingot", options={"cache_dir": tmp_path} | options, dynamic=dynamic)

    monkeypatch.setattr(backend, "trace", counted)
    return run


@pytest.fixture
def is_warm(start):
    """Starts, compares results, gradients and mutations with eager's, and tells whether nothing was traced."""

    def outcome(f, make):
        torch.manual_seed(0)
        y = f(*(args := make()))
        wanted = [arg for arg in args if arg.requires_grad and y.requires_grad]
        return y, y.stride(), y.requires_grad, args, wanted and torch.autograd.grad(y.sum(), wanted)

    def run(f, make, **options):
        torch.testing.assert_close(outcome(start(f, **options), make), outcome(f, make))
        return start.traces == 0

    return run


def numbers(*shapes, **keywords):
    return lambda: [torch.randn(shape, **keywords) for shape in shapes]


def test_a_backward_that_overwrites_what_was_saved_is_warm(is_warm, small_donations):
    def loss(x, w):
        return F.cross_entropy(x @ w, torch.arange(24))

    assert [is_warm(loss, numbers((24, 8), (8, 200), requires_grad=True)) for _ in range(2)] == [False, True]


def layer(x, w):
    return (x @ w).relu() * torch.tensor([1.0, 2.0, 3.0], device=x.device)


@pytest.mark.parametrize("grad", [False, True])
def test_a_second_start_is_warm(is_warm, place, grad):
    make = numbers((4, 5), (5, 3), requires_grad=grad, device=place.device)
    assert [is_warm(layer, make, **place.options) for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_another_process_starts_warm(tmp_path):
    script = """if True:
        import logging, torch
        logging.basicConfig(format="%(message)s")
        logging.getLogger("ingot").setLevel(logging.INFO)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.25))
        torch.compile(model, backend="ingot")(torch.randn(8, 4)).square().sum().backward()
        print(model[0].weight.grad.tolist(), model[1].running_var.tolist())
    """
    cold, warm = (
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"INGOT_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
            check=True,
        )
        for seed in "12"
    )
    assert "Planned" in cold.stderr and "Planned" not in warm.stderr
    assert warm.stdout == cold.stdout


def test_whatever_differs_in_the_program_is_cold(is_warm):
    square = numbers((4, 4))
    programs = [
        (lambda x: x * 2, square),
        (lambda x: x * 2.0, square),
        (lambda x: x * 3, square),
        (lambda x: x + 2, square),
        (lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]), square),
        (lambda x: x * torch.tensor([1.0, 2.0, 3.0, 5.0]), square),
        (lambda x: F.gelu(x), square),
        (lambda x: F.gelu(x, approximate="tanh"), square),
        (lambda x: x * 2, numbers((4, 5))),
        (lambda x: x * 2, numbers((4, 4), dtype=torch.float64)),
        (lambda x: x * 2, numbers((4, 4), requires_grad=True)),
        (lambda x: x * 2, lambda: [torch.randn(4, 4).t()]),
        (lambda x, y: x.sin() - y, numbers((4, 4), (4, 4))),
        (lambda x, y: y - x.sin(), numbers((4, 4), (4, 4))),
    ]
    assert not any(is_warm(*program) for program in programs)
    assert all(is_warm(*program) for program in programs)
    assert is_warm(lambda renamed: renamed * 2, square)


def with_gradient(factor):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    return lambda x: Doubling.apply(x)


def checkpointed(inner):
    return lambda x: checkpoint(lambda x: inner(F.dropout(x, 0.5)), x, use_reentrant=False)


def test_the_bodies_of_checkpoints_and_autograd_functions_count(is_warm):
    programs = [with_gradient(3), with_gradient(4), checkpointed(torch.sin), checkpointed(torch.cos)]
    outcomes = [is_warm(f, numbers(32, requires_grad=True), eager_random=True) for f in programs * 2]
    assert outcomes == [False] * 4 + [True] * 4


def attend(q):
    return F.scaled_dot_product_attention(q, q, q).exp()


@contextmanager
def flag(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def test_whatever_differs_in_the_settings_is_cold(start):
    def traces(setting=nullcontext, **options):
        with setting():
            start(attend, **options)(torch.ones(1, 1, 4, 8))
        return start.traces

    settings = [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: flag(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: flag(torch.utils.deterministic, "fill_uninitialized_memory", False),
        lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
        lambda: flag(sys.modules["ingot.frontend.cache.graph_key"], "source_fingerprint", lambda: "edited"),
    ]
    assert [traces(setting) for setting in settings] == [1] * len(settings)
    assert [traces(setting) for setting in settings] == [0] * len(settings)
    assert [traces(target="sm_80"), traces(eager_random=True), traces(cache=False), traces(cache=False)] == [1] * 4
    torch.use_deterministic_algorithms(True)
    try:
        assert traces() == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_mutations_and_aliases_survive(start):
    def f(x, w):
        x.mul_(2)
        y = x * w
        return x[1:], y, y.view(-1), w.detach() + 1

    for traces in (1, 0):
        x, w = torch.ones(3, 2), torch.ones(2, requires_grad=True)
        tail, y, flat, constant = start(f)(x, w)
        assert start.traces == traces
        assert x.eq(2).all() and x._version > 0 and not constant.requires_grad
        assert tail.data_ptr() == x[1:].data_ptr() and flat.data_ptr() == y.data_ptr()
        for _ in range(2):
            flat.sum().backward(retain_graph=True)
        assert w.grad.tolist() == [12, 12]


def test_guards_that_tracing_added_come_back(start):
    def f(x):
        return x[:5].sin() * 2

    for traces in (1, 0):
        compiled = start(f, dynamic=True)
        for rows in (8, 9):
            torch.testing.assert_close(compiled(x := torch.randn(rows, 2, requires_grad=True)), f(x))
        assert start.traces == traces
        torch.testing.assert_close(compiled(x := torch.randn(3, 2, requires_grad=True)), f(x))


def test_a_guard_that_dynamo_did_not_add_comes_back(start, monkeypatch):
    trace = backend.trace

    def guarding(gm, inputs, *rest, **named):
        bool(next(each for each in inputs if isinstance(each, torch.SymInt)) % 2 == 0)
        return trace(gm, inputs, *rest, **named)

    monkeypatch.setattr(backend, "trace", guarding)
    start(torch.sin, dynamic=True)(torch.ones(4))
    compiled = start(torch.sin, dynamic=True)
    for size, traces in ((4, 0), (6, 0), (7, 1)):
        compiled(torch.ones(size))
        assert start.traces == traces


@torch.library.custom_op("warm_start::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 5)
    return y.sin()


def overlapping():
    x = torch.randn(8)
    return x[:6], x[2:]


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (lambda x: twice(x) + 1, numbers(4)),
        (lambda x: opaque(x) + 1, numbers(4)),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=SELECTIVE), numbers(4, requires_grad=True)),
        (lambda x, y: x.add_(1) * y, overlapping),
    ],
    ids=["custom op", "allowed function", "checkpoint policy", "overlap"],
)
def test_what_a_key_cannot_spell_is_always_traced(is_warm, f, make):
    assert not is_warm(f, make) and not is_warm(f, make)


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "scaled_dot_product_attention"), (F, "linear"), (torch.Tensor, "contiguous")]
)
def test_a_function_that_one_of_pytorchs_calls_is_replaced(is_warm, monkeypatch, owner, name):
    layer = torch.nn.MultiheadAttention(8, 2).requires_grad_(False)

    def f(x):
        return layer(x, x, x, need_weights=False)[0]

    assert [is_warm(f, numbers((5, 2, 8))) for _ in range(2)] == [False, True]
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: stock(*args, **named) * 2)
    assert not is_warm(f, numbers((5, 2, 8)))


def test_a_copied_cache_is_warm(is_warm, tmp_path):
    make = numbers((4, 5), (5, 3))
    assert not is_warm(layer, make, cache_dir=tmp_path / "built")
    copy = shutil.copytree(tmp_path / "built", tmp_path / "shipped")
    before = sorted(copy.rglob("*"))
    assert is_warm(layer, make, cache_dir=copy)
    assert sorted(copy.rglob("*")) == before


def test_a_hook_still_runs_after_a_second_start(is_warm):
    for _ in range(2):
        is_warm(hooked, numbers(4, requires_grad=True))


def test_an_unknown_release_is_always_traced(is_warm, monkeypatch):
    monkeypatch.setattr(caching, "NEWEST_RELEASE", (2, 0))
    assert not is_warm(torch.sin, numbers(4)) and not is_warm(torch.sin, numbers(4))


def test_a_damaged_entry_is_a_miss(is_warm, tmp_path):
    is_warm(torch.sin, numbers(4))
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-9])
    assert [is_warm(torch.sin, numbers(4)) for _ in range(2)] == [False, True]


def test_explain_sees_a_graph_that_is_cached(is_warm, tmp_path):
    make = numbers((4, 5), (5, 3), requires_grad=True)
    is_warm(layer, make)
    assert len(ingot.explain(layer, *make(), options={"cache_dir": tmp_path}).kernels) >= 2


def test_nothing_goes_to_pytorchs_own_cache(is_warm, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(theirs := tmp_path / "theirs"))
    is_warm(layer, numbers((4, 5), (5, 3), requires_grad=True))
    assert not [path for path in theirs.rglob("*") if path.is_file()]
