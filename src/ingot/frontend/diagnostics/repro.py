"""Writes a traced graph as a script of plain PyTorch. It makes up its inputs, and so holds none of the user's."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.matmuls import allows_tf32
from ingot.options import Options

RANDOM = "torch.randn({shape})"
_IMPORTS = {
    "math.": "math",
    "operator.": "operator",
    "pathlib.": "pathlib",
    "torch.ops.ingot.": "ingot.frontend.trace",
}


def script(graph: fx.Graph, inputs: Sequence[str] | str, options: Options, purpose: str, ending: str) -> str:
    """`inputs` spells each of `parameters(graph)`, or all as one list. `ending` has `f`, `compiled` and `inputs`."""
    listed = (
        inputs if isinstance(inputs, str) else "".join(["[\n", *(f"        {each},\n" for each in inputs), "    ]"])
    )
    defaults = asdict(Options())
    chosen = {key: value for key, value in asdict(options).items() if value != defaults[key] and key != "cache_dir"}
    settings = "".join([', backend="ingot", fullgraph=True', ", dynamic=True" * is_dynamic(graph)])
    settings += f", options={chosen}" * bool(chosen)
    blocks = [
        definition(graph, listed),
        f"def inputs():\n    torch.manual_seed(0)\n    return {listed}",
        "\n".join([*_global_settings(), f"compiled = torch.compile(f{settings})", ending]),
    ]
    versions = f"Ingot {version('ingot-compiler')} and torch {torch.__version__}"
    return f'"""{purpose} Written by {versions}."""\n\n' + "\n\n\n".join(blocks) + "\n"


def definition(graph: fx.Graph, rest: str = "") -> str:
    """The function `f`, after the imports that it and the `rest` of the script need."""
    body = "\n\n\n".join(_functions(graph, "f"))
    used = (module for prefix, module in _IMPORTS.items() if prefix in body + rest)
    imports = [f"import {module}" for module in ("torch", *used)]
    return "\n".join([*sorted(imports), "", "aten = torch.ops.aten", "", "", body])


def parameters(graph: fx.Graph) -> list[fx.Node]:
    """A constant tensor is data too, so it becomes an input."""
    constants = (node for node in graph.nodes if node.op == "get_attr" and isinstance(traced(node), torch.Tensor))
    return [*graph.find_nodes(op="placeholder"), *constants]


def traced(node: fx.Node) -> Any:
    if node.op == "get_attr":
        with suppress(AttributeError):  # Dynamo takes the parameters back once it has compiled a graph
            return operator.attrgetter(node.target)(node.graph.owning_module)  # type: ignore[arg-type]
    return node.meta.get("val", node.meta.get("example_value"))


def is_dynamic(graph: fx.Graph) -> bool:
    values = list(map(traced, parameters(graph)))
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def made_up(value: Any, floats: str = RANDOM, limit: int = 1, sizes: Mapping[Any, int] | None = None) -> str:
    """Spells a tensor that lies like `value`, with integers below `limit`, or else the number that `value` is."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(made_up(part, floats, limit, sizes) for part in value)}]"
    if not isinstance(value, torch.Tensor):
        number = private.hinted(value, sizes)
        return _spell(number) if isinstance(number, int | float) else "None"
    shape, strides, offset = private.hinted((list(value.shape), list(value.stride()), value.storage_offset()), sizes)
    offset %= 16  # which is all that alignment depends on
    is_plain = not offset and torch.empty_strided(shape, strides, device="meta").is_contiguous()
    span = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    drawn = shape if is_plain else [span]
    if value.is_floating_point() or value.is_complex():
        text = floats.format(shape=drawn)
        dtype = torch.float32
    else:
        text = f"torch.randint({2 if value.dtype is torch.bool else limit}, {drawn})"
        dtype = torch.int64
    moves = [repr(str(value.device))] * (value.device.type != "cpu") + [str(value.dtype)] * (value.dtype is not dtype)
    text += f".to({', '.join(moves)})" * bool(moves)
    return text + f".as_strided({shape}, {strides}, {offset})" * (not is_plain)


def _global_settings() -> Iterator[str]:
    if allows_tf32():
        yield 'torch.backends.cuda.matmul.fp32_precision = "tf32"'
    if torch.are_deterministic_algorithms_enabled():
        yield "torch.use_deterministic_algorithms(True)"


def _functions(graph: fx.Graph, name: str) -> Iterator[str]:
    """The subgraphs that it calls, and then the graph."""
    given = parameters(graph) if name == "f" else graph.find_nodes(op="placeholder")
    lines = [f"def {name}({', '.join(node.name for node in given)}):"]
    for node in (node for node in graph.nodes if node not in given):
        if node.op == "output":
            lines.append(f"return {_spell(node.args[0])}")
        elif node.target is operator.setitem:  # which Dynamo traces only as a statement
            lines.append("{}[{}] = {}".format(*map(_spell, node.args)))
        elif node.op != "get_attr":
            lines.append(f"{node.name} = {_call(node)}")
        elif isinstance(inner := traced(node), fx.GraphModule):
            yield from _functions(inner.graph, f"{name}_{node.name}")
            lines.append(f"{node.name} = {name}_{node.name}")
        else:
            lines.append(f"{node.name} = {made_up(inner)}")
    yield "\n    ".join(lines)


def _call(node: fx.Node) -> str:
    arguments = [*map(_spell, node.args), *(f"{key}={_spell(value)}" for key, value in node.kwargs.items())]
    if node.target is operator.getitem:
        return "{}[{}]".format(*arguments)
    callee = f"{arguments.pop(0)}.{node.target}" if node.op == "call_method" else _spell(node.target)
    return f"{callee}({', '.join(arguments)})"


def _spell(value: Any) -> str:
    match value:
        case fx.Node():
            return value.name
        case list():
            return f"[{', '.join(map(_spell, value))}]"
        case tuple():
            return f"({', '.join(map(_spell, value))}{',' * (len(value) == 1)})"
        case dict():
            return f"{{{', '.join(f'{key!r}: {_spell(item)}' for key, item in value.items())}}}"
        case slice():
            return f"slice{_spell((value.start, value.stop, value.step))}"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case torch.device():
            return f"torch.device({str(value)!r})"
    if callable(value):
        return private.qualified_name(value).replace("torch.ops.aten.", "aten.").replace("_operator.", "operator.")
    return repr(value)
