"""The planner's passes, in order.

    chain_products          chain/        attention's products, with the softmax between them, become one kernel
    rewrite_graph           rewrites/     algebra on Funcs
    forward_writes          memory/       a read of what was just written takes the value itself
    convolutions_as_matmuls convolution/  those whose windows do not overlap
    split_matmuls           matmul/       float32 ones that a few 16-bit products make up
    paddable_outputs        layout/       which saved tensors a backward can take with padded strides
    forced_padding          matmul/       the padding that the options ask for
    candidates              matmul/       the matmuls that may be faster as kernels of ours
    convolution_candidates  convolution/  likewise, with the family of kernels for each convolution
  . MatmulLayouts           layout/       aligned strides around matmuls
  . expand_matmuls          matmul/       ours become Funcs
  . expand_grouped          grouped/      so do our grouped matmuls, with their tables of tiles
  . expand_convolutions     convolution/  and our convolutions
  . worthwhile_padding      matmul/       the library's get zeros along M, N or K
  . update_in_place         memory/       writes go to the tensor itself, and not to a copy
  . Boundary                fusion/       what the host sees; everything else is inlined or becomes a root
  . better_orders           layout/       the innermost dimension of each tensor between kernels
  . add_transposing_copies  layout/       copies of what a kernel could only read across memory
  . Fuser                   fusion/       roots are joined into groups
  . within_memory           memory/       if that takes too much memory, the last five run again with more stored
  . list_steps              steps.py      each group becomes a Fusion and its launch
  . unprofitable            matmul/       which of our matmuls lose to the library
    economise               memory/       batched and merged launches, shared allocations, overwritten saved tensors

Whether one of our matmuls beats the library's depends on what fuses with it. So the dotted passes run with all the
candidates, and again without those that did not pay, until all that are left do. `make_plan` ends there, and its plan
is cached. `compiler.py` calls `economise` on that plan.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from ingot.ir.fusion import Fusion
from ingot.ir.graph import Graph, Matmul
from ingot.ir.plan import Plan
from ingot.machines import Machine
from ingot.options import Options
from ingot.plan import notes
from ingot.plan.chain import chain_products
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.convolution.expand import expand_convolutions
from ingot.plan.convolution.family import Choices
from ingot.plan.convolution.matmuls import convolutions_as_matmuls
from ingot.plan.convolution.selection import convolution_candidates, notes_on_convolutions, paying_convolutions
from ingot.plan.editing import with_strides
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.dependencies import dependencies
from ingot.plan.fusion.fuse import Fuser
from ingot.plan.fusion.inline import mark_row_work
from ingot.plan.fusion.memo import Answers, Memo
from ingot.plan.fusion.pricing import Prices
from ingot.plan.grouped.expand import expand_grouped
from ingot.plan.grouped.selection import Backends, grouped_candidates, notes_on_grouped, reconsidered
from ingot.plan.layout.dimension_order import better_orders
from ingot.plan.layout.matmul_layouts import MatmulLayouts
from ingot.plan.layout.saved_tensors import Saved, paddable_outputs, strides_of_padded_arguments, with_padded_outputs
from ingot.plan.layout.transposing_copies import add_transposing_copies
from ingot.plan.matmul.expand import expand_matmuls
from ingot.plan.matmul.pad_rule import forced_padding, padding_gains, worthwhile_padding
from ingot.plan.matmul.padding import Padder
from ingot.plan.matmul.selection import candidates, unprofitable
from ingot.plan.matmul.splitting import split_matmuls
from ingot.plan.memory.donation import overwrite_saved
from ingot.plan.memory.gathering import gather_launches
from ingot.plan.memory.in_place import forward_writes, update_in_place
from ingot.plan.memory.multi_tensor import batch_launches
from ingot.plan.memory.peak import CrowdingOf, Fused, within_memory
from ingot.plan.memory.small_launches import merge_small_launches
from ingot.plan.memory.suballocate import suballocate
from ingot.plan.rewrites import rewrite_graph
from ingot.plan.sizes import Sizes
from ingot.plan.steps import list_steps


def make_plan(
    graph: Graph,
    machine_of: Callable[[str], Machine],
    options: Options | None = None,
    backends: Mapping[str, MatmulBackend] | None = None,
) -> Plan:
    """`machine_of` tells what runs the kernels of a device. `backends` overrides the options for single matmuls."""
    context = Context(machine_of, Sizes(graph.hints), options or Options(), backends or {})
    graph = forward_writes(rewrite_graph(chain_products(graph, context), context))
    graph, context = convolutions_as_matmuls(graph, context)
    graph, context = split_matmuls(graph, context)
    saved = paddable_outputs(graph, context)
    graph = with_strides(graph, strides_of_padded_arguments(graph, context))
    forced = forced_padding(graph, context)
    if forced:
        graph = Padder(graph, saved, context).padded(forced)

    tried = candidates(graph, context)
    ours = set(tried)
    grouped = grouped_candidates(graph, context)
    convolutions = suited = convolution_candidates(graph, context)
    verdicts: dict[str, bool] = {}  # whether a fusion beats the library, by its text
    answers: Answers = {}  # fusion's decisions, which also carry over from one round to the next
    while True:
        plan = _plan_with(graph, ours, grouped, convolutions, saved, context, answers)
        kept = reconsidered(plan, grouped, context, verdicts)
        paying = paying_convolutions(graph, plan, convolutions, context)
        if not (losers := unprofitable(plan, ours, context, verdicts)) and (kept, paying) == (grouped, convolutions):
            break
        ours -= losers
        grouped, convolutions = kept, paying
    decisions = [*notes.on_forced_padding(forced), *plan.notes, *notes.on_library(graph, tried, ours, context)]
    decisions += notes_on_convolutions(graph, suited, convolutions, context)
    return replace(plan, notes=[*decisions, *notes_on_grouped(graph, grouped, context)])


def _plan_with(
    graph: Graph,
    ours: set[Matmul],
    grouped: Backends,
    convolutions: Choices,
    saved: Saved,
    context: Context,
    answers: Answers,
) -> Plan:
    """One round of the dotted passes, in which `ours` become kernels and all other matmuls stay calls."""
    layouts = MatmulLayouts(graph, ours, saved, context)
    decisions = [*notes.on_layouts(layouts.strides, "so that tensor cores get aligned rows")]
    graph = expand_matmuls(graph, ours, layouts, context)
    graph = expand_grouped(graph, grouped, context)
    graph = expand_convolutions(graph, convolutions, context)

    padder = Padder(graph, saved, context)
    gains = padding_gains(padder, context)
    pads = worthwhile_padding(gains, context)
    decisions += [*notes.on_padding(gains, pads, context), *notes.on_copies(graph)]
    graph, padded = with_padded_outputs(padder.padded(pads), saved)

    fused = within_memory(graph, partial(_fused, context=context, answers=answers), context)
    plan = list_steps(fused.boundary, fused.tasks, context, fused.memo)
    return replace(plan, padded=padded, notes=[*decisions, *fused.notes])


def _fused(graph: Graph, crowding_of: CrowdingOf | None, context: Context, answers: Answers) -> Fused:
    graph = update_in_place(graph)
    boundary = Boundary(graph, context)
    if orders := better_orders(boundary.roots, boundary.with_fixed_strides, context):
        boundary = Boundary(with_strides(graph, orders), context)
    decisions = [*notes.on_layouts(orders, "so that its kernels need not transpose")]
    memo = Memo(answers)
    add_transposing_copies(boundary, Prices(context, memo), context)

    # Every layout is settled by now, before any kernel is made.
    mark_row_work(boundary.roots, context.sizes)
    order = dependencies(boundary)
    decisions += Fuser(order, boundary, context, memo, crowding_of(boundary) if crowding_of else None).run()
    return Fused(boundary, order.sorted(), memo, decisions)


def economise(
    plan: Plan,
    machine_of: Callable[[str], Machine],
    donated: Collection[int] = (),
    is_steered: Callable[[Fusion, str], bool] = lambda *_: False,
) -> Plan:
    """The passes over a finished plan. `donated` are the positions of the arguments that it may overwrite."""
    context = Context(machine_of, Sizes(plan.hints), is_steered=is_steered)
    plan = batch_launches(gather_launches(plan, context), context)
    plan = merge_small_launches(suballocate(plan, context), context)
    return overwrite_saved(replace(plan, donated=frozenset(donated)), context) if donated else plan
