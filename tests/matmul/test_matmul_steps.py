"""A matmul that is scheduled by hand: it is right, and each way to misuse `tensorize` and `pipeline` is refused."""

import re
from dataclasses import dataclass

import pytest
import torch
from matmul_cases import assert_right, matrix

import ingot


def product(a, b):
    return (a[:, None, :] * b[None]).sum(-1)


@dataclass
class ByHand:
    """Tiles of 64 by 64, for one warp group."""

    instruction: str = "wgmma"
    bulk: bool = True
    target: str = "sm_90a"
    dtype: torch.dtype = torch.bfloat16
    columns: int = 64
    depth: int = 64
    slots: tuple = (3, 3)
    swizzle: tuple = (8, 8, 64)
    lanes: tuple = ("thread.x", "thread.y")
    warps: int = 4
    pipelined_at: int = 2
    turned: bool = False  # the operands are contiguous across K

    def schedule(self):
        torch.manual_seed(0)
        self.args = [matrix(136, 136, self.dtype, "cpu", self.turned) for _ in range(2)]
        s = ingot.Schedule.automatic(product, *self.args, target=self.target)
        s.restart()
        total, result = s.stages
        operands = [total.cache_read(name) for name in ("in0", "in1")]
        for position, factor in (
            (2, self.depth),
            (1, self.columns),
            (2, 8),
            (3, 2),
            (0, 16 * self.warps),
            (1, 16),
            (2, 8),
        ):
            total.split(position, factor)
        total.reorder([0, 4, 8, 1, 3, 6, 9, 5, 2, 7])  # blocks, steps of K, threads, K, tiles of columns, the four sums
        for position, axis in {0: "block.x", 1: "block.y", 3: "thread.z", 4: self.lanes[1], 5: self.lanes[0]}.items():
            total.parallelize(position, axis)
        s.transform_like(total, [result])
        total.compute_at(result, 1)
        for operand, slots in zip(operands, self.slots, strict=True):
            operand.split(1, self.depth)
            operand.split(0, self.columns if operand.axes[0] is total.axes[1] else 16 * self.warps)
            operand.compute_at(total, self.pipelined_at)
            if self.swizzle:
                operand.swizzle(*self.swizzle)
            if slots:
                operand.pipeline(slots)
            if self.bulk:
                operand.tensorize(-2, "tma")
            elif slots:
                operand.merge(-2)
                operand.split(-1, 8)
                operand.split(-2, 128)
                operand.parallelize(-2, "producer")
                operand.vectorize(-1)
        total.tensorize(6, self.instruction)
        return s


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"bulk": False},
        {"slots": (1, 1)},
        {"slots": (2, 3)},
        {"instruction": "mma"},
        {"instruction": "mma", "bulk": False, "target": "sm_80"},
    ],
    ids=str,
)
def test_a_product_scheduled_by_hand(form):
    by_hand = ByHand(**form)
    kernel = by_hand.schedule().compile()
    assert_right(kernel(*by_hand.args), product, by_hand.args)
    assert ("wgmma" in kernel.source) == (by_hand.instruction == "wgmma")
    assert ("cp.async.bulk" in kernel.source) == by_hand.bulk


MMA = {"instruction": "mma", "bulk": False}
REFUSALS = {
    "sm_80 has no such instruction. It has mma": {"target": "sm_80", "bulk": False},
    "sm_90a has no such instruction. It has mma, wgmma, tma": {"instruction": "dot"},
    "that is for another kind of stage": {"instruction": "tma"},
    "that takes a GPU and a slot": {"slots": (-1, -1)},
    "`in1_cache` must be pipelined": {"slots": (0, 0), "bulk": False},
    "they must be the loops of one slot": {"pipelined_at": 1},
    "its readers have 64 threads, and not whole warp groups": {"warps": 2},
    "two cached operands of 8 or 16 bits, or of TF32": {"dtype": torch.float32, "depth": 32, "bulk": False},
    "it needs 4 threads on thread.x and 8 on thread.y": {"lanes": ("thread.y", "thread.x")},
    "its reduction loops must come to a multiple of 16": {"depth": 8, **MMA},
    "wgmma needs 4 warps on thread.z": {"warps": 8},
    "and at most 256 columns": {"columns": 320, "bulk": False},
    "mma needs a multiple of 16 columns": {"columns": 24, **MMA},
    "is not in swizzled lines of 128 bytes, as wgmma reads it": {"swizzle": (), "bulk": False},
    "is not in aligned runs of 16 bytes, as ldmatrix reads it": {"swizzle": (4, 8, 64), **MMA},
    "its last two loops must be at most 256 rows of 128 bytes": {"depth": 32},
    "does not hold each box whole in shared memory, with the 128-byte swizzle": {"swizzle": (8, 4, 64)},
    "the tensor must be contiguous along the last loop": {"turned": True},
    "cannot be held in shared memory": {"slots": (16, 16)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_misuse_is_refused(message):
    with pytest.raises(ingot.ScheduleError, match=re.escape(message)):
        ByHand(**REFUSALS[message]).schedule().compile()
