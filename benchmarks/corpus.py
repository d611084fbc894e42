"""Real text as batches of tokens, none used twice, with whole documents held out."""

import csv
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

END = "<|end|>"
# A longer file is cut here, so that no one document is much of the text.
LONGEST_DOCUMENT = 2**16
# More than a token of prose or code takes on average.
CHARACTERS_PER_TOKEN = 6
TOKENIZER_DOCUMENTS = 5000


class Corpus(NamedTuple):
    """Each is [batches, sequences, length + 1]: inputs, and the token that follows the last."""

    train: Tensor
    held_out: Tensor


def read_documents(source: Path | None, characters: int) -> list[str]:
    """Distinct documents in a seeded random order, until there are so many characters or no more.

    `source` is a CSV file with a `text` column, or a folder of `.txt` and `.py` files. The default
    is the Python sources of the standard library and the installed packages.
    """
    documents: dict[str, None] = {}
    for text in _texts(source):
        text = text[:LONGEST_DOCUMENT]
        if text.strip() and text not in documents:
            documents[text] = None
            characters -= len(text)
            if characters <= 0:
                break
    return list(documents)


def _texts(source: Path | None) -> Iterator[str]:
    def shuffled(items: list) -> list:
        return random.Random(0).sample(items, len(items))

    if source is None or source.is_dir():
        folders = [source] if source else map(sysconfig.get_path, ("stdlib", "purelib"))
        suffixes = (".txt", ".py") if source else (".py",)
        files = {x for folder in folders for s in suffixes for x in Path(folder).rglob(f"*{s}")}
        for file in filter(Path.is_file, shuffled(sorted(files))):
            yield file.read_text("utf-8", errors="replace")
        return
    if not source.is_file():
        raise ValueError(f"there is no file or folder {source}")
    with source.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        try:
            rows = csv.DictReader(file, restval="")
            if "text" not in (rows.fieldnames or ()):
                raise ValueError(f"{source} is neither a folder nor a CSV file with a text column")
            yield from shuffled([row["text"] for row in rows])
        except csv.Error as error:
            raise ValueError(f"{source} cannot be read as CSV: {error}") from None


def make_corpus(
    source: Path | None, vocabulary: int, steps: int, held_out_steps: int, batch: int, length: int
) -> Corpus:
    """The tokenizer is a byte-level BPE, trained on the spot."""
    needed = (steps + held_out_steps) * batch * length
    documents = read_documents(source, needed * CHARACTERS_PER_TOKEN + 2 * LONGEST_DOCUMENT)
    tokenizer = ByteLevelBPETokenizer()
    # The held-out documents are the first.
    sample = documents[len(documents) // 2 :][:TOKENIZER_DOCUMENTS]
    tokenizer.train_from_iterator(sample, vocabulary, special_tokens=[END], show_progress=False)
    end = tokenizer.token_to_id(END)
    encoded = iter([[*x.ids, end] for x in tokenizer.encode_batch(documents)])

    def batches(count: int) -> Tensor:
        tokens, size = [], count * batch * length + 1
        while len(tokens) < size:
            if (document := next(encoded, None)) is None:
                raise ValueError(
                    f"{source or 'this Python'} has too little text for {needed:,} tokens with "
                    "none used twice. Give more with --text, or take fewer --steps."
                )
            tokens += document
        windows = torch.tensor(tokens[:size], dtype=torch.int32).unfold(0, length + 1, length)
        return windows.reshape(count, batch, length + 1).contiguous()

    held_out = batches(held_out_steps)
    return Corpus(batches(steps), held_out)
