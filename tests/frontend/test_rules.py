"""Each family of lowering rules against eager, by dtype, on the NumPy reference."""

import math

import pytest
import torch
import torch.nn.functional as F

from ingot.frontend.rules import RULES

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
EVERY = [torch.bool, *INTEGERS, *FLOATS]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 40.0, -40.0, 1e-3]


def by_dtype(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))


def whole(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(dtype)


def pairs(values, dtype):
    """Two tensors that hold every pair of `values`."""
    values = torch.tensor(values).to(dtype)
    return values.repeat(len(values)), values.repeat_interleave(len(values))


def test_every_rule_names_an_op():
    for name in RULES:
        op = torch.ops if name.startswith(("prims.", "ingot.")) else torch.ops.aten
        for part in name.split("."):
            op = getattr(op, part)


@by_dtype(EVERY)
def test_comparisons_and_choices(agrees, dtype):
    def f(a, b):
        compared = (
            a == b,
            a != b,
            a < b,
            a <= b,
            a > 0.5,
            a >= 1,
            a.isnan(),
            a.isinf(),
            a.logical_xor(b),
            a.nan_to_num().signbit(),
        )
        return *compared, a + b, a * b, a.maximum(b), a.minimum(b), torch.where(a < b, a, b), a.sign(), a.bool()

    agrees(f, pairs(SPECIAL if dtype.is_floating_point else [-128, -3, 0, 1, 2, 127], dtype), rtol=0, atol=0)


@by_dtype(INTEGERS)
def test_integer_arithmetic(agrees, dtype):
    def f(a, b):
        divided = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a // 7
        return *divided, a - b, -a, a.abs(), a**5, ~a & b | 3, a << b, a >> b, a >> 2, a.add(b, alpha=3), a.clamp(2, 9)

    info = torch.iinfo(dtype)
    agrees(f, pairs([info.min + 1, -7, -2, 1, 3, 7, 8, 33, 64, info.max], dtype), rtol=0, atol=0)


def test_integer_division_by_zero_raises(reference):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(lambda a, b: a % b, backend=reference)(torch.tensor([4, 5]), torch.tensor([2, 0]))


@by_dtype(FLOATS)
def test_math_on_special_values(agrees, dtype):
    def f(a, b):
        unary = "exp log log1p sqrt rsqrt sin tanh erf reciprocal frac round sinc logit nan_to_num sigmoid".split()  # noqa: SIM905
        binary = (
            a.hypot(b),
            a.xlogy(b),
            a.logaddexp(b),
            a.fmax(b),
            a.copysign(b.nan_to_num()),
            a % b,
            a // b,
            a.atan2(b),
        )
        return [getattr(a, name)() for name in unary], binary, a**2, a**-1, a**1.5

    agrees(f, pairs(SPECIAL, dtype))


@by_dtype(FLOATS)
def test_activations_and_their_gradients(agrees, dtype):
    activations = [F.relu, F.silu, F.gelu, F.mish, F.elu, F.selu, F.softplus, F.leaky_relu, F.hardswish, F.hardtanh]
    activations += [F.sigmoid, F.tanh, F.hardsigmoid, F.softshrink, lambda x: F.gelu(x, approximate="tanh")]
    inputs = [torch.linspace(-12, 12, 301).to(dtype).requires_grad_() for _ in activations]
    tolerance = {"rtol": 2e-2, "atol": 2e-3} if dtype in HALVES else {}
    agrees(lambda *xs: [f(x) for f, x in zip(activations, xs, strict=True)], inputs, **tolerance)


@by_dtype(HALVES)
def test_approximate_composites_are_within_one_ulp_of_the_truth_on_every_input(reference, dtype):
    def f(x):
        return x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")

    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.isfinite()]
    exact = [y.to(dtype) for y in f(x.double())]
    torch.testing.assert_close(
        list(torch.compile(f, backend=reference)(x)), exact, rtol=torch.finfo(dtype).eps, atol=1e-6
    )


@by_dtype(EVERY)
def test_data_movement(agrees, dtype):
    def f(x, y):
        joined = (
            torch.cat([x, y.int(), x[:, :0], x[:, 1:2]], 1),
            torch.stack([x, y, x], -1),
            F.pad(x, (2, -1, 0, 1), value=1),
        )
        written = x.slice_scatter(y[:, :2], 1, 1, 5, 2), x.select_scatter(y[0], 0, -1), x.diagonal_scatter(y[0, :3], 1)
        moved = x.flip(0, 2), x.roll((1, -2), (0, 1)), x.roll(7), x.repeat(2, 1, 2, 1), x.tril(-1), x.triu(1)
        return (
            joined,
            written,
            moved,
            torch.block_diag(x[0], y[0, 0]),
            torch.full_like(x, 3),
            torch.eye(3, 4, dtype=dtype),
        )

    agrees(f, (whole(3, 5, 3, dtype=dtype), whole(3, 5, 3, dtype=dtype)))


