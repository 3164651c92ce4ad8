"""Decides which matmuls leave the library for kernels of our own, and what those kernels take in."""

from collections.abc import Callable

from ingot.index import ZERO, product
from ingot.ir.funcs import Func, Map, View
from ingot.ir.graph import Call, Graph
from ingot.ir.memory import ALIGNED
from ingot.ir.plan import Launch, Plan
from ingot.ir.specialise import specialise
from ingot.machines import Cpu, Gpu, Machine
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.strides import is_aligned, library_alignment
from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends, fits_tensor_cores, matmuls_in
from ingot.plan.matmul.operands import Pad, rows_met
from ingot.plan.matmul.skinny import is_ours_on_cpu
from ingot.plan.sizes import Sizes
from ingot.strategies.gemm import beats_library, shows_gap
from ingot.strategies.gemm.tiny import MOST_RESULTS

LAUNCH_BOUND = 1 << 21  # bytes of weights. With more, a norm is quicker in a launch of its own
THIN = 64  # an operand that meets no more rows than this is used once, so computing it on the way in costs nothing
LEAST_WIDE = 16 * (THIN + 1)  # the rows of such an operand itself


def candidates(graph: Graph, machine_of: Callable[[str], Machine], ways: MatmulBackends) -> set[Call]:
    """The calls worth a try. With nothing to fuse and nothing awkward, only the gap between launches can be saved."""
    was_read = {access.func for node in graph.nodes if isinstance(node, Func) for access in reads_in(node.bodies)}
    sizes, found = Sizes(graph.hints), set()
    for call, result in matmuls_in(graph):
        machine, way = machine_of(result.device), ways.of(call)
        if isinstance(machine, Cpu):
            if is_ours_on_cpu(call, way, sizes):
                found.add(call)
        elif way in (MatmulBackend.AUTO, MatmulBackend.INGOT, MatmulBackend.STORED) and fits_tensor_cores(call):
            awkward = not (_suits_library(call, sizes) and is_aligned(View.of(result)))
            computed = _has_prologue(call, sizes)
            thin = not all(is_reused(call, at, sizes) for at in (-2, -1))
            may_gain = result in was_read or awkward or computed or thin or _is_short(call, machine)
            if way is not MatmulBackend.AUTO or (machine.has_wgmma and may_gain):
                found.add(call)
    return found


def _is_short(call: Call, gpu: Gpu) -> bool:
    """Sizes that may change do not count, since the library then picks its tiles anew."""
    left, right = call.args[-2:]
    multiplications = product((*left.shape, right.shape[-1])).constant
    return left.dtype.is_half and multiplications is not None and shows_gap(multiplications, gpu)


def is_tiny(call: Call, sizes: Sizes) -> bool:
    """Whether a kernel of ours would be an ordinary reduction, with no use for tensor cores."""
    return sizes.elements((*call.args[-2].shape[:-1], call.args[-1].shape[-1])) <= MOST_RESULTS


def _suits_library(call: Call, sizes: Sizes) -> bool:
    return all(map(is_aligned, call.args[-2:])) and library_alignment(call, sizes) == ALIGNED


def unprofitable(
    plan: Plan, ours: set[Call], machine_of: Callable[[str], Machine], verdicts: dict[str, bool]
) -> set[Call]:
    """`verdicts` remembers each fusion's, since layers repeat and so do plans."""
    calls, sizes, losers = {call.origin: call for call in ours}, Sizes(plan.hints), set()
    for launch in (step for step in plan.steps if isinstance(step, Launch)):
        inside = {calls[origin] for origin in launch.origins if origin in calls}
        machine = machine_of(launch.device)
        if inside and isinstance(machine, Gpu):
            if (key := launch.fusion.text) not in verdicts:
                traced = {symbol: ZERO + sizes.of(symbol) for symbol in launch.fusion.symbols}
                aligned = all(_suits_library(call, sizes) for call in inside)
                computed = any(_has_prologue(call, sizes) for call in inside)
                fusion = specialise(launch.fusion, traced, ())
                verdicts[key] = beats_library(fusion, machine, computed, aligned, fixed=not traced)
            if not verdicts[key]:
                losers |= inside
    return losers


def is_reused(call: Call, position: int, sizes: Sizes) -> bool:
    return sizes.of(rows_met(call, position)) > THIN


def is_prologue(call: Call, position: int, way: MatmulBackend, sizes: Sizes) -> bool:
    """Whether an operand is better computed inside the matmul's kernel, once for each tile that it meets."""
    operand = call.args[position]
    is_streamed = not is_reused(call, position, sizes) and sizes.of(operand.shape[position]) >= LEAST_WIDE
    is_computed = isinstance(operand.func, Map) and not isinstance(operand.func, Pad)
    return is_computed and (way is MatmulBackend.INGOT or is_streamed)


def _has_prologue(call: Call, sizes: Sizes) -> bool:
    return any(is_prologue(call, at, MatmulBackend.AUTO, sizes) for at in (-2, -1))


def takes_norm(call: Call, way: MatmulBackend, sizes: Sizes) -> bool:
    """Whether its kernel may repeat the norm of a thin operand in every block."""
    weights = max(sizes.count(view.axes) * view.dtype.size for view in call.args[-2:])
    return way is MatmulBackend.INGOT or weights <= LAUNCH_BOUND
