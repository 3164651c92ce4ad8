"""How C spells types, constants, casts and the scalar ops."""

import math

import numpy as np

from ingot.ir.dtypes import DType
from ingot.ir.values import Const

_IN_MEMORY = {
    DType.BOOL: "u8",
    DType.I32: "int",
    DType.E4M3: "u8",
    DType.E5M2: "u8",
    DType.F16: "u16",
    DType.BF16: "u16",
    DType.F32: "float",
    DType.F64: "double",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBRARY_NAMES = {"abs": "fabs", "rem": "fmod", "round": "rint"}


def memory_type(dtype: DType) -> str:
    return _IN_MEMORY.get(dtype, str(dtype))


def register_type(dtype: DType) -> str:
    return "bool" if dtype is DType.BOOL else "float" if dtype is DType.BF16 else memory_type(dtype)


def from_memory(text: str, dtype: DType) -> str:
    return f"widen_bf16({text})" if dtype is DType.BF16 else text


def to_memory(text: str, dtype: DType) -> str:
    return f"bits_of_bf16({text})" if dtype is DType.BF16 else text


def literal(constant: Const) -> str:
    dtype = constant.dtype
    value = constant.value
    if dtype is DType.BOOL:
        return str(value).lower()
    if dtype is DType.F16 or dtype.is_float8:
        return f"({memory_type(dtype)}){constant.bits:#x}"
    if dtype is DType.I32 and value > dtype.lowest:
        return f"({value})" if value < 0 else str(value)
    if dtype.is_integer:
        return f"({memory_type(dtype)}){value if abs(value) < 2**31 else hex(constant.bits) + 'ull'}"
    if not math.isfinite(value):
        wide = constant.bits << 16 if dtype is DType.BF16 else constant.bits
        return f"__longlong_as_double({wide:#x}ull)" if dtype is DType.F64 else f"__uint_as_float({wide:#x})"
    with np.printoptions(legacy=False):  # a user's legacy setting would keep only six digits
        text = repr(value) if dtype is DType.F64 else f"{np.float32(value)!s}f"
    return f"({text})" if text.startswith("-") else text


def converted(text: str, source: DType, target: DType) -> str:
    if source.is_float8:
        return from_float8(f"(u16)halves_of_{source}({text})", target)
    if source is DType.F16:
        text = f"widen_f16({text})"
    if source.is_half:
        source = DType.F32
    if target.is_half or target.is_float8:
        return f"round_{target}({converted(text, source, DType.F32)})"
    if source is target:
        return text
    if target is DType.BOOL:
        return f"{text} != 0"
    if source.is_float and target.is_integer and target.bits < 32:
        text = f"({'i64' if target is DType.U8 else 'int'}){text}"  # as eager's casts do
    return f"({memory_type(target)}){text}"


def from_float8(half: str, target: DType) -> str:
    """Given the float16 that equals it. A bfloat16 holds it too, and so needs no rounding."""
    return half if target is DType.F16 else converted(half, DType.F16, DType.F32 if target is DType.BF16 else target)


def bits_of(text: str, dtype: DType) -> str:
    """A value's bits, as an integer."""
    name = {DType.F32: "__float_as_uint", DType.F64: "__double_as_longlong", DType.BF16: "bits_of_bf16"}.get(dtype)
    return f"{name}({text})" if name else text


def with_bits(text: str, dtype: DType) -> str:
    name = {DType.F32: "__uint_as_float", DType.F64: "__longlong_as_double", DType.BF16: "widen_bf16"}.get(dtype)
    return f"{name}({text})" if name else f"({memory_type(dtype)}){text}"


def applied(op: str, operands: list[str], dtype: DType) -> str:
    """`dtype` is that of the last operand. The result is assigned to a variable of its type, which narrows it."""
    if op == "select":
        return "{} ? {} : {}".format(*operands)
    if op in _COMPARISONS:
        return f" {_COMPARISONS[op]} ".join(operands)
    if not dtype.is_float:
        return _on_integers(op, operands, dtype)
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if op == "neg":
        return f"-{operands[0]}"
    return f"{_float_function(op, dtype)}({', '.join(operands)})"


def _float_function(op: str, dtype: DType) -> str:
    """One of our helpers, or else of CUDA's math library."""
    if op in ("min", "max"):
        return f"{op}_{dtype}"
    if op.startswith("fast_"):
        return op
    return _LIBRARY_NAMES.get(op, op) + "f" * (dtype is DType.F32)


def _on_integers(op: str, operands: list[str], dtype: DType) -> str:
    a = operands[0]
    b = operands[-1]
    unsigned = "u64" if dtype.bits == 64 else "u32"  # signed overflow is undefined in C, and eager wraps
    negated = f"-({unsigned}){a}"
    if op in ("add", "sub", "mul"):
        return f"({unsigned}){a} {_INFIX[op]} ({unsigned}){b}"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    return {
        "neg": negated,
        "abs": f"{a} < 0 ? {negated} : {a}" if dtype.is_signed else a,
        "not": f"!{a}" if dtype is DType.BOOL else f"~{a}",
        "min": f"{a} < {b} ? {a} : {b}",
        "max": f"{a} < {b} ? {b} : {a}",
        "shl": f"({unsigned}){a} << ({b} & {dtype.bits - 1})",
        "shr": f"{a} >> ({b} & {dtype.bits - 1})",
        "quot": f"{b} == 0 ? 0 : " + f"{b} == -1 ? {negated} : " * dtype.is_signed + f"{a} / {b}",
        "rem": f"{b} == 0" + f" || {b} == -1" * dtype.is_signed + f" ? 0 : {a} % {b}",
    }[op]
