"""Inference of a file's format, and of whether it is part of the corpus, from its name and the files beside it."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from blankverse.configs.data import FilesConfig
from blankverse.storage.listing import InputFile

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

UNKNOWN, MARKUP = "unknown", "markup"
# The kinds of file that are left out of a folder or a glob. Their names are also keys in `prepare --json`.
BINARY, COMPANION, TEMPORARY, STRAY_MARKUP, OUTPUT = LEFT_OUT = (
    "binary_files",
    "companion_files",
    "temporary_files",
    "markup_files",
    "output_files",
)
TABLES = ("csv", "tsv", "plain-tsv")
BINARY_RECORDS = ("parquet", "arrow", "array-record")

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
    MARKUP: "cfg conf htm html ini ipynb lock toml xhtml xml yaml yml",
    BINARY: (
        "7z bin class dll doc docx eps epub exe gif h5 ico jar jpeg jpg mobi model mp3 mp4 npy npz odt pdf pkl png "
        "pptx pyc rar rtf safetensors svg tar tbz2 tfrecord tgz ttf txz wav webp whl woff woff2 xls xlsx zip"
    ),
}
_FORMAT_BY_SUFFIX = {
    f".{suffix}": name for name, suffixes in (_RECORDS | _OTHERS).items() for suffix in suffixes.split()
}
_ARCHIVE = re.compile(r"\.(7z|rar|tar(\.\w+)?|tbz2|tgz|txz|zip)$")
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
_PROJECT_FILES = re.compile(r"(package|package-lock|composer|tsconfig(\.\w+)?)\.json")

# What publishers, the hub, `datasets`, TFDS, Spark and DVC put beside a dataset.
_COMPANIONS = re.compile(
    r"(read_?me|licen[cs]e|copying)(\.[\w.*]+|-\w+|\*)?|(urls|robots|requirements)\.txt"
    r"|(authors|changelog|citation|contents|copyright|datasheet|manifest|notice)(\.(txt|md|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|features|state|stats|meta|croissant)\.json"
    r"|(manifest|metadata)\.(jsonl?|[ct]sv)|cache-[0-9a-f]{8}\w*\.arrow|_success|_(common_)?metadata"
    r"|(.*[-_.])?((md5|sha\d+|check)sums?|md5|sha\d+)(\.txt)?|.*\.(crc|dvc|metalink|sig|torrent)"
)
# What operating systems, editors, unfinished downloads and running programs leave behind.
_TEMPORARY = re.compile(
    r"desktop\.ini|(eh)?thumbs\.db|icon\r|.*zone\.identifier|.*\.(lnk|url|webloc)"
    r"|.*~|#.*#|~\$.*|.*\.(bak|backup|sw[op]|te?mp)|(.*\..*|\*)\.(old|orig|rej|save|part|partial|download)"
    r"|.*\.(aria2|crdownload|incomplete|log)|wget-log(\.\d+)?|nohup\.out|slurm-[\d_]+\.out"
)
_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_SCRIPTS = (".py", ".sh", ".bash", ".bat", ".ps1", ".r")
_MAX_SCRIPT_BYTES = 100_000
_MAX_MARKUP_PER_FILE = 10


def infer_compression(name: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(name).suffix.lower())


def classify_side_file(path: Sequence[str]) -> str | None:
    """Return TEMPORARY or COMPANION if the components of a path show that it is not part of a corpus."""
    name = path[-1].lower() if path else ""
    if _TEMPORARY.fullmatch(name) or not _SYSTEM_FOLDERS.isdisjoint(path[:-1]):
        return TEMPORARY
    return COMPANION if _COMPANIONS.fullmatch(name) else None


def infer_formats(files: Sequence[InputFile], settings: FilesConfig) -> dict[InputFile, str]:
    """Return the format of each file in one folder or glob, or one of the `LEFT_OUT` kinds."""
    formats = {
        file: TEMPORARY if classify_side_file(file.relative_parts) == TEMPORARY else _infer_from_name(file.name)
        for file in files
    }
    readable = {file: kind for file, kind in formats.items() if kind not in LEFT_OUT}
    requested = settings.format
    has_layout = settings.split is not None or settings.sentences == "lines"
    archives = sum(_ARCHIVE.search(_base_name(file.name)) is not None for file in files)
    may_be_code = requested is None and not has_layout and settings.text_field is None and len(readable) > 1
    if may_be_code and _is_source_tree(readable, archives):
        logger.info("Reading the folder of %s as source code", files[0].name)
        requested = "code"
    if requested == "code":
        formats |= {file: BINARY for file, kind in readable.items() if kind in BINARY_RECORDS}
    else:
        formats |= _find_strays(readable, archives)
    if requested is not None:
        return {
            file: kind if kind in LEFT_OUT and not file.is_explicit else requested for file, kind in formats.items()
        }
    # In a corpus with a layout, europarl.cs and europarl.pl are Czech and Polish.
    return {file: "text" if kind == "code" and has_layout else kind for file, kind in formats.items()}


def _find_strays(formats: Mapping[InputFile, str], archives: int) -> dict[InputFile, str]:
    """Find the documentation, the few scripts and the occasional page or settings file that accompany a corpus."""
    strays = {file: COMPANION for file in formats if classify_side_file(file.relative_parts)}
    scripts = {file for file in formats if _base_name(file.name).endswith(_SCRIPTS) and not file.is_explicit}
    markup = {file for file, kind in formats.items() if kind == MARKUP and not file.is_explicit and file not in strays}
    others = formats.keys() - strays.keys() - scripts - markup
    if (others or markup or archives) and _total_size(scripts) <= _MAX_SCRIPT_BYTES:
        strays |= dict.fromkeys(scripts, COMPANION)
    if others and (len(markup) <= _MAX_MARKUP_PER_FILE * len(others) or _total_size(markup) <= _total_size(others)):
        strays |= dict.fromkeys(markup, STRAY_MARKUP)
    return strays


def _total_size(files: Iterable[InputFile]) -> int:
    return sum(file.size for file in files)


def _base_name(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _infer_from_name(name: str) -> str:
    path = PurePosixPath(_base_name(name))
    if _PROJECT_FILES.fullmatch(path.name):
        return "code"
    plain = path.stem if path.suffix in COMPRESSIONS else path.name
    return _FORMAT_BY_SUFFIX.get(PurePosixPath(_SHARD_NUMBER.sub("", plain)).suffix, UNKNOWN)


def _is_source_tree(formats: Mapping[InputFile, str], archives: int) -> bool:
    """Return whether a folder is mostly code, so its JSON and CSV are too. A dataset's scripts are not enough."""
    # Markup is ignored, since a config or a report may be added while a run is in progress.
    code = [file for file, kind in formats.items() if kind == "code"]
    others = [file for file, kind in formats.items() if kind not in ("code", MARKUP)]
    return _total_size(code) > _total_size(others) and len(code) > archives + sum(
        kind in _RECORDS for kind in formats.values()
    )
