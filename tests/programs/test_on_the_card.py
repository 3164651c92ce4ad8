"""Ordinary programs aimed at what only a real GPU shows. On a CPU they run small, under `make sweep`.

Matmul operands are mostly -1, 0 and 1, so every order of summation gives the same bits.
"""

import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False)
    yield request.param
    sync(request.param)


def compiled(f, graphs=False, dynamic=False, **options):
    if graphs and not options:
        return torch.compile(f, backend="ingot", dynamic=dynamic, mode="reduce-overhead")
    return torch.compile(f, backend="ingot", dynamic=dynamic, options=options | {"cuda_graphs": graphs})


def pick(device, big, small):
    return big if device == "cuda" else small


def signs(device, *shape, dtype=BF16):
    return torch.randint(-1, 2, shape, device=device).to(dtype)


def same(got, expected, what="", rtol=0.0, atol=0.0):
    got, expected = tree_leaves(got), tree_leaves(expected)
    assert len(got) == len(expected), what
    for at, (a, b) in enumerate(zip(got, expected)):
        torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{what} [{at}]: {m}")


def close(got, expected, what="", tol=1e-4):
    """Within `tol` of each tensor's largest element."""
    for at, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(expected), strict=True)):
        same(a, b, f"{what} #{at}", atol=tol * float(b.detach().float().abs().max()) + 1e-30)


def grads(model):
    return [p.grad for p in model.parameters()]


def new_stream(device):
    return torch.cuda.Stream() if device == "cuda" else None


def on(stream):
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def sync(device):
    if device == "cuda":
        torch.cuda.synchronize()


def stall(device):
    """Keeps the current stream busy for about 2 ms, so that launches pile up behind it."""
    if device == "cuda":
        torch.cuda._sleep(3_000_000)


def mlp(device, width=64):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width)).to(device)


# CUDA graphs


def test_graphs_moving_and_misaligned_inputs(device):
    """Windows of one buffer: still, then moving, then misaligned. Every result is kept, and the weight is replaced."""
    f = lambda x, w: ((x @ w).relu() + x, x.sum(1), x[1:])
    c, data, w = compiled(f, graphs=True), signs(device, 9000), signs(device, 64, 64)
    kept = []
    for step, at in enumerate([0, 0, 0, 0, 64, 128, 1, 3, 8, 0, 5, 5, 5, 2048]):
        if step in (7, 11):
            w = signs(device, 64, 64)
        w.neg_()
        x = data[at : at + 2048].view(32, 64)
        kept.append((c(x, w), f(x, w)))
    for step, (got, expected) in enumerate(kept):
        same(got, expected, f"step {step}")


def test_graphs_offload_on_some_steps(device):
    """save_on_cpu(pin_memory=True) hands saved tensors back contiguous, so their strides differ from step to step."""
    eager = nn.Sequential(nn.GELU(), mlp(device))
    model = copy.deepcopy(eager)
    c = compiled(model, graphs=True)
    for step, offload in enumerate([0, 0, 0, 1, 1, 0, 1, 0, 0, 1]):
        x, results = torch.randn(64, 32, device=device).T, []  # saved as it is, and not contiguous
        for run, owner in ((c, model), (eager, eager)):
            owner.zero_grad()
            given = x.clone().requires_grad_()
            if not offload:
                hooks = contextlib.nullcontext()
            elif device == "cuda":
                hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
            else:
                hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t)
            with hooks:
                loss = run(given).square().sum()
            loss.backward()
            results.append([given.grad, *grads(owner)])
        close(*results, f"step {step}, offload {offload}")


def test_graphs_accumulation_with_batch_norm(device):
    """Three forwards before their backwards, gradients that accumulate, running statistics, and a sliced gradient."""
    eager = nn.Sequential(nn.Linear(48, 96, bias=False), nn.BatchNorm1d(96), nn.Tanh(), nn.Linear(96, 48)).to(device)
    model = copy.deepcopy(eager)
    c = compiled(model, graphs=True)
    for step in range(4):
        xs = torch.randn(3, 40, 48, device=device)
        for run, owner in ((c, model), (eager, eager)):
            owner.zero_grad(set_to_none=step % 2 == 0)
            a, b, d = (run(x) for x in xs)
            d.sum().backward(retain_graph=True)
            (a.T * xs[0].T).sum().backward()
            (b[::2].square().sum() + d.square().sum()).backward()
            with torch.no_grad():
                for p in owner.parameters():
                    p -= 1e-4 * p.grad
        close([grads(model), list(model.buffers())], [grads(eager), list(eager.buffers())], f"step {step}", 1e-3)


