"""Lets attention take its fast kernels. PyTorch picks one while AOTAutograd traces, so this steps into that trace.

Traced models spell out masks that eager would have skipped, and then repeat their key and value heads because the
masked kernels need that. Nothing here knows how either is spelt: both are evaluated, and judged by their values.

Dynamo's graph has aliases and writes, so it only suggests which tensors to look at. Every decision rests on the ATen
ops that have been traced up to the call, which are functional.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of
from ingot.frontend.fx_passes import constant_folding
from ingot.frontend.fx_passes.constant_folding import is_static

aten = torch.ops.aten

Arguments = dict[str, Any]  # of a call of `scaled_dot_product_attention`, by name
Order = tuple[int, ...]  # of a tensor's dims

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_REARRANGING = {aten.clone, aten.expand, aten.permute, aten.slice, aten.unsqueeze, aten.view, aten._unsafe_view}
_SNAPSHOT = "ingot_snapshot"  # in a node's meta
MOST_REARRANGED = 12  # ops between the heads and their repeats. It bounds the search
FLASH_HEAD_WIDTH = 256  # the widest head that PyTorch's flash kernel takes
NO_WEIGHT = -1e30  # added to a score, this leaves nothing after a softmax


@contextmanager
def simplified_attention(module: fx.GraphModule, eager_random: bool) -> Iterator[None]:
    """Inside, the graph calls attention through a simplifier.

    With `eager_random`, calls with dropout stay as they are, since another kernel would draw another mask.
    """
    calls = {node: (node.target, node.args, node.kwargs) for node in _calls_in(module)}
    simplifier = _Simplifier()

    def attend(given: Arguments, made_from: dict[str, list[Any]]) -> Tensor:
        return simplifier.attend(given, made_from)

    for call in calls:
        given: Arguments = dict(zip(_PARAMETERS, call.args, strict=False)) | dict(call.kwargs)
        if not (eager_random and given.get("dropout_p")):
            made_from = {name: _chain_to(given[name]) for name in ("key", "value")}
            made_from["attn_mask"] = _choices(given.get("attn_mask"))
            _retarget(call, attend, (given, made_from), {})
    _recompile(calls)
    try:
        yield
    finally:
        for call, original in calls.items():
            _retarget(call, *original)
        _recompile(calls)


def _calls_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        if node.target is private.stock_attention:
            yield node
        elif private.higher_order_name(node.target) == "tag_activation_checkpoint":  # which is traced in place
            yield from _calls_in(module.get_submodule(str(node.all_input_nodes[0].target)))  # type: ignore[arg-type]


def _retarget(call: fx.Node, target: Any, args: Any, kwargs: Any) -> None:
    call.target = target
    call.args = args
    call.kwargs = kwargs


def _recompile(calls: dict[fx.Node, Any]) -> None:
    for module in {call.graph.owning_module for call in calls}:
        module.recompile()  # type: ignore[union-attr]


def _chain_to(node: fx.Node) -> list[fx.Node]:
    """The nodes that lead to this one, for as long as each has one operand."""
    found: list[fx.Node] = []
    while len(node.all_input_nodes) == 1 and len(found) < MOST_REARRANGED:
        found.append(node := node.all_input_nodes[0])
    return [each for each in found if each.op != "get_attr"]


def _choices(mask: Any) -> list[Any]:
    is_choice = isinstance(mask, fx.Node) and mask.target is torch.where and len(mask.args) == 3
    return list(mask.args) if is_choice else []


class _Simplifier:
    def __init__(self) -> None:
        self.values = constant_folding.KnownValues()
        self.kinds: dict[object, str | None] = {}  # layers share a mask, and repeat their heads alike
        self.orders: dict[object, Order | None] = {}

    def attend(self, given: Arguments, made_from: dict[str, list[Any]]) -> Tensor:
        tensors = [each for each in given.values() if isinstance(each, Tensor)]
        if not all(private.traced_node(each) and not each.is_nested for each in tensors):
            return private.stock_attention(**given)
        simple = dict(given)
        if (mask := given.get("attn_mask")) is not None and not given.get("is_causal"):
            if kind := self._kind(mask, given["query"].shape[-2], given["key"].shape[-2]):
                simple |= {"attn_mask": None, "is_causal": kind == "causal"}
            else:
                simple["attn_mask"] = _compact_mask(mask, made_from["attn_mask"])
        if simple.get("attn_mask") is None and not given.get("enable_gqa") and _can_share_heads(simple):
            simple |= self._unrepeated(given, made_from)
        result = private.stock_attention(**simple)
        if all(simple[name] is given.get(name) for name in simple):
            return result
        # Another kernel may save its result or lay it out differently, and the graph goes on to write to views of it.
        return _laid_like(_snapshot(result), private.untraced_result(private.stock_attention, given))

    def _kind(self, mask: Tensor, queries: Any, keys: Any) -> str | None:
        """Returns "full" or "causal", if the mask is known to be."""
        node = private.traced_node(mask)
        if node is None or not (isinstance(queries, int) and isinstance(keys, int)):
            return None
        if (key := (node, queries, keys)) not in self.kinds:
            values = self.values.of(node)
            with private.real_tensors():
                self.kinds[key] = None if values is None else _classify(values[_distinct(values)], queries, keys)
        return self.kinds[key]

    def _unrepeated(self, given: Arguments, made_from: dict[str, list[Any]]) -> Arguments:
        keys, values = (self._heads(given[name], made_from[name]) for name in ("key", "value"))
        if keys is None or values is None or keys.shape != values.shape:
            return {}
        return {"key": keys, "value": values, "enable_gqa": True}

    def _heads(self, repeated: Tensor, candidates: Sequence[Any]) -> Tensor | None:
        """A view of one of the candidates, of which `repeated` has each head several times in a row."""
        fewer = [x for x in candidates if is_static(x) and x.dim() == 4 and 0 < x.numel() < repeated.numel()]
        if not fewer or fewer[0].requires_grad != repeated.requires_grad:
            return None
        heads = fewer[0]
        chain = _rearrangement(private.traced_node(heads), private.traced_node(repeated))
        if not chain:
            return None
        key = heads.shape, heads.stride(), *((node.target, str(node.args[1:]), str(node.kwargs)) for node in chain)
        if key not in self.orders:
            self.orders[key] = _order_of_heads(chain)
        return None if (order := self.orders[key]) is None else _snapshot(heads).permute(order)


def _snapshot(x: Tensor) -> Tensor:
    """Autograd would object if the program went on to change what we have it save. `drop_snapshots` undoes the copy."""
    if not x.requires_grad:
        return x
    node = private.traced_node(copy := x.clone())
    assert node is not None
    node.meta[_SNAPSHOT] = True
    return copy


def drop_snapshots(joint: fx.Graph) -> None:
    for node in [node for node in joint.nodes if node.meta.get(_SNAPSHOT)]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        joint.erase_node(node)


def _laid_like(result: Tensor, model: Tensor) -> Tensor:
    with private.real_tensors():  # the trace does not know the model's sizes
        if private.same_strides(result, model):
            return result
    order = sorted(range(model.dim()), key=lambda dim: -private.hinted(model.stride(dim)))
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _compact_mask(mask: Tensor, choices: list[Any]) -> Tensor:
    """The fused kernels want a mask's rows contiguous, and it need not be written out for each batch or head."""
    if not is_static(mask) or mask.dim() != 4 or mask.shape[-1] == 1:
        return mask
    if choices and _is_choice_of(mask, choices) and is_static(choices[0]) and 0 in choices[0].stride()[:-2]:
        with torch.set_grad_enabled(mask.requires_grad):
            return torch.where(_unbatched(choices[0]), choices[1], choices[2]).contiguous()
    if mask.stride(-1) == 1:
        return mask
    return (mask if mask.requires_grad else _unbatched(mask)).contiguous()


