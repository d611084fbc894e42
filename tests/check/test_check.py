"""`python -m fp8_compile.check`, with the CPU playing the card."""

import multiprocessing
import os
import pickle
import time
from functools import partial

import pytest
import torch

from fp8_compile.check import recipes, runner
from fp8_compile.config import devices
from fp8_compile.lowerings.matmul import small_batch

pytest.importorskip("triton")
import triton.testing
from simulator import simulate


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs it in this process, where the simulator is. Gives its status and its output."""

    def in_turn(jobs, _):
        sent = pickle.loads(pickle.dumps(jobs))
        return ((name, runner.attempt(job)) for name, job in sent.items())

    def once(step, return_mode):
        start = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - start)

    monkeypatch.setattr(runner, "_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(runner, "_card", lambda _: "A simulated card")
    monkeypatch.setattr(runner, "run_apart", in_turn)
    monkeypatch.setattr(runner, "all_cases", partial(runner.all_cases, thorough=False))
    monkeypatch.setattr(recipes, "FEATURES", 128)
    monkeypatch.setattr(recipes, "TOKENS", {"training": 128, "decoding": 16})
    for timer in ("do_bench", "do_bench_cudagraph"):
        monkeypatch.setattr(triton.testing, timer, once)
    return lambda: (runner.main(["--workers", "1"]), capsys.readouterr().out)


@pytest.mark.slow
def test_a_sound_card_passes(command, monkeypatch):
    chosen = [("blockwise", "training"), ("rowwise", "decoding")]
    assert set(chosen) < set(recipes.trials(devices.DEVICES["gfx942"]))
    monkeypatch.setattr(recipes, "trials", lambda _: chosen)
    with simulate("gfx942"):
        status, output = command()
    assert status == 0, output
    assert torch.__version__ in output and "A simulated card: gfx942" in output
    assert "not offered: there is no MXFP8 matmul for gfx942" in output
    assert "blockwise, training, 128 tokens" in output and "checks passed" in output


def test_it_goes_on_after_a_wrong_kernel(command, monkeypatch):
    right = small_batch.dequantize
    monkeypatch.setattr(small_batch, "dequantize", lambda *args: right(*args).roll(1, 0))
    with simulate("sm80"):
        status, output = command()
    assert status == 1 and "FAILED: dequantize. " in output and "Mismatched elements" in output
    assert "ok      weight_only, decoding" in output and "weight_only, decoding, 16" in output


def test_it_goes_on_after_a_timing_that_fails(command, monkeypatch, no_codegen):
    def cannot_capture(step, return_mode):
        raise RuntimeError("The capture failed.")

    trials = [("weight_only", "decoding"), ("rowwise", "training")]
    monkeypatch.setattr(runner, "all_cases", lambda _: {})
    monkeypatch.setattr(recipes, "trials", lambda _: trials)
    monkeypatch.setattr(triton.testing, "do_bench_cudagraph", cannot_capture)
    with simulate("sm90"):
        status, output = command()
    assert status == 1 and "FAILED: timing of weight_only, decoding. " in output, output
    assert "The capture failed." in output and "rowwise, training, 128 tokens" in output


def test_with_no_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runner.main([]) == 2
    output = capsys.readouterr().out
    assert "sees no GPU" in output and torch.__version__ in output


def test_an_unknown_gpu_runs_nothing(command, pretend_to_be):
    pretend_to_be("sm75")
    status, output = command()
    assert status == 2 and "no kernels for sm75, so nothing was run" in output


@pytest.mark.slow
def test_a_worker_may_fail_crash_or_hang(monkeypatch):
    others = multiprocessing.active_children()
    jobs = {"ends": partial(os._exit, 3), "passes": partial(str, 7), "raises": partial(int, "x")}
    found = dict(runner.run_apart(jobs, 1))
    assert not [x for x in multiprocessing.active_children() if x not in others]
    assert found["passes"] == (True, "7")
    assert not found["raises"].passed and "ValueError" in found["raises"].text
    assert found["ends"] == (False, "Its process ended with the status 3.")
    monkeypatch.setattr(runner, "_TIME_LIMIT", 0.2)
    monkeypatch.setattr(runner, "_TIME_TO_END", 0)
    ((_, verdict),) = runner.run_apart({"hangs": partial(time.sleep, 60)}, 1)
    assert verdict == (False, "It was stopped after 0.2 s.")
