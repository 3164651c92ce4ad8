"""Which of the CPU's matmuls become kernels of our own: the skinny ones, which are bound by reading one operand."""

from ingot.ir.contractions import Role
from ingot.ir.funcs import Map
from ingot.ir.graph import FACTORS, Matmul, MatmulArg
from ingot.machines import Cpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.layout.strides import contiguous_role, is_vector, matrix_order, padded_strides
from ingot.plan.matmul.definition import fits_vector_units
from ingot.plan.matmul.operands import aligned_copy, reuse


def is_ours_on_cpu(matmul: Matmul, cpu: Cpu, context: Context) -> bool:
    if not fits_vector_units(matmul):
        return False
    if (backend := context.backend(matmul)) is not MatmulBackend.AUTO:
        return backend.is_ours
    return any(_bounds_the_time(matmul, factor, cpu, context) for factor in FACTORS)


def is_read_once(matmul: Matmul, factor: MatmulArg, cpu: Cpu, context: Context) -> bool:
    """Whether a factor meets so few rows of the other that it may as well be computed on the way in.

    Those rows may be symbolic only beside computed weights. With many rows, the library would win on stored ones.
    """
    rows = reuse(matmul, factor)
    are_computed_weights = factor is MatmulArg.RHS and isinstance(matmul.rhs.func, Map)
    return (context.sizes.of(rows) if are_computed_weights else rows.hi) <= cpu.gemm.most_skinny_rows


def _bounds_the_time(matmul: Matmul, factor: MatmulArg, cpu: Cpu, context: Context) -> bool:
    view = matmul.operands[factor]
    least_k = cpu.gemm.least_computed_k if isinstance(view.func, Map) else cpu.gemm.least_k
    is_deep = context.sizes.of(matmul.extents[Role.K]) >= least_k
    is_large = context.sizes.count(view.axes) >= cpu.gemm.least_wide_elements
    return is_deep and is_large and is_read_once(matmul, factor, cpu, context)


def transposed_operand(matmul: Matmul, factor: MatmulArg, cpu: Cpu, context: Context) -> Map | None:
    """A copy of a small factor that lies along K, if the other does and this one does not."""
    own = matmul.operands[factor]
    other = matmul.operands[factor.other]
    if is_vector(own) or cpu.gemm.most_skinny_rows * context.sizes.count(own.axes) > context.sizes.count(other.axes):
        return None
    if contiguous_role(matmul, factor) is not factor.free_role or contiguous_role(matmul, factor.other) is not Role.K:
        return None
    order = matrix_order(len(own.shape), column_major=factor is MatmulArg.RHS)
    strides = padded_strides(own.shape, order, own.dtype, cpu.planning.layout)
    return aligned_copy(own, matmul, f"{matmul.name}_transposed", strides)
