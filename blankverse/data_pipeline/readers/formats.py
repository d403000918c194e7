"""What a file's name, and the files beside it, say of its format."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from blankverse.data_pipeline.readers.listing import InputFile

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

UNKNOWN, BINARY, COMPANION = "unknown", "binary", "companion"

_RECORDS = {
    "jsonl": "jsonl ndjson jsonlines",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "array-record": "array_record arrayrecord array-record",
}
_OTHERS = {
    "text": "txt text md rst",
    "code": (
        "asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f f90 go h hh hpp hs java jl js jsx "
        "kt kts lisp lua m mjs ml mm nim php pl pm proto ps1 py pyi pyx r rb rs s scala scss sh sql svelte swift ts "
        "tsx v vue zig zsh"
    ),
    BINARY: (
        "7z a bin class dll doc docx epub exe gif h5 ico jar jpeg jpg mp3 mp4 npy npz o pdf pkl png pt pyc rar "
        "safetensors so tar tfrecord tgz ttf wav webp whl woff woff2 xls xlsx zip"
    ),
}
_FORMAT_OF = {f".{suffix}": name for name, suffixes in (_RECORDS | _OTHERS).items() for suffix in suffixes.split()}
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
# What the hub, `datasets`, TFDS and Spark put beside a data set.
_COMPANIONS = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|features|state)\.json|_success")


def compression_of(name: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(name).suffix.lower())


def formats_of(files: Sequence[InputFile], asked: str | None) -> list[str]:
    """For the files of one folder or glob, or for one file."""
    formats = [_by_name(file.name) for file in files]
    if asked is None and not _is_source_tree(files, formats):
        holds_records = any(one in _RECORDS for one in formats)
    else:
        asked = asked or "code"
        holds_records = asked in _RECORDS or asked == "plain-tsv"
        unreadable = (BINARY, "parquet", "arrow", "array-record") if asked == "code" else (BINARY,)
        pairs = zip(files, formats, strict=True)
        formats = [BINARY if one in unreadable and not file.named else asked for file, one in pairs]
    return [
        COMPANION if holds_records and is_companion(file) else one for file, one in zip(files, formats, strict=True)
    ]


def is_companion(file: InputFile) -> bool:
    return not file.named and _COMPANIONS.fullmatch(_base(file.name)) is not None


def _base(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _by_name(name: str) -> str:
    path = PurePosixPath(_base(name))
    plain = path.stem if path.suffix in COMPRESSIONS else path.name
    return _FORMAT_OF.get(PurePosixPath(_SHARD_NUMBER.sub("", plain)).suffix, UNKNOWN)


def _is_source_tree(files: Sequence[InputFile], formats: Sequence[str]) -> bool:
    """Then its `package.json` is source too. A data set with a few scripts beside it must not pass for one."""
    code = [file.size for file, one in zip(files, formats, strict=True) if one == "code"]
    data = [file.size for file, one in zip(files, formats, strict=True) if one in _RECORDS]
    prose = formats.count("text")
    return sum(code) > sum(data) and len(code) >= max(len(data), prose)
