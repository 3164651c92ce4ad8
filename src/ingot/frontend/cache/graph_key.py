"""Spells all that compiling one of Dynamo's graphs depends on, so that equal texts compile alike.

Only what is known to be spelt in full gets a key. A custom op, for one, can change behind its name.
"""

import pickle
import sys
from collections.abc import Iterator, Sequence
from hashlib import sha256
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from ingot.compiler import machine_for
from ingot.frontend import private
from ingot.frontend.private import caching
from ingot.options import Options
from ingot.runtime.cache import source_fingerprint

_LITERALS = {type(None), type(...), bool, int, float, complex, str}
_LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_NAMESPACES = ("aten", "prims")
_PURE_MODULES = """
    _operator math torch torch._C._fft torch._C._linalg torch._C._nn torch._C._special torch._tensor
    torch.amp.autocast_mode torch.functional torch.nn.attention torch.nn.functional
""".split()  # noqa: SIM905
_PURE_FUNCTIONS = ("builtins.getattr", "torch._C._set_grad_enabled", "torch._C._log_api_usage_once")
_INLINED = ("tag_activation_checkpoint", "autograd_function_apply")  # tracing runs their graphs in place
_NATIVE = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
_PATCHABLE = (torch, torch.nn.functional, torch._C._nn, Tensor)
_STEERING_NOTES = ("tensor_dict", "custom", "recompute", "ac_graph_id")  # of a node's `meta`


class _Unknown(Exception):
    """Something that a key could not tell from all else."""


