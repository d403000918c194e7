"""The cache of tokenizers and token stores, which a run builds on first use and finds again by a hash of the inputs."""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from blankverse.configs.data import NewTokenizer
from blankverse.data_pipeline.preparation import Preparation
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.stores.manifest import Manifest
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.trainer import make_tokenizer
from blankverse.errors import UserError
from blankverse.storage.files import json_hash, list_folder, staged_folder
from blankverse.storage.folders import CorruptStoreError, Folder

logger = logging.getLogger(__name__)


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "blankverse"
    return Path(configured or os.environ.get("BLANKVERSE_CACHE") or default).expanduser()


def cached_tokenizer(corpora: Sequence[Corpus], spec: NewTokenizer, special: Sequence[str], cache: Path) -> Tokenizer:
    inputs = [[corpus.signature() for corpus in corpora], spec.model_dump(), list(special)]
    folder = cache / "tokenizers" / json_hash(inputs)[:24]
    if not folder.exists():
        logger.info("Training a tokenizer of up to %s tokens", f"{spec.vocab_size:,}")
        tokenizer = make_tokenizer(corpora, spec, special)
        try:
            with staged_folder(folder, "run.cache_dir") as staging:
                tokenizer.write(staging)
        except OSError as error:
            # Another process finished first, and its copy is equivalent.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    return read_tokenizer(folder)


def cached_store(corpus: Corpus, tokenizer: Tokenizer, parent: Path, max_tokens: int | None = None) -> Manifest:
    """Return a corpus's store, preparing it first if it is missing or corrupt.

    Processes may prepare the same store concurrently, since they write identical files, each of them atomically.
    """
    preparation = Preparation(corpus, tokenizer, max_tokens=max_tokens)
    folder = Folder(str(parent / preparation.inputs))
    try:
        if manifest := Manifest.find(folder):
            manifest.open()
            return manifest
    except CorruptStoreError as error:
        logger.info("%s. Rebuilding it from the text", error.problem)
    manifest = preparation.run(folder, overwrite=True).manifest
    assert manifest is not None
    return manifest


def find_store(parent: Path, source_key: str) -> Manifest | None:
    """Find a cached store by the tokens and sentences that a run trained on, whichever release prepared it."""
    for name in sorted(list_folder(parent)):
        with contextlib.suppress(UserError):  # Another run's store may be corrupt.
            if (manifest := Manifest.find(Folder(str(parent / name)))) and has_source(manifest, source_key):
                return manifest
    return None


def has_source(manifest: Manifest, source_key: str) -> bool:
    fingerprint, _, *sentences = source_key.split(":")
    return manifest.contents.fingerprint == fingerprint and sentences in ([], [str(manifest.contents.sentences)])


def open_with_repair(
    manifest: Manifest, find_corpus: Callable[[], Corpus], tokenizer: Tokenizer, max_tokens: int | None = None
) -> TokenStore:
    """Open a store that was prepared from text, so that a read rebuilds any corrupt part and then continues."""
    lock = threading.Lock()

    def repair(error: CorruptStoreError) -> None:
        with lock:
            # List the files again, since changed text must not enter the store under its old name.
            preparation = Preparation(find_corpus(), tokenizer, max_tokens=max_tokens)
            if preparation.inputs == manifest.inputs:
                logger.info("%s. Rebuilding it from the text", error.problem)
                if preparation.run(manifest.folder, overwrite=True).contents == manifest.contents:
                    return
        raise UserError(
            f"{error.problem}. It cannot be rebuilt, since the text has changed. Restore the text, and run the same "
            "command again."
        )

    return replace(manifest, folder=Folder(manifest.folder.location, repair)).open()
