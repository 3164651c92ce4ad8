"""`ingot minimize`: shrinks a stray result or a crash of the compiler to a few ops, by delta debugging.

A trial keeps some of the traced nodes. What they read from the others becomes an input. Each trial is written as
Python and goes through `torch.compile`, as the final script will. `search` chooses the nodes, and `depths` says how
far the trials of a crash go.
"""

import copy
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch
from torch import Tensor, fx

from ingot.errors import Error
from ingot.frontend import private
from ingot.frontend.diagnostics import repro
from ingot.frontend.diagnostics.faults import CompilerFault, reproducing_script
from ingot.tools.check import Checker, Stray
from ingot.tools.minimize.depths import Depth, depths
from ingot.tools.minimize.search import fewest_nodes, is_part
from ingot.tools.scripts import Tool, intercepted, run_script

log = logging.getLogger("ingot")

# Made-up floats to try, in this order: ordinary, positive, large, and the edge cases.
FLOATS = (
    repro.RANDOM,
    "torch.rand({shape}).add(0.5)",
    "torch.randn({shape}).mul(100)",
    "torch.tensor([0, -0.0, 1, -1, 0.5, torch.inf, -torch.inf, torch.nan])[torch.randint(8, {shape})]",
)


@dataclass(eq=False)
class Crash(BaseException):
    fault: CompilerFault

    @property
    def kind(self) -> tuple[object, ...]:
        """Two crashes are the same one if the same line raised the same type."""
        place = extract_tb(self.fault.error.__traceback__)[-1]
        return type(self.fault.error), place.filename, place.lineno

    def __str__(self) -> str:
        message = str(self.fault.error).partition("\n")[0]
        return f"Ingot crashes with {type(self.fault.error).__name__}: {message}"


def minimize(
    script: Path,
    arguments: Sequence[str],
    output: Path,
    target: str | None,
    with_data: bool,
    say: Callable[[str], None],
) -> None:
    try:
        run_script(script, arguments, Checker(), target, Crash)
    except (Stray, Crash) as found:
        failure = found
    else:
        raise Error(f"{script} ran with no stray kernel and no crash, so there is nothing to shrink.")
    say(str(failure))
    shrinker = _Shrinker(failure, say)
    graph = shrinker.shrink()
    if isinstance(failure, Crash):
        text = reproducing_script(graph, failure.fault)
    else:
        text = shrinker.comparing_script(graph, output.with_suffix(".pt") if with_data else None)
    output.write_text(text, encoding="utf-8")
    say(f"Wrote {output}, with {_count(graph.nodes)}.")


