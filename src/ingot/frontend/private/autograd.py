"""AOTAutograd: how it is driven, what it has found out, and what it is told."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch._functorch.config
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten

from ingot.frontend.private.partitioning import eliminate_common_subexpressions, split
from ingot.frontend.private.tensors import autocast_is_on, is_fake

Compiler = Callable[..., Any]

_IS_WEIGHT = "ingot_is_weight"  # in the meta of a joint graph's argument


def trace_autograd(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    edit_joint: Callable[[torch.fx.Graph, list[torch.fx.Node]], None],
    note_split: Callable[[torch.fx.GraphModule, torch.fx.GraphModule, int], None],
    inference: Compiler,
    forward: Compiler,
    backward: Compiler,
) -> Callable[..., Any]:
    """`edit_joint` takes the joint graph and the forward's outputs and effects, before the backward is split off.

    `note_split` then takes the forward, the backward, and how many of the forward's outputs are not saved ones.
    """

    def partition(joint: torch.fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **rest: Any) -> Any:
        joint.graph.eliminate_dead_code()
        eliminate_common_subexpressions(joint)  # first, or it would merge what the edit repeats on purpose
        outputs = tree_flatten(joint.graph.output_node().args)[0][:num_fwd_outputs]
        results = [output for output in outputs if isinstance(output, torch.fx.Node)]
        weights = set(rest.get("static_lifetime_input_indices") or ())
        for at, node in enumerate(joint.graph.find_nodes(op="placeholder")):
            node.meta[_IS_WEIGHT] = at in weights
        edit_joint(joint.graph, results + _forward_effects(joint.graph))
        halves = split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)
        note_split(*halves, num_fwd_outputs)
        return halves

    bare: list[Callable[[list[Any]], Any]] = []

    def compile_inference(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        run = inference(module, inputs)
        if is_plain and len(inputs) == len(example_inputs) and wrappers_are_idle(_facts()):
            bare.append(run)
        return run

    is_plain = is_plain_call(gm, example_inputs)
    compiler = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # A gradient tends to lie as its output does. Older releases would copy it into contiguous memory.
    with torch._functorch.config.patch(guess_tangent_strides_as_outputs=True):
        wrapped = compiler(gm, example_inputs)
    if not bare:
        return wrapped
    (run,) = bare
    return lambda *arguments: run([*arguments])  # AOTAutograd's wrappers would take longer than a launch


def is_plain_call(gm: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd passes on these inputs as they are, in the caller's modes. Dynamo guards all of this."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return (
        type(gm).__name__ != "GmWrapper"
        and not any(isinstance(each, list | tuple | dict) for each in inputs)
        and not any(True for _ in chain(gm.parameters(), gm.buffers()))
        and not autocast_is_on()
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not any(map(is_traceable_wrapper_subclass, tensors))
        and not any(map(is_fake, tensors))
    )


def _facts() -> Any:
    """What AOTAutograd has found out about the graph being compiled, if any."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def wrappers_are_idle(facts: Any) -> bool:
    """Whether a graph leaves AOTAutograd no mutation, alias, effect or dynamic size to see to."""
    return (
        wrappers_only_mark(facts)
        and not any(each.mutates_data for each in facts.input_info)
        and not any(each.dynamic_dims for each in facts.output_info)
    )


def wrappers_only_mark(facts: Any) -> bool:
    """Whether all that they do is to count the graph's own writes in versions, and to mark results' dynamic dims."""
    if facts is None:
        return False
    return (
        not any(each.mutates_metadata or each.mutates_storage_metadata for each in facts.input_info)
        and not any(each.mutation_inductor_storage_resize for each in facts.input_info)
        and not facts.num_mutated_inp_runtime_indices
        and all(each.output_type.name == "non_alias" for each in facts.output_info)
        and all(type(each).__name__ == "PlainTensorMeta" for each in facts.subclass_fw_graph_out_meta)
        and not facts.tokens
        and facts.grad_enabled_mutation is None
        and not torch._functorch.config.functionalize_rng_ops
    )


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass this function one list. Its wrappers would drop the mark from a class."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def is_compiling() -> bool:
    """DDP then calls each bucket's subgraph once with fake tensors, and AOTAutograd's wrappers must see that call."""
    return TracingContext.try_get() is not None


def written_afterwards(forward: torch.fx.Graph) -> list[torch.fx.Node]:
    """The arguments that AOTAutograd's wrappers overwrite once the forward has returned, for autograd to see."""
    written = [getattr(each, "mutated_input", None) for each in forward.output_node().meta.get("desc", ())]
    return [node for node in forward.find_nodes(op="placeholder") if node.meta.get("desc", node) in written]


def outputs_that_view_arguments(graph: torch.fx.Graph) -> list[int]:
    """The positions of the outputs that AOTAutograd's wrappers replace by views of the caller's own tensors."""
    roles = enumerate(graph.output_node().meta.get("desc", ()))
    plain = {at: role.idx for at, role in roles if type(role).__name__ == "PlainAOTOutput"}
    outputs = getattr(_facts(), "output_info", ())
    return [at for at, n in plain.items() if n < len(outputs) and outputs[n].output_type.name == "alias_of_input"]


def primal_of(gradient: torch.fx.Node) -> torch.fx.Node | None:
    """The argument of a joint graph whose gradient this output is."""
    output = gradient.graph.output_node()
    pairs = zip(tree_flatten(output.args)[0], tree_flatten(output.meta.get("desc", ()))[0], strict=False)
    wanted = [getattr(role, "grad_of", None) for node, role in pairs if node is gradient]
    primals = gradient.graph.find_nodes(op="placeholder")
    return next((node for node in primals if node.meta.get("desc", node) in wanted), None)


def keep_saved_tensors() -> None:
    """Stops AOTAutograd from refusing `retain_graph=True`. Our backward overwrites only what nothing else holds."""
    if (facts := _facts()) is not None:
        facts.bw_donated_idxs = []


def _forward_effects(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """Such as writes to arguments. The partitioner silently leaves out one that needs a node of the backward."""
    effects = (node for node in joint.nodes if node.op == "call_function" and node.is_impure())
    return [node for node in effects if node.meta.get("partitioner_tag") not in ("is_backward", "must_be_in_backward")]


def weights_of(joint: torch.fx.Graph) -> set[torch.fx.Node]:
    """The arguments that are parameters or buffers."""
    return {node for node in joint.find_nodes(op="placeholder") if node.meta.get(_IS_WEIGHT)}


def keep_in_backward(node: torch.fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"


def stock_decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's own decompositions of those of the named ATen ops that this release has."""
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]))
