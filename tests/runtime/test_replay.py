"""CUDA graphs: the bookkeeping against a recorder that needs no GPU, and then the real thing."""

import threading

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.compiler import compile_graph
from ingot.frontend.trace import trace
from ingot.machines import gpu_tables
from ingot.options import Options
from ingot.runtime import recorder, replay

RATES = gpu_tables()["sm_90a"].rates


class PretendRecorder:
    """Like a graph, a recording is tied to the tensors that it was made with, and fills the same results each time."""

    def __init__(self, untouched):
        self.lock, self.untouched, self.captures, self.replays = threading.Lock(), untouched, 0, 0

    def reserved_bytes(self):
        return 0

    def record(self, work, needs):
        before = [tensor.clone() for tensor in self.untouched]
        results = work()
        for tensor, old in zip(self.untouched, before, strict=True):
            tensor.data.copy_(old)
        self.captures += 1

        def launch():
            self.replays += 1
            for result, fresh in zip(results, work(), strict=True):
                if isinstance(result, torch.Tensor):
                    result.untyped_storage().copy_(fresh.untyped_storage())

        return launch, results


@pytest.fixture(params=["pretend", pytest.param("card", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    class Graphs:
        device = "cpu" if request.param == "pretend" else "cuda"
        captures = replays = 0

        def compile(self, f, state=(), **keywords):
            if self.device == "cuda":
                return torch.compile(f, backend="ingot", mode="reduce-overhead", **keywords)
            pretend = PretendRecorder(state)

            def build(traced):
                program = compile_graph(traced.graph, Options.resolve())
                return replay.Replayer(program.run, program.run_watched, program.plan, "cpu", RATES, lambda: pretend)

            return torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build), **keywords)

    def counted(method, counter):
        def wrapper(*arguments):
            setattr(Graphs, counter, getattr(Graphs, counter) + 1)
            return method(*arguments)

        return wrapper

    monkeypatch.setattr(replay._Graph, "__init__", counted(replay._Graph.__init__, "captures"))
    monkeypatch.setattr(replay._Graph, "replay", counted(replay._Graph.replay, "replays"))
    return Graphs()


def layers(x, w):
    return (F.gelu(x @ w) @ w).softmax(-1)


def test_results_outlive_later_calls(graphs):
    w, *inputs = (torch.randn(32, 32, device=graphs.device) for _ in range(7))
    compiled = graphs.compile(layers)
    torch.testing.assert_close([compiled(x, w) for x in inputs], [layers(x, w) for x in inputs], rtol=1e-3, atol=1e-4)
    assert (graphs.captures, graphs.replays) == (1, 4)


def test_a_weight_that_changes_or_moves_is_followed(graphs):
    x, *weights = (torch.randn(32, 32, device=graphs.device) for _ in range(4))
    compiled = graphs.compile(layers)
    for w in (weights[0],) * 3 + (*weights, *weights):
        torch.testing.assert_close(compiled(x, w.mul_(0.9)), layers(x, w), rtol=1e-3, atol=1e-4)
    assert graphs.captures == 2


def test_each_call_mutates_once(graphs):
    def f(steps, x):
        steps.add_(1)
        return x.mul_(2).sum() + steps

    steps, inputs = torch.zeros((), device=graphs.device), [torch.ones(9, device=graphs.device) for _ in range(5)]
    compiled = graphs.compile(f, state=[steps])
    assert [compiled(steps, x).item() for x in inputs] == [19, 20, 21, 22, 23]
    assert [x.tolist() for x in inputs] == [[2] * 9] * 5 and graphs.replays == 3


def test_a_write_that_aten_makes_reaches_an_argument_that_moves(graphs):
    def f(z, x):
        z.copy_(x)
        return x + 1

    compiled, x = graphs.compile(f), torch.arange(9.0, device=graphs.device)
    inputs = [torch.zeros(9, dtype=torch.complex64, device=graphs.device) for _ in range(4)]
    for z in inputs:
        compiled(z, x)
    assert all(torch.equal(z.real, x) for z in inputs) and graphs.replays == 2


def test_results_share_memory_as_in_eager(graphs):
    compiled = graphs.compile(lambda x: ((y := x + 1), y[1:].t(), x[2:]))
    for x in [torch.randn(4, 4, device=graphs.device) for _ in range(4)]:
        y, part, view = compiled(x)
        assert (part.data_ptr(), view.data_ptr()) == (y[1:].data_ptr(), x[2:].data_ptr())
        torch.testing.assert_close(part, (x + 1)[1:].t())
    assert graphs.replays == 2


def test_many_shapes_get_few_graphs(graphs):
    compiled, w = graphs.compile(layers, dynamic=True), torch.randn(64, 64, device=graphs.device) / 8
    for rows in [*range(2, 26)] * 2:
        x = torch.randn(rows, 64, device=graphs.device)
        torch.testing.assert_close(compiled(x, w), layers(x, w), rtol=1e-3, atol=1e-4)
    assert graphs.captures == replay.MOST_SHAPES


def test_two_forwards_before_their_backwards(graphs):
    w, compiled = (torch.randn(32, 32, device=graphs.device) / 6).requires_grad_(), graphs.compile(layers)
    for _ in range(4):
        a, b = (torch.randn(8, 32, device=graphs.device) for _ in "ab")
        gradients = (torch.autograd.grad((f(a, w) * f(b, w)).sum(), w) for f in (compiled, layers))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert graphs.replays > 8


def test_each_replay_draws_a_new_mask(graphs):
    compiled, x = graphs.compile(lambda x: F.dropout(x, 0.5)), torch.ones(999, device=graphs.device)
    assert len({tuple(compiled(x).tolist()) for _ in range(5)}) == 5 and graphs.replays == 3


def test_a_saved_tensor_that_comes_back_with_other_strides(graphs):
    model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Linear(64, 128), torch.nn.Tanh()).to(graphs.device)
    compiled = graphs.compile(model)
    for offloads in (0, 0, 0, 1, 1, 0, 1, 0, 1):
        x = torch.randn(64, 32, device=graphs.device).T.requires_grad_()
        pack = torch.Tensor.contiguous if offloads else torch.Tensor.detach
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            loss = compiled(x).square().sum()
        expected = torch.autograd.grad(model(x).square().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=1e-3, atol=1e-3)
    assert graphs.replays


