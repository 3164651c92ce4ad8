"""Draws tensor-core schedules: the strategies' with any knobs, and GEMMs that are arranged as no strategy does.

Each function takes steps on a fresh schedule. None asks whether its numbers suit the machine or the instruction.
"""

from dataclasses import asdict, replace

from ingot.ir.contractions import Role
from ingot.ir.instructions import WARP_GROUP
from ingot.ir.memory import ALIGNED
from ingot.schedule import PRODUCER, Schedule
from ingot.strategies.common import arrange, bind, merged, nest, split, user_of, without
from ingot.strategies.gemm.chains import chain_sums
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.copies import prefetch_input, store_staged
from ingot.strategies.gemm.persistent import _split_reductions, tensor_cores
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.gemm.promotion import promote
from ingot.strategies.gemm.skinny import SkinnyConfig, streamed
from ingot.strategies.gemm.tiling import Tiling, finish, spread_over_lanes
from ingot.strategies.problem import Problem

SLOTS = [2, 2, 3, 3, 4, 5]


def draw_tiling(rng, s):
    rng.choice([pipelined] * 4 + [free_form] * 5 + [from_registers])(rng, s)


def pipelined(rng, s):
    swap_ab = rng.random() < 0.15
    group = GemmProblem(s.fusion, swap_ab)
    has_one_loop = len(chain_sums(Schedule(s.fusion, s.machine), group)) == 1
    rows, groups, ping_pong = rng.choice([(64, 1, False)] * 3 + [(128, 2, False), (128, 1, False), (64, 2, True)])
    along_k = all(operand.along_k for operand in group.operands if operand.role is Role.N)
    columns = rng.choice([16, 32, 32, 64, 64] if along_k else [64, 64, 64, 128])
    form = GemmConfig(
        rows, columns, groups, ping_pong, stages=rng.choice(SLOTS), swap_ab=swap_ab, raster_m=rng.random() < 0.5
    )
    if s.machine.has_wgmma and rng.random() < 0.25:
        form = replace(form, cluster=rng.choice([2, 2, 4]))
    kind = rng.random()
    can_split = not group.reductions and group.extent(group.products[0].func.reduced).constant
    if has_one_loop and can_split and kind < 0.2:
        form = replace(form, split_k=rng.choice([2, 3]))
    elif has_one_loop and group.can_defer and kind < 0.7:
        form = replace(form, deferred=rng.choice([8, 16]), ping_pong=False, warp_groups=rows // 64)
        form = replace(form, tile_n=max(columns, 64))  # the rounded sums are staged in whole swizzled lines
    else:
        form = replace(form, passes=rng.choice([1, 1, 2]), prefetch=rng.choice([None, "shared", "l2"]))
    # With few processors, each block has several tiles even of a small product.
    s.machine = replace(s.machine, sms=rng.choice([1, 2, 2, 3, 132]))
    tensor_cores(s, Problem(s.fusion), **asdict(form))


def from_registers(rng, s):
    group = GemmProblem(s.fusion)
    if group.reductions:
        return free_form(rng, s)
    run = ALIGNED // group.dtype.size * rng.choice([1, 1, 2])
    form = SkinnyConfig(
        rng.choice([16, 32]), rng.choice([8, 16, 24]), rng.choice([1, 2, 3, 4]), rng.choice([1, 2]), run
    )
    return streamed(s, Problem(s.fusion), **asdict(form))


def free_form(rng, s):
    _FreeForm(rng, s).take_steps()


class _FreeForm:
    """Warps may divide M, N or K, a cluster M or N, and a pipeline stage may hold any length of K."""

    def __init__(self, rng, s):
        self.rng, self.s = rng, s
        self.group = group = GemmProblem(s.fusion, swap_ab=rng.random() < 0.2)
        self.instruction = rng.choice(["wgmma", "wgmma", "mma"]) if s.machine.has_wgmma else "mma"
        self.slots = rng.choice(SLOTS)
        self.depth = group.tile_k * rng.choice([1, 1, 1, 2])
        self.warps = {"thread.w": (rng.choice([*"MMNNK", "turns"]), rng.choice([1, 1, 2, 2, 2, 3]))}
        self.warps["thread.z"] = ("M", 4)
        if self.instruction == "mma":
            self.warps["thread.z"] = (rng.choice("MMMNK"), rng.choice([4, 4, 4, 2]))
            self.depth //= rng.choice([1, 1, 2, 4])
        if self.warps["thread.z"][1] == 2:
            self.warps["thread.w"] = (rng.choice("MN"), 2)
        self.row_tiles = rng.choice([1, 1, 1, 2])
        self.passes = rng.choice([1, 1, 2])
        self.columns = rng.choice([16, 16, 32, 48, 64] if self.instruction == "mma" else [8, 16, 24, 32, 64, 64])
        self.cluster = (rng.choice("MN"), rng.choice([2, 2, 3]) if s.machine.has_clusters and rng.random() < 0.2 else 1)
        luck = rng.random()
        if luck < 0.15:
            self.test_capacity()
        elif luck < 0.4:
            self.multiply_plainly()

    def test_capacity(self):
        """As many threads or accumulators as a block can have, or more."""
        groups = self.rng.choice([1, 2, 3, 4, 7, 8])
        self.warps["thread.w"] = (self.rng.choice(["M", "turns"]), groups)
        self.columns = self.rng.choice([64, 128, 136, 200, 256, 264] if groups < 7 else [16, 64, 72, 128])
        self.row_tiles = self.passes = 1
        self.slots = 2

    def multiply_plainly(self):
        """The consumers read the pipeline with ordinary loads. That is slow to simulate, so the tiles are small."""
        self.instruction = None
        self.depth = self.rng.choice([8, 8, 12, 16])
        self.columns = 8
        self.row_tiles = self.passes = 1

    def dividing(self, role):
        """The thread axes whose warps divide this role, with their extents."""
        return {axis: extent for axis, (divided, extent) in self.warps.items() if divided == role}

    def extent(self, role):
        """Of a block's tile."""
        extent = 16 * self.row_tiles if role == "M" else self.passes * self.columns
        for warps in self.dividing(role).values():
            extent *= warps
        return extent

    def take_steps(self):
        rng, s, group = self.rng, self.s, self.group
        batches = chain_sums(s, group)
        lead = batches[0][0]
        early = [load for load in group.prefetchable if rng.random() < 0.2]
        fetches = {user_of(load, s.stages).cache(load): load for load in early}
        copies = s.stages_of(out.func for out in group.outputs if group.is_staged(out) and rng.random() < 0.3)
        staged = [copy.cache_write() for copy in copies]

        tiling = self.tile_results(lead)
        second_launch = _split_reductions(s, group, tiling, lead)
        bind(lead, tiling.outer | tiling.warps)
        s.transform_like(lead, without(s.stages, second_launch))
        sums = [stage for batch in batches for stage in batch]
        last = finish(without(s.stages, [*sums, *fetches, *copies, *second_launch]), tiling)
        for batch in batches:
            self.multiply(batch, tiling)
            nest(batch[-1], last, tiling.trip)
        for copy, held in zip(copies, staged, strict=True):
            store_staged(copy, held, group, tiling, s.machine)
            nest(copy, last, rng.choice([tiling.passes, tiling.trip]))
        for fetch, load in fetches.items():
            prefetch_input(fetch, load, group, tiling)
            nest(fetch, last, tiling.trip)
        if len(batches) == 1 and tiling.outer[tiling.trip] == "serial" and rng.random() < 0.5:
            last.defer(rng.choice([-5, -5, -4, -3, -2]))

    def cut_tiles(self, stage):
        """For M and for N, the loop over a cluster's tiles and the loop within one."""
        divided, blocks = self.cluster
        return {
            role: split(stage, merged(stage, axes), self.extent(role) * (blocks if role == divided else 1))
            for role, axes in (("M", self.group.m), ("N", self.group.n))
        }

    def cut_ranks(self, stage, role, within):
        """The loop over a cluster's blocks, if they divide this role, and the loop within one block's tile."""
        if self.cluster[0] != role or self.cluster[1] == 1:
            return {}, within
        rank, within = split(stage, within, self.extent(role))
        return {rank: "cluster"}, within

    def tile_results(self, stage):
        rng = self.rng
        tiles = [merged(stage, self.group.batch)] if self.group.batch else []
        ranks, warps, within = {}, {}, {}
        for role, (outer, inner) in self.cut_tiles(stage).items():
            tiles.append(outer)
            rank, within[role] = self.cut_ranks(stage, role, inner)
            ranks |= rank
        for role in "MN":
            for axis, extent in self.dividing(role).items():
                if (role, axis) != ("M", "thread.z"):
                    warp, within[role] = split(stage, within[role], int(within[role].extent) // extent)
                    warps[warp] = axis
        if extent := self.dividing("M").get("thread.z"):  # as wgmma has it, inside the tiles of rows
            row_tiles, warp, rows = split(stage, within["M"], extent, 16)
            warps[warp] = "thread.z"
        else:
            row_tiles, rows = split(stage, within["M"], 16)
        passes, columns = split(stage, within["N"], self.columns)
        rng.shuffle(tiles)
        return Tiling(ranks | self.share_tiles(stage, tiles), warps, row_tiles, rows, passes, columns)

    def share_tiles(self, stage, tiles):
        """A block for each tile, or for each row of tiles, or a persistent grid."""
        rng, turns = self.rng, self.dividing("turns").get("thread.w")
        kind = rng.choice(["tile", "row", "persistent", "persistent", "runs"])
        if kind == "tile" and not turns:
            return dict(zip(tiles, ["block.x", "block.y", "block.z"], strict=False))
        if kind == "row":
            *others, trip = tiles
            outer = dict(zip(others, ["block.x", "block.y"], strict=False))
        else:
            first, second = split(stage, merged(stage, tiles), rng.choice([1, 2, 3]))
            block, trip = (first, second) if kind == "runs" else (second, first)
            outer = {block: "block.x"}
        if turns:
            trip, turn = split(stage, trip, turns)
            outer[turn] = "thread.w"
        return outer | {trip: "serial"}

    def multiply(self, batch, tiling):
        group = self.group
        products = [each for each in group.products if self.s.stage_of(each.func) in batch]
        operands = group.operands_of(products)
        held = [user_of(operand.value, batch).cache(operand.value) for operand in operands]
        promotes = group.is_promoted and self.instruction and self.rng.random() < 0.9
        for stage in batch:
            step, k = split(stage, merged(stage, operands[0].k), self.depth)
            threads = {}
            for axis, extent in self.dividing("K").items():
                warp, k = split(stage, k, -(-int(k.extent) // extent))
                threads[warp] = axis
            lanes = spread_over_lanes(stage, tiling)
            bind(stage, threads | lanes.threads)
            inner = [tiling.row_tiles, k] if promotes else [k, tiling.row_tiles]
            inner += [tiling.passes, *lanes.registers]
            arrange(stage, [*tiling.outer, step, *tiling.warps, *threads, *lanes.threads, *inner])
            if self.instruction and not promotes:
                stage.tensorize(stage.loops.index(k), self.instruction)
        if promotes:
            promote(batch, tiling.row_tiles, group.scales_of(products), self.instruction)
        else:
            for stage in batch[:-1]:
                nest(stage, batch[-1], step)
        for stage, operand in zip(held, operands, strict=True):
            self.fetch(stage, operand)
            nest(stage, batch[-1], step)

    def fetch(self, stage, operand):
        rng, line = self.rng, self.group.tile_k
        role, other = ("M", "N") if operand.role is Role.M else ("N", "M")
        cuts = self.cut_tiles(stage)
        stage.drop(stage.loops.index(cuts[other][1]))
        _, own = self.cut_ranks(stage, role, cuts[role][1])
        _, k = split(stage, merged(stage, operand.k), self.depth)
        along_k = operand.along_k or int(own.extent) % line != 0 or rng.random() < 0.1
        if along_k:
            lines, k = split(stage, k, min(line, self.depth))
            rows = rng.choice([n for n in (8, 32, 64, int(own.extent)) if int(own.extent) % n == 0])
            inner = [lines, *split(stage, own, rows), k]
        else:
            box, within = split(stage, own, line)
            inner = [box, *split(stage, k, rng.choice([self.depth, 8, 16])), within]
        arrange(stage, [*(loop for loop in stage.loops if loop not in inner), *inner])
        suits_tma = operand.suits_tma and along_k == operand.along_k and int(inner[-1].extent) == line
        uses_tma = self.s.machine.features.tma and rng.random() < (0.85 if suits_tma else 0.03)
        unit = ALIGNED // self.group.dtype.size
        if uses_tma:
            stage.tensorize(stage.loops.index(inner[0]), "tma")
        else:
            step, thread, lane = split(stage, merged(stage, inner), WARP_GROUP, rng.choice([unit, unit, 4, 2]))
            bind(stage, {step: rng.choice(["unroll", "serial", "serial"]), thread: PRODUCER, lane: "vector"})
        if uses_tma or self.instruction == "wgmma" or rng.random() < 0.5:
            stage.swizzle(unit, 8, line)
        elif rng.random() < 0.5:
            stage.swizzle(unit, rng.choice([2, 4]), line // rng.choice([1, 2]))
        stage.pipeline(self.slots)