def test_graphs_kv_caches_of_two_requests(device):
    """The mutated cache and position alternate between requests, and the caches interleave in one allocation."""

    def f(cache, at, x):
        cache[:, at] = x
        at.add_(1)
        return cache.sum(1) * 2

    c = compiled(f, graphs=True)
    stores = [torch.zeros(4, 32, 2, 64, device=device) for _ in range(2)]
    places = [torch.zeros(2, 1, dtype=torch.long, device=device) for _ in range(2)]
    for step, request in enumerate([0, 0, 0, 0, 1, 0, 1, 1, 0, 1]):
        x = signs(device, 4, 1, 64, dtype=torch.float32)
        got, expected = (run(s[:, :, request], p[request], x) for run, s, p in zip((c, f), stores, places))
        same([got, stores[0], places[0]], [expected, stores[1], places[1]], f"step {step}")


def test_graphs_dropout(device):
    """Fresh masks at each replay, the same mask in the backward, and a seed that repeats them."""
    f = lambda x: (F.dropout(x, 0.5) * 3, F.dropout(x, 0.5) * 3)
    c, rounds = compiled(f, graphs=True), []
    for _ in range(2):
        torch.manual_seed(7)
        masks = []
        for _ in range(5):
            x = torch.ones(64, 257, device=device, requires_grad=True)
            a, b = c(x)
            (a.sum() + b.sum()).backward()
            same(x.grad, (a + b).detach(), "the backward's mask")
            masks += [a.detach() != 0, b.detach() != 0]
        rounds.append(masks)
    for at, mask in enumerate(rounds[0]):
        assert abs(mask.float().mean() - 0.5) < 0.03
        assert all(abs((mask == other).float().mean() - 0.5) < 0.03 for other in rounds[0][:at]), "a mask repeats"
    same(rounds[1], rounds[0], "after the same seed")


def test_graphs_dropout_under_checkpoint(device):
    """An eager checkpoint around a replayed block must recompute the mask that the forward drew."""
    c = compiled(lambda x, w: F.dropout(x * w, 0.5) * w, graphs=True)
    w = torch.ones(129, device=device, requires_grad=True)
    for step in range(8):
        x = torch.ones(32, 129, device=device, requires_grad=True)
        y = checkpoint(c, x, w, use_reentrant=step >= 5)
        torch.rand(5, device=device)
        y.sum().backward()
        same(x.grad, y.detach(), f"step {step}")


def test_graphs_many_shapes_share_a_pool(device):
    """More sizes than get a graph, through two functions, with empty_cache and one function dropped halfway."""
    f, g = (lambda x: (x * 2).cumsum(1) + x.sum(0)), (lambda x: (x.amax(1, keepdim=True) - x).sum(0))
    cf, cg, kept = compiled(f, graphs=True, dynamic=None), compiled(g, graphs=True, dynamic=None), []
    for lap in range(4):
        for rows in range(3, 23):
            x = signs(device, rows, 96, dtype=torch.float32)
            torch._dynamo.mark_dynamic(x, 0)
            kept.append((cf(x), f(x)))
            if lap < 3:
                kept.append((cg(x), g(x)))
        if device == "cuda":
            torch.cuda.empty_cache()
    same(*zip(*kept))


def test_graphs_threads_and_streams(device):
    """Four threads serve one model: two on the default stream and two on their own, while others still capture."""
    f = lambda x, w: ((x @ w).clamp(-2, 2) @ w).relu() + x
    c, w = compiled(f, graphs=True), signs(device, 128, 128)
    xs = signs(device, 4, 20, 16, 128)
    expected, got, errors = f(xs, w), [None] * 4, []
    c(xs[0, 0], w)
    sync(device)

    def serve(at):
        try:
            with on(new_stream(device) if at >= 2 else None):
                got[at] = torch.stack([c(x, w) for x in xs[at]])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, args=(at,), daemon=True) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert not any(thread.is_alive() for thread in threads), "a thread hangs"
    assert not errors, errors
    sync(device)
    same(torch.stack(got), expected)


def test_graphs_optimizer_with_a_schedule(device):
    """A replayed AdamW whose gradients move, with a tensor learning rate, on misaligned views of one flat buffer."""
    sizes, runs = [7, 129, 1, 4099, 33, 513], []
    start = torch.randn(sum(sizes), device=device)
    for _ in range(2):
        flat = start.clone()
        params = [nn.Parameter(part) for part in flat.split(sizes)]
        lr = torch.tensor(0.1, device=device)
        runs.append((flat, params, lr, torch.optim.AdamW(params, lr=lr, capturable=device == "cuda")))
    steps, held = [compiled(lambda: runs[0][3].step(), graphs=True), runs[1][3].step], []
    for step in range(6):
        held.append(gradient := torch.randn_like(start))
        for (_, params, lr, _), run in zip(runs, steps):
            for p, part in zip(params, gradient.split(sizes)):
                held.append(part.clone())
                p.grad = held[-1]
            lr.mul_(0.7)
            run()
        close(runs[0][0], runs[1][0], f"step {step}")


