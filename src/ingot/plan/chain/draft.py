"""A chain's kernel as values over a frame, and the passes that prepare it. Its reads are still those of the graph."""

from dataclasses import dataclass, replace

from ingot.index import ALWAYS, ONE, Expr, Predicate, Var, as_expr, ceildiv, within
from ingot.ir.funcs import Func, Reduce
from ingot.ir.fusion import TileOrder
from ingot.ir.rewrite import rewrite, substitute, walk
from ingot.ir.softmax import is_weight, keeps_proportion, probability_parts, softmax_probability, weight_parts
from ingot.ir.values import Holds, Read, Value, cast, const, select, truth
from ingot.machines import Gpu
from ingot.plan.chain.frame import Frame, Reframing
from ingot.plan.chain.masks import find_mask
from ingot.plan.chain.scores import F32, NO_WEIGHT, Simplifier, peel_scale, split_factor, vanishes_with
from ingot.plan.chain.sinks import Factors, Sink, SinkFinder
from ingot.plan.chain.tables import Definitions, TileTable
from ingot.plan.sizes import Sizes

PADDED_ROWS = 8  # that a single query is repeated to, since a product needs an M axis
LEAST_DEFERRED_SCALE = 1 / 16  # as the scores of the widest heads have


@dataclass(frozen=True)
class Softmax:
    """One whose statistics the kernel computes itself."""

    score: Value
    weight: Value
    top: Value
    total: Value | None
    factor: Value  # of the results


@dataclass(frozen=True)
class Draft:
    sinks: list[Sink]  # as they were found
    axes: Reframing  # from their frame
    summands: tuple[Value, ...]
    rights: tuple[Value | None, ...]  # of the sinks that are products
    products: dict[Value, Factors]  # the first ones, by the reads that stand for them
    softmax: Softmax | None
    scales: tuple[float, ...]  # of the sums, where the summands no longer have them
    mask: Predicate = ALWAYS
    order: TileOrder | None = None  # of tiles that are not reframed afterwards
    split: Var | None = None  # the outer axis over parts of the sum

    @property
    def frame(self) -> Frame:
        return self.axes.frame

    @property
    def values(self) -> list[Value]:
        operands = [side for each in self.products.values() for side in (each.left, each.right)]
        factor = [self.softmax.factor] if self.softmax else []
        return [*self.summands, *filter(None, self.rights), *operands, *factor]

    def moved(self, axes: Reframing, placement: dict[Var, Expr]) -> "Draft":
        """The keys of `products` move too, so that they go on matching."""

        def move(value: Value) -> Value:
            return substitute(value, placement)

        softmax = self.softmax and Softmax(**{name: each and move(each) for name, each in vars(self.softmax).items()})
        mask = move(truth(self.mask))
        return replace(
            self,
            axes=axes,
            summands=tuple(map(move, self.summands)),
            rights=tuple(right and move(right) for right in self.rights),
            products={move(key): Factors(move(f.left), move(f.right), f.width) for key, f in self.products.items()},
            softmax=softmax,
            mask=mask.predicate if isinstance(mask, Holds) else ALWAYS,
        )

    def reframed(self, change: Reframing) -> "Draft":
        return self.moved(self.axes.then(change.frame, change.placement, change.inverse), change.placement)


def draft_of(sinks: list[Sink], finder: SinkFinder) -> Draft | None:
    """The sinks have one frame. None, if a softmax is used in a way that no running maximum can serve."""
    frame = sinks[0].frame
    summands = tuple(sink.summand for sink in sinks)
    values = walk(summands)
    weights = list(filter(is_weight, values))
    if len(weights) != 1:
        return None
    softmax = None
    if statistics := [each for each in values if isinstance(each, Read) and each.func in finder.weighted]:
        found = _softmax(sinks, weights[0], statistics, finder)
        if found is None:
            return None
        softmax, summand = found
        summands = (summand,)
    products = {value: factors for value in values if (factors := finder.first_product(value, frame))}
    rights = tuple(sink.product.right if sink.product else None for sink in sinks)
    draft = Draft(sinks, Reframing.none(frame), summands, rights, products, softmax, (1.0,) * len(sinks))
    if group := sinks[0].group:
        draft = draft.reframed(_with_group(frame, *group))
    indices = [index for value in walk(draft.values) if isinstance(value, Read) for index in value.indices]
    return draft.reframed(Reframing.none(draft.frame).without_divisions(indices))


def _with_group(frame: Frame, stride: Expr, extent: Expr) -> Reframing:
    (batch,) = frame.outer
    coarse = Reframing.none(frame).split(batch, stride * extent)
    fine = coarse.split(coarse.frame.outer[-1], stride)
    group = fine.placement[batch] // stride % extent
    return replace(fine, frame=replace(fine.frame, summed=frame.summed | {group}))  # type: ignore[arg-type]


