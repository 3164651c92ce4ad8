"""Writes an update of part of an argument in place, as a cache of keys and values needs.

AOTAutograd spells `cache[:, at] = x` as a changed copy of the whole cache, which it copies back at the end.
"""

from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.aliases import base_of, users_of_memory
from ingot.frontend.costs import costs_on

aten = torch.ops.aten

_PARTS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}


def write_in_place(module: fx.GraphModule) -> list[int]:
    """Edits a graph of ATen ops. Returns the positions of the arguments that its calls now write to."""
    graph = module.graph
    positions = {argument: at for at, argument in enumerate(graph.find_nodes(op="placeholder"))}
    written = set()
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        argument = copy.all_input_nodes[0]
        versions = _versions(copy.all_input_nodes[-1])
        if versions[0] is not argument or argument not in positions:
            continue
        # All are judged before any is written, since each write adds to the argument's users.
        updates = [new for _, new in takewhile(partial(_may_overwrite, copy), pairwise(versions))]
        done = list(takewhile(partial(_overwrite, argument), updates))
        if done:
            written.add(positions[argument])
        if done and done[-1] is versions[-1]:
            copy.replace_all_uses_with(argument)
            graph.erase_node(copy)
    if written:
        module.recompile()
    return sorted(written)


def _versions(latest: fx.Node) -> list[fx.Node]:
    """A tensor, and each changed copy of it up to `latest`."""
    versions = [latest]
    while versions[-1].target in _PARTS or versions[-1].target in _IN_PLACE:
        versions.append(versions[-1].all_input_nodes[0])
    return versions[::-1]


def _may_overwrite(copy: fx.Node, versions: tuple[fx.Node, fx.Node]) -> bool:
    """Nothing may want the old contents afterwards, nor keep the new ones as a tensor of its own."""
    old, new = versions
    if any(user > new and user is not copy for user in users_of_memory(old, fresh={copy})):
        return False
    return all(user.op != "output" for user in users_of_memory(new, fresh={copy}))


def _overwrite(argument: fx.Node, update: fx.Node) -> bool:
    """Narrows the destination for as long as the value is the destination's own contents with a part replaced."""
    graph = update.graph
    views = []
    value: Any = update
    region = argument.meta["val"]
    while value.target in _PARTS and not value.kwargs and _is_region(value.args[0], argument, region):
        views.append((_PARTS[value.target], value.args[2:]))
        region = _PARTS[value.target](region, *fx.map_arg(value.args[2:], lambda size: size.meta["val"]))
        value = value.args[1]
    if value.target in _IN_PLACE and _is_region(value.args[0], argument, region):
        target = _IN_PLACE[value.target]
        operands = value.args[1:]
        options = value.kwargs
    elif views and _repays_a_launch(argument.meta["val"], region):
        target = aten.copy_.default
        operands = (value,)
        options = {}
    else:
        return False
    bases: list[fx.Node] = []
    fx.map_arg(operands, bases.append)
    if argument in map(base_of, bases):
        return False
    with graph.inserting_before(update):
        destination = argument
        for view, place in views:
            destination = _add(update, view, (destination, *place))
        write = graph.call_function(target, (destination, *operands), dict(options))
        write.meta = {"val": destination.meta["val"], "stack_trace": update.meta.get("stack_trace")}
    update.replace_all_uses_with(argument)
    _erase_unused(update)
    return True


def _repays_a_launch(whole: torch.Tensor, part: torch.Tensor) -> bool:
    costs = costs_on(whole.device).in_place
    least = max(costs.least_whole_per_part * private.hinted_count(part), costs.least_elements)
    return private.hinted_count(whole) >= least


def _add(update: fx.Node, view: Any, args: tuple[Any, ...]) -> fx.Node:
    node = update.graph.call_function(view, args)
    value = view(*fx.map_arg(args, lambda source: source.meta["val"]))
    node.meta = {"val": value, "stack_trace": update.meta.get("stack_trace")}
    return node


def _erase_unused(node: fx.Node) -> None:
    if not node.users and (node.target in _PARTS or node.target in _IN_PLACE):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _is_region(node: Any, argument: fx.Node, region: torch.Tensor) -> bool:
    found, wanted = (str((x.dtype, x.shape, x.stride(), x.storage_offset())) for x in (node.meta["val"], region))
    return base_of(node) is argument and found == wanted