def test_inside_the_users_own_graph(device):
    """torch.cuda.graph around a compiled function, in both modes, with other calls of it between the replays."""
    f = lambda x, w, b: ((x @ w + b).relu() - x).amax(1)
    n = pick(device, 512, 32)
    x, w, b = signs(device, 2 * n, n), signs(device, n, n), signs(device, n)
    for graphs in (False, True):
        torch._dynamo.reset()
        c = compiled(f, graphs=graphs, matmul="ingot")
        for _ in range(3):
            out = c(x, w, b)
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = c(x, w, b)
        for _ in range(3):
            x.copy_(signs(device, 2 * n, n))
            other = signs(device, 2 * n, n)
            same(c(other, w, b), f(other, w, b), "between replays")
            if device == "cuda":
                graph.replay()
            else:
                out = c(x, w, b)
            same(out, f(x, w, b), f"replay, graphs={graphs}")


# Streams and overlapping launches


def test_prefetch_stream_and_pinned_copies(device):
    """A prefetcher fills a buffer on one stream, the model runs on a second, and results leave on a third."""
    f = lambda x: (x * 2 - x.amax(1, keepdim=True)).cumsum(1)
    c, n = compiled(f), pick(device, 1024, 32)
    host = signs("cpu", 8, n, n, dtype=torch.float32)
    out, slot = torch.empty_like(host), torch.zeros(n, n, device=device)
    c(slot)
    if device == "cuda":
        host, out = host.pin_memory(), out.pin_memory()
    load, work, store = (new_stream(device) for _ in range(3))
    wait = lambda a, b: a and a.wait_stream(b)
    sync(device)
    for at in range(8):
        wait(load, work)
        with on(load):
            stall(device)
            slot.copy_(host[at], non_blocking=True)
        wait(work, load)
        with on(work):
            y = c(slot)
        wait(store, work)
        with on(store):
            out[at].copy_(y, non_blocking=True)
            if store:
                y.record_stream(store)
    sync(device)
    same(out, torch.stack([f(x) for x in host]))