class _Shrinker:
    def __init__(self, failure: Stray | Crash, say: Callable[[str], None]) -> None:
        self.failure = failure
        self.say = say
        self.fault = failure.fault if isinstance(failure, Crash) else None
        failed = failure.fault if isinstance(failure, Crash) else failure
        self.module = failed.module
        self.options = failed.options
        self.values: dict[str, Any] = {}  # eager's, by node; a crash needs none

    def shrink(self) -> fx.Graph:
        everything = [node for node in self.module.graph.nodes if node.op.startswith("call")]
        searches: list[tuple[Iterable[fx.Node], Callable[[fx.Graph], bool]]]
        if isinstance(self.failure, Stray):
            searches = [(start, self.strays) for start in (self.failure.nodes, everything)]
        else:
            searches = [(everything, partial(self.crashes, self.failure.fault, depth)) for depth in depths()]
        for start, fails in searches:
            nodes = [node for node in start if not is_part(node)]
            if isinstance(self.failure, Stray):
                self.values = _eager_values(self.module, self.failure.arguments, self.cut(nodes))
            if self.still_fails(fails, nodes):
                return self.cut(fewest_nodes(nodes, partial(self.still_fails, fails)))
        raise Error("The failure does not recur when its graph is compiled alone, so it cannot be shrunk.")

    def cut(self, nodes: Collection[fx.Node]) -> fx.Graph:
        """A graph of these nodes. It returns what the rest of the program used."""
        kept = {*nodes, *(user for node in nodes for user in node.users if is_part(user))}
        sources = {source for node in kept for source in node.all_input_nodes}
        kept |= {source for source in sources if isinstance(repro.traced(source), fx.GraphModule)}
        graph = fx.Graph(self.module)
        twins = dict[fx.Node, fx.Node]()
        for source in sorted(sources - kept):
            twins[source] = graph.placeholder(source.name)
            twins[source].meta["val"] = repro.traced(source)
        for node in sorted(kept):
            twins[node] = graph.node_copy(node, twins.__getitem__)
        results = [node for node in sorted(kept) if isinstance(repro.traced(node), Tensor)]
        returned = [twins[node] for node in results if not node.users or not kept.issuperset(node.users)]
        is_single = len(returned) == 1 and not (self.fault and self.fault.modes)
        graph.output(returned[0] if is_single else tuple(returned))
        return graph

    def still_fails(self, fails: Callable[[fx.Graph], bool], nodes: Collection[fx.Node]) -> bool:
        if not fails(self.cut(nodes)):
            return False
        self.say(f"It still fails with {_count(nodes)}.")
        return True

    def strays(self, graph: fx.Graph) -> bool:
        return self.trial(graph, self.real(graph)) is not None

    def crashes(self, fault: CompilerFault, depth: Depth, graph: fx.Graph) -> bool:
        text = reproducing_script(graph, fault)
        with depth.tensors():
            return self.outcome(depth.tool, partial(_executed, text)) is not None

    def trial(self, graph: fx.Graph, inputs: list[Any]) -> Stray | Crash | None:
        f = _executed(repro.definition(graph))["f"]
        dynamic = repro.is_dynamic(graph)
        settings: dict[str, Any] = {"backend": "ingot", "options": asdict(self.options), "dynamic": dynamic}
        return self.outcome(Checker(), lambda: torch.compile(f, fullgraph=True, **settings)(*inputs))

    def outcome(self, tool: Tool, attempt: Callable[[], object]) -> Stray | Crash | None:
        """The failure that is being shrunk, if it recurs. Anything else says nothing about it."""
        torch.compiler.reset()  # or Dynamo would take the sizes that differ between trials for dynamic ones
        try:
            with intercepted(tool, report=Crash):
                attempt()
        except (Stray, Crash) as found:
            return found if getattr(found, "kind", None) == getattr(self.failure, "kind", None) else None
        except Exception:
            log.debug("A trial raised an error", exc_info=True)
        return None

    def real(self, graph: fx.Graph) -> list[Any]:
        """Copies, since a trial may write to them."""
        return [copy.deepcopy(self.values[node.name]) for node in repro.parameters(graph)]

    def made_up(self, graph: fx.Graph, floats: str) -> list[str]:
        values = (self.values[node.name] for node in repro.parameters(graph))
        return [repro.made_up(value, floats, _limit(value)) for value in values]

    def failing_inputs(self, graph: fx.Graph) -> tuple[list[str], Stray | Crash | None]:
        """The first kind of made-up inputs that shows the fault, as Python, and how it shows."""
        for floats in FLOATS:
            inputs = self.made_up(graph, floats)
            if (found := self.trial(graph, _evaluated(inputs))) is not None:
                return inputs, found
        self.say("Made-up inputs do not show the fault, so the script will pass. --with-data keeps the real ones.")
        return self.made_up(graph, FLOATS[0]), None

    def comparing_script(self, graph: fx.Graph, data: Path | None) -> str:
        inputs: list[str] | str
        if data is not None:
            torch.save(self.real(graph), data)
            self.say(f"Wrote {data}, which holds your data.")
            inputs = f"torch.load(pathlib.Path(__file__).with_name({data.name!r}))"
            found = self.trial(graph, self.real(graph))
        else:
            inputs, found = self.failing_inputs(graph)
        ending = f"torch.testing.assert_close(compiled(*inputs()), f(*inputs()), equal_nan=True{_tolerance(found)})"
        return repro.script(graph, inputs, self.options, "Ingot and eager disagree on this.", ending)


def _count(nodes: Iterable[fx.Node]) -> str:
    count = sum(node.op.startswith("call") and not is_part(node) for node in nodes)
    return f"{count} op{'s' * (count != 1)}"


def _eager_values(module: fx.GraphModule, arguments: list[Any], graph: fx.Graph) -> dict[str, Any]:
    """The value of each node of `module` that is in `graph`."""
    wanted = {node.name for node in graph.nodes}
    values = {}

    class ValueKeeper(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            value = super().run_node(node)
            if node.name in wanted:
                values[node.name] = private.map_tensors(value, lambda tensor: copy.deepcopy(tensor.detach()))
            return value

    with torch.no_grad():
        ValueKeeper(module).run(*arguments)
    return values


def _limit(value: Any) -> int:
    """A power of two that keeps made-up indices within bounds, and tells little about the real ones."""
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or not value.numel():
        return 1
    return 1 << min((max(int(value.long().max()), 0) + 1).bit_length() - 1, 62)


def _tolerance(found: Stray | Crash | None) -> str:
    """Tighter arguments for `assert_close`, where its defaults could hide the error."""
    if not isinstance(found, Stray):
        return ""
    error = abs(found.difference.ours - found.difference.eager)
    is_subtle = error <= 1e-5 + 0.02 * abs(found.difference.eager) and isinstance(error, float)
    return f", rtol=0, atol={error / 2:.2g}" if is_subtle else ""


def _executed(text: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {}
    exec(compile(text, "trial.py", "exec"), namespace)  # Dynamo 2.11 cannot trace code that has no file name
    return namespace


def _evaluated(inputs: list[str]) -> list[Any]:
    return list(_executed(f"import torch\ntorch.manual_seed(0)\ninputs = [{', '.join(inputs)}]")["inputs"])