def graph_key(gm: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    """Names and source lines are left out, so moving code about does not change it."""
    if type(gm).__name__ == "GmWrapper" or not caching.can_record():
        return None
    speller = _Speller()
    try:
        lines = [*map(speller.spell, caching.settings()), *_inputs(inputs), *speller.module(gm)]
    except _Unknown:
        return None
    devices = sorted(map(str, speller.devices))
    cards = [torch.cuda.get_device_name(device) for device in devices if device != "cpu"]
    lines.append(repr((options, cards, [machine_for(device, options) for device in devices])))
    return "\n".join(("trace", source_fingerprint(), sha256(ascii(lines).encode()).hexdigest()))


def _inputs(inputs: Sequence[Any]) -> Iterator[str]:
    storages = set()
    for each in inputs:
        if isinstance(each, SymInt):
            yield repr((_size(each), private.hint(each), private.value_range(each)))
        elif type(each) in (Tensor, torch.nn.Parameter) and _is_dense(each):
            if (storage := private.storage_identity(each)) in storages:
                raise _Unknown  # AOTAutograd guards how inputs overlap, and does not record that
            storages.add(storage)
            marks = each.is_leaf, each.is_inference(), each.is_conj(), each.is_neg(), caching.hidden_facts(each)
            place = each.shape, each.stride(), each.storage_offset(), each.untyped_storage().nbytes()
            if private.has_no_memory(each):
                raise _Unknown
            yield repr((type(each).__name__, each.dtype, each.device, each.requires_grad, marks, place))
        else:
            raise _Unknown
    if sizes := [each for each in inputs if isinstance(each, SymInt)]:
        yield from caching.assumptions(sizes[0])


class _Speller:
    def __init__(self) -> None:
        self.numbers: dict[fx.Node, int] = {}
        self.devices: set[torch.device] = set()  # where the graph computes
        self.entered: set[FunctionType] = set()

    def module(self, gm: fx.GraphModule) -> Iterator[str]:
        bodies = {str(node.target) for node in gm.graph.find_nodes(op="get_attr")}
        if bodies != dict(gm.named_children()).keys() or [*gm.parameters(), *gm.buffers()]:
            raise _Unknown
        for node in gm.graph.nodes:
            self.numbers[node] = len(self.numbers)
            notes = [node.meta.get(name) for name in _STEERING_NOTES]
            yield f"{self.target(node)} {self.spell((node.args, node.kwargs, notes))} {self.result(node)}"

    def target(self, node: fx.Node) -> str:
        if node.op in ("placeholder", "output"):
            return node.op
        if node.op == "call_method" and isinstance(_example(node.args[0]), Tensor):
            return f"{node.target} {self.function(getattr(Tensor, str(node.target), None))}"
        body = getattr(node.graph.owning_module, str(node.target)) if node.op == "get_attr" else None
        if isinstance(body, fx.GraphModule):
            return f"{self.spell(body.meta)} {[*self.module(body)]}"
        if private.higher_order_name(node.target) in _INLINED:
            return f"higher order {node.target}"
        if node.op == "call_function":
            return self.function(node.target)
        raise _Unknown

    def function(self, target: Any) -> str:
        return " ".join([_function(target), *self.callees(target)])

    def callees(self, function: Any) -> Iterator[str]:
        """Tracing runs a Python function, and so whatever a program has put in the place of those that it calls."""
        if type(function) is not FunctionType or function in self.entered:
            return
        self.entered.add(function)
        for callee in _reachable_from(function):
            if type(callee) not in _NATIVE and not (type(callee) is FunctionType and _is_stock(callee)):
                raise _Unknown
            yield callee.__qualname__
            yield from self.callees(callee)

    def result(self, node: fx.Node) -> str:
        parts = []
        for value in private.flatten(_example(node))[0]:
            if isinstance(value, Tensor):
                if type(value).__name__ != "FakeTensor" or not _is_dense(value):
                    raise _Unknown
                if node.op != "placeholder":
                    self.devices.add(value.device)
                sizes = [_size(size) for size in (*value.shape, *value.stride())]
                parts.append(f"{value.dtype} {value.device} {value.requires_grad} {sizes}")
            elif isinstance(value, SymInt | torch.SymBool):
                parts.append(_size(value))
            elif isinstance(value, torch.SymFloat):
                raise _Unknown  # a record has no guards on floats
        return repr(parts)

    def spell(self, value: Any) -> str:
        if type(value) in _LITERALS:
            return repr(value) if value == value else pickle.dumps(value).hex()  # `repr` hides a NaN's sign
        if isinstance(value, fx.Node):
            return f"%{self.numbers[value]}"
        if isinstance(value, tuple | list):
            return f"{type(value).__name__}({', '.join(map(self.spell, value))})"
        if isinstance(value, dict):
            return f"dict({self.spell(list(value.items()))})"
        if isinstance(value, slice):
            return f"slice({self.spell((value.start, value.stop, value.step))})"
        raise _Unknown


def _function(target: Any) -> str:
    """The name of a function whose behaviour is fixed by the releases of Python and PyTorch."""
    if (path := caching.operator_path(target)) is not None:
        if path[0] in _NAMESPACES:
            return f"torch.ops.{target}"
    elif type(target) in _NATIVE or (type(target) is FunctionType and _is_from_torch(target)):
        is_method = type(target) in _NATIVE[1:]
        module = "torch._tensor" if is_method and issubclass(Tensor, target.__objclass__) else None
        module = getattr(target, "__module__", module)
        if module in _PURE_MODULES or f"{module}.{target.__name__}" in _PURE_FUNCTIONS:
            return f"{module}.{target.__qualname__} {target.__name__}"
    raise _Unknown


def _reachable_from(function: FunctionType) -> list[Any]:
    """The functions that it wraps, and for one of PyTorch's ops, those that the names in its code may stand for."""
    found = [cell.cell_contents for cell in function.__closure__ or ()]
    if function.__globals__.get("__name__") in _PURE_MODULES:
        scopes = [function.__globals__, *map(vars, _PATCHABLE)]
        found += [scope[name] for name in _names_in(function.__code__) for scope in scopes if name in scope]
    return [each for each in found if callable(each) and not _is_type(each)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_type(thing: Any) -> bool:
    return isinstance(thing, type) or type(thing).__module__ == "typing"


def _is_stock(function: FunctionType) -> bool:
    return _is_from_torch(function) or function.__globals__.get("__name__") in sys.stdlib_module_names


def _example(node: Any) -> Any:
    """The fake tensor, or whatever else, that Dynamo saw at a node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_from_torch(function: FunctionType) -> bool:
    """A wrapper can borrow a function's name and module, but not its globals."""
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _size(size: Any) -> str:
    if isinstance(size, int):
        return str(size)
    if private.hint(size) is None:
        raise _Unknown  # it depends on data
    return str(private.expression(size))


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.device.type not in ("cpu", "cuda")
    return tensor.layout is torch.strided and not is_special