def test_side_stream_inside_the_function(device):
    """The function forks a branch to a stream and joins it. Training, called from a stream that is not the default."""
    side, outer = new_stream(device), new_stream(device)

    def f(x, w):
        if side is None:
            return (x * 2).sum(0) + (x @ w).sum(0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            a = (x * 2).sum(0)
        b = (x @ w).sum(0)
        torch.cuda.current_stream().wait_stream(side)
        return a + b

    c = compiled(f)
    with on(outer):
        for step in range(4):
            stall(device)
            x, w = (signs(device, 128, 128, dtype=torch.float32).requires_grad_() for _ in range(2))
            y = c(x, w)
            got = [y, *torch.autograd.grad(y.sum(), (x, w))]
            y = (x * 2).sum(0) + (x @ w).sum(0)
            same(got, [y, *torch.autograd.grad(y.sum(), (x, w))], f"step {step}")
    sync(device)


def test_overlap_with_library_matmuls(device):
    """Slow kernels make both operands of short cuBLAS products, in recycled memory, with launches queued up."""

    def f(x, codes):
        for _ in range(3):
            w = (codes.sum(0) + x[0]).clamp(-1, 1)
            x = (x @ w).clamp(-1, 1)
            codes = -codes
        return x

    n = pick(device, 1024, 32)
    codes, xs = signs(device, 2, 16, n, n), signs(device, 6, 16, n)
    expected = [f(x, codes[at % 2]) for at, x in enumerate(xs)]
    for graphs in (False, True):
        torch._dynamo.reset()
        c = compiled(f, graphs=graphs, matmul="library")
        for lap in range(pick(device, 20, 2)):
            stall(device)
            same([c(x, codes[at % 2]) for at, x in enumerate(xs)], expected, f"graphs={graphs}, lap {lap}")


def test_overlap_with_attention_and_convolution(device):
    """Kernels before and after cuDNN and flash attention. Queued runs must repeat the bits of synchronised ones."""

    def f(x, w):
        y = F.conv2d(F.silu(x) * 2, w * 0.5, padding=1)
        q = F.layer_norm(y.flatten(2).mT, (64,)).unsqueeze(1)
        return F.scaled_dot_product_attention(q * 0.5, q + 1, q.tanh(), is_causal=True) + q

    side, dtype = pick(device, 32, 4), pick(device, BF16, torch.float32)
    xs = torch.randn(4, 4, 64, side, side, device=device, dtype=dtype)
    w, c, calm = torch.randn(64, 64, 3, 3, device=device, dtype=dtype) / 24, compiled(f), []
    for x in xs:
        sync(device)
        calm.append(c(x, w))
    close(calm, [f(x, w) for x in xs], "against eager", 5e-2)
    for lap in range(pick(device, 20, 2)):
        stall(device)
        same([c(x, w) for x in xs], calm, f"lap {lap}")


def test_weights_change_right_before_our_matmul(device):
    """Eager and compiled kernels rewrite the operands that the next tensor-core kernel fetches by TMA."""
    f = lambda x, w, r: (x @ w).relu() + r
    flip = lambda w, v: w.copy_(-v)
    n = pick(device, 2048, 32)
    c, cflip = compiled(f, matmul="ingot"), compiled(flip)
    x, r, w, vs = signs(device, n // 8, n), signs(device, n // 8, n), signs(device, n, n), signs(device, 4, n, n)
    expected = [f(x, -v, r) for v in vs]
    for lap in range(pick(device, 20, 2)):
        stall(device)
        got = []
        for v in vs:
            cflip(w, v) if lap % 2 == 0 else torch.neg(v, out=w)
            got.append(c(x, w, r))
        same(got, expected, f"lap {lap}")


# Matmuls


def test_misaligned_views_into_a_big_matmul(device):
    """Compiled for aligned tensors, then given views at odd offsets, which PyTorch does not guard. NaN lies around."""
    f = lambda x, w, b, r: (x @ w.T + b).relu() + r
    m, n, k = pick(device, (2048, 1536, 1024), (24, 40, 32))
    c = compiled(f, matmul="ingot")

    def view(offset, *shape):
        values = signs(device, *shape)
        flat = torch.full((values.numel() + 16,), float("nan"), device=device, dtype=BF16)
        return flat[offset : offset + values.numel()].view(shape).copy_(values)

    for at in [(0, 0, 0, 0), (1, 0, 0, 0), (0, 4, 0, 0), (0, 0, 3, 0), (0, 0, 0, 2), (8, 8, 8, 8), (7, 5, 1, 3)]:
        args = view(at[0], m, k), view(at[1], n, k), view(at[2], n), view(at[3], m, n)
        same(c(*args), f(*args), f"offsets {at}")


def test_sliced_operands_with_nan_beside_them(device):
    """Ragged M, N and K cut from wider tensors, and a result written into a slice whose neighbours must survive."""

    def f(a, b, out):
        out[1:-2, 3:-4] = (a[1:-2, 8:-3] @ b[8:-3, 3:-4]).relu()

    m, n, k = pick(device, (1032, 1288, 784), (16, 24, 32))
    a, b = (torch.full(shape, float("nan"), device=device, dtype=F16) for shape in ((m, k), (k, n)))
    a[1:-2, 8:-3], b[8:-3, 3:-4] = signs(device, m - 3, k - 11), signs(device, k - 11, n - 7)
    got, expected = (torch.full((m, n), 7.0, device=device, dtype=F16) for _ in range(2))
    compiled(f, matmul="ingot")(a, b, got)
    f(a, b, expected)
    same(got, expected)


def test_symbolic_m_n_k(device):
    """One dynamic graph: aligned, then odd, then thin, and the first again."""
    f = lambda x, w, b: (x @ w + b).relu()
    c = compiled(f, dynamic=True, matmul="ingot")
    big = [(1000, 1096, 520), (999, 1096, 520), (1001, 1093, 515), (2, 1096, 520), (1000, 1096, 520)]
    for m, n, k in pick(device, big, [(24, 40, 16), (25, 37, 19), (2, 40, 16)]):
        args = signs(device, m, k), signs(device, k, n), signs(device, n)
        same(c(*args), f(*args), f"{m, n, k}")


def test_symbolic_tokens_in_training(device):
    """The token count is M in the forward and K of the weight's gradient. It comes from a mask, and may be 0 or 1."""
    f = lambda x, w, b: F.linear(x, w, b).relu()
    n, c = pick(device, 512, 16), compiled(f, dynamic=None)
    w, b = signs(device, 2 * n, n).requires_grad_(), signs(device, 2 * n).requires_grad_()
    for tokens in pick(device, [3000, 2999, 513, 3, 0], [30, 29, 3, 0]):
        x, dy = signs(device, tokens, n).requires_grad_(), signs(device, tokens, 2 * n)
        if tokens:
            torch._dynamo.mark_dynamic(x, 0)
        got, expected = ([y := run(x, w, b), *torch.autograd.grad(y, (x, w, b), dy)] for run in (c, f))
        same(got, expected, f"{tokens} tokens", rtol=2**-7)


# Long rows


def test_cluster_rows_of_odd_length(device):
    """Long rows that are mostly -inf, so whole blocks of a cluster see nothing else. One row is all -inf."""
    f = lambda x: (x.softmax(1), x.argmax(1))
    for columns, dtype in pick(device, [(32769, torch.float32), (50257, BF16), (262143, F16)], [(1001, BF16)]):
        torch._dynamo.reset()
        flat = torch.randn(135 * columns + 1, device=device, dtype=dtype)
        x, c = flat[:-1].view(135, columns), compiled(f)
        x[0, :-1], x[1, 1:], x[2], x[3, 5 : columns - 7], x[4, -1] = *[-float("inf")] * 4, 60
        same(c(x), f(x), f"{columns} columns", rtol=2e-2, atol=1e-7)
        if dtype is BF16:
            x = flat[1:].view(135, columns)
            same(c(x), f(x), "misaligned", rtol=2e-2, atol=1e-7)


def test_loss_backward_over_saved_logits(device):
    """The backward overwrites logits of over 16 MB: twice under retain_graph, then with a hook that keeps them."""
    f = lambda h, t: F.cross_entropy((h * 2).float(), t, label_smoothing=0.1)
    rows, columns = pick(device, (257, 50257), (9, 301))
    h = torch.randn(rows, columns, device=device, dtype=BF16, requires_grad=True)
    t = torch.randint(columns, (rows,), device=device)
    t[::3], t[1] = -100, columns - 1
    c, before, expected = compiled(f), h.detach().clone(), torch.autograd.grad(f(h, t), h)
    loss = c(h, t)
    for retain in (True, True, False):
        same(torch.autograd.grad(loss, h, retain_graph=retain), expected, f"retain {retain}", 2e-2, 1e-9)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append((x, x.clone())) or x, lambda x: x):
        loss = c(h, t)
    same(torch.autograd.grad(loss, h), expected, "with a hook", 2e-2, 1e-9)
    same([h.detach(), [now for now, _ in kept]], [before, [then for _, then in kept]], "what the user holds")


# float16


def test_fp16_overflow(device):
    """Products that overflow float16 must be infinite even if the epilogue would bring them back. Sums must not be."""
    f = lambda x, w: ((x @ w) * 2**-10, x.mean(1), F.layer_norm(x, x.shape[1:]), (x * x * x).tanh() + 1)
    n = pick(device, 1024, 64)
    x, w = signs(device, n, n, dtype=F16) * 2048, signs(device, n, n, dtype=F16) * pick(device, 1, 4)
    x[0] = 32768
    got, expected = compiled(f, matmul="ingot")(x, w), f(x, w)
    expected = ((x.float() @ w.float()).half() * 2**-10, *expected[1:])
    assert expected[0].isinf().any() and expected[0].isfinite().any()
    same(got, expected, rtol=2e-3, atol=2e-3)


def test_grad_scaler_skips_the_same_steps(device):
    """Under autocast and replay, the loss scale must back off exactly as in eager."""
    eager = mlp(device)
    model, histories = copy.deepcopy(eager), []
    xs = torch.randn(10, 32, 64, device=device)
    for run, owner in ((compiled(model, graphs=True), model), (eager, eager)):
        scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-8)
        optimizer, scales = torch.optim.SGD(owner.parameters(), 0.1), []
        for x in xs:
            optimizer.zero_grad()
            with torch.autocast(device, F16):
                loss = run(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        histories.append(scales)
    assert histories[0] == histories[1] and histories[0][-1] < 2.0**40, histories
    close(list(model.parameters()), list(eager.parameters()), tol=5e-3)


def test_variance_beside_a_large_mean(device):
    """Timestamps. The error against float64 should be no worse than eager's (docs/numerics.md), here times 4."""
    f = lambda x: (x.var(0), x.T.contiguous().var(1))
    x = (1.7e9 + 300 * torch.randn(100_000, 8, device=device, dtype=torch.float64)).float()
    exact = x.double().var(0)
    for got, expected in zip(compiled(f)(x), f(x)):
        ours, eagers = (float((y / exact - 1).abs().max()) for y in (got, expected))
        assert ours <= 4 * eagers + 1e-4, f"relative error {ours:.3g}, eager's {eagers:.3g}"
