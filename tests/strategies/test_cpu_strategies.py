"""The CPU's strategies give eager's values on each instruction set, with sizes that no tile divides."""

from dataclasses import replace

import emulated
import pytest
import torch
import torch.nn.functional as F

import ingot
import ingot.compiler
from ingot.strategies import recipes
from ingot.targets.cpu import AVX2, AVX512, NEON, SSE2, CpuTarget, Isa

BF16, I8, U8 = torch.bfloat16, torch.int8, torch.uint8


def numbers(*shape):
    """A last item that is a dtype gives the type."""
    *shape, dtype = shape if isinstance(shape[-1], torch.dtype) else (*shape, torch.float32)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype) if dtype.is_floating_point else (values * 50).long().to(dtype)


def rotate(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def both_ways(x, y):
    return x - (x * y).mean(1, keepdim=True), (x * y).sum(0)


def many_ways(x):
    return x.sum(1), *((x * n).sum(0) for n in (1, 2, 3))


def int4_linear(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, 32)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def gathered_across(x, table, index):
    return x + table.gather(2, index.abs().clamp(max=39)).mT


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


# The strategy, the function, and the shapes of its arguments.
CASES = {
    "long odd rows": ("flat", lambda x, b: F.gelu(x + b), [(7, 1031), (1031,)]),
    "short odd rows": ("flat", lambda x, b: (x + b, (x * b).to(BF16)), [(3, 70, 49), (70, 1)]),
    "groups": ("flat", lambda x, g, c: x * g + c, [(37, 7, 10), (7, 1), (7, 10)]),
    "halves": ("flat", rotate, [(5, 9, 128), (9, 128), (9, 128)]),
    "colours": ("flat", lambda x, b: x.permute(0, 2, 1).contiguous() + b, [(2, 3, 331), (3,)]),
    "nibbles": ("flat", lambda x: torch.stack([x >> 4, x & 15], -1) * 2, [(1003, U8)]),
    "transposed read": ("transposed", lambda x, y: x + y.t(), [(150, 301), (301, 150)]),
    "transposed write": ("transposed", lambda x, y: (x + y.t(), y * 2 + x.t()), [(70, 131), (131, 70)]),
    "transposed halves": ("transposed", lambda x: x.transpose(1, 2).contiguous(), [(3, 75, 70, BF16)]),
    "transposed gather": ("transposed", gathered_across, [(2, 70, 75), (2, 75, 40), (2, 75, 70, torch.int64)]),
    "transposed pairs": ("blocked", lambda x: x.transpose(0, 1).contiguous(), [(75, 141, 2)]),
    "transposed triples": ("blocked", lambda x, y: y + x.transpose(1, 2), [(2, 70, 37, 3), (2, 37, 70, 3)]),
    "pieces": ("flat", lambda x, y: torch.cat([x * 2, y.relu(), -x], 1), [(5, 301, BF16), (5, 200, BF16)]),
    "padding": ("flat", lambda x: F.pad(x, (3, 0)) + F.pad(x, (1, 2), value=1), [(5, 1001)]),
    "long rows": ("rows", lambda x: (x.softmax(1), x.argmax(1)), [(5, 9001)]),
    "distant rows": ("distant_rows", lambda x, w, b: F.linear(x, w, b).relu(), [(1, 1101), (301, 1101), (301,)]),
    "distant places": ("distant_rows", lambda x: x[:, :-1].max(2), [(3, 101, 301)]),
    "rows of runs": ("rows", lambda x: x - x.mean((0, 2), keepdim=True), [(70, 5, 49)]),
    "short rows": ("short_rows", lambda x: (x.softmax(1), x.amax(1)), [(45, 197)]),
    "short rows of halves": ("short_rows", lambda x: F.layer_norm(x, (10,)), [(3, 37, 10, BF16)]),
    "split rows": ("split_rows", lambda x: (x + 1, x.mean(1), x.argmax(1)), [(2, 70_001)]),
    "rows and columns": ("rows_and_columns", both_ways, [(301, 200), (301, 200)]),
    "more columns than the stack holds": ("rows_and_columns", many_ways, [(19, 8001, torch.float64)]),
    "columns": ("columns", lambda x: x.softmax(1), [(2, 301, 75)]),
    "rolled columns": ("columns", lambda x: x.roll(-3, 1).sum(0), [(301, 75)]),
    "scattered results": ("columns", lambda x: x.sum(1).t().contiguous(), [(33, 10, 2101)]),
    "shared columns": ("columns", lambda x, y: ((x * y).mean(0), x.var(0), x.max(0)), [(9001, 37), (37,)]),
    "dot products": ("dot_products", swiglu, [(7, 1100), (301, 1100), (301, 1100)]),
    "dot products of halves": ("dot_products", F.linear, [(16, 300, BF16), (301, 300, BF16), (301, BF16)]),
    "long dot products": ("dot_products", F.linear, [(3, 100_003), (5, 100_003)]),
    "transposed operand": ("dot_products", torch.bmm, [(2, 301, 200), (2, 200, 10)]),
    "int4": ("dot_products", int4_linear, [(5, 320), (301, 160, U8), (301, 10, 1)]),
    "distances": ("dot_products", lambda a, b: (a[:, None] - b).square().sum(-1), [(37, 70), (45, 70)]),
    "outer products": ("outer_products", lambda x, w, b: torch.addmm(b, x, w).relu(), [(13, 301), (301, 403), (403,)]),
    "long outer products": ("outer_products", torch.mm, [(2, 40_001), (40_001, 13)]),
    "int8": ("outer_products", lambda x, w, scales: x @ (w.float() * scales), [(4, 301), (301, 403, I8), (403,)]),
    "one row": ("columns", torch.mm, [(1, 301), (301, 403)]),
}
QUICK = ("long odd rows", "transposed read", "pieces", "short rows", "rows and columns", "int4", "long outer products")
ISAS = {"host": None, "sse2": SSE2, "avx2": AVX2, "avx512": AVX512, "aarch64": NEON}


class BuiltOnly(CpuTarget):
    def load(self, kernel, binary):
        pytest.skip(f"compiled for {self.isa.triple} {self.isa.cpu}, which no CPU or emulator here can run")


def target_for(isa, folder):
    if isa is None or isa.runs_on(Isa.host()):
        return CpuTarget(isa)
    return emulated.EmulatedTarget(folder) if isa is NEON and all(emulated.TOOLS) else BuiltOnly(isa)


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """Compiles for an instruction set and three cores, as if nothing fitted a cache. Returns the recipes taken."""

    def install(name, choice=0):
        target, taken = target_for(ISAS[name], tmp_path), []
        kernels = target.machine.kernels
        uncached = replace(kernels.traffic, least_streamed_caches=0, least_prefetched_l2s=0)
        target.machine = replace(target.machine, cores=3, kernels=replace(kernels, traffic=uncached))

        def automatic(fusion, machine):
            found = recipes(fusion, machine)
            taken.append(found[min(choice, len(found) - 1)])
            return taken[-1].schedule(fusion, machine)

        monkeypatch.setattr(ingot.compiler, "automatic", automatic)
        monkeypatch.setattr(ingot.compiler, "target_for", lambda device, name: target)
        monkeypatch.setenv("PATH", "")  # so that no C compiler can be found
        return taken

    return install


def check(f, arguments, dynamic=False):
    """Against float64, to a few roundings of the largest result."""
    options = {"cache": False, "matmul": "ingot" if dynamic else "auto"}  # symbolic rows would go to the library
    actual = torch.compile(f, backend="ingot", options=options, dynamic=dynamic, fullgraph=True)(*arguments)
    exact = f(*(a.double() if a.dtype is torch.float32 else a for a in arguments))
    for found, wanted in zip(*map(torch.utils._pytree.tree_leaves, (actual, exact)), strict=True):
        tolerance = 4 * torch.finfo(found.dtype).eps * wanted.abs().max().item() if found.is_floating_point() else 0
        torch.testing.assert_close(found, wanted, rtol=0, atol=max(tolerance, 1e-9), check_dtype=False)


def quick_if(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "isa"),
    [quick_if(isa == "host" or (name in QUICK and isa != "sse2"), name, isa) for name in CASES for isa in ISAS],
)
def test_the_rules_choice(name, isa, chosen):
    strategy, f, shapes = CASES[name]
    taken = chosen(isa)
    check(f, [numbers(*shape) for shape in shapes])
    assert strategy in [recipe.strategy.__name__ for recipe in taken]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("choice", "dynamic"), [(0, True), (1, False), (2, False)])
