"""A shorter tanh on a GPU, where the program cannot show the difference, as in a GELU that is written out.

From 0.6 on, the library's tanh is `1 - 2 / (1 + exp(2|x|))`. Nearer to zero that is off by up to 2.3e-7. That is
much of a small result, so the library spends most of its instructions on a second one. But `1 + tanh(x)` and
`1 - tanh(x)**2` are at least 0.46 there. In them the error is a few float32 ulps, which seldom shows in 16 bits.
"""

import math
from collections import defaultdict
from dataclasses import replace

from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map
from ingot.ir.graph import Graph
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Const, Read, Value, apply, const
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.editing import Replacements
from ingot.plan.fusion.inline import reads_in


def shorten_tanh(graph: Graph, context: Context) -> Replacements:
    funcs = graph.funcs()
    maps = (func for func in funcs if isinstance(func, Map))
    found = [func for func in maps if _is_tanh(func) and isinstance(context.machine(func.device), Gpu)]
    if not found:
        return {}
    readers: dict[Func, list[Func]] = defaultdict(list)
    for func in funcs:
        for source in dict.fromkeys(access.func for access in reads_in(func.bodies)):
            readers[source].append(func)
    shown = _shown_in_full(graph, funcs, readers)
    return {
        func: [replace(func, body=_short_tanh(*func.body.operands))]
        for func in found
        if func not in shown and all(_only_adds_to_one(reader, func) for reader in readers[func])
    }


def _is_tanh(func: Map) -> bool:
    return _applies(func.body, "tanh") and func.body.dtype is DType.F32


def _applies(value: Value, *ops: str) -> bool:
    return isinstance(value, Apply) and value.op in ops


def _shown_in_full(graph: Graph, funcs: list[Func], readers: dict[Func, list[Func]]) -> set[Func]:
    """The Funcs that can reach the host without being rounded to 16 bits on the way."""
    on_host = graph.on_host()
    shown: set[Func] = set()
    for func in reversed(funcs):
        if not all(dtype.is_half for dtype in func.dtypes) and (func in on_host or not shown.isdisjoint(readers[func])):
            shown.add(func)
    return shown


def _only_adds_to_one(reader: Func, tanh: Func) -> bool:
    """Whether the tanh, its negation and its square are used only as a term beside a number of size 1 or more."""
    small: set[Value] = set()
    for value in walk(reader.bodies):
        if isinstance(value, Read) and value.func is tanh:
            small.add(value)
        elif not small.isdisjoint(value.children):
            others = [child for child in value.children if child not in small]
            if _applies(value, "neg", "mul") and not others:
                small.add(value)
            elif not (_applies(value, "add", "sub", "fma") and _is_large_term(value, others)):
                return False
    return small.isdisjoint(reader.bodies)


def _is_large_term(total: Value, others: list[Value]) -> bool:
    terms = total.operands[2:] if _applies(total, "fma") else total.operands
    return len(others) == 1 and others[0] in terms and isinstance(others[0], Const) and abs(others[0].value) >= 1


def _short_tanh(x: Value) -> Value:
    one, minus_two, scale = (const(number, DType.F32) for number in (1.0, -2.0, 2 / math.log(2)))
    grown = apply("fast_exp2", apply("mul", apply("abs", x), scale))
    return apply("copysign", apply("fma", apply("fast_reciprocal", apply("add", grown, one)), minus_two, one), x)
