"""Decides which grouped matmuls leave the library. They go by their names, which no edit of the graph changes."""

from collections.abc import Iterator

from ingot.index import ONE
from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, GroupedMatmul
from ingot.ir.plan import Launch, Note, Plan, Topic
from ingot.machines import Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.grouped.definition import SUM, grouped_rows, is_along_k
from ingot.plan.layout.strides import strides_of
from ingot.plan.sizes import Sizes
from ingot.strategies import gemm

LEAST_WIDTH = 16  # a shorter sum would be written out before it met tensor cores
MOST_ROWS = 2**28  # so that rows and their tiles can be counted in 32 bits

Backends = dict[str, MatmulBackend]  # of those that are ours


def grouped_candidates(graph: Graph, context: Context) -> Backends:
    return {each.name: context.backend(each) for each in _grouped_matmuls(graph) if _obstacle(each, context) is None}


def _grouped_matmuls(graph: Graph) -> list[GroupedMatmul]:
    return [node for node in graph.nodes if isinstance(node, GroupedMatmul)]


def _obstacle(matmul: GroupedMatmul, context: Context) -> str | None:
    """Why it is not even worth a try."""
    lhs, rhs, ends = matmul.args
    gpu = context.machine(lhs.func.device)
    if not isinstance(gpu, Gpu):
        return "on the CPU, the library runs every grouped matmul"
    backend = context.backend(matmul)
    if backend is MatmulBackend.AUTO and not (gpu.has_wgmma and gpu.gemm.grouped.is_automatic):
        return 'on this card, Ingot\'s grouped matmuls run only under `matmul="ingot"`'
    if backend is not MatmulBackend.AUTO and not backend.is_ours:
        return "the option `matmul` chose the library"
    are_alike = lhs.dtype is rhs.dtype and all(view.func.device == lhs.func.device for view in matmul.args)
    if not (are_alike and lhs.dtype.is_half and ends.dtype is DType.I32 and len(ends.shape) == 1):
        return "Ingot's grouped matmuls need 16-bit operands of one type and int32 offsets, all on one device"
    if not _has_usual_sizes(matmul, context.sizes):
        return "one of its sizes is very small or very large, or may be zero"
    if ONE in ((strides_of(lhs)[1], strides_of(rhs)[0]) if is_along_k(matmul) else strides_of(lhs)[:1]):
        return "its groups lie along memory, where TMA cannot start at any element"
    return None


def _has_usual_sizes(matmul: GroupedMatmul, sizes: Sizes) -> bool:
    lhs, rhs, ends = matmul.args
    rows = grouped_rows(matmul)
    widths = lhs.shape[not is_along_k(matmul)], rhs.shape[-1]
    is_known = ends.shape[0].lo >= 1 and all(each.lo > 1 for each in (rows, *widths)) and lhs.shape[1] is rhs.shape[-2]
    return is_known and min(map(sizes.of, widths)) >= LEAST_WIDTH and sizes.of(rows) <= MOST_ROWS


def reconsidered(plan: Plan, ours: Backends, context: Context, verdicts: dict[str, bool]) -> Backends:
    """Without those whose kernels would lose to the library. `verdicts` remembers each fusion's, since layers repeat.

    A prologue can hide a product from the tensor cores, as a constant does. That product's operands are stored next.
    """
    kept = dict(ours)
    for launch in (step for step in plan.steps if isinstance(step, Launch)):
        for name in {root.rpartition(SUM)[0] for root in launch.roots} & ours.keys():
            if not gemm.is_grouped_gemm(launch.fusion):
                kept[name] = MatmulBackend.STORED if ours[name] is MatmulBackend.INGOT else MatmulBackend.LIBRARY
            elif ours[name] is MatmulBackend.AUTO and not _beats_library(launch, context, verdicts):
                kept[name] = MatmulBackend.LIBRARY
    return {name: backend for name, backend in kept.items() if backend is not MatmulBackend.LIBRARY}


def _beats_library(launch: Launch, context: Context, verdicts: dict[str, bool]) -> bool:
    if (key := launch.fusion.text) not in verdicts:
        gpu = context.machine(launch.device)
        assert isinstance(gpu, Gpu)
        verdicts[key] = gemm.beats_grouped_library(context.sizes.traced(launch.fusion), gpu)
    return verdicts[key]


def notes_on_grouped(graph: Graph, ours: Backends, context: Context) -> Iterator[Note]:
    """Why each that is not `ours` stays with the library."""
    slower = "a kernel of Ingot's, with all that would fuse into it, was not estimated to be faster"
    for matmul in (each for each in _grouped_matmuls(graph) if each.name not in ours):
        yield Note(Topic.LIBRARY, (matmul.name,), _obstacle(matmul, context) or slower)
