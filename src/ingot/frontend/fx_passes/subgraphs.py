"""Compiles the graphs inside control flow. The host takes the branch or runs the loop, and each body is a program."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner, value_of

Body = Callable[..., Any]

# These call their graphs on tensors as traced. Flex attention, for one, calls its own under `vmap`.
_CONTROL_FLOW = {"cond", "while_loop", "while_loop_stack_output", "scan", "map_impl", "invoke_subgraph"}
# PyTorch's dispatch of these would take longer than a small body does.
_DIRECT: dict[str, Body] = {
    "cond": lambda test, then, otherwise, operands: (then if test else otherwise)(*operands),
    "invoke_subgraph": lambda body, _, *operands: body(*operands),
}


def compile_subgraphs(module: fx.GraphModule, build: Callable[[fx.GraphModule, Sequence[Any]], Runner]) -> None:
    """Edits a graph of ATen ops. `build` compiles a graph for its traced arguments."""

    @cache
    def compiled(body: fx.GraphModule) -> Body:
        graph = copy.deepcopy(body.graph)
        graph.set_codegen(fx.graph.CodeGen())
        output = graph.output_node()
        is_single = not isinstance(output.args[0], list | tuple)
        output.args = (output.args if is_single else output.args[0],)
        run = build(fx.GraphModule(body, graph), [value_of(node) for node in graph.find_nodes(op="placeholder")])
        return lambda *arguments: run([*arguments])[0] if is_single else tuple(run([*arguments]))

    calls = [node for node in module.graph.nodes if private.higher_order_name(node.target) in _CONTROL_FLOW]
    for node in calls:
        names = {at: arg for at, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg.op == "get_attr"}
        found = {at: getattr(module, str(name.target), None) for at, name in names.items()}
        bodies = {at: compiled(body) for at, body in found.items() if isinstance(body, fx.GraphModule)}
        node.target = _with_bodies(node.target, bodies)
        node.args = tuple(None if at in bodies else arg for at, arg in enumerate(node.args))
    if calls:
        module.recompile()


def _with_bodies(op: Any, bodies: dict[int, Body]) -> Body:
    run = _DIRECT.get(op.__name__, op)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(*[bodies.get(at, arg) for at, arg in enumerate(args)], **kwargs)

    call.__name__ = call.__qualname__ = op.__name__
    return call
