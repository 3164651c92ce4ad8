"""The CPU's pool of memory, and its queues of launches."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ingot.runtime import host, pool
from ingot.targets.cpu import launch

N = pool.LEAST_POOLED // 4


def take(own, elements=N):
    return own.take(elements, (elements,), (1,), torch.float32)


@pytest.fixture
def blocks(monkeypatch):
    """The sizes of the blocks that have been made."""
    made, block = [], pool.PooledBlock
    for name, empty in vars(pool.Pool(pool.POOL.limit)).items():  # of the blocks of earlier tests
        monkeypatch.setattr(pool.POOL, name, empty)
    monkeypatch.setattr(pool, "PooledBlock", lambda elements, dtype: made.append(elements) or block(elements, dtype))
    return made


def test_a_later_call_allocates_nothing(blocks):
    def f(x, w):
        return ((x.sin() @ w).cos() @ w).exp()

    compiled, w = torch.compile(f, backend="ingot"), torch.randn(251, 251) / 16
    for x in [torch.randn(251, 251) for _ in range(3)]:
        torch.testing.assert_close(compiled(x, w), f(x, w))
    assert len(blocks) == 3  # four intermediates, of kernels and of the library, take turns with two


def test_a_product_of_the_library_may_be_kept_or_differentiated():
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in ((200, 30), (30, 200), (200,)))
    compiled = torch.compile(lambda x: torch.addmm(b, x, w, alpha=2), backend="ingot")
    first, second = compiled(x), compiled(-x)
    expected = torch.addmm(b, x, w, alpha=2)
    torch.testing.assert_close((first, second), (expected, torch.addmm(b, -x, w, alpha=2)))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w, b)) for y in (first, expected)))
    assert first.untyped_storage().nbytes() == first.nbytes


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t,
        lambda t: t[5:],
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        torch.Tensor.numpy,
        torch.to_dlpack,
    ],
)
def test_memory_that_anything_shows_is_not_handed_out(keep):
    own = pool.Pool(1 << 24)
    tensor = take(own)
    address, _kept = tensor.data_ptr(), keep(tensor)
    del tensor
    assert take(own).data_ptr() != address


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda t: t.resize_(2 * N)])
def test_a_storage_that_its_user_changed_is_forgotten(change):
    own = pool.Pool(1 << 24)
    change(take(own))
    storage = take(own).untyped_storage()
    assert (storage.is_shared(), storage.resizable(), storage.nbytes(), own.bytes) == (False, True, 4 * N, 4 * N)


def test_a_reused_result_looks_new():
    compiled, x = torch.compile(lambda x: x + 1, backend="ingot"), torch.randn(N + 3)
    for inference in (True, False, True, False):
        with torch.inference_mode(inference):
            result = compiled(x)
        assert (result.is_inference(), result._base) == (inference, None)
        assert result.untyped_storage().nbytes() == x.nbytes
        assert inference or result.add_(1)._version == 1
        del result


def test_the_pool_keeps_to_its_limit_and_forgets_the_oldest_size(blocks):
    own = pool.Pool(3 * 4 * N + 100)
    for extra in (0, 1, 2, 0, 3, 0, 1):
        take(own, N + extra)
        assert own.bytes <= own.limit
    assert blocks == [N, N + 1, N + 2, N + 3, N + 1]
    assert take(own, 4 * N).numel() == 4 * N and len(blocks) == 5


def test_steps_that_each_hold_many_blocks_reuse_them(blocks):
    own = pool.Pool(1 << 28)
    _kept, counts = [take(own) for _ in range(3)], []
    for _ in range(6):
        held = [take(own) for _ in range(100)]
        assert len({tensor.data_ptr() for tensor in held + _kept}) == 103
        del held
        counts.append(len(blocks))
    assert counts[-1] <= 103 + 3 * len(counts)


def test_sizes_that_grow_share_blocks(blocks):
    own = pool.Pool(1 << 24)
    for elements in range(N + 1, N + 1000):
        own.take_roomy(elements, (elements,), (1,), torch.float32)
    assert len(blocks) == 1


@pytest.mark.parametrize("laps", [1, 3])
def test_results_of_many_sizes_are_not_kept(laps, blocks):
    compiled, x = torch.compile(lambda x: x * 2 + 1, backend="ingot", dynamic=True), torch.randn(300_000)
    for _ in range(laps):
        for extra in range(200):
            compiled(x[: 250_000 + extra].clone())
    assert pool.POOL.bytes <= (pool.LEAST_SPARE + (6 << 20)) * (laps > 1)


def test_a_collection_gives_back_what_was_dropped(blocks):
    held = [take(pool.POOL) for _ in range(100)]
    del held[1:]
    gc.collect()
    assert pool.POOL.bytes == 4 * N


class Clips(torch.utils.data.Dataset):
    def __init__(self, lengths):
        self.lengths = lengths
        self.scale = torch.compile(lambda x: (x - 0.5) * 2, backend="ingot", dynamic=True)

    def __len__(self):
        return 300

    def __getitem__(self, i):
        return self.scale(torch.rand(48000 + i % self.lengths)), len(os.listdir("/proc/self/fd"))


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.parametrize("lengths", [300, 100])
def test_a_loaders_worker_keeps_no_descriptors(lengths):
    gc.collect()
    counts = [count for _, count in torch.utils.data.DataLoader(Clips(lengths), batch_size=None, num_workers=1)]
    assert max(counts) < counts[5] + 20


def chain(x):
    return (x - x.mean(0)).softmax(1).t().contiguous().sum(1)


def test_threads_share_a_program_and_the_pool():
    compiled = torch.compile(chain, backend="ingot")
    inputs = [torch.randn(1100, 64) for _ in range(4)]
    expected = [compiled(x) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: [compiled(x) for _ in range(50)], inputs))
    gc.collect()
    assert all(torch.equal(result, wanted) for own, wanted in zip(results, expected, strict=True) for result in own)


def test_consecutive_kernels_take_one_native_call(monkeypatch):
    counts, run = [], launch.Queue.run
    monkeypatch.setattr(launch.Queue, "run", lambda queue: counts.append(len(queue.records)) or run(queue))
    x = torch.randn(1100, 64)
    torch.testing.assert_close(torch.compile(chain, backend="ingot")(x), chain(x))
    assert len(counts) == 1 and counts[0] > 2


def test_a_queue_raises_the_fault_of_the_kernel_that_failed():
    def f(x, at, total):
        total.add_(x.softmax(1)[at].sum(0))

    compiled, total = torch.compile(f, backend="ingot"), torch.zeros(50)
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.randn(20, 50), torch.full((300,), 20), total)
    compiled(torch.zeros(20, 50), torch.full((300,), 19), total.zero_())
    torch.testing.assert_close(total, torch.full((50,), 6.0))


def test_a_backward_may_overwrite_a_pooled_tensor_that_it_alone_holds():
    box = [take(pool.POOL)]
    address, block, view = box[0].data_ptr(), pool.POOL.block_of(box[0]), box[0][1:]
    assert host.recycle(box, (N,), (1,), block).data_ptr() != address
    del view
    assert host.recycle(box, (N,), (1,), block).data_ptr() == address
