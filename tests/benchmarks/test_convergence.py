"""The convergence benchmark, at a size that takes seconds."""

import csv
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from benchmarks import convergence
from benchmarks.convergence import Run, Size
from benchmarks.corpus import make_corpus

# So few that each byte is a token.
VOCABULARY = 257


def test_no_text_is_used_twice_and_whole_documents_are_held_out(tmp_path):
    letters = "abcdefghijklmnopqrstuvwxyz"
    with (tmp_path / "text.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([letter * 10] for letter in letters * 2)])
    corpus = make_corpus(tmp_path / "text.csv", VOCABULARY, 14, 3, batch=2, length=8)
    train, held_out = (part[..., :-1].flatten().bincount(minlength=VOCABULARY) for part in corpus)
    assert corpus.train.shape == (14, 2, 9) and corpus.held_out.shape == (3, 2, 9)
    # Token 0 ends a document.
    assert train[1:].max() == 10 and not (train * held_out)[1:].any()
    with pytest.raises(ValueError, match="too little text"):
        make_corpus(tmp_path / "text.csv", VOCABULARY, 15, 3, batch=2, length=8)


def test_text_that_cannot_be_read(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    for name, error in (("other.csv", "text column"), ("absent", "no file"), ("", "too little")):
        with pytest.raises(ValueError, match=error):
            make_corpus(tmp_path / name, VOCABULARY, 1, 1, batch=1, length=8)


def test_a_card_trains_no_recipe_that_it_only_emulates(pretend_to_be):
    pretend_to_be("sm90")
    native = set(convergence.training_recipes(torch.device("cuda")))
    assert {"rowwise", "tensorwise"} <= native and not {"weight_only", "mxfp8"} & native
    pretend_to_be("sm80")
    assert convergence.training_recipes(torch.device("cuda")) == []


@pytest.mark.slow
def test_a_recipe_follows_the_bf16_run_of_its_seed(no_codegen, tmp_path):
    size = Size(64, 64, 2, VOCABULARY, 4, 16, steps=10, held_out_steps=1, learning_rate=3e-3)
    for first in range(0, 800, 100):
        lines = (f"{x} squared is {x * x}." for x in range(first, first + 20))
        (tmp_path / f"{first}.txt").write_text("\n".join(lines))
    corpus = make_corpus(tmp_path, VOCABULARY, 10, 1, 4, 16)
    compile = torch.compile

    def only_fp8(function=None, **settings):
        if function is None:
            return lambda function: only_fp8(function, **settings)
        return compile(function, **settings) if settings.get("backend") == "fp8" else function

    with mock.patch.object(torch, "compile", only_fp8):
        bf16, other, fp8 = (
            convergence.train(run, size, corpus, "cpu", nullcontext())
            for run in (Run("bf16", 0), Run("bf16", 1), Run("rowwise", 0))
        )
    assert (bf16["fp8_matmuls"], fp8["fp8_matmuls"]) == (0, 2 * 21 + 2)
    assert bf16["losses"] != fp8["losses"] == pytest.approx(bf16["losses"], rel=0.004)
    assert other["losses"] != pytest.approx(bf16["losses"], rel=0.004)
    assert fp8["held_out_losses"][-1] < fp8["held_out_losses"][0] - 0.3
    assert convergence.table([bf16, fp8]).splitlines()[1].endswith("+0.00%")
