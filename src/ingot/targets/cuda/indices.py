"""How C spells index expressions: in 32 bits wherever the ranges prove that enough, and in 64 elsewhere."""

from ingot.index import (
    ALWAYS,
    Binary,
    Expr,
    FloorDiv,
    Leaf,
    Loaded,
    Max,
    Min,
    Predicate,
    Scaled,
    Xor,
    polynomial,
    polynomial_text,
)


def index_type(e: Expr) -> str:
    return "int" if e.fits_32_bits else "i64"


def index(e: Expr) -> str:
    """The expression has the type `index_type(e)`."""
    if isinstance(e, Loaded):
        return f"({index_type(e)}){e.source}"
    if isinstance(e, Leaf):
        return e.text
    if isinstance(e, Binary):
        return _binary(e)
    terms = [([_operand(atom) for atom in monomial], coefficient) for monomial, coefficient in e.terms]
    if e.fits_32_bits:
        return polynomial_text(terms)
    return polynomial_text([([f"(i64){factors[0]}", *factors[1:]] if factors else [], c) for factors, c in terms], "ll")


def _operand(e: Expr) -> str:
    return index(e) if isinstance(e, Leaf) or (e.constant or -1) > 0 else f"({index(e)})"


def _binary(e: Binary) -> str:
    signed = index_type(e)
    left = _operand(e.left)
    right = _operand(e.right)
    if isinstance(e, Xor):
        return f"{left} ^ {right}"
    if isinstance(e, Min | Max):
        return f"{e.spelling}(({signed}){left}, ({signed}){right})"
    divides = isinstance(e, FloorDiv)
    if isinstance(e, Scaled):
        quotient = f"({signed})scaled_{32 if e.left.fits_32_bits else 64}({left}, {e.reciprocal})"
        return quotient if divides else f"{left} - {quotient} * {right}"
    if (divisor := e.right.constant) and divisor > 0 and divisor.bit_count() == 1:
        return f"{left} >> {divisor.bit_length() - 1}" if divides else f"{left} & {divisor - 1}"
    if e.left.lo < 0 or e.right.lo < 0:
        return f"floor_{'div' if divides else 'mod'}<{signed}>({left}, {right})"
    if divisor and not divides and e.left.hi < 2 * divisor:
        return f"{left} - ({left} < {divisor} ? 0 : {divisor})"
    unsigned = "u32" if e.fits_32_bits else "u64"
    return f"({signed})(({unsigned}){left} {'/' if divides else '%'} {right})"


def condition(predicate: Predicate) -> str:
    tests = []
    for margin in predicate.margins:
        lower = polynomial((monomial, -coefficient) for monomial, coefficient in margin.terms if coefficient < 0)
        upper = polynomial(term for term in margin.terms if term[1] > 0)
        tests.append(f"{_side(lower)} <= {_side(upper)}")
    return " && ".join(tests) or "true"


def guarded(mask: Predicate, code: str) -> str:
    return code if mask is ALWAYS else f"if ({condition(mask)}) {code}"


def _side(e: Expr) -> str:
    return _operand(e) if isinstance(e, Binary) else index(e)
