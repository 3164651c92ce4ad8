"""The simulator on hand-built kernels with roles, mbarriers, TMA copies and matrix instructions."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

from ingot.errors import SimulationError
from ingot.index import ALWAYS, ZERO, Var, as_expr, ceildiv, equal, less, xor
from ingot.ir.dtypes import DType
from ingot.ir.instructions import (
    Ldmatrix,
    Matrix,
    MbarrierArrive,
    MbarrierInit,
    MbarrierWait,
    Mma,
    Place,
    ProxyFence,
    RemoteLoad,
    TensorMap,
    TmaLoad,
    TmaStore,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from ingot.ir.loops import Barrier, Declare, For, If, Kernel, LoopKind, Move, Specialise, Store, WarpRole
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import apply, cast, const, load
from ingot.targets.simulator import simulate

F32, F16, BF16 = DType.F32, DType.F16, DType.BF16
SLOTS = 2


def buffer(name, dtype, size, memory=Memory.GLOBAL, alignment=16):
    return Buffer(name, dtype, as_expr(size), memory, alignment)


def var(name, extent):
    return Var(name, as_expr(extent))


def loop(counter, *body):
    return For(counter, LoopKind.SERIAL, body)


def place(where, index=0):
    return Place(where, as_expr(index))


def exprs(*values):
    return tuple(map(as_expr, values))


FULL, EMPTY, TURNS = (buffer(name, DType.U64, SLOTS, Memory.SHARED) for name in ("full", "empty", "turns"))
ACC = buffer("acc", F32, 32, Memory.REGISTERS)


@dataclass
class Matmul:
    """Tiles of 64 by 64. A block has a row of tiles for each consumer, or one row that its consumers take in turns."""

    dtype: DType = BF16
    sizes: tuple = (200, 136, 200)
    boxes: bool = True  # or else the producer fills slots with moves
    group_products: bool = True
    transposed: bool = False  # the right operand has its unit stride along N
    cluster: int = 1
    pingpong: bool = False
    fault: str = ""

    def __post_init__(self):
        m, n, k = self.sizes
        self.line, self.rows = 128 // self.dtype.size, 64 if self.pingpong else 128
        self.box = 64 * self.line
        self.slot = self.box * (1 + self.rows // 64)
        self.block = var("block", ceildiv(as_expr(m), self.rows * self.cluster) * self.cluster)
        self.tile, self.step = var("tile", -(-n // 64)), var("step", -(-k // self.line))
        self.a, self.b = buffer("a", self.dtype, m * k), buffer("b", self.dtype, n * k)
        self.out = buffer("out", F32, m * n)
        self.ring = buffer("ring", self.dtype, SLOTS * self.slot, Memory.SHARED, 16 if self.fault == "loose" else 1024)
        self.staging = buffer("staging", F32, 8 * 16 * 32, Memory.SHARED, 1024)
        right = (n, k) if self.transposed else (k, n)
        self.maps = (
            TensorMap("a_map", self.a, ZERO, exprs(k, m), exprs(1, k), (self.line, self.rows)),
            TensorMap("b_map", self.b, ZERO, exprs(*right), exprs(1, right[0]), (self.line, 64 // self.cluster)),
            TensorMap("out_map", self.out, ZERO, exprs(n, m), exprs(1, n), (32, 16)),
        )
        self.count = self.tile * self.step.extent + self.step
        self.left = self.count % SLOTS * self.slot
        self.right = self.left + self.rows * self.line

    def unless(self, fault, *body):
        return () if self.fault == fault else body

    def swizzle(self, row, column, line=None):
        piece = (line or self.line) // 8
        return row * piece * 8 + xor(column // piece, row % 8) * piece + column % piece

    def producer(self):
        t, (m, n, k) = var("p", 1 if self.boxes and self.cluster == 1 else 128), self.sizes
        full, first, rank = place(FULL, self.count % SLOTS), equal(t, 0), self.block % self.cluster
        at_m, at_n, at_k = self.block * self.rows, self.tile * 64, self.step * self.line
        if self.boxes:
            part = rank * (64 // self.cluster)
            corner = (at_n, at_k + part) if self.transposed else (at_k, at_n + part)
            expected = (self.slot - self.box * (self.fault == "too few bytes")) * self.dtype.size
            shift = 64 * (self.fault == "shifted box")
            fill = [
                MbarrierArrive(full, first, expected=expected + 16 * (self.fault == "too many bytes")),
                TmaLoad(place(self.ring, self.left + shift), self.maps[0], (at_k, at_m), full, first),
                TmaLoad(place(self.ring, self.right + part * self.line), self.maps[1], corner, full, first, True),
            ]
        else:
            piece, fill = self.line // 8, []
            for source, start, top, rows, end in (
                (self.a, self.left, at_m, self.rows, m),
                (self.b, self.right, at_n, 64, n),
            ):
                i, e = var("i", rows // 16), var("e", piece)
                row, column = i * 16 + t // 8, t % 8 * piece
                to, inside = start + self.swizzle(row, column), less(top + row, end) & less(at_k + column, k)
                zeros = [
                    Store(self.ring, to + e, const(0, self.dtype), outside)
                    for outside in (less(end - 1, top + row), less(top + row, end) & less(k - 1, at_k + column))
                ]
                move = Move(self.ring, to, source, (top + row) * k + at_k + column, piece, inside)
                fill.append(loop(i, move, loop(e, *zeros)))
            fill.append(MbarrierArrive(full, ALWAYS, after_moves=self.fault != "moves not awaited"))
        wait = MbarrierWait(place(EMPTY, self.count % SLOTS), (self.count // SLOTS + 1) % 2)
        return WarpRole(t, (loop(self.tile, loop(self.step, *self.unless("producer does not wait", wait), *fill)),))

    def products(self, t):
        kk, top = var("kk", 4), ZERO if self.pingpong else t // 128 * 64
        along = kk * (self.line // 4)
        if self.group_products:
            right = Matrix(place(self.ring, self.right + along))
            if self.transposed:
                right = Matrix(place(self.ring, self.right + along * self.line), self.box)
            left = Matrix(place(self.ring, self.left + top * self.line + along))
            return (
                *(() if self.boxes else self.unless("no proxy fence", ProxyFence())),
                *self.unless("no begin", WgmmaFence()),
                loop(kk, Wgmma((place(ACC), place(ACC, 16)), left, right, 64)),
            )
        piece, lane, j, half = self.line // 8, t % 32, var("j", 4), var("half", 2)
        a, b = (buffer(name, self.dtype, piece, Memory.REGISTERS) for name in ("fa", "fb"))
        left = self.swizzle(top + t % 128 // 32 * 16 + lane % 16, along + lane // 16 * piece)
        right = self.swizzle(j * 16 + lane // 16 * 8 + lane % 8, along + lane // 8 % 2 * piece)
        if self.transposed:
            right = self.swizzle(along + lane % 16, j * 16 + lane // 16 * 8)
        inner = (
            Ldmatrix(place(b), place(self.ring, self.right + right), self.transposed),
            loop(half, Mma(place(ACC, j * 8 + half * 4), place(a).words(4), place(b, half * piece // 2).words(2))),
        )
        load_left = Ldmatrix(place(a), place(self.ring, self.left + left), False)
        return Declare(a), Declare(b), loop(kk, load_left, loop(j, *inner))

    def main_loop(self, t):
        def release(count):
            return MbarrierArrive(place(EMPTY, count % SLOTS), less(t % 32, self.cluster), t % 32)

        wait = self.unless(
            "consumer does not wait", MbarrierWait(place(FULL, self.count % SLOTS), self.count // SLOTS % 2)
        )
        if not self.group_products:
            fence = self.unless("loads not fenced", ProxyFence()) if self.boxes else ()
            sync = *fence, *self.unless("warp not gathered", Barrier(32, orders_copies=False))
            return (loop(self.step, *wait, *self.products(t), *sync, release(self.count)),)
        pending = WgmmaCommit(), WgmmaWait(2 if self.fault == "early release" else 1)
        last = WgmmaWait(0, self.unless("accumulators not named", ACC))
        return (
            loop(self.step, *wait, *self.products(t), *pending, If(less(0, self.step), (release(self.count - 1),))),
            *([Store(ACC, ZERO, const(0, F32), ALWAYS)] if self.fault == "touched in flight" else []),
            last,
            *self.unless("last slot kept", release((self.tile + 1) * self.step.extent - 1)),
        )

    def epilogue(self, t):
        half, r, lane, own = var("half", 2), var("r", 16), t % 32, t // 32 * 512
        at = self.swizzle(lane // 4 + r // 2 % 2 * 8, r // 4 * 8 + lane % 4 * 2 + r % 2, 32)
        corner = (self.tile * 64 + half * 32, self.block * self.rows + t % (self.rows * 2) // 32 * 16)
        return loop(
            half,
            *self.unless("staging rewritten", Barrier(32)),
            loop(r, Store(self.staging, own + at, load(ACC, half * 16 + r), ALWAYS)),
            *self.unless("staging not gathered", Barrier(32)),
            TmaStore(self.maps[2], corner, place(self.staging, own), equal(lane, 0)),
        )

    def consumer(self):
        t, r = var("c", 256), var("r", 32)
        body = self.main_loop(t)
        if self.pingpong:
            turn = MbarrierWait(place(TURNS, t // 128), (self.tile // 2 + t // 128 + 1) % 2)
            body = (
                *self.unless("out of turn", turn),
                *body,
                MbarrierArrive(place(TURNS, 1 - t // 128), equal(t % 32, 0)),
            )
        body = (Declare(ACC), loop(r, Store(ACC, r, const(0, F32), ALWAYS)), *body, self.epilogue(t))
        return WarpRole(t, (loop(self.tile, If(equal(self.tile % 2, t // 128) if self.pingpong else ALWAYS, body)),))

    def kernel(self):
        body = (
            MbarrierInit(FULL, 1 if self.boxes else 128),
            MbarrierInit(EMPTY, self.rows // 16 * self.cluster),
            MbarrierInit(TURNS, 4),
            Barrier(cluster=self.fault != "peer not started"),
            Specialise((self.consumer(), self.producer())),
            *self.unless("no last barrier", Barrier(cluster=self.fault != "peer not awaited")),
        )
        parameters, shared = (self.a, self.b, self.out), (self.ring, self.staging, FULL, EMPTY, TURNS)
        thread = var("thread", 384)
        written = frozenset([self.out])
        return Kernel("mm", parameters, written, (), self.block, thread, shared, (), body, self.cluster, self.maps)

    def run(self, seed=0, kernel=None):
        (m, n, k), generator = self.sizes, torch.Generator().manual_seed(0)
        a, b = (torch.randn(rows, k, generator=generator).to(getattr(torch, self.dtype.value)) for rows in (m, n))
        stored, out = b.T.contiguous() if self.transposed else b, torch.full((m, n), torch.nan)
        simulate(kernel or self.kernel(), seed)(int(self.block.extent), a.data_ptr(), stored.data_ptr(), out.data_ptr())
        return a, b, out


def truncated(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32) if x.dtype == torch.float32 else x


FORMS = [
    {},
    {"dtype": F16, "transposed": True},
    {"dtype": F32},
    {"cluster": 2},
    {"cluster": 2, "transposed": True, "pingpong": True},
    {"pingpong": True, "sizes": (70, 328, 40)},
    {"boxes": False},
    {"boxes": False, "group_products": False},
    {"boxes": False, "group_products": False, "dtype": F32},
    {"group_products": False, "transposed": True, "dtype": F16},
]


@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)), ids=str)
def test_a_pipelined_matmul(seed, form):
    a, b, out = Matmul(**form).run(seed)
    torch.testing.assert_close(out.double(), truncated(a).double() @ truncated(b).double().T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_no_order_upsets_a_right_kernel(seed):
    a, b, out = Matmul(sizes=(72, 136, 136), cluster=2, pingpong=True).run(seed)
    torch.testing.assert_close(out.double(), a.double() @ b.double().T, atol=1e-4, rtol=0)


def test_a_tensor_map_can_round_to_tf32():
    matmul = Matmul(F32, (64, 64, 32))
    matmul.maps = (*(replace(tensor, rounds=True) for tensor in matmul.maps[:2]), matmul.maps[2])
    *operands, out = matmul.run()
    a, b = (torch.ldexp((f * 2**11).round().double(), e - 11) for f, e in map(torch.frexp, operands))
    torch.testing.assert_close(out.double(), a @ b.T, atol=1e-5, rtol=0)


WARPS = {"boxes": False, "group_products": False}
FAULTS = {
    "early release": ({}, r"writes ring\[\d+\], in a race with a read by .* whose product may still be running"),
    "producer does not wait": ({}, r"writes ring\[\d+\], in a race with|already has all its arrivals"),
    "warp not gathered": (WARPS, r"writes ring\[\d+\], in a race with a read by block 0, thread"),
    "consumer does not wait": ({}, r"reads ring\[\d+\], (which is unwritten|.* may not have landed)"),
    "too few bytes": ({}, "may not have landed|which is unwritten|deadlock"),
    "moves not awaited": (WARPS, "whose asynchronous move is still in flight"),
    "too many bytes": (
        {},
        r"deadlock:\n.*thread 0 waits for full\[0\], whose phase 0 lacks 0 arrivals and 16 bytes\n  MbarrierWait",
    ),
    "last slot kept": ({}, r"(?s)deadlock:.*thread 256 waits for empty\[1\], whose phase 1 lacks 8 arrivals"),
    "touched in flight": ({}, r"writes acc\[0\], which a product may still be using"),
    "accumulators not named": ({}, r"reads acc\[0\], which a product may still be using"),
    "no begin": ({}, r"adds to acc\[0\], with no WgmmaFence"),
    "no proxy fence": ({"boxes": False}, r"reads ring\[\d+\], with no ProxyFence since a write"),
    "loads not fenced": ({"group_products": False}, r"writes ring\[\d+\], with no ProxyFence since a read"),
    "staging rewritten": ({}, r"writes staging\[\d+\], .* whose TmaStore may still be reading"),
    "staging not gathered": ({}, r"reads staging\[\d+\], in a race with a write"),
    "no last barrier": ({}, "exits while its shared memory may be in use by .* whose TmaStore may still be reading"),
    "peer not awaited": ({"cluster": 2}, r"block (\d) exits while its shared memory may be in use by block (?!\1)"),
    "peer not started": ({"cluster": 2}, r"uses full\[0\] of block \d, which may not have been started"),
    "out of turn": ({"pingpong": True}, "race|unwritten|deadlock|already has"),
    "shifted box": ({}, r"has a box at ring\[64\], which is misaligned for 1024 bytes"),
    "loose": ({}, "swizzles `ring`, which is not shared memory aligned to 1024 bytes"),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_noticed(fault, seed):
    form, message = FAULTS[fault]
    with pytest.raises(SimulationError, match=message):
        Matmul(sizes=(128, 128, 256), fault=fault, **form).run(seed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": as_expr(4)}, "starts at an address that is misaligned for 16 bytes"),
        ({"strides": exprs(1, 204)}, "has the strides (1, 204)"),
        ({"strides": exprs(8, 200)}, "has the strides (8, 200)"),
        ({"extents": exprs(200, 0)}, "has the extents (200, 0)"),
        ({"box": (32, 128)}, "has the box (32, 128)"),
        ({"box": (64, 264)}, "has the box (64, 264)"),
        ({"rounds": True}, "rounds bf16 to TF32"),
        ({"extents": exprs(200, 201)}, "reads a[40000], which is out of bounds"),
    ],
)
def test_a_bad_tensor_map_is_refused(change, message):
    matmul = Matmul()
    matmul.maps = (replace(matmul.maps[0], **change), *matmul.maps[1:])
    with pytest.raises(SimulationError, match=re.escape(message)):
        matmul.run()


B, T = var("b", 8), var("t", 64)
X, Y = buffer("x", F32, 512), buffer("y", F32, 512)
S, R = buffer("s", F32, 64, Memory.SHARED), buffer("r", F32, 2, Memory.REGISTERS)
PUBLISH = (Declare(R), Store(S, T, load(X, B * 64 + T), ALWAYS))
EVERYONE = Barrier(cluster=True)


def run(*body, blocks=8):
    x, y = torch.arange(512.0), torch.zeros(512)
    kernel = Kernel("probe", (X, Y), frozenset([Y]), (), B, T, (S, FULL), (), body, cluster=4)
    simulate(kernel)(blocks, x.data_ptr(), y.data_ptr())
    return x, y


def gather(ranks=4):
    rank = var("rank", ranks)
    add = Store(R, ZERO, apply("add", load(R, ZERO), load(R, as_expr(1))), ALWAYS)
    return (
        Store(R, ZERO, cast(const(0, F16), F32), ALWAYS),
        loop(rank, RemoteLoad(place(R, 1), place(S, T), rank), add),
        Store(Y, B * 64 + T, load(R, ZERO), ALWAYS),
    )


def test_a_sum_across_a_cluster():
    x, y = run(*PUBLISH, If(less(B % 4, 1), (EVERYONE,), (Barrier(), EVERYONE)), *gather(), EVERYONE)
    assert torch.equal(y.view(2, 4, 64), x.view(2, 4, 64).sum(1, keepdim=True).expand(2, 4, 64))


def test_a_barrier_of_a_warp_orders_its_lanes():
    x, y = run(*PUBLISH, Barrier(32), Store(Y, B * 64 + T, load(S, xor(T, 31)), ALWAYS))
    assert torch.equal(y, x.view(-1, 32).flip(1).flatten())


STARTED = (MbarrierInit(FULL, 1), Barrier())
CLUSTER_FAULTS = {
    "reads s[0], in a race with a write": [*PUBLISH, Barrier(), *gather(), EVERYONE],
    "exits while its shared memory may be in use": [*PUBLISH, EVERYONE, *gather()],
    "writes s[0], in a race with a read": [*PUBLISH, EVERYONE, *gather(), Barrier(), PUBLISH[1]],
    "reaches for rank 4 in a cluster of 4": [*PUBLISH, EVERYONE, *gather(5), EVERYONE],
    "waits for 256 threads, of which 192 came": [If(less(B % 4, 3), (EVERYONE,))],
    "reads s[32], in a race with a write": [*PUBLISH, Barrier(32), Store(R, ZERO, load(S, xor(T, 32)), ALWAYS)],
    "writes y[0], in a race with a write": [Store(Y, B % 4 * 64 + T, const(0, F32), ALWAYS), EVERYONE],
    "waits for 16 threads, which are not whole warps": [Barrier(16)],
    "thread 1 arrives at full[0], which already has all its arrivals": [*STARTED, MbarrierArrive(place(FULL), ALWAYS)],
    "which may not have been started": [MbarrierInit(FULL, 1), MbarrierWait(place(FULL), as_expr(1))],
    "uses full[2], which is out of bounds": [*STARTED, MbarrierWait(place(FULL, 2), ZERO)],
    "waits for the parity 2": [*STARTED, MbarrierWait(place(FULL), as_expr(2))],
    "waits for another mbarrier or phase than its neighbours": [*STARTED, MbarrierWait(place(FULL, T % 2), ZERO)],
    "shares out 64 threads as [128]": [Specialise((WarpRole(var("p", 128), ()),))],
}


@pytest.mark.parametrize("message", CLUSTER_FAULTS)
def test_a_fault_in_a_cluster_is_noticed(message):
    with pytest.raises(SimulationError, match=re.escape(message)):
        run(*CLUSTER_FAULTS[message])


def test_a_grid_is_whole_clusters():
    with pytest.raises(SimulationError, match="6 blocks of 64 threads, which are not whole clusters"):
        run(blocks=6)