def test_each_thread_may_call_only_once(graphs):
    x, w = torch.randn(2, 32, 32, device=graphs.device)
    compiled, results = graphs.compile(layers), []
    for _ in range(4):
        worker = threading.Thread(target=lambda: results.append(compiled(x, w)))
        worker.start()
        worker.join()
    torch.testing.assert_close(results, [layers(x, w)] * 4, rtol=1e-3, atol=1e-4)
    assert (graphs.captures, graphs.replays) == (1, 2)


def test_results_too_large_to_copy_are_never_captured(graphs):
    compiled, x = (
        graphs.compile(lambda x: x + 1),
        torch.ones(int(2 * RATES.host_launch_copy_bytes) // 4, device=graphs.device),
    )
    assert all(compiled(x).sum() == 2 * len(x) for _ in range(3))
    assert graphs.captures == 0


@pytest.mark.parametrize(("room", "captures"), [(1 << 20, 2), (1 << 10, 0)])
def test_training_gets_graphs_only_where_memory_allows(graphs, monkeypatch, room, captures):
    monkeypatch.setattr(replay, "LEAST_ROOM", room)
    monkeypatch.setattr(replay, "ROOM_SHARE", 0)
    monkeypatch.setattr(replay, "MOST_CAPTURES", 1)
    monkeypatch.setattr(replay, "_training_graphs", type(replay._training_graphs)())
    x, w = torch.randn(2, 32, 32, device=graphs.device)
    compiled, w = graphs.compile(layers), (w / 6).requires_grad_()
    for _ in range(3):
        gradients = (torch.autograd.grad(f(x, w).square().sum(), w) for f in (compiled, layers))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert graphs.captures == captures


def test_an_argument_that_moves_and_has_been_freed(graphs):
    compiled, inputs = graphs.compile(lambda x: x + 1), [torch.ones(99, device=graphs.device) for _ in range(4)]
    for x in inputs:
        compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ingot.Error, match="no memory"):
        compiled(x)


@pytest.mark.gpu
@pytest.mark.parametrize("spoil", [torch.cuda.synchronize, lambda: torch.empty(1 << 40, device="cuda")])
@pytest.mark.parametrize("shares_pool", [False, True])
def test_a_capture_that_fails_leaves_everything_working(spoil, shares_pool, monkeypatch, caplog):
    record = recorder.CudaRecorder.record
    x, w = torch.randn(2, 32, 32, device="cuda")
    monkeypatch.setattr(recorder, "_recorders", {})
    if shares_pool:
        replay_earlier, (doubled,) = recorder.current_recorder("cuda")().record(lambda: [x * 2], 0)

    def failing(self, work, needs):
        return record(self, lambda: (work(), spoil()), needs)

    for patched in (failing, record):
        torch.compiler.reset()
        monkeypatch.setattr(recorder.CudaRecorder, "record", patched)
        compiled = torch.compile(layers, backend="ingot", mode="reduce-overhead")
        torch.testing.assert_close([compiled(x, w) for _ in range(4)], [layers(x, w)] * 4, rtol=1e-3, atol=1e-4)
        assert torch.rand(99, device="cuda").std() > 0
        assert torch.ones(99).pin_memory().is_pinned()
        torch.cuda.empty_cache()
    assert caplog.text.count("could not be captured") == 1
    if shares_pool:
        replay_earlier()
        assert torch.equal(doubled, x * 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("blocks", "width", "tokens"), [(8, 1024, 16384), (24, 1024, 1024), (12, 2048, 32)])
def test_training_reserves_little_more_than_without_graphs(blocks, width, tokens):
    def block():
        up, down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        return torch.nn.Sequential(up, torch.nn.GELU(), down, torch.nn.LayerNorm(width))

    with torch.device("cuda"):
        model, x = (
            torch.nn.Sequential(*(block() for _ in range(blocks))).bfloat16(),
            torch.randn(tokens, width).bfloat16(),
        )
    peaks = []
    for mode in ("default", "reduce-overhead"):
        torch.compiler.reset()
        model.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        compiled = torch.compile(lambda x: model(x).float().square().mean(), backend="ingot", mode=mode)
        for _ in range(6):
            model.zero_grad()
            compiled(x).backward()
        peaks.append(torch.cuda.max_memory_reserved())
    print(f"{peaks[1] / peaks[0]:.3f} times {peaks[0] / 1e9:.2f} GB")
    assert peaks[1] < 1.15 * peaks[0]


@pytest.mark.gpu
def test_a_program_that_waits_for_the_device_is_not_captured():
    compiled = torch.compile(lambda x: (x + 1)[x > 0] * 2, backend="ingot", mode="reduce-overhead", fullgraph=True)
    for x in [torch.randn(100, device="cuda") for _ in range(3)]:
        torch.testing.assert_close(compiled(x), (x + 1)[x > 0] * 2)


def test_the_mode_changes_nothing_on_a_cpu():
    compiled, x = torch.compile(layers, backend="ingot", mode="reduce-overhead"), torch.eye(8)
    torch.testing.assert_close([compiled(x, x) for _ in range(3)], [layers(x, x)] * 3)
