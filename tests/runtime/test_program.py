"""What a program must get right while it runs: lifetimes, hazards, overlap, alignment, variants and streams."""

import weakref

import pytest
import torch

import ingot.compiler
from ingot.runtime import host

alive_at_call = []
seen = []


@torch.library.custom_op("ingot_tests::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    alive_at_call.append(sum(reference() is not None for reference in seen))
    seen.append(weakref.ref(x))
    return x.clone()


watch.register_fake(torch.empty_like)


def numbers(place, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(place.device)


@pytest.fixture
def compiled_fusions(monkeypatch):
    found, original = [], ingot.compiler.compile_fusion
    monkeypatch.setattr(
        ingot.compiler, "compile_fusion", lambda *given, **rest: found.append(given[-1]) or original(*given, **rest)
    )
    return found


def test_a_buffer_is_freed_at_its_last_use(place):
    def f(x):
        for _ in range(4):
            x = watch(x.sin())
        return x

    alive_at_call.clear()
    place.compile(f)(numbers(place, 100))
    assert alive_at_call == [0] * 4


def test_a_later_call_leaves_results_alone(place):
    compiled, x = place.compile(lambda x: (x + 1).sort().values * 2), numbers(place, 300, 300)
    results = [compiled(x + n) for n in range(3)]
    torch.testing.assert_close(results, [(x + n + 1).sort().values * 2 for n in range(3)])


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def read_then_write(x, y):
    total = x.sum(0) + x.t()
    x.add_(y)
    return total


HAZARDS = [
    swap,
    read_then_write,
    lambda x, y: x.copy_(x.t().clone()),
    lambda x, y: x.copy_(x.roll(1, 1)),
    lambda x, y: x.sub_(x.mean(1, keepdim=True)),
    lambda x, y: x.div_(x.amax()),
    lambda x, y: (y.add_(x[0]), x.mul_(y.t())),
    lambda x, y: x[1:].copy_(x[:-1].clone()),
]


@pytest.mark.parametrize("f", HAZARDS)
def test_an_update_waits_for_the_reads_of_old_values(f, place):
    ours, theirs = ([numbers(place, 70, 70), numbers(place, 70, 70).flip(0)] for _ in range(2))
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*theirs), theirs))


def test_arguments_that_overlap_only_at_run_time(place):
    compiled = place.compile(lambda x, y: x.add_(y * 2))
    compiled(numbers(place, 5000), numbers(place, 5000))
    memory = numbers(place, 5004)
    expected = memory.clone()
    expected[4:].add_(expected[:-4] * 2)
    compiled(memory[4:], memory[:-4])
    torch.testing.assert_close(memory, expected)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_arguments_whose_storages_borrow_the_same_memory(target):
    def f(later, earlier):
        later.copy_(earlier * 2)

    def after(run):
        memory = torch.arange(300.0).numpy()
        run(torch.from_numpy(memory[1:]), torch.from_numpy(memory[:-1]))
        return memory.tolist()

    assert after(torch.compile(f, backend="ingot", options={"target": target})) == after(f)


def test_only_arguments_that_overlap_a_mutated_one_are_copied():
    memory = torch.arange(20.0)
    given = [memory[8:12], memory[:4], memory[11:13], memory[4:8], memory[12:], memory[3:5], memory[9:9], memory[5:7]]
    write_backs = host.separate_overlaps(arguments := list(given), [0, 1, 2], range(len(given)))
    assert [at for at, tensor in enumerate(arguments) if tensor is not given[at]] == [2, 5] and len(write_backs) == 1
    torch.testing.assert_close(arguments, given)


def test_a_misaligned_argument_takes_its_own_variant(place, compiled_fusions):
    compiled, memory = place.compile(lambda x: x.view(4, 256).softmax(1)), numbers(place, 1100)
    for offset in (0, 1, 2, 4, 7):
        x = memory[offset : offset + 1024]
        torch.testing.assert_close(compiled(x), x.view(4, 256).softmax(1))
    assert len(compiled_fusions) == (1 if place.name == "cpu" else 2)


def test_many_sizes_share_few_variants(place, compiled_fusions):
    compiled = place.compile(lambda x: x.softmax(1), dynamic=True)
    for rows, columns in zip(range(2, 42), range(130, 250, 3), strict=True):
        x = numbers(place, rows, columns)
        torch.testing.assert_close(compiled(x), x.softmax(1))
    assert len(compiled_fusions) <= 4  # one bucket with three factors, and the round width 160


def test_identical_layers_compile_once(place, compiled_fusions):
    def f(x):
        for _ in range(5):
            x = x.softmax(1).sort().values
        return x

    place.compile(f)(numbers(place, 8, 64))
    assert len(compiled_fusions) <= 2  # the first reads an argument


@pytest.mark.gpu
def test_capture_in_a_cuda_graph():
    def f(x):
        return (x - x.mean(0)).softmax(1)

    compiled, x, graph = torch.compile(f, backend="ingot"), torch.randn(9000, 64, device="cuda"), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, f(x))


@pytest.mark.gpu
def test_launches_follow_the_current_stream():
    compiled, x = torch.compile(lambda x: x.sum(0), backend="ingot"), torch.zeros(9000, 64, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on another stream would get ahead of the fill
        x.fill_(1)
        assert compiled(x).tolist() == [9000] * 64
