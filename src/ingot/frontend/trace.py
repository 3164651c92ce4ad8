"""From Dynamo's graph to Ingot's: one for inference, or a forward and a backward one for training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner
from ingot.frontend.attention.rewrite import mark_attention, mark_joint_attention
from ingot.frontend.autograd.pooling import save_less_for_pooling
from ingot.frontend.autograd.recompute import forward_nodes, recompute_beside_sources
from ingot.frontend.autograd.saved_tensors import Pairing
from ingot.frontend.autograd.short_filters import repeat_short_filters
from ingot.frontend.autograd.widened_factors import save_narrow_factors
from ingot.frontend.decompositions import decompositions
from ingot.frontend.decompositions.dropout import native_dropout
from ingot.frontend.decompositions.interpolation import whole_interpolation
from ingot.frontend.diagnostics.faults import FaultHandler, FaultReporter, reported
from ingot.frontend.fx_passes.attention import drop_snapshots, simplified_attention
from ingot.frontend.fx_passes.channels_last import use_channels_last
from ingot.frontend.fx_passes.collectives import overlap_collectives
from ingot.frontend.fx_passes.convolution_bias import split_off_biases
from ingot.frontend.fx_passes.cudnn_attention import isolate_cudnn_attention
from ingot.frontend.fx_passes.flex import save_flex_statistics, spell_out_flex_attention
from ingot.frontend.fx_passes.residual_streams import lay_out_streams
from ingot.frontend.fx_passes.streams import join_streams
from ingot.frontend.fx_passes.subgraphs import compile_subgraphs
from ingot.frontend.fx_passes.unsorting import gather_by_inverses
from ingot.frontend.fx_passes.user_writes import skip_protective_copies
from ingot.frontend.losses.loop import compile_loops
from ingot.frontend.losses.rewrite import chunk_joint_losses, chunk_losses
from ingot.frontend.runtime_checks import guard_backward, guard_twins, guard_zeros, leave_writes_to_aten
from ingot.frontend.translate import translate
from ingot.gc import collection_paused
from ingot.ir.graph import Graph, Phase
from ingot.options import Options


@dataclass(frozen=True)
class Traced:
    phase: Phase
    module: GraphModule  # of ATen ops
    graph: Graph  # the same program, as Funcs


def _edit_joint(options: Options, graph: torch.fx.Graph, forward_ends: Sequence[torch.fx.Node]) -> None:
    drop_snapshots(graph)
    gather_by_inverses(graph)
    isolate_cudnn_attention(graph)
    forward_ends = chunk_joint_losses(graph, forward_ends, options)  # before any node is tied to the backward
    mark_joint_attention(graph, forward_ends, options)
    save_flex_statistics(graph, options)
    save_less_for_pooling(graph, forward_nodes(graph, forward_ends))
    repeat_short_filters(graph, forward_nodes(graph, forward_ends), options)
    save_narrow_factors(graph, forward_ends, options)
    recompute_beside_sources(graph, forward_nodes(graph, forward_ends))


def trace(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    build: Callable[[Traced], Runner],
    options: Options | None = None,
    report: FaultHandler = reported,
) -> Callable[..., Any]:
    """A function that stands in for `gm`, and runs what `build` makes of each graph.

    `report` gives the exception for a fault of Ingot's own.
    """
    faults = FaultReporter(gm, options or Options(), report)
    eager_random = faults.options.eager_random
    pairing = Pairing()
    is_deterministic = torch.are_deterministic_algorithms_enabled()  # now, since a backward is compiled later

    def compile_phase(phase: Phase, module: GraphModule, inputs: Sequence[Any]) -> Runner:
        private.keep_saved_tensors()
        with faults.compiling(module):
            private.assert_assumptions(module)
            if phase == "inference":
                if gather_by_inverses(module.graph):
                    module.recompile()
                chunk_losses(module, faults.options)
                split_off_biases(module, faults.options.target)
                lay_out_streams(module)
                use_channels_last(module, faults.options.target)
            elif phase == "backward":
                leave_writes_to_aten(module)
            run = faults.running(module, compile_module(phase, module, inputs))
        return private.boxed((guard_backward if phase == "backward" else guard_twins)(module, run))

    def compile_module(phase: Phase, module: GraphModule, inputs: Sequence[Any]) -> Runner:
        spell_out_flex_attention(module, faults.options, partial(compile_module, "subgraph"))
        mark_attention(module, faults.options)
        # Autograd itself joins a backward with the streams around it.
        joined = join_streams(module) if phase in ("inference", "forward") else lambda run: run
        compile_subgraphs(module, partial(compile_module, "subgraph"))
        compile_loops(module, partial(compile_module, "subgraph"))
        overwritten = skip_protective_copies(module)
        overlap_collectives(module.graph)
        with private.real_tensors(), collection_paused():
            graph = translate(module, inputs, is_deterministic)
            graph.phase = phase
            graph.overwritten = overwritten
            pairing.link(phase, module, graph)
            return joined(build(Traced(phase, module, graph)))

    def note_split(forward: GraphModule, backward: GraphModule, visible: int) -> None:
        for module in (forward, backward):
            split_off_biases(module, faults.options.target)
        lay_out_streams(forward, backward, visible)
        use_channels_last(forward, faults.options.target, backward, visible)
        pairing.split(forward, backward, visible)

    phases: tuple[Phase, ...] = "inference", "forward", "backward"
    compilers = (partial(compile_phase, phase) for phase in phases)
    table = decompositions() | ({} if eager_random else {torch.ops.aten.native_dropout.default: native_dropout})
    # Tracing makes many objects and frees few, so each collection is a vain pass over all.
    with faults.tracing(), collection_paused(), simplified_attention(gm, faults.options), whole_interpolation():
        run = private.trace_autograd(
            gm, example_inputs, table, partial(_edit_joint, faults.options), note_split, *compilers
        )
    return guard_zeros(example_inputs, run)
