"""`ingot run` and `ingot.replace_inductor`."""

import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ingot
from ingot.frontend import backend
from ingot.frontend.switch import restore_inductor
from ingot.options import Options
from ingot.tools.cli import app


@pytest.fixture
def compiled(command, monkeypatch):
    """The options of each graph that Ingot compiles."""
    seen = []

    def compile_traced(traced, options, stock=backend.compile_traced):
        seen.append(options)
        return stock(traced, options)

    monkeypatch.setattr(backend, "compile_traced", compile_traced)
    return seen


def double(x):
    return x * 2


@pytest.mark.parametrize(
    "spelling",
    [
        "torch.compile(f)",
        "torch.compile(backend='inductor', dynamic=True)(f)",
        "torch._dynamo.optimize('inductor')(f)",
        "torch.compile(f, backend='ingot')",
    ],
)
def test_each_way_to_ask_for_inductor_gets_ingot(command, compiled, spelling):
    result = command("run", f"f = lambda x: x * 2\nprint({spelling}(torch.ones(2)).tolist())")
    assert (result.exit_code, result.output, len(compiled)) == (0, "[2.0, 2.0]\n", 1)


def test_another_backend_is_left_alone(command, compiled):
    result = command("run", "torch.compile(lambda x: x * 2, backend='eager')(torch.ones(2))")
    assert (result.exit_code, compiled) == (0, [])


def test_the_script_gets_its_arguments_and_gives_its_status(command):
    result = command("run", "import sys\nprint(__name__, sys.argv)\nsys.exit(3)", "--help", "-m", "--", "a b")
    assert (result.exit_code, result.output) == (3, "__main__ ['train.py', '--help', '-m', '--', 'a b']\n")


@pytest.mark.parametrize(("error", "status"), [("EOFError", 1), ("KeyboardInterrupt", 130)])
def test_a_traceback_starts_in_the_script(command, monkeypatch, error, status):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)  # a process group leaves its own behind
    result = command("run", f"raise {error}")
    assert result.exit_code == status
    assert result.output.splitlines() == [
        "Traceback (most recent call last):",
        '  File "train.py", line 2, in <module>',
        f"    raise {error}",
        error,
    ]


def test_the_script_is_the_main_module_wherever_it_goes(command):
    script = """
        import os, pickle
        class Settings: pass
        os.chdir("..")
        assert os.path.isfile(__file__) and type(pickle.loads(pickle.dumps(Settings()))) is Settings
    """
    assert command("run", script).exit_code == 0


def test_a_script_that_compiles_nothing_is_told_so(command):
    result = command("run", "raise SystemExit")
    assert result.exit_code == 0
    assert "compiled nothing" in result.output


def test_a_module_runs_and_a_missing_one_is_a_message(compiled):
    Path("some_job.py").write_text("import sys, torch\ntorch.compile(lambda x: -x)(torch.ones(2))\nprint(sys.argv[1:])")
    result = CliRunner().invoke(app, ["run", "-m", "some_job", "-x"], catch_exceptions=False)
    assert (result.output, len(compiled)) == ("['-x']\n", 1)
    for words in (["-m", "no_job"], ["-m", "no_job.train"], ["no_job.py"]):
        result = CliRunner().invoke(app, ["run", *words], catch_exceptions=False)
        assert result.exit_code and "no_job" in result.output


def test_a_launcher_is_sent_to_the_front():
    result = CliRunner().invoke(app, ["run", "torchrun", "--nproc-per-node=2", "train.py"])
    assert result.exit_code == 1
    assert "torchrun -m ingot run train.py" in result.output


def test_what_was_wrapped_earlier_is_switched_with_its_mode(compiled):
    earlier = torch.compile(double, mode="reduce-overhead")
    ingot.replace_inductor()
    assert earlier(torch.ones(2)).tolist() == [2, 2]
    assert [options.cuda_graphs for options in compiled] == [True]


def test_ingots_options_and_inductors_config_both_count(compiled):
    ingot.replace_inductor()
    with torch._inductor.config.patch({"fallback_random": True, "triton.cudagraphs": True}):
        torch.compile(double, options={"loss_rows": 8, "triton.cudagraphs": False})(torch.ones(2))
    assert compiled == [Options.resolve(given={"eager_random": True, "loss_rows": 8})]


def test_replacing_twice_is_replacing_once():
    stock = torch._TorchCompileInductorWrapper, torch._dynamo.lookup_backend("inductor")
    ingot.replace_inductor()
    ingot.replace_inductor()
    restore_inductor()
    assert (torch._TorchCompileInductorWrapper, torch._dynamo.lookup_backend("inductor")) == stock


def test_the_tools_follow_inductors_options_too(command):
    script = """
        f = lambda x: torch.nn.functional.dropout(x)
        def seeded(run):
            torch.manual_seed(0)
            return run(torch.ones(99))
        assert seeded(torch.compile(f, options={"fallback_random": True})).equal(seeded(f))
    """
    assert command("explain", script).exit_code == 0


@pytest.mark.slow
def test_the_script_imports_torch_first_so_its_variables_count(tmp_path):
    text = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        os.environ["TORCH_LOGS"] = "output_code"
        import torch
        torch.compile(lambda x: x.sin())(torch.ones(2))
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(text))
    done = subprocess.run([sys.executable, "-m", "ingot", "run", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Output code of ingot_sin" in done.stderr
    assert "compiled nothing" not in done.stderr and "Traceback" not in done.stderr


RANK = """
    import logging, os, torch

    def work(rank):
        logging.basicConfig(format=f"rank {rank}: %(message)s")
        logging.getLogger("ingot").setLevel(logging.INFO)
        assert torch.compile(lambda x: x * 2, options={"cache": False})(torch.ones(2)).tolist() == [2, 2]

    if __name__ == "__main__":
        work(os.environ["RANK"]) if "RANK" in os.environ else torch.multiprocessing.spawn(work, nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_each_rank_is_switched(tmp_path, launcher):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(RANK))
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting] * (launcher == "torchrun")
    words = [sys.executable, *torchrun, "-m", "ingot", "run", script]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank}: Planned a graph" in done.stderr for rank in range(2))
    assert "compiled nothing" not in done.stderr
