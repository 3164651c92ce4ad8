"""`ingot check` and `ingot minimize`, with wrong lowerings planted."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from ingot.frontend.rules.elementwise import element
from ingot.frontend.scalars import where
from ingot.frontend.trace import trace
from ingot.options import Options
from ingot.tools.check import Checker

GPT2 = """
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=67, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to({device!r})
    ids = torch.randint(67, (2, 8), device={device!r})
    torch.compile(model, backend="ingot")(ids, use_cache=False).logits.square().mean().backward()
"""
LAYER = """
    def layer(x, w, steps):
        steps.add_(1)
        hidden = torch.nn.functional.layer_norm(x @ w, [40])
        gated = hidden.tanh()
        return gated.softmax(-1), hidden.argmax(-1), hidden[1:].sum()

    x, w = (torch.randn(n, 40, device={device!r}, dtype=torch.{dtype}, requires_grad=True) for n in (9, 40))
    compiled = torch.compile(layer, backend="ingot", options={options})
    for _ in range(2):
        out, _, total = compiled(x, w, torch.zeros(3, device={device!r}))
        (out.square().sum() + total).backward()
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ops_in(path):
    return re.findall(r"= aten\.(\w+)", Path(path).read_text())


def assert_fails_until_mended(path, plant, op):
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(path)
    plant(op, None)
    runpy.run_path(path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_program_passes_and_a_wrong_lowering_is_named(command, plant, place, dtype):
    script = LAYER.format(device=place.device, dtype=dtype, options=place.options)
    right = command("check", script)
    assert right.exit_code == 0, right.output
    assert int(re.search(r"No kernel strays\. Graphs: 2, .* results: (\d+)", right.output)[1]) >= 12
    plant("tanh", "erf")
    wrong = command("check", script)
    assert wrong.exit_code == 1
    assert re.search(r"The kernel (ingot_mm_\w+ or )?ingot_\w*tanh\w* strays in call 1 of the forward", wrong.output)
    assert "train.py:6, in layer: gated = hidden.tanh()" in wrong.output


def test_a_fault_in_a_later_call_of_a_backward_is_found_though_the_script_catches_errors(command, plant):
    plant("sgn", "abs")
    result = command(
        "check",
        """
        f = torch.compile(lambda x: x.abs().sum(), dynamic=True)
        for x in torch.ones(4), torch.arange(6.0):
            try:
                f(x.requires_grad_()).backward()
            except Exception:
                pass
        """,
    )
    assert "strays in call 2 of the backward graph" in result.output
    assert "4 of 6 elements are off\n  worst    at [5]: Ingot 5.0, eager 1.0, float64 1.0" in result.output


@pytest.mark.parametrize(
    ("op", "wrong", "f"),
    [
        ("amax", "amin", "x.amax(1).gt(0)"),
        ("gt", "lt", "x > 0"),
        ("mul", "div", "x.mul_(3)"),
        ("log", "log1p", "x.mul(0).log()"),
        ("index_add", "index_copy", "x.index_add(0, torch.arange(30), x.exp())"),
        ("flip", "clone", "x.flip(0).sort().values"),
    ],
)
def test_other_kinds_of_result_are_judged(command, plant, op, wrong, f):
    plant(op, (lambda site, x, _: site.map(lambda at: element(x, at, x.dtype))) if wrong == "clone" else wrong)
    assert "strays in call 1" in command("check", f"torch.compile(lambda x: {f})(torch.randn(30, 50))").output


def test_scans_and_scatters_raise_no_false_alarm(command, place):
    script = f"""
        def f(x, cache, at):
            cache.index_copy_(0, at[:1], x[:1] * 2)
            twice = x.sort().values.index_add(0, at, x.cumsum(1)).index_add(0, at, x)
            return twice + cache, x.exp().scatter_reduce(0, at[:, None].expand(6, 6), x, "mean")

        x = torch.randn(6, 6, device={place.device!r})
        torch.compile(f, backend="ingot", options={place.options})(x, x + 1, x[0].gt(0).long())
    """
    assert command("check", script).output.startswith("No kernel strays")


@pytest.mark.parametrize("seed", [2, 34])
def test_sums_that_cancel_do_not_stray(command, place, seed):
    torch.manual_seed(seed)
    f = "lambda x: ((x - x.mean()).sum(), (x - x.mean(1, keepdim=True)).sum(1))"
    script = f"torch.compile({f}, backend='ingot', options={place.options})(torch.randn(3, 5000).to({place.device!r}))"
    assert command("check", script).exit_code == 0


@pytest.mark.parametrize("device", DEVICES)
def test_gpt2_is_shrunk_to_the_wrong_op(command, plant, device):
    plant("tanh", "erf")
    result = command("minimize", GPT2.format(device=device))
    assert re.search(r"The kernel ingot_\w*tanh\w* strays.*\n.*transformer\.h\.0\.mlp\.act", result.output)
    assert "activations.py" in result.output
    assert ops_in("minimized.py") == ["tanh"]
    assert not list(Path().glob("*.pt"))
    assert_fails_until_mended("minimized.py", plant, "tanh")


@pytest.mark.slow
@pytest.mark.parametrize(("op", "wrong"), [("tanh_backward", "sigmoid_backward"), ("rsqrt", "sqrt"), ("sum", "amax")])
def test_gpt2_is_shrunk_for_other_faults(command, plant, op, wrong):
    plant(op, wrong)
    command("minimize", GPT2.format(device="cpu"))
    assert ops_in("minimized.py") == [op]
    assert_fails_until_mended("minimized.py", plant, op)


def test_data_is_kept_only_on_request(command, plant):
    def wrong_for_one_value(site, x):

        return site.map(lambda at: where(element(x, at, x.dtype) >= 123456.0, 0.0, -element(x, at, x.dtype)))

    plant("neg", wrong_for_one_value)
    script = "torch.compile(lambda x: x.clamp(max=1e6).neg().exp2())(torch.tensor([1.0, 123456.0]))"
    assert command("minimize", script).exit_code == 0
    assert "12345" not in Path("minimized.py").read_text()
    assert not list(Path().glob("*.pt"))
    assert "minimized.pt, which holds your data" in command("minimize --with-data", script).output
    assert_fails_until_mended("minimized.py", plant, "neg")


def test_a_script_with_nothing_wrong_is_not_shrunk(command):
    result = command("minimize", "torch.compile(torch.sin)(torch.ones(2))")
    assert result.exit_code == 1 and "nothing to shrink" in result.output
    assert not Path("minimized.py").exists()


CASES = runpy.run_path(Path(__file__).parents[1] / "cases" / "regressions.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("case_")])
def test_programs_that_compilers_get_wrong_raise_no_false_alarm(name, place):
    checker, options = Checker(), Options.resolve(given=place.options)
    f, calls = CASES[name](place.device)

    def backend(gm, inputs):
        return trace(gm, inputs, lambda traced: checker(traced, options), options=options)

    compiled = torch.compile(f, backend=backend, fullgraph=True, dynamic=getattr(f, "dynamic", None))
    for arguments in calls:
        compiled(*arguments)
    assert checker.graphs


def test_a_wrong_write_to_part_of_an_argument_is_named(command, plant):
    script = """
        def f(cache, x):
            cache[3] = x.tanh()
            cache[5] += x

        torch.compile(f, backend="ingot")(torch.zeros(64, 1024), torch.randn(1024))
    """
    assert command("check", script).exit_code == 0
    plant("tanh", "erf")
    assert re.search(r"The kernels? ingot_\w*tanh", command("check", script).output)