def _softmax(
    sinks: list[Sink], weight: Value, statistics: list[Read], finder: SinkFinder
) -> tuple[Softmax, Value] | None:
    """The statistics must be the weight's own maximum and its sum. Also returns the summand, unnormalised."""
    sink = sinks[0]
    parts = weight_parts(weight)
    if parts is None or len(sinks) > 1 or sink.product is None or sink.group:
        return None
    score, top, _ = parts
    folds = {each: _fold(each, sink.frame, finder) for each in statistics}
    totals = [each for each in statistics if each is not top]
    if folds.get(top) != ("max", score) or len(totals) > 1 or any(folds[each] != ("add", weight) for each in totals):  # type: ignore[call-overload]
        return None
    scaled: set[Value] = set(statistics)
    for value in walk([sink.summand], lambda each: each is not weight):
        if value is not weight and not scaled.isdisjoint(value.children):
            scaled.add(value)
    split = split_factor(sink.summand, scaled, sink.frame.columns)
    if split is None or not _is_proportional(split[0], weight):
        return None
    return Softmax(score, weight, top, totals[0] if totals else None, split[1]), split[0]


def _is_proportional(summand: Value, weight: Value) -> bool:
    dependent: set[Value] = {weight}
    proportional: set[Value] = {weight}
    for value in walk([summand]):
        if not dependent.isdisjoint(value.children):
            dependent.add(value)
            if keeps_proportion(value, proportional, dependent):
                proportional.add(value)
    return summand in proportional


def _fold(access: Read, frame: Frame, finder: SinkFinder) -> tuple[str, Value | None] | None:
    """How a reduction along the columns combines, and what."""
    func: Func = access.func
    if not isinstance(func, Reduce) or func.dtypes != (F32,) or access.mask is not ALWAYS:
        return None
    along = [axis for axis in func.reduced if axis.extent is not ONE]
    if len(along) != 1 or along[0].extent is not frame.columns.extent:
        return None
    at = dict(zip((*func.axes, *along), (*access.indices, frame.columns * 1), strict=True))
    return func.combiner.name, finder.expanded(substitute(func.elements[0], at), frame)


def with_mask(draft: Draft, tile: tuple[int, int], definitions: Definitions, sorts: bool) -> Draft:
    """Wraps the scores in the one mask that the kernel skips by, and spares whole tiles the rest."""
    frame = draft.frame
    (weight,) = filter(is_weight, walk(draft.summands))
    score, statistic, _ = weight_parts(weight) or probability_parts(weight)  # type: ignore[misc]
    dtype = next(iter(draft.products)).dtype
    simplify = Simplifier(draft.products.__contains__, frozenset({frame.rows, frame.columns}), dtype)
    live = ALWAYS
    order = None
    known: dict[Value, Value] = {}
    if frame.columns in frame.summed and all(vanishes_with(summand, [weight]) for summand in draft.summands):
        keys = frame.rows if frame.columns in statistic.leaves else frame.columns
        mask = find_mask(score, simplify.is_score, frame, keys, dtype)
        live = mask.by_position
        if mask.by_table:
            table = TileTable(frame, *tile, definitions, draft.sinks[0].func.device)
            classes = table.classify(mask, sorts)
            order = classes.order
            live &= classes.visible
            known = {term.value: select(truth(classes.whole), term.neutral, term.value) for term in mask.by_table}
        known |= mask.settled

    def settled(value: Value) -> Value:
        return simplify(rewrite([value], replace=known)[0])

    if softmax := draft.softmax:
        masked = replace(softmax, score=select(truth(live), settled(score), NO_WEIGHT))
        return replace(draft, softmax=masked, mask=live, order=order)

    wide = rewrite([settled(cast(summand, F32)) for summand in draft.summands], _with_scale_in_exponent)
    unscaled, scales = zip(*map(_without_scale, wide), strict=True)
    shown = (select(truth(live), each, const(0, F32)) for each in unscaled)
    summands = tuple(cast(each, summand.dtype) for each, summand in zip(shown, draft.summands, strict=True))
    return replace(draft, summands=summands, scales=scales, mask=live, order=order)


