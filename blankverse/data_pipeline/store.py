"""The token store: a corpus tokenized once, with no special tokens, and read in place.

tokens.bin     every document's ids, end to end, as little-endian uint16 or uint32
offsets.bin    where each document starts, and then the total, as little-endian int64
manifest.json  the format version, the counts and the fingerprint
"""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from blankverse.errors import UserError

FORMAT_VERSION = 1
_OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class TokenStore:
    tokens: Int[np.ndarray, " tokens"]
    offsets: Int[np.ndarray, " documents+1"]
    fingerprint: str
    """A hash of the ids and the document boundaries, and of nothing else."""

    @property
    def num_documents(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)


def open_store(folder: Path) -> TokenStore:
    """Map a store into memory; this takes the same time whatever its size."""
    try:
        manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"the token store {folder} was written by a newer blankverse. Upgrade to read it.")
        return TokenStore(
            tokens=_map(folder / "tokens.bin", np.dtype(manifest["dtype"]), manifest["tokens"]),
            offsets=_map(folder / "offsets.bin", _OFFSET, manifest["documents"] + 1),
            fingerprint=manifest["fingerprint"],
        )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"the token store {folder} is damaged ({error}). Delete it to have it rebuilt.") from None


def write_store(folder: Path, documents: Iterable[Int[np.ndarray, " tokens"]], vocab_size: int) -> None:
    """Stream documents into an existing, empty folder. Documents of no tokens are left out."""
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
    digest = hashlib.sha256()
    num_tokens = num_documents = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(_OFFSET.itemsize))
        for ids in documents:
            if not len(ids):
                continue
            if ids.min() < 0 or ids.max() >= vocab_size:
                raise UserError(f"document {num_documents} has ids outside the vocabulary of {vocab_size}.")
            num_tokens += len(ids)
            num_documents += 1
            end = np.array(num_tokens, _OFFSET).tobytes()
            tokens.write(ids.astype(dtype).tobytes())
            offsets.write(end)
            digest.update(end + ids.astype("<u4").tobytes())
        for file in (tokens, offsets):
            file.flush()
            os.fsync(file.fileno())
    if not num_tokens:
        raise UserError("the corpus is empty: the tokenizer finds no tokens in it. Check data.files.")
    manifest = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype.str,
        "documents": num_documents,
        "tokens": num_tokens,
        "fingerprint": digest.hexdigest(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2), "utf-8")


def _map(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    if path.stat().st_size != count * dtype.itemsize:
        raise ValueError(f"{path.name} has the wrong size")
    return np.asarray(np.memmap(path, dtype, "r"))
