"""Rebuilding the damaged parts of a cached token store while a run reads it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from blankverse.data_pipeline.preparation import Preparation
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.stores.prepared import Manifest
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.storage.folders import CorruptStoreError, Folder

logger = logging.getLogger(__name__)


def open_with_repair(manifest: Manifest, find_corpus: Callable[[], Corpus], tokenizer: Tokenizer) -> TokenStore:
    """Open a store that was prepared from text. A read that meets damage rebuilds the part, and goes on."""
    lock = threading.Lock()

    def repair(damage: CorruptStoreError) -> None:
        with lock:
            # The files are listed afresh, since text that has changed must not enter the store under its old name.
            preparation = Preparation(find_corpus(), tokenizer)
            if preparation.inputs == manifest.inputs:
                logger.info("%s. Rebuilding it from the text", damage.problem)
                if preparation.run(manifest.folder, overwrite=True).contents == manifest.contents:
                    return
        raise UserError(
            f"{damage.problem}. It cannot be rebuilt, since the text has changed. Restore the text, and run the same "
            "command again."
        )

    return replace(manifest, folder=Folder(manifest.folder.location, repair)).open()