def test_symbolic_sizes_and_alternatives(name, choice, dynamic, chosen):
    _, f, shapes = CASES[name]
    chosen("host", choice)
    check(f, [numbers(*shape) for shape in shapes], dynamic)


@pytest.mark.parametrize(("shape", "dim"), [((3_000_001,), 0), ((40, 60_001), 1), ((200_001, 20), 0)])
def test_a_sum_of_equal_terms_is_as_exact_as_eagers(shape, dim):
    x = torch.full(shape, 0.1)
    errors = [
        (f(x, dim) / x.double().sum(dim) - 1).abs().max()
        for f in (torch.compile(lambda x, d: x.sum(d), backend="ingot"), torch.sum)
    ]
    assert errors[0] <= max(2 * errors[1], 4 * torch.finfo(x.dtype).eps)


def test_equal_odd_rows_give_equal_bits(chosen):
    chosen("host")
    result = torch.compile(lambda x: x.softmax(1), backend="ingot", options={"cache": False})(
        numbers(1031).repeat(17, 1)
    )
    assert (result == result[0]).all()


@pytest.mark.parametrize(
    ("rows", "width", "options", "calls"),
    [
        (16, 512, {}, 0),
        (17, 512, {}, 1),
        (4, 64, {}, 1),
        (4, 512, {"matmul": "library"}, 1),
        (40, 64, {"matmul": "ingot"}, 0),
    ],
)
def test_only_thin_products_of_large_weights_leave_the_library(rows, width, options, calls):
    report = ingot.explain(F.linear, numbers(rows, 256), numbers(width, 256), options=options)
    assert len(report.library_calls) == calls