def has_tiles_to_sort(draft: Draft, tile_rows: int, gpu: Gpu, sizes: Sizes) -> bool:
    """With few tiles, the order is free, and with very many for each block, any order evens out."""
    frame = draft.frame
    along = -(-sizes.of(frame.rows.extent) // tile_rows)
    tiles = along * sizes.count(axis for axis in frame.outer if axis not in frame.summed)
    return along >= gpu.chain.least_sorted_tiles and gpu.sms < tiles <= gpu.sms * gpu.chain.most_sorted_tiles_per_sm


def _without_scale(summand: Value) -> tuple[Value, float]:
    """A factor that could take the rest out of float16's range stays."""
    unscaled, scale = peel_scale(summand)
    return (unscaled, scale) if LEAST_DEFERRED_SCALE <= scale <= 1 else (summand, 1.0)


def _with_scale_in_exponent(_: Value, value: Value) -> Value:
    if (parts := probability_parts(value)) is None:
        return value
    score, scale = peel_scale(parts[0])
    return softmax_probability(score, parts[1], scale * parts[2])


def with_packed_rows(draft: Draft, tile_rows: int) -> Draft:
    """A few queries leave a tile mostly empty, so the heads that share their keys become its rows too."""
    frame = draft.frame
    queries = frame.rows.extent
    streamed = [*filter(None, draft.rights), *(each.right for each in draft.products.values())]
    group = frame.outer[-1] if frame.outer else None
    is_shared = group is not None and group not in frame.summed and all(group not in each.leaves for each in streamed)
    if group is not None and is_shared and queries.constant and 1 < (queries * group.extent).hi <= tile_rows:
        rows = Var("q", queries * group.extent)
        placement = {group: rows // queries, frame.rows: rows % queries}
        inverse = {rows: group * queries + frame.rows}
        return draft.reframed(Reframing(replace(frame, outer=frame.outer[:-1], rows=rows), placement, inverse))
    if queries is ONE:
        rows = Var("q", as_expr(PADDED_ROWS))
        return draft.reframed(Reframing(replace(frame, rows=rows), {}, {rows: frame.rows * 1}))
    return draft


def with_split_columns(draft: Draft, tile: tuple[int, int], gpu: Gpu, sizes: Sizes) -> Draft:
    """Split-KV: with too few tiles for the card, each sees only a part of the keys. A later kernel combines them."""
    frame = draft.frame
    rows, columns = tile
    tiles = sizes.count(frame.outer) * -(-sizes.of(frame.rows.extent) // rows)
    # Each part has results of its own, so those must stay few whatever a symbolic size comes to.
    is_bounded = frame.rows.extent.hi <= rows or all(axis.extent.constant for axis in frame.kept)
    if draft.softmax is None or tiles >= gpu.sms * gpu.chain.least_tiles_per_sm or not is_bounded:
        return draft
    blocks = ceildiv(frame.columns.extent, columns)
    count = -(-gpu.sms * gpu.chain.split_tiles_per_sm // tiles)
    if blocks.constant is None:
        count = min(count, gpu.chain.most_parts_of_symbolic)
    else:
        count = -(-int(blocks) // max(-(-int(blocks) // count), gpu.chain.least_split_blocks))
    if count == 1:
        return draft
    part = Var("part", as_expr(count))
    length = ceildiv(blocks, count) * columns
    is_own = within(frame.columns - part * length, length)
    softmax = replace(draft.softmax, score=select(truth(is_own), draft.softmax.score, NO_WEIGHT))
    split = draft.reframed(Reframing(replace(frame, outer=(*frame.outer, part)), {}, {}))
    return replace(split, softmax=softmax, mask=draft.mask & is_own, split=part)


def with_split_batch(draft: Draft, tile: tuple[int, int], gpu: Gpu, sizes: Sizes) -> Draft | None:
    """Likewise for a sum of whole tiles, as a small bias's gradient is. None, if most of the card would stay idle."""
    frame = draft.frame
    if frame.columns in frame.summed:
        return draft
    tiles = sizes.count(frame.kept[:-2])
    for axis, side in zip((frame.rows, frame.columns), tile, strict=True):
        tiles *= -(-sizes.of(axis.extent) // side)
    least = min(
        gpu.sms * gpu.chain.least_tiles_per_sm, tiles * sizes.count(frame.summed) / gpu.chain.least_split_blocks
    )
    if tiles >= least:
        return draft
    axis = max((axis for axis in frame.outer if axis in frame.summed), key=lambda axis: axis.extent.divisor)
    most = min(sizes.of(axis.extent) // gpu.chain.least_split_blocks, gpu.sms * gpu.chain.split_tiles_per_sm // tiles)
    count = max((count for count in range(1, most + 1) if axis.extent.divisor % count == 0), default=1)
    if count * tiles < least / 2:
        return None
    if count == 1:
        return draft
    change = Reframing.none(frame).split(axis, axis.extent // count)
    part = change.frame.outer[frame.outer.index(axis)]
    kept = replace(change.frame, summed=change.frame.summed - {part})
    return replace(draft.reframed(replace(change, frame=kept)), split=part)
