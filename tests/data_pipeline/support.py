"""Corpora and Megatron files for the tests of the data pipeline."""

import struct
from pathlib import Path

import numpy as np

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.discovery import locate
from blankverse.data_pipeline.readers.corpus import ReadStats

TEXTS = ['Call me Ishmael.\n\nSome "years"; ago,\tnever mind', "naïve 日本語 \u2028 🙂", " spaced "]
ODD_NAMES = ["a[1]b", "a\\b", "a*b", "a?b", "a#b", "a%20b", "a b", "a::b", "~ab"]


class RawMaker:
    """Hands on the raw rows as the batch."""

    def __init__(self, row_shape):
        self.row_shape = row_shape
        self.fields = {
            "tokens": Field((row_shape.width,)),
            "numbers": Field((), "int64"),
            "windows": Field((), "int64"),
        }

    def make_batch(self, rows):
        return HostBatch({"tokens": rows.tokens, "numbers": rows.numbers, "windows": rows.windows})


def corpus_of(*files, **settings):
    return locate(FilesConfig(files=tuple(map(str, files)), **settings), "data")


def read(*files, **settings):
    return list(corpus_of(*files, **settings))


def read_counting(*files, **settings):
    stats = ReadStats()
    return list(map(str, corpus_of(*files, **settings).read(stats))), dict(stats.dropped)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_megatron(prefix, documents=(), dtype="<u2", lengths=None):
    """As Megatron-LM's IndexedDatasetBuilder does. A document is a list of sentences; `lengths` gives a sparse file."""
    sentences = [sentence for document in documents for sentence in document]
    firsts = np.cumsum([0, *map(len, documents)]) if lengths is None else np.arange(len(lengths) + 1)
    lengths = np.array([len(sentence) for sentence in sentences]) if lengths is None else lengths
    ends = np.cumsum(lengths, dtype="<i8") * np.dtype(dtype).itemsize
    with Path(f"{prefix}.bin").open("wb") as file:
        file.writelines(np.array(sentence, dtype).tobytes() for sentence in sentences)
        file.truncate(ends[-1])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4, "<f4": 7}[dtype], len(lengths), len(firsts))
    arrays = (lengths.astype("<i4"), np.append(0, ends[:-1]).astype("<i8"), firsts.astype("<i8"))
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
