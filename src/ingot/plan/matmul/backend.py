"""The ways to run a matmul. The option `matmul` names three, and autotuning can give each call any of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum

from ingot.index import ZERO
from ingot.ir.funcs import Input, View
from ingot.ir.graph import Call, Graph
from ingot.options import Options


class MatmulBackend(Enum):
    AUTO = "auto"
    INGOT = "ingot"  # our kernel, which computes its operands on the way in and copies none
    STORED = "stored"  # our kernel, on operands that are stored and aligned as they would be under "auto"
    LIBRARY = "library"  # padded if the cost rule says so
    PADDED = "padded"  # the library, padded wherever that aligns it
    UNPADDED = "unpadded"


@dataclass(frozen=True)
class MatmulBackends:
    options: Options = field(default_factory=Options)
    chosen: Mapping[str, MatmulBackend] = field(default_factory=dict)  # by the name of the traced node

    def of(self, call: Call) -> MatmulBackend:
        return self.chosen.get(call.origin.node if call.origin else "", MatmulBackend(self.options.matmul))


def matmuls_in(graph: Graph) -> Iterator[tuple[Call, Input]]:
    """Each call of the library's matmul that has work to do, and its result."""
    for node in graph.nodes:
        if not (isinstance(node, Input) and isinstance(call := node.handle, Call) and call.define is not None):
            continue
        if all(isinstance(operand, View) and ZERO not in operand.shape for operand in call.args):
            yield call, node


def fits_tensor_cores(call: Call) -> bool:
    return call.define is not None and bool(call.define(*call.args, **call.kwargs))
