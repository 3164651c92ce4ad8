"""The one mapper reaches every index and value of every kind of statement."""

import pytest

from ingot.index import ALWAYS, Loaded, Var, as_expr, less
from ingot.ir.dtypes import DType
from ingot.ir.instructions import MbarrierArrive, Place
from ingot.ir.loops import For, If, Let, LoopKind, Move, Specialise, Store, WarpRole
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Temp, load
from ingot.lower.passes.cse import eliminate_common_subexpressions
from ingot.lower.visit import expressions, substituted

i = Var("i", as_expr(64))
j = Var("j", as_expr(32))
x, y = (Buffer(name, DType.I32, as_expr(128), Memory.GLOBAL, 16) for name in "xy")


def statements_at(at):
    store = Store(y, at, load(x, at + 1), less(at, 50))
    counter = Var("k", at + 1)
    return {
        "store": store,
        "scatter": Store(y, Loaded(load(x, at), as_expr(128)), load(x, at), ALWAYS),
        "let": Let(Temp("t", DType.I32), load(x, at)),
        "move": Move(y, at * 2, x, at * 2, 2, less(at, 50)),
        "if": If(less(at, 9), (store,), (store,)),
        "loop": For(counter, LoopKind.SERIAL, (Store(y, counter + at, load(x, counter * 1), ALWAYS),)),
        "roles": Specialise((WarpRole(Var("thread", as_expr(128)), (store,)),)),
        "instruction": MbarrierArrive(Place(y, at), less(at, 50), rank=at % 2),
    }


@pytest.mark.parametrize("kind", statements_at(i * 1))
def test_a_substitution_leaves_no_trace_of_the_counter(kind):
    found = substituted((statements_at(i * 1)[kind],), {i: j * 2})
    assert found == (statements_at(j * 2)[kind],)
    assert not any(i in part.leaves for part in expressions(found))


def test_a_condition_that_comes_from_data_is_named_before_its_test():
    let, test = eliminate_common_subexpressions((If(less(Loaded(load(x, i * 1), as_expr(128)), 9), ()),))
    assert test.condition is less(Loaded(let.temp, as_expr(128)), 9)
