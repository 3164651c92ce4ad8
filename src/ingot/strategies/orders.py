"""Which way an address runs through memory."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ingot.index import ONE, Expr, Leaf, Loaded, Var, dot, evaluate, stride_of
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Read
from ingot.strategies.problem import likely_size

PROBED_STEPS = 16  # along an axis, enough to see through a division by a small number
MOST_DENSE_STRIDE = 4  # in elements. Along a longer one, most of each sector goes unused whichever way it is walked


@lru_cache(maxsize=4096)
def strides_of(address: Expr) -> dict[Var, float]:
    """How far a step along each of its axes moves it on average, least first. A gather counts as in order."""
    axes = sorted((axis for axis in variables_of(address) if axis.extent.hi > 1), key=str)
    strides = {}
    for axis in axes:
        steps = np.arange(max(2, min(PROBED_STEPS + 1, likely_size(axis.extent))))
        strides[axis] = _usual_move(np.diff(_probed(address, axis, steps) + 0 * steps))
    # An axis that hardly moves it within the probe is an outer one, as a repeated head is.
    return dict(sorted(((axis, step) for axis, step in strides.items() if step), key=lambda pair: pair[1]))


@lru_cache(maxsize=4096)
def fastest_axis(address: Expr) -> Var | None:
    """The axis along which it is about contiguous, if it has others too."""
    axes = [axis for axis in variables_of(address) if axis.extent.hi > 1]
    if len(axes) < 2:
        return None
    if len(units := [axis for axis in axes if stride_of(address, axis) is ONE]) == 1:
        return units[0]
    dense = [axis for axis, stride in strides_of(address).items() if stride <= MOST_DENSE_STRIDE]
    return max(dense, key=lambda axis: likely_size(axis.extent), default=None)


def disagree(addresses: Iterable[Expr]) -> bool:
    """Whether one of them is contiguous along an axis that another takes in long strides."""
    along = {address: axis for address in addresses if (axis := fastest_axis(address)) is not None}
    axes = set(along.values())
    return len(axes) > 1 and any(len(axes & variables_of(address)) > 1 for address in along)


def _usual_move(moves: Any) -> float:
    """The mean length. A lone move against all the others is where a roll wraps around, and does not count."""
    for against in (moves < 0, moves > 0):
        if against.sum() == 1 and np.count_nonzero(moves) > 2:
            return float(np.abs(moves[~against]).mean())
    return float(np.abs(moves).mean())


def variables_of(address: Expr) -> set[Var]:
    """With those that reach it through an index from data."""
    inside = (leaf.source.leaves for leaf in address.leaves if isinstance(leaf, Loaded))  # type: ignore[attr-defined]
    return {leaf for leaf in address.leaves.union(*inside) if isinstance(leaf, Var)}


def _probed(e: Expr, axis: Var, steps: Any) -> Any:
    def value(leaf: Leaf) -> Any:
        if isinstance(leaf, Loaded):
            tables = (each for each in walk([leaf.source]) if isinstance(each, Load | Read))  # type: ignore[list-item]
            return sum(_probed(_address_of(table), axis, steps) for table in tables)
        return steps if leaf is axis else 0 if isinstance(leaf, Var) else likely_size(leaf * 1)

    return evaluate(e, {leaf: value(leaf) for leaf in e.leaves})


def _address_of(access: Load | Read) -> Expr:
    return access.index if isinstance(access, Load) else dot(access.indices, access.func.layout)
