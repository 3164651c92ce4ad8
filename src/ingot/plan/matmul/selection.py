"""Decides which matmuls leave the library for kernels of our own, and what those kernels take in on a GPU.

`candidates` is a cheap filter before fusion, and `unprofitable` judges the fused kernels. A *factor* is the `lhs` or
the `rhs`. The *gap* is the time for which the card idles before a library call.
"""

from ingot.index import ALWAYS, product
from ingot.ir.contractions import Role
from ingot.ir.eight_bit import EightBitMatmul
from ingot.ir.funcs import Input, Map, View
from ingot.ir.graph import FACTORS, Graph, Matmul, MatmulArg
from ingot.ir.memory import ALIGNED
from ingot.ir.plan import Launch, Plan
from ingot.ir.values import Read
from ingot.machines import REGISTER_BYTES, Cpu, Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.strides import is_aligned, library_alignment
from ingot.plan.matmul.cpu import is_ours_on_cpu
from ingot.plan.matmul.definition import fits_tensor_cores, fits_vector_units
from ingot.plan.matmul.eight_bit import why_not_ours
from ingot.plan.matmul.operands import Pad, reuse
from ingot.plan.rewrites.matching import opened
from ingot.strategies import gemm
from ingot.strategies.gpu import tall


def candidates(graph: Graph, context: Context) -> set[Matmul]:
    """The matmuls that are worth a try as kernels of ours."""
    matmuls = graph.matmuls()
    was_read = {access.func for func in graph.funcs() for access in reads_in(func.bodies)} if matmuls else set()
    return {matmul for matmul, result in matmuls.items() if _is_candidate(matmul, result, result in was_read, context)}


def _is_candidate(matmul: Matmul, result: Input, has_epilogue: bool, context: Context) -> bool:
    if isinstance(matmul, EightBitMatmul):
        return why_not_ours(matmul, context) is None
    machine = context.machine(matmul.device)
    if isinstance(machine, Cpu):
        return is_ours_on_cpu(matmul, machine, context)
    if not (fits_tensor_cores(matmul) or is_tall(matmul, context)):
        return False
    if (backend := context.backend(matmul)) is not MatmulBackend.AUTO:
        return backend.is_ours
    if is_tall(matmul, context):
        return True
    if not machine.has_wgmma:
        return False
    can_fuse = has_epilogue or _has_prologue(matmul, machine, context)
    is_unaligned = not (_suits_library(matmul, context) and is_aligned(View.of(result)))
    is_skinny = not all(is_reused(matmul, arg, machine, context) for arg in FACTORS)
    return can_fuse or is_unaligned or is_skinny or _is_short(matmul, machine)


def _is_short(matmul: Matmul, gpu: Gpu) -> bool:
    """Whether the cost of calling the library counts. With symbolic sizes, the library picks its tiles anew."""
    multiplications = product((*matmul.result_shape, matmul.extents[Role.K])).constant
    return matmul.dtype.is_half and multiplications is not None and gemm.is_short(multiplications, gpu)


def _suits_library(matmul: Matmul, context: Context) -> bool:
    return is_aligned(matmul.lhs) and is_aligned(matmul.rhs) and library_alignment(matmul, context.sizes) == ALIGNED


def unprofitable(plan: Plan, ours: set[Matmul], context: Context, verdicts: dict[str, bool]) -> set[Matmul]:
    """Those whose kernels would lose to the library. `verdicts` remembers each fusion's, since layers repeat."""
    by_origin = {matmul.origin: matmul for matmul in ours if context.backend(matmul) is MatmulBackend.AUTO}
    losers: set[Matmul] = set()
    for launch in (step for step in plan.steps if isinstance(step, Launch)):
        inside = {by_origin[origin] for origin in launch.origins if origin in by_origin}
        if inside and isinstance(gpu := context.machine(launch.device), Gpu):
            if (key := launch.fusion.text) not in verdicts:
                verdicts[key] = _beats_library(launch, inside, gpu, context)
            if not verdicts[key]:
                losers |= inside
    return losers


