"""Complex arithmetic, by the formulas of eager's kernels, so that infinities and NaNs come out as they do there."""

from functools import partial

from ingot.frontend.complex_numbers.encoded import ComplexOperand, Encoded, Pair, lowers_encoded, map_elements, pair_at
from ingot.frontend.rules.arithmetic import hypot, refuse_bools
from ingot.frontend.scalars import call, fma, where
from ingot.frontend.site import Site
from ingot.ir.funcs import View


def _product(site: Site, x: Pair, y: Pair) -> Pair:
    """Eager's GPU kernels are compiled to fuse a multiply with an add, and its CPU kernels round each."""
    (a, b), (c, d) = x, y
    if site.on_cpu:
        return Pair(a * c - b * d, a * d + b * c)
    return Pair(fma(a, c, -(b * d)), fma(a, d, b * c))


def _quotient(x: Pair, y: Pair) -> Pair:
    """Smith's method, which scales by the divisor's larger part, so that no square overflows."""
    (a, b), (c, d) = x, y
    is_wide = abs(c) >= abs(d)
    long, short = where(is_wide, c, d), where(is_wide, d, c)
    ratio = short / long
    scale = 1 / fma(short, ratio, long)
    real = where(is_wide, fma(b, ratio, a), fma(a, ratio, b)) * scale
    imag = where(is_wide, fma(-a, ratio, b), fma(b, ratio, -a)) * scale
    by_zero = c.eq(0) & d.eq(0)
    return Pair(where(by_zero, a / abs(c), real), where(by_zero, b / abs(d), imag))


@lowers_encoded("add")
def add(site: Site, a: ComplexOperand, b: ComplexOperand, alpha: ComplexOperand = 1) -> Encoded:
    """Eager multiplies even by an `alpha` of 1, so an infinite part of `b` makes the other part NaN."""

    def formula(x: Pair, y: Pair, scale: Pair) -> Pair:
        scaled = _product(site, scale, y)
        return Pair(x.real + scaled.real, x.imag + scaled.imag)

    return map_elements(formula, site, a, b, alpha)


@lowers_encoded("sub")
def sub(site: Site, a: ComplexOperand, b: ComplexOperand, alpha: complex = 1) -> Encoded:
    refuse_bools(site, a, b)
    return add(site, a, b, -alpha)


@lowers_encoded("rsub")
def rsub(site: Site, a: ComplexOperand, b: ComplexOperand, alpha: complex = 1) -> Encoded:
    return sub(site, b, a, alpha)


@lowers_encoded("mul")
def mul(site: Site, a: ComplexOperand, b: ComplexOperand) -> Encoded:
    return map_elements(partial(_product, site), site, a, b)


@lowers_encoded("div.Tensor", "div.Scalar")
def div(site: Site, a: ComplexOperand, b: ComplexOperand) -> Encoded:
    is_on_device = isinstance(b, Encoded) or (isinstance(b, View) and b.func.device != "cpu")
    if site.on_cpu or is_on_device:
        return map_elements(_quotient, site, a, b)
    # A GPU multiplies by the reciprocal of a number from the host.
    return map_elements(lambda x, y, one: _product(site, x, _quotient(one, y)), site, a, b, 1)


@lowers_encoded("where.self")
def choose(site: Site, condition: View, a: ComplexOperand, b: ComplexOperand) -> Encoded:
    def formula(test: Pair, x: Pair, y: Pair) -> Pair:
        return Pair(*(where(test.real.ne(0), *parts) for parts in zip(x, y, strict=True)))

    return map_elements(formula, site, condition, a, b)


lowers_encoded("neg")(partial(map_elements, lambda z: Pair(-z.real, -z.imag)))
lowers_encoded("_conj_physical", "conj_physical")(partial(map_elements, lambda z: Pair(z.real, -z.imag)))
lowers_encoded("complex")(partial(map_elements, lambda x, y: Pair(x.real, y.real)))
lowers_encoded("polar")(
    partial(map_elements, lambda r, t: Pair(r.real * call("cos", t.real), r.real * call("sin", t.real)))
)


@lowers_encoded("abs")
def magnitude(site: Site, z: ComplexOperand) -> View:
    return site.map(lambda position: hypot(*pair_at(z, position, site.dtype)))
