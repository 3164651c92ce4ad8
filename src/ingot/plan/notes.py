"""Puts the planner's decisions about matmuls and layouts into words, for the report and the log."""

from collections.abc import Callable, Iterator, Mapping

from ingot.index import Shape
from ingot.ir.funcs import Func
from ingot.ir.graph import Call, Graph
from ingot.ir.plan import Note, Topic
from ingot.machines import Gpu, Machine
from ingot.plan.layout.strides import extents_of
from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends, fits_tensor_cores, matmuls_in
from ingot.plan.matmul.operands import AlignedCopy, name_of
from ingot.plan.matmul.pad_rule import LEAST_GAIN, PadRule
from ingot.plan.matmul.padding import Extents
from ingot.strategies.cpu.products import THIN

STAYS_UNALIGNED = "stays unaligned"  # the report knows this decision by its words


def library_notes(
    graph: Graph, tried: set[Call], ours: set[Call], machine_of: Callable[[str], Machine], ways: MatmulBackends
) -> Iterator[Note]:
    """Why each matmul that is not `ours` stays with the library."""
    for call, result in matmuls_in(graph):
        if call in ours:
            continue
        machine = machine_of(result.device)
        if not isinstance(machine, Gpu):
            reason = f"on the CPU, Ingot's matmuls are for large operands that meet at most {THIN} rows"
            reason = (
                reason
                if ways.of(call) is MatmulBackend.AUTO
                else "the option `matmul` chose the library, or the type did"
            )
        elif call in tried:
            reason = "a kernel of Ingot's, with all that would fuse into it, was not estimated to be faster"
        elif not result.dtype.is_half and not fits_tensor_cores(call):
            reason = "Ingot's matmuls need tensor cores, and so 16-bit operands, or float32 ones with TF32 allowed"
        elif ways.of(call) is not MatmulBackend.AUTO:
            reason = "the option `matmul`, or autotuning, chose the library"
        elif not machine.has_wgmma:
            reason = 'on cards other than Hopper, Ingot\'s matmuls run only under `matmul="ingot"`'
        else:
            reason = "it is aligned and has nothing to fuse with, so the library is as fast"
        yield Note(Topic.LIBRARY, (name_of(call),), reason)


def forced_padding_notes(forced: Mapping[Call, Extents]) -> Iterator[Note]:
    return (_padded(call, extents, "as the options ask") for call, extents in forced.items())


def padding_notes(rule: PadRule, chosen: Mapping[Call, Extents]) -> Iterator[Note]:
    """What is padded, and what is unaligned and left so."""
    for call in rule.results:
        if (gain := rule.gain(call)) is None:
            continue
        if call in chosen:
            yield _padded(call, chosen[call], f"which is estimated to make it {gain:.1f} times as fast")
        else:
            reason = f"with its copies, padding is estimated at {gain:.2f} times the speed, and needs {LEAST_GAIN}"
            reason = reason if gain < LEAST_GAIN else "it was timed as faster that way"
            yield Note(Topic.PADDING, (name_of(call),), f"`{name_of(call)}` {STAYS_UNALIGNED}: {reason}")


def _padded(call: Call, extents: Extents, reason: str) -> Note:
    old = extents_of(call)
    grown = ", ".join(f"{name.upper()} from {old[name]} to {new}" for name, new in extents.items())
    change = f"is padded with zeros, {grown}" if grown else "reads an aligned copy of an operand"
    return Note(Topic.PADDING, (name_of(call),), f"`{name_of(call)}` {change}, {reason}")


def layout_notes(strides: Mapping[Func, Shape], purpose: str) -> Iterator[Note]:
    for func, layout in strides.items():
        change = f"`{func}` of shape {list(func.shape)} has strides {list(layout)}, not eager's {list(func.layout)}"
        yield Note(Topic.LAYOUT, (func.name,), f"{change}, {purpose}")


def copy_notes(graph: Graph) -> Iterator[Note]:
    for func in (node for node in graph.nodes if isinstance(node, AlignedCopy)):
        change = f"`{func}` is a copy of shape {list(func.shape)} with strides {list(func.layout)}"
        yield Note(Topic.LAYOUT, (func.name,), f"{change}, so that a matmul can read it in whole vectors")