def _beats_library(launch: Launch, matmuls: set[Matmul], gpu: Gpu, context: Context) -> bool:
    return gemm.beats_library(
        context.sizes.traced(launch.fusion),
        gpu,
        has_prologue=any(_has_prologue(matmul, gpu, context) for matmul in matmuls),
        is_aligned=all(_suits_library(matmul, context) for matmul in matmuls),
        is_static=not launch.fusion.symbols,
    )


def is_tiny(matmul: Matmul, context: Context) -> bool:
    """Whether a kernel of ours would be an ordinary reduction, with no use for tensor cores."""
    machine = context.machine(matmul.device)
    results = context.sizes.elements(matmul.result_shape)
    return isinstance(machine, Gpu) and (gemm.is_tiny(results, machine) or is_tall(matmul, context))


def is_tall(matmul: Matmul, context: Context) -> bool:
    """Whether it has a long K and operands so narrow that reading them takes longer than multiplying in float32."""
    gpu = context.machine(matmul.device)
    m, n = (matmul.extents[role].constant for role in (Role.M, Role.N))
    if not (isinstance(gpu, Gpu) and m and n and m + n < m * n and fits_vector_units(matmul)):
        return False
    batch = context.sizes.elements(matmul.result_shape[:-2])
    is_long = tall.is_tall(gpu, batch, context.sizes.of(matmul.extents[Role.K]), m + n)
    return is_long and matmul.dtype.size <= REGISTER_BYTES and tall.keeps_up(gpu, m * n, (m + n) * matmul.dtype.size)


def is_reused(matmul: Matmul, factor: MatmulArg, gpu: Gpu, context: Context) -> bool:
    """Whether several tiles of results read each element of a factor."""
    return context.sizes.of(reuse(matmul, factor)) > gpu.gemm.fusion.most_prologue_reuse


def is_prologue(matmul: Matmul, factor: MatmulArg, backend: MatmulBackend, gpu: Gpu, context: Context) -> bool:
    """Whether a factor is better computed inside the matmul's kernel, once for each tile that it meets."""
    func = matmul.operands[factor].func
    if not isinstance(func, Map) or isinstance(func, Pad):
        return False
    if backend is MatmulBackend.AUTO and _picks_matrices(matmul.operands[factor]):
        return True
    is_wide = context.sizes.of(matmul.extents[factor.free_role]) >= gpu.gemm.fusion.least_prologue_rows
    is_deep = context.sizes.of(matmul.extents[Role.K]) >= gpu.gemm.fusion.least_prologue_depth
    return backend is MatmulBackend.INGOT or (is_wide and is_deep and not is_reused(matmul, factor, gpu, context))


def _picks_matrices(factor: View) -> bool:
    """Whether data only chooses a matrix for each batch, as in `weights[ids]`. Reading it in place costs nothing."""
    element = opened(factor.at(factor.axes))
    if not (isinstance(element, Read) and element.loaded and element.mask is ALWAYS):
        return False
    return all(index.source.leaves.isdisjoint(factor.axes[-2:]) for index in element.loaded)  # type: ignore[attr-defined]


def _has_prologue(matmul: Matmul, gpu: Gpu, context: Context) -> bool:
    return any(is_prologue(matmul, factor, MatmulBackend.AUTO, gpu, context) for factor in FACTORS)


def takes_norm(matmul: Matmul, gpu: Gpu, context: Context) -> bool:
    """Whether its kernel may repeat the norm of a skinny operand in every block."""
    weights = max(context.sizes.count(view.axes) * view.dtype.size for view in (matmul.lhs, matmul.rhs))
    return context.backend(matmul) is MatmulBackend.INGOT or weights <= gpu.gemm.skinny.most_norm_weight_bytes