def test_views_make_no_func(agrees, reference):
    def f(x):
        y = x + 1
        views = y.view(6, 20)[1:, ::3], y.permute(2, 0, 1)[-1], y[:, None].expand(4, 2, 5, 6), y.diagonal(1, 2, 0)
        return views, y.unfold(1, 3, 2), y.split([1, 4], 1), y.unbind(0), y[1:].as_strided((3, 3), (7, 2))

    agrees(f, (whole(4, 5, 6),))
    assert [node.name for node in reference.traced[0].graph.nodes] == ["arg0_1", "add"]


@by_dtype(EVERY)
def test_reductions(agrees, dtype):
    def f(x):
        folded = x.sum(), x.sum((0, 2), keepdim=True), x[0].prod(1), x.amax(1), x.amin((0, 1)), x.any(1), x.all()
        return folded, x.max(1), x.min(2, keepdim=True), x.count_nonzero(0), x.aminmax(dim=0), x[:, :0].sum(1)

    agrees(f, (whole(3, 4, 3, dtype=dtype),), rtol=0, atol=0)


@by_dtype(FLOATS)
def test_statistics(agrees, dtype):
    def f(x):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf)]
        return norms, x.mean(0), torch.var_mean(x, 1), x.std(correction=0), x.softmax(0), x.nansum(1)

    agrees(f, (torch.randn(5, 9).to(dtype),))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(-1),
        lambda x: F.layer_norm(x, (6, 7), x[0, 0] * 2, x[0, 1]),
        lambda x: F.rms_norm(x, (7,), x[0, 0, 0]),
        lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], training=True),
        lambda x: F.cross_entropy(x.flatten(1), torch.arange(3) * 9, ignore_index=9),
        lambda x: F.cross_entropy(x, torch.arange(126).view(3, 6, 7) % 4, torch.arange(4.0).double(), reduction="none"),
        lambda x: F.cross_entropy(x.flatten(), torch.tensor(5), torch.arange(504.0).double(), reduction="sum"),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, (2, 3), 1, 1, (3, 2)),
        lambda x: F.max_pool3d(x, 3, 1, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 3, (1, 2, 2), 1, ceil_mode=True),
        lambda x: F.adaptive_avg_pool2d(x, (4, 9)),
        lambda x: F.pixel_shuffle(x, 2),
    ],
)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_composites_and_their_gradients(agrees, f, dynamic):
    agrees(f, (torch.randn(3, 4, 6, 7, dtype=torch.float64, requires_grad=True),), dynamic=dynamic)


def test_max_pool_places_ties_and_nans_as_eager_does(agrees):
    x = whole(2, 8, 8)
    x[0, :3, 1:3], x[1, 4:] = math.nan, -math.inf
    agrees(lambda x: (F.max_pool2d_with_indices(x, 3, 2, 1), F.adaptive_max_pool2d_with_indices(x, (1, 3))), (x,))


def test_padding_and_interpolation(agrees):
    def f(x):
        padded = [F.pad(x, (2, 3, 1, -1), mode) for mode in ("reflect", "replicate")]
        return padded, [F.interpolate(x, (7, 4), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]

    agrees(f, (torch.randn(2, 3, 5, 6),))


@by_dtype([torch.int32, torch.int64])
def test_gathers(agrees, dtype):
    def f(x, i):
        indexed = x[i], x[:, i, i], x[i, :, i[0]], x.take(i.long() * 7), x.index_select(1, i[0].abs())
        return indexed, F.embedding(i.abs(), x[0]), x[0].gather(1, i.abs().long())

    agrees(f, (torch.randn(5, 6, 7), whole(2, 3, dtype=dtype)))


@pytest.mark.parametrize(
    ("f", "index"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[i], -5),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[:1][i], 1),
        (lambda x, i: x[0].expand(3, 2)[i], 3),
    ],
)
def test_an_index_out_of_range_raises(reference, f, index):
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(f, backend=reference)(torch.randn(4, 2), torch.tensor([0, index]))