def _is_choice_of(mask: Tensor, choices: list[Any]) -> bool:
    """Whether `torch.where(*choices)` would give the mask now, whatever has been written since it was made."""
    node = private.traced_node(mask)
    if node is None or node.target is not aten.where.self:
        return False

    def is_same(operand: Any, choice: Any) -> bool:
        if isinstance(choice, Tensor):
            return operand is private.traced_node(choice)
        return bool(operand.target is aten.scalar_tensor.default and repr(operand.args[0]) == repr(choice))

    return all(map(is_same, node.args, choices))


def _unbatched(mask: Tensor) -> Tensor:
    return mask[_distinct(mask, spared=2)]


def _can_share_heads(given: Arguments) -> bool:
    """Whether a fused kernel takes fewer key heads than query heads. Otherwise the slow path would."""
    query, key, value = (given[name] for name in _PARAMETERS[:3])
    if not all(is_static(x) and x.dim() == 4 for x in (query, key, value)):
        return False
    if key.shape != value.shape or key.shape[:2] != query.shape[:2] or not torch.backends.cuda.flash_sdp_enabled():
        return False
    is_half = query.dtype.itemsize == 2 or torch.is_autocast_enabled("cuda")
    is_aligned = not given.get("is_causal") or query.shape[-2] == key.shape[-2]
    return bool(query.device.type == "cpu" or (is_half and is_aligned and query.shape[-1] <= FLASH_HEAD_WIDTH))


def _rearrangement(source: fx.Node | None, result: fx.Node | None) -> list[fx.Node]:
    """The ops that make one node of the other, if they only move its elements about."""
    chain: list[fx.Node] = []
    while result is not None and result is not source and len(chain) < 2 * MOST_REARRANGED:
        if getattr(result.target, "overloadpacket", None) not in _REARRANGING or len(result.all_input_nodes) != 1:
            return []
        chain.insert(0, result)
        result = result.all_input_nodes[0]
    return chain if result is source else []


def _order_of_heads(chain: list[fx.Node]) -> Order | None:
    """Numbers the elements of the chain's source, and sees where the chain puts them."""
    (source,) = chain[0].all_input_nodes
    like = value_of(source)
    with private.real_tensors():
        numbers = torch.arange(like.numel(), device=like.device).view(like.shape)
        result = numbers
        for node in chain:
            is_view = node.target in (aten.view.default, aten._unsafe_view.default)  # which need the real strides
            if is_view:
                result = result.reshape(node.args[1])  # type: ignore[arg-type]
            else:
                result = constant_folding.run(node, {node.all_input_nodes[0]: result})
        for order in permutations(range(4)):
            heads = numbers.permute(order)
            fits = heads.shape[:1] + heads.shape[2:] == result.shape[:1] + result.shape[2:]
            if fits and torch.equal(heads.repeat_interleave(result.shape[1] // heads.shape[1], 1), result):
                return order if like.stride(order[-1]) == 1 else None
    return None


def _classify(mask: Tensor, queries: int, keys: int) -> str | None:
    allowed = mask if mask.dtype is torch.bool else mask == 0
    if allowed.all():
        return "full"
    if mask.dtype is not torch.bool and not (allowed | (mask.double() <= NO_WEIGHT)).all():
        return None
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return "causal" if (allowed == causal).all() else None


def _distinct(x: Tensor, spared: int = 0) -> tuple[slice, ...]:
    """The index that leaves one element along each expanded dim, other than the last `spared` dims."""
    return tuple(slice(None) if stride else slice(1) for stride in x.stride()[: x.dim() - spared])
