"""Opening a Megatron indexed dataset as a token store. Nothing is copied, and only a sample is inspected."""

import hashlib

import numpy as np

from blankverse.data_pipeline.stores.file_pair import FilePair, open_pair, read_offsets
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.storage.files import json_hash
from blankverse.storage.folders import CorruptStoreError, Folder, read_ranges

_SAMPLED_DOCUMENTS, _SAMPLED_TOKENS = 64, 256


def open_index(index: str) -> FilePair:
    """Open a file pair, given the path or URL of its `.idx` file."""
    location, _, name = index.removesuffix(".idx").rpartition("/")
    return open_pair(Folder(location or ("/" if index.startswith("/") else ".")), name)


def open_megatron(index: str, tokenizer: Tokenizer) -> TokenStore:
    """Open a store from its `.idx` file, skipping any special tokens around documents. The objective adds its own."""
    pair = open_index(index)
    sampled = np.unique(np.linspace(0, pair.documents - 1, _SAMPLED_DOCUMENTS).astype(np.int64)).tolist()
    bounds = [offsets.tolist() for offsets, _ in read_offsets([(pair, document, document + 1) for document in sampled])]
    if not all(0 <= start <= stop <= pair.stored_tokens for start, stop in bounds):
        raise CorruptStoreError(pair.folder, f"{pair.name}.idx", "its documents are not in order")
    heads = [pair.ids(start, min(stop, start + _SAMPLED_TOKENS)) for start, stop in bounds if start < stop]
    tails = [pair.ids(max(start, stop - _SAMPLED_TOKENS), stop) for start, stop in bounds if start < stop]
    sample = read_ranges(heads + tails)

    markers = set(tokenizer.special.values()) - ({tokenizer.find("unk")} - {tokenizer.find("eos")})

    def common_marker(ids: set[int]) -> int | None:
        return min(ids) if len(ids) == 1 and ids <= markers else None

    pair = pair._replace(closing_id=common_marker({int(ids[-1]) for ids in sample[len(heads) :]}))
    firsts = {int(ids[0]) if len(ids) > pair.closing else -1 for ids in sample[: len(heads)]}
    pair = pair._replace(opening_id=common_marker(firsts))
    counts = np.array([0, pair.documents]), np.array([0, pair.tokens])
    fingerprint = _fingerprint(pair, bounds, sample)
    version = json_hash([pair.folder.stat(pair.name + suffix) for suffix in (".bin", ".idx")])[:16]
    store = TokenStore(lambda _: pair, *counts, len(tokenizer), fingerprint, pair.sequences, version)
    store.check_ids(heads + tails, sample)
    return store


def _fingerprint(pair: FilePair, bounds: list[list[int]], sample: list[np.ndarray]) -> str:
    """Hash a sample of the dataset, since hashing all of it at every start would take hours."""
    header = np.array([pair.documents, pair.tokens, *np.ravel(bounds)], "<i8")
    return hashlib.sha256(b"".join(array.astype("<i8").tobytes() for array in (header, *sample))).hexdigest()
