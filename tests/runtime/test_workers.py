"""Worker processes print a large graph's kernels, and nothing depends on their working."""

import os
import subprocess
import sys
import time

import pytest
import torch

import ingot
from ingot import compiler
from ingot.runtime.workers import Workers


def layers(x, w):
    return (x @ w).relu().softmax(-1).cumsum(0), x.sum(0)


@pytest.fixture
def started(monkeypatch):
    """The processes that any graph now starts."""
    found, popen = [], subprocess.Popen
    monkeypatch.setattr(compiler, "LEAST_NODES_FOR_WORKERS", 0)
    monkeypatch.setattr(compiler, "usable_cores", lambda: 4)
    monkeypatch.setattr(subprocess, "Popen", lambda *given, **rest: found.append(popen(*given, **rest)) or found[-1])
    return found


def sources(target="sm_90a"):
    args = torch.ones(64, 64).bfloat16(), torch.ones(64, 128).bfloat16()
    return [each.source for each in ingot.explain(layers, *args, target=target, options={"cache": False}).kernels]


def test_workers_print_the_same_kernels_and_then_end(request, monkeypatch):
    expected = sources()
    started = request.getfixturevalue("started")
    monkeypatch.setattr(compiler, "prepare", None)
    assert sources() == expected and len(expected) > 1
    assert len(started) == 2 and all(worker.wait(30) is not None for worker in started)


@pytest.mark.parametrize("python", ["/bin/false", "/bin/echo", "/no/such/python", None])
def test_without_a_usable_python_the_kernels_are_printed_here(request, monkeypatch, tmp_path, python):
    expected = sources()
    request.getfixturevalue("started")
    if python:
        (tmp_path / "python").symlink_to(python)
    monkeypatch.setattr(sys, "executable", python and str(tmp_path / "python"))
    assert sources() == expected


def test_an_application_that_embeds_python_is_not_started(started, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert sources() and not started


def test_a_cpus_kernels_start_no_process(started):
    assert sources("cpu") and not started


def test_closing_leaves_a_worker_for_a_call_that_is_slow_to_take_one(monkeypatch):
    call = Workers._call
    monkeypatch.setattr(Workers, "_call", lambda *given: time.sleep(0.5) or call(*given))
    workers = Workers(2, "math")
    answer = workers.submit(abs, -3)
    workers.close()
    assert answer.result(60) == 3


def test_a_call_that_fails_spoils_no_other():
    workers = Workers(1, "ingot.codegen")
    calls = [(int, "x"), (int, "7"), (eval, "'torch' in __import__('sys').modules"), (os._exit, 1), (int, "8")]
    answers = [workers.submit(*call) for call in calls]
    workers.close()
    assert [each.result() for each in answers] == [None, 7, False, None, None]
    assert workers.submit(time.time) is None
