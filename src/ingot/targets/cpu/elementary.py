"""The float32 math functions, as straight-line code on any number of lanes.

Each reduces its argument to a small interval, and evaluates a polynomial there. The coefficients, lowest power first,
are minimax fits of the stated form on the stated interval. docs/numerics.md lists the measured errors.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ingot.ir.dtypes import DType
from ingot.targets.cpu.arithmetic import copysign, fma, maximum, minimum
from ingot.targets.cpu.builder import Reg
from ingot.targets.cpu.library import unless_beyond

F32 = DType.F32
F64 = DType.F64
I32 = DType.I32
I64 = DType.I64
LN2 = math.log(2)
SIGN = 1 << 31
BOTH_BIASES = 2 * 127  # of two float32 exponents

# (e^r - 1 - r) / r^2 for |r| <= ln(2)/2
EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# (2^r - 1) / r for |r| <= 1/2, and for 0 <= r <= 1
EXP2 = (0.6931472, 0.24022648, 0.055503596, 0.009618499, 0.001339097, 0.0001532931)
EXP2_ABOVE = (0.69314706, 0.24022909, 0.055486184, 0.009673775, 0.001248229, 0.00021565972)
# (ln(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
LOG = (-0.49999988, 0.33333325, -0.25001603, 0.20002007, -0.16608667, 0.14180936, -0.13245289, 0.12910962, -0.07624563)
# erf(x) / x - 1 in powers of x^2, for |x| <= 1
ERF_NEAR = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
# log2(1 - erf(1 + t)) for 0 <= t <= 3, weighted by its effect on erf
ERF_FAR = (-2.6684167, -3.807215, -1.2165029, -0.05922653, 0.013058244, -0.001671321)
# (sin(r) - r) / r^3 and (cos(r) - 1) / r^2 in powers of r^2, for |r| <= pi/4 + 0.01
SIN = (-0.16666654, 0.0083321035, -0.00019507189)
COS = (-0.5, 0.041666646, -0.0013887294, 2.4429415e-05)

HALF_PI = (1.5707964, -4.371139e-08, -1.7151245e-15)  # a sum of three float32s
REDUCIBLE = 2.0**16  # up to here, those 72 bits of pi leave an accurate remainder


def _horner(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _two_parts(number: float) -> tuple[float, float]:
    high = float(np.float32(number))
    return high, number - high


def _clamp(x: Reg, lo: float, hi: float) -> Reg:
    return minimum(maximum(x, lo), hi)


def _format(x: Reg) -> tuple[DType, int, int]:
    """The integer type of the same width, the bits of the fraction, and the bias of the exponent."""
    return (I32, 23, 127) if x.dtype is F32 else (I64, 52, 1023)


def _nearest(x: Reg, scale: float, offset: int = 0) -> tuple[Reg, Reg]:
    """The integer nearest to `x * scale`, as a float and as an integer.

    Adding 1.5 * 2^23 rounds the fraction away and leaves the integer in the low bits, with no cast to mind a NaN.
    An even `offset` that the caller goes on to add to the integer then costs nothing.
    """
    integer, fraction, _ = _format(x)
    shifter = (3 << fraction - 1) + offset
    shifted = fma(x, scale, shifter)
    return shifted - shifter, shifted.view(integer) - x.like(shifter).view(integer)


def _power_of_two(k: Reg, like: Reg) -> Reg:
    """Zero for the exponent just below the normal range, and infinity for the one just above."""
    _, fraction, bias = _format(like)
    return (k + bias << fraction).view(like.dtype)


def _scale(x: Reg, n: Reg, k: Reg, plus_one: bool = False) -> Reg:
    """`x * 2^n` or `(x + 1) * 2^n`, where only the sum and the result are rounded. `k` is `n` as an integer.

    A product that underflows takes Intel's cores a microcode assist, and a masked softmax is full of them. So the least
    `n`, which is -BOTH_BIASES, gives its zero without one.
    """
    if x.builder.isa.has_avx512 and x.lanes >= 16 and x.lanes.bit_count() == 1:
        return _scalef(x + 1 if plus_one else x, n)
    # 2^n may be out of range where its two halves are not. Their biased exponents add up to `both`.
    both = k + BOTH_BIASES
    first, second = ((half << 23).view(F32) for half in (both >> 1, both - (both >> 1)))
    return (fma(x, first, first) if plus_one else x * first) * second


def _scalef(x: Reg, n: Reg) -> Reg:
    builder = x.builder
    if x.lanes > 16:
        low, high = (range(start, start + x.lanes // 2) for start in (0, x.lanes // 2))
        halves = [_scalef(x.shuffle(lanes), n.shuffle(lanes)) for lanes in (low, high)]
        return halves[0].shuffle(range(x.lanes), halves[1])
    nonzero = Reg(builder, builder.assign(f"bitcast {~(n < -151)} to i16"), DType.I16)
    zeros = x.like(0).spread(x.lanes)
    usual_rounding = builder.constant(4, I32)
    name = builder.call(x.type, "llvm.x86.avx512.mask.scalef.ps.512", x, n, zeros, nonzero, usual_rounding)
    return Reg(builder, name, *x.shape)


def _reduced_expm1(x: Reg) -> tuple[Reg, Reg, Reg]:
    """`q` and `n`, as a float and as an integer, with `e^x == (1 + q) * 2^n`."""
    n, k = _nearest(x, 1 / LN2, BOTH_BIASES)
    high, low = _two_parts(-LN2)
    r = fma(n, low, fma(n, high, x))
    return fma(r * r, _horner(r, EXP), r), n, k


def exp(x: Reg) -> Reg:
    q, n, k = _reduced_expm1(_clamp(x, -BOTH_BIASES * LN2, 90))
    return _scale(q, n, k, plus_one=True)


def expm1(x: Reg) -> Reg:
    q, _, k = _reduced_expm1(_clamp(x, -20, 89))
    half = _power_of_two(k - 1, x)  # 2^128 overflows where the result does not
    return copysign(k.equals(0).select(q, fma(half, q, half - 0.5) * 2), x)


def tanh(x: Reg) -> Reg:
    q, _, k = _reduced_expm1(minimum(abs(x), 10) * 2)
    power = _power_of_two(k, x)
    grown = fma(power, q, power - 1)  # e^(2|x|) - 1
    return copysign(grown / (grown + 2), x)


def _reduced_exp2(x: Reg) -> tuple[Reg, Reg, Reg]:
    """`p` and `n`, as a float and as an integer, with `2^x == p * 2^n`."""
    n, k = _nearest(x, 1)
    return _horner(x - n, (1, *EXP2)), n, k


def exp2(x: Reg) -> Reg:
    return _scale(*_reduced_exp2(_clamp(x, -BOTH_BIASES, 128)))


def fast_exp2(x: Reg) -> Reg:
    x = _clamp(x, -127, 128)
    n = x.intrinsic("floor")  # so that 2^n alone is out of range exactly when the result is
    return _horner(x - n, (1, *EXP2_ABOVE)) * _power_of_two(_nearest(n, 1)[1], x)


def _split(x: Reg) -> tuple[Reg, Reg]:
    """`m` in [sqrt(1/2), sqrt(2)) and the integer `k` with `x == m * 2^k`, for a positive float32."""
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).view(I32)
    k = bits - x.like(math.sqrt(0.5)).view(I32) >> 23
    return (bits - (k << 23)).view(F32), tiny.select(k - 23, k)


def _logarithm(x: Reg, base: float = math.e, extra: Reg | None = None) -> Reg:
    """`(ln(x) + extra) / ln(base)`, where `extra` is small."""
    m, k = _split(x)
    f = m - 1
    n = k.convert("sitofp", F32)
    tail = f * f * _horner(f, LOG) if extra is None else fma(f * f, _horner(f, LOG), extra)
    per_f = _two_parts(1 / math.log(base))
    per_n = _two_parts(LN2 / math.log(base))
    # The small terms are summed first. Those that a base makes zero are left out.
    result = tail * per_f[0]
    for factor, weight in ((f, per_f[1]), (n, per_n[1]), (f, per_f[0]), (n, per_n[0])):
        result = fma(factor, weight, result) if weight else result
    return _on_domain(x, result)


def _on_domain(x: Reg, logarithm: Reg) -> Reg:
    edge = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm, edge)


def log1p(x: Reg) -> Reg:
    u = x + 1
    lost = x - (u - 1)  # ln(u + lost) is ln(u) + lost/u, to first order
    return copysign(_logarithm(u, extra=lost / u), x)


def erf(x: Reg) -> Reg:
    size = abs(x)
    near = fma(size, _horner(x * x, ERF_NEAR), size)
    p, _, k = _reduced_exp2(_horner(minimum(size, 4) - 1, ERF_FAR))
    far = fma(-p, _power_of_two(k, x), 1)
    return copysign((size < 1).select(near, far), x)


def _sine(size: Reg, quarter_turns: int) -> Reg:
    """`sin(size + quarter_turns * pi/2)`, for a `size` from 0 to REDUCIBLE."""
    n, k = _nearest(size, 2 / math.pi)
    r = size
    for part in HALF_PI:
        r = fma(n, -part, r)
    square = r * r
    quadrant = k + quarter_turns
    sine = fma(r * square, _horner(square, SIN), r)
    cosine = _horner(square, (1, *COS))
    return ((quadrant & 1).equals(0).select(sine, cosine).view(I32) ^ (quadrant & 2) << 30).view(F32)


def sin(x: Reg) -> Reg:
    result = (_sine(abs(x), 0).view(I32) ^ (x.view(I32) & SIGN)).view(F32)
    return unless_beyond(abs(x) > REDUCIBLE, result, "sin", x)


def cos(x: Reg) -> Reg:
    result = _sine(abs(x), 1)
    return unless_beyond(abs(x) > REDUCIBLE, result, "cos", x)


def power(x: Reg, y: Reg) -> Reg:
    """`2^(y * log2|x|)` in float64, since the product magnifies the logarithm's error. Both series are Taylor's."""
    size = abs(x)
    m, k = _split(size)
    s = (m - 1).convert("fpext", F64)
    s = s / (s + 2)  # ln(m) == 2 * atanh(s)
    exponent = _on_domain(size, k.convert("sitofp", F32)).convert("fpext", F64)
    log2 = fma(s, _horner(s * s, [2 / LN2 / odd for odd in range(1, 13, 2)]), exponent)
    t = _clamp(log2 * y.convert("fpext", F64), -200, 200)
    n, whole = _nearest(t, 1)
    wide = _horner(t - n, [LN2**at / math.factorial(at) for at in range(9)]) * _power_of_two(whole, t)
    result = wide.convert("fptrunc", F32)

    is_whole = y.intrinsic("trunc").equals(y)
    is_odd = is_whole & ((y * 0.5).intrinsic("trunc") * 2).differs(y)
    result = is_odd.select(copysign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (x.equals(1) | y.equals(0) | x.equals(-1) & abs(y).equals(math.inf)).select(1, result)


ELEMENTARY: dict[str, Callable[..., Reg]] = {
    "exp": exp,
    "exp2": exp2,
    "fast_exp2": fast_exp2,
    "expm1": expm1,
    "log": _logarithm,
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "log1p": log1p,
    "tanh": tanh,
    "fast_tanh": tanh,
    "erf": erf,
    "sin": sin,
    "cos": cos,
    "pow": power,
}
