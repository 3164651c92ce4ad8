"""Makes a graph's plan: settles its matmuls and layouts, picks the roots, fuses them, and lists the steps."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ingot.ir.graph import Call, Graph
from ingot.ir.plan import Plan
from ingot.machines import Machine
from ingot.plan.copying import restrided
from ingot.plan.fusion.boundary import Outline
from ingot.plan.fusion.contractions import mark_row_work
from ingot.plan.fusion.dependencies import dependencies
from ingot.plan.fusion.fuse import Fuser
from ingot.plan.fusion.memo import Precedents
from ingot.plan.layout.dimension_order import better_orders
from ingot.plan.layout.matmul_layouts import Layouts
from ingot.plan.layout.saved_tensors import Saved, paddable_outputs, strides_of_padded_arguments, with_padded_outputs
from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends
from ingot.plan.matmul.expand import adopt
from ingot.plan.matmul.pad_rule import PadRule
from ingot.plan.matmul.padding import Padder
from ingot.plan.matmul.selection import candidates, is_tiny, unprofitable
from ingot.plan.notes import copy_notes, forced_padding_notes, layout_notes, library_notes, padding_notes
from ingot.plan.rewrites import rewrite_graph
from ingot.plan.steps import list_steps


def make_plan(graph: Graph, machine_of: Callable[[str], Machine], ways: MatmulBackends | None = None) -> Plan:
    """`machine_of` tells what runs the kernels of a device.

    Whether one of our matmuls beats the library's depends on what fuses with it. So the plan is made with ours, and
    made again without those that did not pay.
    """
    ways = ways or MatmulBackends()
    rewrite_graph(graph, machine_of)
    saved = paddable_outputs(graph, machine_of)
    graph, _ = restrided(graph, set(), strides_of_padded_arguments(graph))
    ours, padder = candidates(graph, machine_of, ways), Padder(graph, saved)
    forced = PadRule(padder, machine_of).forced(ways, {call for call in ours if is_tiny(call, padder.sizes)})
    notes = [*forced_padding_notes(forced)]
    if forced:
        graph, _ = padder.padded(set(), forced)
        ours = candidates(graph, machine_of, ways)
    tried = set(ours)
    verdicts: dict[str, bool] = {}
    answers: dict[Hashable, Any] = {}
    while True:
        plan = _plan_with(graph, ours, saved, machine_of, ways, Precedents(answers))
        if not (
            losers := unprofitable(plan, {c for c in ours if ways.of(c) is MatmulBackend.AUTO}, machine_of, verdicts)
        ):
            return replace(plan, notes=[*notes, *plan.notes, *library_notes(graph, tried, ours, machine_of, ways)])
        ours -= losers


def _plan_with(
    graph: Graph,
    ours: set[Call],
    saved: Saved,
    machine_of: Callable[[str], Machine],
    ways: MatmulBackends,
    precedents: Precedents,
) -> Plan:
    layouts = Layouts(graph, ours, saved, machine_of)
    notes = [*layout_notes(layouts.strides, "so that tensor cores get aligned rows")]
    graph, pinned = adopt(graph, ours, layouts, ways)

    padder = Padder(graph, saved)
    rule = PadRule(padder, machine_of)
    pads = rule.worthwhile(ways)
    notes += [*padding_notes(rule, pads), *copy_notes(graph)]
    graph, pinned = padder.padded(pinned, pads)
    graph, padded = with_padded_outputs(graph, saved)

    outline = Outline(graph, pinned)
    if orders := better_orders(outline.roots, outline.required | pinned | set(outline.updates), outline.sizes):
        outline = Outline(*restrided(graph, pinned, orders))
    notes += layout_notes(orders, "so that its kernels need not transpose")

    # Every layout is settled by now, before any kernel is made.
    mark_row_work(outline.roots, outline.sizes)
    order = dependencies(outline)
    notes += Fuser(order, outline.aliases, outline.sizes, machine_of, precedents).run()
    plan = list_steps(outline, order.sorted(), machine_of, precedents)
    return replace(plan, padded=padded, notes=notes)
