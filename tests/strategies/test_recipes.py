"""Every strategy, and every alternative that it offers, gives eager's values on sizes that no tile divides."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ingot.compiler
from ingot.strategies import recipes
from ingot.strategies.gpu import tile_recipes


def numbers(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def both_ways(x, y):
    return x - (x * y).mean(1, keepdim=True), (x * y).sum(0)


# The strategy that a GPU should pick, the function, and the shapes of its arguments.
CASES = {
    "flat": ("flat", lambda x, y: x * y + 1, [(37, 129), (129,)]),
    "flat, one element": ("flat", lambda x: x + 1, [()]),
    "long odd rows": ("along_rows", lambda x, a, b: x * a + b, [(3, 8209), (3, 1), (3, 1)]),
    "repeated columns": (
        "down_columns",
        lambda x, a, b, c: x * a + b * c,
        [(2, 2**15 + 1, 36), (2, 1, 36), (36,), (36,)],
    ),
    "repeated over a short axis": (
        "down_columns",
        lambda x, a, b, c: x * a + b * c,
        [(5000, 27, 24), (5000, 1, 24), (5000, 1, 24), (24,)],
    ),
    "colours to planes": ("deinterleave", lambda x: x.permute(0, 2, 1).contiguous() + 1, [(5, 70, 3)]),
    "transposed read": ("tiled", lambda x, y: x + y.t(), [(523, 541), (541, 523)]),
    "transposed write": ("tiled", lambda x, y: (x + y.t(), y * 2 + x.t()), [(270, 331), (331, 270)]),
    "transposed short axes": (
        "tiled",
        lambda x, y: x.permute(0, 2, 3, 1).contiguous() * y,
        [(41, 75, 7, 10), (41, 7, 1, 1)],
    ),
    "overlapping windows": ("in_patches", lambda x: F.avg_pool2d(x, 5, 1, 2), [(2, 3, 13, 20)]),
    "held rows": ("rows_in_registers", lambda x: x.softmax(1), [(7, 1000)]),
    "held rows and places": ("rows_in_registers", lambda x: x.max(1), [(5, 333)]),
    "odd rows": ("odd_rows", lambda x: x.softmax(1), [(45, 197)]),
    "held odd rows": ("rows_in_registers", lambda x: x.softmax(1), [(5, 2051)]),
    "streamed rows": ("streamed_rows", lambda x: x.sum(1), [(7, 20_001)]),
    "split rows": ("split_rows", lambda x: (x + 1, x.sum(1), x.argmax(1)), [(2, 50_001)]),
    "gathered rows": (
        "split_rows",
        lambda x, at: x.gather(1, (at.abs() * 9).long() % 40).sum(),
        [(6201, 40), (6201, 1)],
    ),
    "whole tensor": ("split_rows", lambda x: x.square().mean(), [(301, 331)]),
    "rows and columns": ("rows_and_columns", both_ways, [(301, 200), (301, 200)]),
    "columns": ("columns", lambda x: x.softmax(0), [(53, 75)]),
    "split columns": ("split_columns", lambda x, y: (x.sum(0), (x * y).amax(0)), [(2003, 72), (72,)]),
    "split odd columns": ("split_columns", lambda x: (x * 2, x.sum(0)), [(4099, 13)]),
    "split columns beside a cast": (
        "split_columns",
        lambda x, y: ((x * y).sum(0), y.double()),
        [(2003, 72), (72,)],
    ),
}


@pytest.fixture
def choose(monkeypatch):
    """Has every fusion take its `n`th recipe, or its last. Returns the lists that were chosen from."""

    def install(n):
        offered = []

        def automatic(fusion, machine):
            offered.append(found := recipes(fusion, machine))
            return found[min(n, len(found) - 1)].schedule(fusion, machine)

        torch.compiler.reset()
        monkeypatch.setattr(ingot.compiler, "automatic", automatic)
        return offered

    return install


def check(f, arguments, place, dynamic=False):
    actual = place.compile(f, {"cache": False}, dynamic=dynamic, fullgraph=True)(
        *(a.to(place.device) for a in arguments)
    )
    torch.testing.assert_close(actual, f(*arguments), rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize("name", CASES)
def test_the_rules_choice(name, place, choose):
    strategy, f, shapes = CASES[name]
    offered = choose(0)
    check(f, [numbers(*shape) for shape in shapes], place)
    assert place.name == "cpu" or strategy in [found[0].strategy.__name__ for found in offered]


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in CASES])
def test_every_alternative(name, place, choose):
    _, f, shapes = CASES[name]
    n = count = 1
    while n <= count:
        offered = choose(n)
        check(f, [numbers(*shape) for shape in shapes], place)
        n, count = n + 1, max(map(len, offered)) - 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in CASES])
def test_symbolic_sizes(name, place):
    _, f, shapes = CASES[name]
    check(f, [numbers(*shape) for shape in shapes], place, dynamic=True)


@pytest.mark.parametrize("columns", [40_000, pytest.param(70_001, marks=pytest.mark.slow)])
def test_a_long_row_is_held_by_a_cluster(columns, choose):
    offered, x = choose(0), numbers(2, columns)
    compiled = torch.compile(lambda x: F.softmax(x, 1), backend="ingot", options={"target": "sm_90a", "cache": False})
    torch.testing.assert_close(compiled(x), x.softmax(1), rtol=1e-5, atol=0)
    assert [found[0].strategy.__name__ for found in offered] == ["rows_in_shared"]


@pytest.mark.parametrize(
    "f", [lambda x, y: x + y.t(), lambda x, y: (x * 2).t().contiguous()], ids=["transposed read", "transposed write"]
)
def test_a_large_transpose_of_16_bits_has_wide_tiles(f, place, choose, monkeypatch):
    def with_few_tiles(problem, gpu, recipes=tile_recipes.recipes):
        costs = replace(gpu.kernels.tiles, least_wide_tiles=4)
        return recipes(problem, replace(gpu, kernels=replace(gpu.kernels, tiles=costs)))

    monkeypatch.setattr(tile_recipes, "recipes", with_few_tiles)
    offered, given = choose(0), [numbers(*shape, dtype=torch.bfloat16) for shape in ((504, 376), (376, 504))]
    given = [each.to(place.device) for each in given]
    assert torch.equal(place.compile(f, {"cache": False})(*given), f(*given))
    assert place.name == "cpu" or (128, 128) in [dict(recipe.knobs).get("lengths") for recipe in offered[0]]


def image(*shape, dtype=torch.float32):
    return (numbers(*shape) * 2 + 5).to(dtype, memory_format=torch.channels_last)


def norm_from_small_ops(x, w, b):
    groups = x.unflatten(1, (16, -1))
    centred = groups - groups.mean((2, 3, 4), keepdim=True)
    variance = centred.square().mean((2, 3, 4), keepdim=True)
    return (centred * variance.rsqrt()).flatten(1, 2) * w[:, None, None] + b[:, None, None], variance


def norm_by_mean_distance(x, w, b):
    """Its second reduction needs a value that the result needs too."""
    groups = x.unflatten(1, (8, -1))
    centred = groups - groups.mean((2, 3, 4), keepdim=True)
    return (centred / centred.abs().mean((2, 3, 4), keepdim=True)).flatten(1, 2) * w[:, None, None] + b[:, None, None]


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (norm_by_mean_distance, (9, 80, 19, 21)),
        (lambda x, w, b: F.silu(F.group_norm(x, 8, w, b)), (9, 80, 19, 21)),
        (lambda x, w, b: F.group_norm(x.contiguous(), 8, w, b).relu(), (9, 80, 19, 21)),
        pytest.param(norm_from_small_ops, (5, 48, 33, 35), marks=pytest.mark.slow),
    ],
)
def test_a_group_norm_in_channels_last_is_one_kernel(f, shape, choose):
    given = image(*shape), numbers(shape[1]), numbers(shape[1]) + 1

    def strategies_offered(n):
        offered = choose(n)
        actual = torch.compile(f, backend="ingot", options={"target": "sm_90a", "cache": False})(*given)
        torch.testing.assert_close(actual, f(*given), rtol=1e-4, atol=1e-4)
        (found,) = offered
        return [recipe.strategy.__name__ for recipe in found]

    # For a planar result, the estimate puts a tile first.
    if place := strategies_offered(0).index("interleaved_rows"):
        strategies_offered(place)


def test_a_group_norm_holds_what_its_inputs_make_and_not_each_of_them(choose):
    def f(a, b, c):
        return F.group_norm(torch.cat((a + b, c), 1), 8)

    given, offered = [image(9, channels, 19, 21).bfloat16() for channels in (64, 64, 32)], choose(0)
    ours = torch.compile(f, backend="ingot", options={"target": "sm_90a", "cache": False})
    torch.testing.assert_close(ours(*given), f(*given))
    (kernel,) = ingot.explain(f, *given, target="sm_90a", options={"cache": False}).kernels
    assert offered[0][0].strategy.__name__ == "interleaved_rows"
    assert kernel.source.count("= (u16*)(shared + ") == 1
