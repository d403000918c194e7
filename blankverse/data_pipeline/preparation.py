"""Tokenizers and token stores, made on first use and then found in the cache by what went into them."""

import contextlib
import errno
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from blankverse.configs.schema import DataConfig
from blankverse.data_pipeline.readers import Corpus
from blankverse.data_pipeline.store import FORMAT_VERSION, TokenStore, open_store, write_store
from blankverse.data_pipeline.tokenizers.reading import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.training import train_tokenizer
from blankverse.files import staged_folder, write_file

logger = logging.getLogger(__name__)

_CHARACTERS_A_CALL = 2**22


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "blankverse"
    return Path(configured or os.environ.get("BLANKVERSE_CACHE") or default).expanduser()


def prepare_tokenizer(config: DataConfig, corpus: Corpus, special: Sequence[str], cache: Path) -> Tokenizer:
    """The tokenizer that the config names, or one trained on the corpus, with the `special` tokens."""
    if config.tokenizer is not None:
        return read_tokenizer(config.tokenizer).with_special(special)

    def train(folder: Path) -> None:
        logger.info("Training a tokenizer of up to %s tokens", f"{config.vocab_size:,}")
        write_file(folder / "tokenizer.model", train_tokenizer(corpus, config.vocab_size, special).model)

    inputs = [corpus.signature(), config.vocab_size, list(special)]
    return read_tokenizer(_cached(cache / "tokenizers", inputs, train))


def prepare_store(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> TokenStore:
    def tokenize(folder: Path) -> None:
        logger.info("Tokenizing %s file(s)", f"{len(corpus.files):,}")
        write_store(folder, _encode(corpus, tokenizer), len(tokenizer))

    inputs = [corpus.signature(), tokenizer.fingerprint, FORMAT_VERSION]
    return open_store(_cached(cache / "stores", inputs, tokenize))


def _cached(shelf: Path, inputs: list[object], build: Callable[[Path], None]) -> Path:
    folder = shelf / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]
    if not folder.exists():
        with _losing_the_race(), staged_folder(folder, "run.cache_dir") as draft:
            build(draft)
    return folder


@contextlib.contextmanager
def _losing_the_race() -> Iterator[None]:
    """Another process may finish the same entry first, and its copy is as good as ours."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def _encode(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    pending: list[str] = []
    characters = 0
    for document in corpus:
        pending.append(document)
        characters += len(document)
        if characters >= _CHARACTERS_A_CALL:
            yield from tokenizer.encode_all(pending)
            pending, characters = [], 0
    yield from tokenizer.encode_all(pending)
