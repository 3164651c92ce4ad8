"""Tuning with a timer that says what the test wants. Kernels run in the simulator, where there are rival recipes."""

import logging
import subprocess
import sys

import pytest
import torch

import ingot.tuning
from ingot.errors import ScheduleError
from ingot.options import Options
from ingot.runtime.cache import DiskCache
from ingot.strategies import Recipe, automatic
from ingot.tuning import records, schedules, timing


class Clock:
    """The piece at `winner` takes `fast` seconds, and any other takes one."""

    def __init__(self, winner=1, fast=0.5, card="fake", ready=True):
        self.winner, self.fast, self.card, self.ready, self.races = winner, fast, card, ready, []

    def is_ready(self):
        return self.ready

    def seconds(self, works):
        self.races.append(len(works))
        return [self.time(at, work) for at, work in enumerate(works)]

    def time(self, at, work):
        return self.fast if at == self.winner else 1.0


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Compiles afresh, runs, compares with eager, and gives the description of the program."""

    def run(f, *args, clock=None, dynamic=False, tolerance=None, **options):
        programs = []
        with monkeypatch.context() as patch:
            tune = ingot.tuning.tune_graph
            patch.setattr(ingot.tuning, "tune_graph", lambda *given: programs.append(tune(*given)) or programs[-1])
            if clock:
                patch.setattr(timing, "timer_for", lambda device, machine: clock)
            torch.compiler.reset()
            options = {"autotune": True, "target": "sm_90a", "cache_dir": tmp_path} | options
            copies = [arg.clone() for arg in args]
            found = torch.compile(f, backend="ingot", options=options, dynamic=dynamic)(*args)
        torch.testing.assert_close((found, args), (f(*copies), tuple(copies)), atol=tolerance, rtol=tolerance)
        return programs[0].describe()

    return run


def total(x):
    return (x * 2).sum(1)


def rows():
    return torch.arange(4 * 512.0).reshape(4, 512) % 7


def schedule(description):
    return description.kernels[0].schedule


def test_the_fastest_recipe_wins_and_is_remembered_for_that_card_and_layout(tuned):
    default = schedule(tuned(total, rows()))
    x, state, first, second = rows(), torch.get_rng_state(), Clock(), Clock(winner=0)
    chosen = schedule(tuned(total, x, clock=first))
    assert chosen != default and len(first.races) == 1 and torch.equal(state, torch.get_rng_state())
    assert schedule(tuned(total, x, clock=second)) == chosen and not second.races
    assert schedule(tuned(total, x, clock=Clock(winner=0, card="another"))) == default
    tuned(total, rows().t().contiguous().t(), clock=second)
    assert second.races


def test_the_default_stays_after_a_small_gain_and_during_capture(tuned):
    default, capturing, close = schedule(tuned(total, rows())), Clock(ready=False), Clock(fast=0.99)
    assert schedule(tuned(total, rows(), clock=capturing)) == default and not capturing.races
    assert schedule(tuned(total, rows(), clock=close)) == default and close.races


def test_symbolic_sizes_and_updates_in_place(tuned, caplog):
    def f(x):
        return x.div_(x.sqrt().sum(1, keepdim=True))

    with caplog.at_level(logging.INFO, "ingot.tuning"):
        tuned(f, rows(), clock=Clock(), dynamic=True)
    assert "Chose" in caplog.text


def test_a_gather_is_not_timed(tuned):
    clock = Clock()
    tuned(lambda x, at: x[at - 200].sum(1), rows(), torch.tensor([201, 203]), clock=clock)
    assert not clock.races


def test_a_failing_candidate_is_skipped_with_its_reason(tuned, monkeypatch, caplog):
    def broken(s, problem):
        raise ScheduleError("no room")

    listed, clock = schedules.recipes, Clock()
    monkeypatch.setattr(schedules, "recipes", lambda *given: [listed(*given)[0], Recipe(broken), *listed(*given)[1:]])
    with caplog.at_level(logging.INFO, "ingot.tuning"):
        tuned(total, rows(), clock=clock)
    assert "Skipped broken()" in caplog.text and "no room" in caplog.text and "Chose" in caplog.text


def test_a_winner_with_wrong_results_is_refused(tuned, monkeypatch, caplog):
    default, load = schedule(tuned(total, rows())), schedules.TracedVariant.load

    def idle_unless_default(traced, compiled):
        is_default = compiled.result().schedule == str(automatic(traced.fusion, traced.target.machine))
        return load(traced, compiled) if is_default else lambda *arguments: None

    monkeypatch.setattr(schedules.TracedVariant, "load", idle_unless_default)
    assert schedule(tuned(total, rows(), clock=Clock())) == default
    assert "results differ" in caplog.text


def test_the_wall_clock_times_rivals_on_the_cpu(tuned, monkeypatch, caplog):
    listed = schedules.recipes
    monkeypatch.setattr(schedules, "recipes", lambda *given: [listed(*given)[0].but(lanes=n) for n in (16, 4)])
    with caplog.at_level(logging.DEBUG, "ingot.tuning"):
        tuned(total, rows(), target="cpu")
    assert "Seconds for" in caplog.text and "lanes=4" in caplog.text and "Skipped" not in caplog.text


@pytest.mark.parametrize(("library_seconds", "calls"), [(0.1, 1), (10.0, 0)])
def test_timing_chooses_between_the_library_and_our_matmul(tuned, monkeypatch, library_seconds, calls):
    class ByKind(Clock):
        def time(self, at, work):
            return library_seconds if work.func is torch.ops.aten.mm.default else 1.0

    listed = schedules.recipes
    monkeypatch.setattr(schedules, "recipes", lambda *given: listed(*given)[:1])
    a, b = (torch.arange(64 * 64).reshape(64, 64).remainder(n).bfloat16() for n in (3, 2))
    first, second = ByKind(), ByKind()
    for clock in (first, second):
        assert len(tuned(lambda a, b: a @ b.t(), a, b, clock=clock).library_calls) == calls
    assert first.races and not second.races


def test_each_matmul_takes_its_own_fastest_way(tuned, monkeypatch):
    class PaddedIsFastIfWide(Clock):
        def time(self, at, work):
            if work.func is not torch.ops.aten.mm.default:
                return 0.01
            width = work.args[1].shape[1]
            return 1.0 if (width % 8 == 0) == (width > 32) else 2.0

    def f(a, narrow, wide):
        return a @ narrow, a @ wide

    listed, clock = schedules.recipes, PaddedIsFastIfWide()
    monkeypatch.setattr(schedules, "recipes", lambda *given: listed(*given)[:1])
    args = [torch.arange(64 * n).reshape(64, n).remainder(3).bfloat16() for n in (64, 13, 43)]
    shapes = {buffer.shape for buffer in tuned(f, *args, clock=clock, matmul="library").buffers}
    assert (64, 48) in shapes and (64, 16) not in shapes and len(clock.races) == 1


def test_rivals_take_turns_and_an_outlier_does_not_count():
    order = []

    def laps(works):
        order.extend(names := [work() for work in works])
        return [100.0 if at == 2 else {"a": 2.0, "b": 1.0}[name] for at, name in enumerate(names)]

    assert timing.Timer("fake", laps).seconds([lambda: "a", lambda: "b"]) == [2.0, 1.0]
    assert order == ["a", "b"] * (1 + timing.LEAST_ROUNDS)


@pytest.mark.parametrize(
    "text",
    [
        b"{",
        b"[]",
        b'{"format": "ingot-tuning", "version": 0, "choice": []}',
        b'{"format": "ingot-tuning", "version": 1, "choice": [1]}',
    ],
)
def test_an_unreadable_record_is_a_miss(tmp_path, text):
    disk = DiskCache(tmp_path / "kernels")
    records.write(disk, "key", ["step"], {})
    assert records.read(disk, "key") == ["step"]
    disk.put("key", text)
    assert records.read(disk, "key") is None


def test_only_the_autotune_modes_tune():
    modes = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
    assert [Options.resolve(mode).autotune for mode in modes] == [False, False, True, True]


@pytest.mark.slow
def test_the_default_mode_does_not_import_tuning():
    code = "import sys, torch; torch.compile(torch.sin, backend='ingot')(torch.ones(3)); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ingot.compiler" in modules and "ingot.tuning" not in modules


@pytest.mark.gpu
def test_a_card_times_once_and_leaves_the_generator_alone(tuned, monkeypatch, caplog):
    x, state = torch.randn(2048, 4096, device="cuda"), torch.cuda.get_rng_state()
    with caplog.at_level(logging.DEBUG, "ingot.tuning"):
        first = tuned(lambda x: x.softmax(1), x, target="auto")
        assert "Seconds for" in caplog.text and "results differ" not in caplog.text
        caplog.clear()
        assert schedule(tuned(lambda x: x.softmax(1), x, target="auto")) == schedule(first)
        assert "Seconds" not in caplog.text
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_a_card_times_our_matmul_against_the_library(tuned, caplog):
    a, b = (torch.randint(-2, 3, (1490, 1490), device="cuda").bfloat16() for _ in range(2))  # sums are exact
    with caplog.at_level(logging.INFO, "ingot.tuning"):
        tuned(lambda a, b: ((a + 1) @ b).relu(), a, b, target="auto", tolerance=2**-6)
    assert all(f"{name!r}: " in caplog.text for name in ("auto", "ingot", "padded", "unpadded"))
    assert "results differ" not in caplog.text


@pytest.mark.gpu
def test_a_card_is_not_timed_during_capture():
    timer, x = timing.timer_for("cuda:0", None), torch.ones(8, device="cuda:0")
    assert timer.is_ready() and timer.seconds([x.neg])[0] > 0
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.neg()
        assert not timer.is_ready()