@pytest.mark.parametrize("shape", [(30,), (20, 1), (20, 30)])
def test_the_kernel_behind_a_librarys_product_adds_its_bias(shape):
    def f(bias, x, w):
        return torch.addmm(bias, x, w).relu()

    arguments = numbers(*shape), numbers(20, 40), numbers(40, 30)
    check(f, arguments)
    assert "aten.addmm.default" in ingot.explain(f, *arguments).kernels[0].ops


def test_streaming_and_reading_ahead_reach_the_code():
    s = ingot.Schedule(lambda x: x + 1, x := numbers(1003))
    (added,) = s.stages
    added.split(0, 32)
    added.vectorize(1)
    added.stream()
    added.read_ahead("in0", 2**30, pages=8)
    kernel = s.compile()
    assert "llvm.prefetch" in kernel.source and ("nontemporal" in kernel.source or Isa.host().is_arm)
    assert torch.equal(kernel(x), x + 1)


@pytest.mark.parametrize(
    ("target", "step", "message"),
    [
        ("cpu", lambda added, total: added.stream(), "a stage that is an output"),
        ("cpu", lambda added, total: total.read_ahead("in0", 64), "an input that it loads"),
        ("cpu", lambda added, total: added.read_ahead("in0", 64, 3), "1, 2, 4, 8 or 16 pages"),
        ("sm_90a", lambda added, total: total.stream(), "takes the CPU"),
        ("sm_90a", lambda added, total: added.read_ahead("in0", 64), "takes the CPU"),
    ],
)
def test_refusals(target, step, message):
    s = ingot.Schedule(lambda x: (x + 1).sum(1), numbers(4, 64), target=target)
    with pytest.raises(ingot.ScheduleError, match=message):
        step(*s.stages)


def test_short_rows_are_updated_after_their_last_load():
    def f(x, y):
        return (x.mul_(2) - y).softmax(1)

    ours, theirs, y = numbers(30, 37), numbers(30, 37), numbers(37)
    torch.testing.assert_close((torch.compile(f, backend="ingot")(ours, y), ours), (f(theirs, y), theirs))
