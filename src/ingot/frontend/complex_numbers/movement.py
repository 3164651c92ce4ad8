"""Views of complex tensors, and the ops that treat both parts alike. Each borrows the rule for real tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

from ingot.frontend.complex_numbers.encoded import (
    ComplexOperand,
    Encoded,
    Pair,
    in_pairs,
    lowers_encoded,
    map_elements,
    map_pairs,
    pair_at,
    spelt_out,
)
from ingot.frontend.rules import views
from ingot.frontend.rules.reductions import Dims
from ingot.frontend.site import RULES, NotLowered, Rule, Site, at
from ingot.index import axes_of, product
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Map, View

_VIEWS = """
    view.default _unsafe_view _reshape_alias alias detach squeeze unsqueeze expand prims.broadcast_in_dim permute
    transpose t slice select split split_with_sizes unbind diagonal unfold
"""
# By the positions of the operands that hold the elements. The others are indices, masks and sizes.
_PARTWISE = {
    (0,): "cat stack flip prims.rev roll repeat tril triu index.Tensor index_select gather scalar_tensor",
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd",
    (1,): "full full_like fill",
    (): "zeros new_zeros zeros_like _efficientzerotensor",
}


def _viewed(rule: Rule, site: Site, x: Any, *args: Any, **kwargs: Any) -> Encoded | list[Encoded]:
    """The rule is shown a stand-in, and so tells where each element of the result lies in `x`."""
    if not isinstance(x, Encoded):
        raise NotLowered
    found = rule(site, View.of(Func(name="operand", axes=axes_of(x.shape))), *args, **kwargs)

    def moved(result: int, place: View) -> Encoded:
        layout = in_pairs(site.results[result]) if x.is_complex else site.results[result]
        indices = x.memory.indices_at((*place.indices, *axes_of(layout.shape)[len(place.shape) :]))
        return replace(x, memory=View(x.memory.func, layout.shape, indices, layout.strides), is_fresh=False)

    return [moved(*each) for each in enumerate(found)] if isinstance(found, list) else moved(0, found)


def _part_of(site: Site, x: Any, part: int) -> Any:
    """What a rule for real tensors takes for one part of an operand."""
    if isinstance(x, list):
        return [_part_of(site, each, part) for each in x]
    if not isinstance(x, Encoded | View):
        return (x.real, x.imag)[part] if isinstance(x, complex) else (x, 0)[part]
    axes = axes_of(x.shape)
    return View.of(site.add(Map, axes=axes, body=pair_at(x, axes, site.dtype)[part].value))


def _partwise(rule: Rule, valued: tuple[int, ...], site: Site, *args: Any, **kwargs: Any) -> Encoded:
    if not site.results[0].is_complex:
        raise NotLowered
    operands = ([_part_of(site, x, part) if n in valued else x for n, x in enumerate(args)] for part in (0, 1))
    real, imag = (rule(site, *each, **kwargs) for each in operands)
    made = {func for func in site.funcs if isinstance(func, Map)}
    count = product(site.shape)
    return map_pairs(site, lambda i: Pair(*(spelt_out(at(part, i), made, count) for part in (real, imag))))


for _op in _VIEWS.split():
    lowers_encoded(_op)(partial(_viewed, RULES[_op]))
for _valued, _ops in _PARTWISE.items():
    for _op in _ops.split():
        lowers_encoded(_op)(partial(_partwise, RULES[_op], _valued))


@lowers_encoded("sum")
def total(site: Site, z: ComplexOperand, dim: Dims = None, keepdim: bool = False) -> Encoded:
    if not isinstance(z, Encoded):
        raise NotLowered
    return _partwise(RULES["sum"], (0,), site, z, dim, keepdim)


@lowers_encoded("view_as_complex")
def view_as_complex(site: Site, x: View | Encoded) -> Encoded:
    if not isinstance(x, View):
        raise NotLowered
    return Encoded(x)


@lowers_encoded("view_as_real")
def view_as_real(site: Site, z: Encoded) -> View:
    if z.is_conj:
        raise NotLowered  # eager raises
    return replace(z.memory, strides=site.results[0].strides)


@lowers_encoded("view.dtype")
def reinterpret(site: Site, x: View | Encoded, dtype: Any) -> View | Encoded:
    """Between a complex type and that of its parts, in which a row has twice the elements."""
    result = site.results[0]
    if isinstance(x, View) and x.dtype is site.dtype:
        return Encoded(views.reshape(replace(site, results=[in_pairs(result)]), x))
    if isinstance(x, View) or result.is_complex or x.is_conj or not x.is_complex or x.memory.dtype is not site.dtype:
        raise NotLowered
    rows: View = views.reshape(site, x.memory)
    return rows


@lowers_encoded("_conj")
def conjugate(site: Site, z: Encoded | complex) -> Encoded | complex:
    """A backward takes the conjugate of a number with this op too."""
    if isinstance(z, complex):
        return z.conjugate()
    if not (isinstance(z, Encoded) and z.is_complex):
        raise NotLowered
    return replace(z, is_conj=not z.is_conj, is_fresh=False)


@lowers_encoded("_neg_view")
def negated(site: Site, x: View | Encoded) -> Encoded:
    """The imaginary part of a conjugate is such a view."""
    if not (isinstance(x, View) and x.dtype.is_float):
        raise NotLowered
    return Encoded(x, is_complex=False)


@lowers_encoded("clone", "_to_copy", "prims.convert_element_type", "lift_fresh_copy")
def copy(site: Site, source: ComplexOperand, *_: Any) -> Encoded | View:
    if site.results[0].is_complex:
        return map_elements(lambda z: z, site, source)
    if site.dtype is DType.BOOL:  # any other real type takes only the real part
        raise NotLowered
    return site.map(lambda position: pair_at(source, position, site.dtype).real)


@lowers_encoded("copy")
def overwrite(site: Site, _: Any, source: ComplexOperand, non_blocking: bool = False) -> Encoded | View:
    return copy(site, source)


@lowers_encoded("ones")
def ones(site: Site, *_: Any) -> Encoded | View:
    return copy(site, 1)
