"""What passes through shared memory in the persistent kernel: operands, the epilogue's inputs, and its results."""

import math

from ingot.ir.contractions import Role
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP
from ingot.ir.memory import ALIGNED
from ingot.ir.values import Load
from ingot.machines import Gpu
from ingot.schedule import PRODUCER, Stage
from ingot.strategies.common import arrange, bind, merged, split
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.cuts import cut_sum, cut_tiles, share_tiles
from ingot.strategies.gemm.problem import LINE_VECTORS, GemmOperand, GemmProblem
from ingot.strategies.gemm.tiling import QUAD, QUADS, Tiling

MOST_UNROLLED = 16  # steps of a copy, which bounds the code


def fetch_operand(stage: Stage, operand: GemmOperand, gemm: GemmProblem, config: GemmConfig, gpu: Gpu) -> None:
    """A tile lies in swizzled lines that run as memory does, so nothing is transposed on the way in."""
    batch, (m_tiles, m), (n_tiles, n) = cut_tiles(stage, gemm, config)
    own, other = (m, n) if operand.role is Role.M else (n, m)
    stage.drop(stage.loops.index(other))
    if operand.role is Role.M and config.cluster > 1:
        _, own = split(stage, own, config.tile_m)
    steps, k = split(stage, cut_sum(stage, operand.k, gemm, config)[-1], gemm.tile_k)
    shares = config.cluster if operand.role is Role.N else 1
    box, within = split(stage, own, int(own.extent) // shares if operand.along_k else gemm.tile_k)
    parts = shares // math.gcd(shares, int(box.extent))  # each block of a cluster fetches as many TMA boxes
    ks = split(stage, k, gemm.tile_k // parts) if parts > 1 else [k]
    inner = [box, within, k] if operand.along_k else [box, *ks, within]
    stays = config.stationary and operand.role is Role.N
    if stays:
        grid, trip = share_tiles(stage, batch, m_tiles, n_tiles, gemm, config, gpu)
        stage.drop(stage.loops.index(trip))
        bind(stage, grid)
        inner.insert(0, steps)
    arrange(stage, [*(loop for loop in stage.loops if loop not in inner), *inner])
    lanes = ALIGNED // gemm.dtype.size
    if operand.suits_tma and gpu.features.tma:
        stage.tensorize(stage.loops.index(inner[0]), "tma")
    else:
        step, thread, lane = split(stage, merged(stage, inner), WARP_GROUP, lanes)
        bind(stage, {step: "unroll", thread: PRODUCER, lane: "vector"})
    stage.swizzle(lanes, LINE_VECTORS, gemm.tile_k)
    stage.pipeline(1 if stays else config.stages)


def store_staged(copy: Stage, held: Stage, gemm: GemmProblem, tiling: Tiling, gpu: Gpu) -> None:
    """The epilogue leaves an output in `held`, and `copy` stores that in whole lines."""
    (output,) = copy.outputs
    uses_tma = (
        gpu.features.tma and not gemm.row_group and gemm.is_mappable(output.buffer, output.address, gemm.n, gemm.m)
    )
    _move_by_warp(copy, held, tiling, gemm.lanes(output.buffer, output.address), uses_tma)


def reduce_staged(partial: Stage, tiling: Tiling) -> None:
    """Each lane walks down columns of its warp's rows in shared memory. A narrow tile's lanes share the rows too."""
    if int(tiling.columns.extent) % (QUADS * QUAD * tiling.run) == 0:
        rest, y, x, pair = split(partial, tiling.columns, QUADS, QUAD, tiling.run)
        rows = tiling.rows
    else:
        rest, x, pair = split(partial, tiling.columns, QUAD, tiling.run)
        rows, y = split(partial, tiling.rows, QUADS)
    inner = {y: "thread.y", x: "thread.x"} | dict.fromkeys((tiling.passes, rest, tiling.row_tiles, rows), "unroll")
    arrange(partial, [*tiling.outer, *tiling.warps, *inner, pair])
    bind(partial, inner | {pair: "vector"})


def prefetch_input(fetch: Stage, load: Load, gemm: GemmProblem, tiling: Tiling) -> None:
    """An input of the epilogue lands in shared memory while the tensor cores work."""
    _move_by_warp(fetch, fetch, tiling, gemm.lanes(load.buffer, load.index), uses_tma=False)


def _move_by_warp(copy: Stage, held: Stage, tiling: Tiling, lanes: int, uses_tma: bool) -> None:
    """Each warp moves its own rows between global memory and `held`, so it waits for no other warp."""
    line = SWIZZLE_BYTES // held.bodies[0].dtype.size
    box, within = split(copy, tiling.columns, min(line, int(tiling.columns.extent)))
    boxes = dict.fromkeys((tiling.passes, tiling.row_tiles, box), "unroll")
    arrange(copy, [*tiling.outer, *tiling.warps, *boxes, tiling.rows, within])
    if uses_tma and within.extent.constant == line:
        copy.unroll(copy.loops.index(tiling.passes))
        copy.tensorize(copy.loops.index(tiling.row_tiles), "tma")
    else:
        step, y, x, lane = split(copy, merged(copy, [tiling.rows, within]), QUADS, QUAD, lanes)
        rest, step = split(copy, step, min(MOST_UNROLLED, int(step.extent)))
        if rest.extent.hi > 1:  # narrow accesses are many, and would take long to compile
            boxes |= {tiling.row_tiles: "serial", box: "serial"}
        bind(copy, boxes | {rest: "serial", step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    held.store_in("shared")
    held.order_storage(copy)
    held.swizzle(line // LINE_VECTORS, LINE_VECTORS, line)
