"""A kernel's final axes: those of its group's frame, put in memory order and merged where they can be."""

import math
from collections.abc import Iterable

from ingot import strategies
from ingot.index import ZERO, Expr, Predicate, Symbol, Var, as_expr, stride_of
from ingot.plan.context import Context
from ingot.plan.fusion.group import Group, Member, frame_of
from ingot.plan.sizes import Sizes
from ingot.strategies.orders import strides_of
from ingot.strategies.proposal import TensorAccess


def canonical_axes(
    group: Group, indexing: list[Expr | Predicate], writers: list[Member], context: Context
) -> tuple[dict[Var, Expr], list[Var], frozenset[Var]]:
    """What to substitute for the frame's axes; the final ones, rows first; and the columns among them."""
    sizes = context.sizes
    reads = [access for member in group.members for access in member.reads]
    writes = [member.write for member in writers]

    def largest_first(accesses: list[TensorAccess]) -> list[TensorAccess]:
        return sorted(accesses, key=lambda access: -access.size * sizes.count(access.address.leaves))

    frame = frame_of(group, sizes)
    if strategies.is_gemm(group.members, context.machine(group.device)):
        rows = group.products[0].kept
        guides = largest_first(writes) + largest_first(reads)
    else:
        rows = frame.rows
        guides = largest_first(reads + writes if frame.columns else writes)[:1]
    columns = frozenset(group.axes) - rows
    # No axis that a reduction keeps may merge with one that it folds.
    indexing = indexing + [m.write.address for m in group.members if m.reduces and m.kept not in (rows, columns)]

    def outermost_first(axis: Var) -> tuple[float, int]:
        """A summed axis that the largest tensor lacks, as the nibbles of a byte are, lies as the others have it."""
        for rank, guide in enumerate(guides + largest_first(reads) if axis in columns else guides):
            if axis in guide.address.leaves:
                return -_step(guide.address, axis, sizes), rank
        return -math.inf, 0

    renaming: dict[Var, Expr] = {}
    final: list[Var] = []
    for prefix, axes in (("i", rows), ("r", columns)):
        ordered = sorted((axis for axis in group.axes if axis in axes), key=outermost_first)
        for at, run in enumerate(_mergeable_runs(ordered, indexing)):
            extent = as_expr(1)
            for axis in run:
                renaming[axis] = ZERO
                extent *= axis.extent
            final.append(Var(f"{prefix}{at}", extent))
            renaming[run[-1]] = final[-1]
    return renaming, final, frozenset(final) & {renaming[axis] for axis in frame.columns}


def _step(address: Expr, axis: Var, sizes: Sizes) -> float:
    """Where it varies, as in a reflection or a resampling, the usual one."""
    if (stride := stride_of(address, axis)) is not None:
        return abs(sizes.of(stride))
    traced = {leaf: as_expr(sizes.of(leaf * 1)) for leaf in address.leaves if isinstance(leaf, Symbol)}
    return strides_of(address.substitute(traced)).get(axis, math.inf)


def _mergeable_runs(axes: list[Var], indexing: Iterable[Expr | Predicate]) -> list[list[Var]]:
    """Two axes merge if every index is a function of `outer*n + inner` alone.

    That function can only be the index with `outer` at zero, so it is enough to try it. This sees through divisions:
    `i*1024 + j//2` over j < 2048 is `m//2`.
    """
    runs: list[list[Var]] = []
    current = list(dict.fromkeys(indexing))
    inner: Var | None = None
    for outer in reversed(axes):
        if inner is not None:
            merged = Var(outer.name + "'", outer.extent * inner.extent)
            trial = [part.substitute({outer: ZERO, inner: merged}) for part in current]
            back = {merged: outer * inner.extent + inner}
            if all(after.substitute(back) is before for after, before in zip(trial, current, strict=True)):
                runs[0].insert(0, outer)
                current = trial
                inner = merged
                continue
        runs.insert(0, [outer])
        inner = outer
    return runs
