"""Each product of a fusion has roles of its own."""

import pytest

from ingot.index import Var, as_expr, flatten, product
from ingot.ir.combiners import folding
from ingot.ir.contractions import AxisRoles, contractions
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Reduce
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.values import apply, cast, load, read

HEAD, QUERY, KEY, DEPTH, WIDTH = (Var(name, as_expr(n)) for name, n in zip("hqkde", (4, 64, 256, 32, 48), strict=True))
EITHER_ORDER = [pytest.param(1, id="as_usual"), pytest.param(-1, id="reversed")]


def tensor(name, *axes):
    extents = [axis.extent for axis in axes]
    return load(Buffer(name, DType.BF16, product(extents), Memory.GLOBAL, ALIGNED), flatten(axes, extents))


def sum_of_products(name, kept, summed, sides):
    term = apply("mul", *(cast(side, DType.F32) for side in sides))
    return Reduce(name=name, axes=kept, reduced=(summed,), combiner=folding("add", DType.F32), elements=(term,))


@pytest.mark.parametrize("second_order", EITHER_ORDER)
@pytest.mark.parametrize("first_order", EITHER_ORDER)
def test_the_queries_are_m_in_both_products_of_attention(first_order, second_order):
    q = tensor("q", HEAD, QUERY, DEPTH)
    k = tensor("k", HEAD, KEY, DEPTH)
    v = tensor("v", HEAD, KEY, WIDTH)
    scores = sum_of_products("scores", (HEAD, QUERY, KEY), DEPTH, (q, k)[::first_order])
    p = cast(apply("exp", read(scores, scores.axes)), DType.BF16)
    result = sum_of_products("result", (HEAD, QUERY, WIDTH), KEY, (p, v)[::second_order])

    first, second = contractions([scores, result])
    assert first.roles == AxisRoles(batch=(HEAD,), m=(QUERY,), n=(KEY,), k=(DEPTH,))
    assert second.roles == AxisRoles(batch=(HEAD,), m=(QUERY,), n=(WIDTH,), k=(KEY,))
    assert (first.lhs, first.rhs, second.lhs, second.rhs) == (q, k, p, v)


@pytest.mark.parametrize("order", EITHER_ORDER)
def test_siblings_take_their_sides_from_the_first(order):
    x = tensor("x", QUERY, DEPTH)
    gate = sum_of_products("gate", (QUERY, WIDTH), DEPTH, (x, tensor("g", WIDTH, DEPTH)))
    up = sum_of_products("up", (QUERY, WIDTH), DEPTH, (x, tensor("u", WIDTH, DEPTH))[::order])
    assert [(each.lhs, each.roles.m) for each in contractions([gate, up])] == [(x, (QUERY,))] * 2


def test_a_matrix_times_a_vector_is_no_contraction():
    sides = tensor("a", QUERY, DEPTH), tensor("b", DEPTH)
    assert contractions([sum_of_products("y", (QUERY,), DEPTH, sides)]) == []
