"""Which way an address runs through memory."""

import pytest

from ingot.index import as_shape, axes_of
from ingot.strategies.orders import fastest_axis, strides_of

ROW, COLUMN = axes_of(as_shape([500, 1000]))


@pytest.mark.parametrize("shift", [-200, -3, -1, 1, 4, 200])
@pytest.mark.parametrize("step", [1, -1])
def test_a_roll_keeps_an_axis_in_order(shift, step):
    address = (ROW - shift) % 500 * 1000 + (step * COLUMN - shift) % 1000
    assert strides_of(address) == {COLUMN: 1, ROW: 1000}
    assert fastest_axis(address) is COLUMN


def test_jumps_that_recur_count():
    assert strides_of(ROW + COLUMN // 4 * 500)[COLUMN] == 125
    assert strides_of(ROW * 1000 + COLUMN % 2 * 500 + COLUMN // 2)[COLUMN] == 499.5
