"""The ways to spell a matmul, and what shares its kernel."""

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import FORMS, assert_right, precision, product_stages

import ingot
from ingot.frontend.trace import trace
from ingot.ir.contractions import Role
from ingot.ir.graph import Call
from ingot.ir.plan import Launch
from ingot.machines import gpu_tables
from ingot.plan import make_plan

M, N, K = 72, 80, 88


def swiglu_of_one_weight(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def project(x, q, k, v, bias):
    return F.linear(x, q, bias), F.linear(x, k), F.linear(x, v).relu()


def with_bias_gradient(a, b):
    y = (a @ b).relu()
    return y, y.sum(0)


# The function, how many products its one kernel has, and the shapes of its arguments.
PATTERNS = {
    "swiglu": (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), 2, (M, K), (N, K), (N, K)),
    "linear_gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), 1, (3, 24, K), (N, K), (N,)),
    "linear_residual": (lambda x, w, b, r: F.linear(x, w, b) + r, 1, (M, K), (N, K), (N,), (M, N)),
    "summed": (lambda a, b, c, d: a @ b + c @ d, 2, (M, K), (K, N), (M, 16), (16, N)),
    "broadcast_sum": (lambda a, b: (a[:, None, :] * b[None]).sum(-1), 1, (M, K), (N, K)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), 1, (M, N), (M, K), (K, N)),
    "bmm": (torch.bmm, 1, (2, M, K), (2, K, N)),
    "baddbmm": (torch.baddbmm, 1, (2, M, N), (2, M, K), (2, K, N)),
    "permuted_einsum": (lambda x, w: torch.einsum("bsk,nk->sbn", x, w).contiguous(), 1, (3, 24, K), (N, K)),
    "chunked_weight": (swiglu_of_one_weight, 2, (M, K), (2 * N, K)),
    "unequal_qkv": (project, 6, (M, K), (4 * N, K), (N, K), (N, K), (4 * N,)),
    "widths_with_a_common_part": (project, 7, (M, K), (72, K), (48, K), (48, K), (72,)),
    "cast_weight": (lambda x, w: F.linear(x, w.to(torch.int8).to(x.dtype)), 1, (M, K), (N, K)),
}
PLACES = [("cpu", "sm_90a"), *(pytest.param("cuda", target, marks=pytest.mark.gpu) for target in ("auto", "sm_80"))]


def tensors(shapes, device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def compiled(f, target, **keywords):
    return torch.compile(lambda *args: f(*args), backend="ingot", options={"target": target}, **keywords)


@pytest.mark.parametrize(("device", "target"), PLACES)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_one_kernel_on_tensor_cores(steering, name, device, target):
    f, count, *shapes = PATTERNS[name]
    args = tensors(shapes, device)
    report = ingot.explain(f, *args, target=target)
    assert (len(report.kernels), report.library_calls) == (1, [])
    assert len(product_stages(steering.schedules[0])) == count
    assert_right(compiled(f, target)(*args), f, args)


def test_batch_and_sequence_are_one_m(steering):
    f, _, *shapes = PATTERNS["permuted_einsum"]
    steering.knobs = FORMS["cooperative"]
    ingot.explain(f, *tensors(shapes), target="sm_90a")
    (stage,) = product_stages(steering.schedules[0])
    assert Role.BATCH not in stage.schedule.roles.values()
    (blocks,) = (loop for loop, axis in stage.bindings.items() if axis == "block.x")
    assert int(blocks.extent) == 2  # all 3 * 24 rows fit in one tile, and the 80 columns take two


@pytest.mark.parametrize(("device", "target"), PLACES)
@pytest.mark.parametrize("f", [with_bias_gradient, lambda a, b: (a @ b).square().sum(1)], ids=["columns", "rows"])
def test_an_epilogue_can_reduce(steering, f, device, target):
    args = tensors([(200, K), (K, 136)], device)
    assert_right(compiled(f, target)(*args), f, args)
    assert any(stage.combiner and not stage.tensorized for stage in steering.schedules[0].stages)


@pytest.mark.parametrize(("device", "target"), PLACES)
def test_m_can_be_symbolic(steering, device, target):
    f, _, *shapes = PATTERNS["linear_residual"]
    run = compiled(f, target)
    for rows in (130, 65, 257):
        args = tensors([(rows, K), *shapes[1:3], (rows, N)], device)
        for rowed in (args[0], args[3]):
            torch._dynamo.mark_dynamic(rowed, 0)
        assert_right(run(*args), f, args)
    assert len(steering.schedules) == 1


def test_float32_uses_tensor_cores_only_where_tf32_is_allowed(steering):
    args = tensors([(M, K), (K, N)], dtype=torch.float32)
    with precision("highest"):
        assert "wgmma" not in "".join(k.source for k in ingot.explain(torch.mm, *args, target="sm_90a").kernels)
    assert "tf32" in ingot.explain(torch.mm, *args, target="sm_90a").kernels[0].source


def test_the_library_can_be_chosen():
    f, _, *shapes = PATTERNS["swiglu"]
    report = ingot.explain(f, *tensors(shapes), target="sm_90a", options={"matmul": "library"})
    assert (len(report.kernels), len(report.library_calls)) == (1, 2)


@pytest.mark.parametrize(
    ("m", "widths", "k", "is_ours"),
    [
        (8192, [1024], 512, True),
        (2048, [1024, 256, 256], 4096, True),
        (8192, [640], 1024, False),  # its last wave is mostly idle
        (8192, [1024], 256, True),  # the library would take the host longer than the card
        (512, [512], 512, True),
        (256, [6144], 4096, False),  # ours would take as long as that call
        (65536, [1024], 256, False),
        (8192, [4096], 4096, False),
    ],
)
def test_a_plain_product_is_ours_where_the_gap_before_the_library_counts(m, widths, k, is_ours):
    def build(traced):
        plans.append(make_plan(traced.graph, lambda _: gpu_tables()["sm_90a"]))
        return lambda _: [None] * len(widths)

    plans, (x, *weights) = [], (torch.empty(rows, k, dtype=torch.bfloat16) for rows in (m, *widths))
    torch.compile(lambda: [x @ w.T for w in weights], backend=lambda gm, inputs: trace(gm, inputs, build))()
    assert [isinstance(step, Launch) for step in plans[0].steps if isinstance(step, Launch | Call)] == [is_ours]


@pytest.mark.parametrize(("rows", "width", "rank"), [(8192, 2048, 16), (16384, 1024, 8), (4096, 2048, 32)])
def test_a_low_rank_update_is_not_stored(rows, width, rank):
    def f(x, w, down, up):
        return x @ w.T + 2 * (x @ down.T @ up.T)

    with torch.device("meta"):
        shapes = (rows, width), (width, width), (rank, width), (width, rank)
        report = ingot.explain(f, *(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes), target="sm_90a")
    assert [buffer.shape for buffer in report.buffers if rank not in buffer.shape] == []
