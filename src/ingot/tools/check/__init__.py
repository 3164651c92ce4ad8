"""`ingot check`: compares what each kernel writes with what eager makes of the same kernel's inputs.

The traced graph is the reference. A node's value becomes *known* when the running program has it in memory. A new
result is judged against the traced ops that lead to it from known values, so no error is carried from an earlier
kernel. A result that is no node's value, such as a running maximum, is judged with the next one that depends on it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner
from ingot.frontend.backend import compile_traced
from ingot.frontend.diagnostics import repro
from ingot.frontend.trace import Traced
from ingot.frontend.translate import nodes_by_func
from ingot.ir import plan
from ingot.ir.funcs import Reduce, Scan, Scattered
from ingot.ir.graph import Argument, Call, Handle
from ingot.ir.plan import Launch, owner
from ingot.options import Options
from ingot.runtime.program import Program
from ingot.tools.check.reference import cone, is_repeatable
from ingot.tools.check.verdict import Difference, difference
from ingot.tools.report.recorder import Recorder
from ingot.tools.report.summary import listing
from ingot.tools.source_lines import innermost_lines, module_of

FORGET_EVERY = 16  # steps between two searches for known values to free, each of which walks the graph
MOST_LINES = 12  # of the user's source, in a message


@dataclass(eq=False)
class Stray(BaseException):
    """Ends the script at the first wrong result. It is no `Exception`, so that the script cannot swallow it."""

    phase: str
    module: fx.GraphModule
    options: Options
    arguments: list[Any]
    call: int
    kernels: list[Launch]  # none if the result is only a view
    nodes: list[fx.Node]  # those that lead to the result, which is the last
    difference: Difference

    def __str__(self) -> str:
        found = self.difference
        result = self.nodes[-1]
        names = " or ".join(dict.fromkeys(kernel.fusion.title for kernel in self.kernels))
        module = f", in {path}" if (path := module_of(result)) else ""
        ops = dict.fromkeys(str(node.target) for node in self.nodes if not private.is_view(node.target))
        lines = innermost_lines(node.meta.get("stack_trace") or "" for node in self.nodes)
        return "\n".join(
            [
                f"{f'The kernel {names}' if names else 'A view'} strays in call {self.call} of the {self.phase} graph.",
                f"  result   `{result.name}`{module}: {found.count} of {found.total} elements are off",
                f"  worst    at {list(found.position)}: Ingot {found.ours}, eager {found.eager}, float64 {found.exact}",
                f"  ops      {', '.join(op for op in ops if not op.startswith('<')) or result.target}",
                *(f"  {'' if at else 'from':9}{line}" for at, line in enumerate(lines[-MOST_LINES:])),
            ]
        )


class Checker:
    """The tool for `run_script`."""

    def __init__(self) -> None:
        self.graphs = self.launches = self.results = 0

    @contextmanager
    def watching(self, say: Callable[[str], None]) -> Iterator[None]:
        """Goes around the script, and then says what no kernel computed."""
        recorder = Recorder()
        try:
            with recorder.recording():
                yield
        finally:
            if incidents := recorder.uncompiled().incidents:
                say(listing("Graph breaks and recompiles. What runs eagerly is not checked", list(map(str, incidents))))

    def __call__(self, traced: Traced, options: Options) -> Runner:
        program = compile_traced(traced, options)
        examples = [repro.traced(node) for node in traced.module.graph.find_nodes(op="placeholder")]
        nodes = nodes_by_func(traced.module, examples)
        calls = 0
        self.graphs += 1

        def run(arguments: list[Any]) -> Sequence[Any]:
            nonlocal calls
            calls += 1
            check = _Check(traced, options, program, nodes, arguments, calls)
            outputs = program.run_watched(arguments, check)
            check.finish(outputs)
            self.launches += len(program.variants)
            self.results += check.results
            return outputs

        return run


class _Check:
    """Watches one call."""

    def __init__(
        self,
        traced: Traced,
        options: Options,
        program: Program,
        by_func: Mapping[str, fx.Node],
        arguments: list[Any],
        call: int,
    ) -> None:
        self.traced = traced
        self.options = options
        self.plan = program.plan
        self.by_func = by_func
        self.call = call
        self.graph = graph = traced.module.graph
        self.by_name = {node.name: node for node in graph.nodes}
        self.arguments = [each.clone() if at in self.plan.mutated else each for at, each in enumerate(arguments)]
        self.mutated = {at: arguments[at] for at in self.plan.mutated}
        placeholders = graph.find_nodes(op="placeholder")
        self.sizes = private.symbol_values(map(repro.traced, placeholders), arguments)
        self.given = {node: repro.traced(node) for node in graph.find_nodes(op="get_attr")}
        for at, node in enumerate(placeholders):  # later ops must see what a call writes in place
            self.given[node] = (arguments if at in traced.graph.overwritten else self.arguments)[at]
        self.known = dict(self.given)
        self.updates = {
            placeholders.index(copy.args[0]): copy
            for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
            if copy.args[0] in placeholders and placeholders.index(copy.args[0]) not in traced.graph.overwritten
        }
        writes = [
            (handle, launch) for each in program.variants for launch in _parts(each) for handle in launch.accesses[1]
        ]
        self.last_writer = {handle: launch for handle, launch in writes if not launch.fusion.scatters}
        self.written = {owner(handle) for handle, _ in writes}
        self.unjudged: dict[Handle, list[Launch]] = {}  # the kernels behind each tensor that is no node's value
        self.results = self.steps = 0

    def before(self, step: Launch | Call) -> None:
        self.steps += 1
        if self.steps % FORGET_EVERY == 0:
            ahead = cone((node for node in self.graph.nodes if not node.users), self.known)
            needed = {source for node in ahead for source in node.all_input_nodes}
            self.known = {node: value for node, value in self.known.items() if node in needed} | self.given

    def after(self, step: Launch | Call, values: Mapping[Handle, Any]) -> None:
        if isinstance(step, Launch):
            for part in _parts(step):
                self._after_launch(part, step, values)
        elif step.origin and (node := self.by_name.get(step.origin.node)) is not None and node.target is step.target:
            ours = private.flatten(step.args)[0]
            theirs = private.flatten(node.args)[0]
            if len(ours) == len(theirs) and not step.overwrites:
                self._judge_views((o, values[o], t) for o, t in zip(ours, theirs, strict=True) if isinstance(o, Handle))
            is_as_traced = step.kwargs.keys() == node.kwargs.keys()  # not so a matmul whose bias has moved to a kernel
            if is_as_traced and (result := self._unpadded(values[step], node)) is not None:
                self.known[node] = result.clone() if step in self.written else result

    def finish(self, outputs: Sequence[Any]) -> None:
        (nodes,) = self.graph.output_node().args
        returned = zip(self.plan.outputs, outputs, nodes, strict=True)  # type: ignore[arg-type]
        self._judge_views(each for each in returned if isinstance(each[0], Handle) and not self._is_updated(each[0]))
        # Writes to parts of an argument leave no node's value until the last of them.
        partly = (each for each in self.unjudged if isinstance(each, Argument) and each.position in self.updates)
        self._judge_views([(each, self.mutated[each.position], self.updates[each.position]) for each in partly])

    def _after_launch(self, part: Launch, launch: Launch, values: Mapping[Handle, Any]) -> None:
        read, written = part.accesses
        kernels = list(dict.fromkeys([*self._behind(*read, *written), launch]))
        results: dict[fx.Node, Tensor] = {}
        for handle in written:
            node = self._node_of(handle, part)
            if node is not None and (value := self._unpadded(values[handle], node)) is not None:
                results[node] = value
                self.unjudged.pop(owner(handle), None)
            else:
                self.unjudged[owner(handle)] = kernels
        for node in sorted(results):
            self._judge(results[node], node, kernels)
        self.known |= {node: value.clone() for node, value in results.items()}  # the program may reuse the memory

    def _node_of(self, handle: Handle, launch: Launch) -> fx.Node | None:
        """The node whose value a launch has left in one of its operands."""
        if launch.fusion.scatters:  # it changes a tensor that is named after its first contents
            return next(filter(None, map(self.by_func.get, launch.roots)), None)
        if self.last_writer[handle] is not launch:
            return None
        if isinstance(handle, Argument):
            return self.updates.get(handle.position)
        return self.by_func.get(handle.name) if isinstance(handle, plan.Tensor) else None

    def _is_updated(self, handle: Handle) -> bool:
        memory = owner(handle)
        return isinstance(memory, Argument) and memory.position in self.plan.mutated

    def _behind(self, *handles: Handle) -> list[Launch]:
        return [launch for handle in handles for launch in self.unjudged.get(owner(handle), ())]

    def _judge_views(self, shown: Iterable[tuple[Handle, Any, Any]]) -> None:
        """What the host gets to see may be a view of a result, or a result that has not been judged."""
        for handle, value, node in shown:
            is_new = isinstance(node, fx.Node) and isinstance(value, Tensor) and node not in self.known
            if is_new and (unpadded := self._unpadded(value, node)) is not None:
                self._judge(unpadded, node, self._behind(handle))

    def _unpadded(self, value: Any, node: fx.Node) -> Any:
        """The part of `value` that the node stands for, or None if it has another shape."""
        traced = repro.traced(node)
        if isinstance(value, list | tuple) and isinstance(traced, list | tuple):
            pairs = zip(value, traced, strict=True)
            return value if all(self._cropped(part, like) is part for part, like in pairs) else None
        return self._cropped(value, traced)

    def _cropped(self, value: Any, traced: Any) -> Any:
        if not (isinstance(value, Tensor) and isinstance(traced, Tensor) and private.has_hints(traced)):
            return value
        shape = private.hinted(tuple(traced.shape), self.sizes)
        if value.shape == shape:
            return value
        fits = value.dim() == len(shape) and all(own >= size for own, size in zip(value.shape, shape, strict=True))
        return value[tuple(map(slice, shape))] if fits else None

    def _judge(self, value: Tensor, node: fx.Node, kernels: list[Launch]) -> None:
        nodes = cone([node], self.known)
        if not nodes or not is_repeatable(nodes):
            return
        sums = any(isinstance(func, Reduce | Scan | Scattered) for kernel in kernels for func in kernel.fusion.funcs)
        sums |= any(part.fusion.scatters for kernel in kernels for part in _parts(kernel))
        self.results += 1
        if (found := difference(value, node, self.known, sums)) is not None:
            raise Stray(
                self.traced.phase, self.traced.module, self.options, self.arguments, self.call, kernels, nodes, found
            )


def _parts(launch: Launch) -> tuple[Launch, ...]:
    return launch.parts if isinstance(launch, plan.Merged) else (launch,)
