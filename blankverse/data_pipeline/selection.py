"""The selection of the files in a folder or a glob that belong to the corpus."""

import functools
import glob
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from blankverse.data_pipeline.readers.corpus import describe_left_out
from blankverse.data_pipeline.readers.formats import BINARY, LEFT_OUT, OUTPUT, classify_side_file, infer_formats
from blankverse.data_pipeline.readers.options import ReadOptions
from blankverse.data_pipeline.readers.outputs import find_enclosing_output
from blankverse.data_pipeline.stores.manifest import MANIFEST, PARTS, Manifest
from blankverse.errors import UserError
from blankverse.storage.folders import Folder
from blankverse.storage.listing import InputFile

_MAX_COMPRESSION_RATIO = 100


def regroup_expanded_glob(listings: dict[str, list[InputFile]]) -> dict[str, list[InputFile]]:
    """If a command's arguments are a shell's expansion of `folder/*` or `folder/*.ext`, treat them as that glob."""
    paths = set(map(Path, listings))
    first = min(paths)
    for wildcard in ("*", f"*{first.suffix}") if len(paths) > 1 else ():
        if paths == set(map(Path, glob.glob(str(Path(glob.escape(str(first.parent)), wildcard))))):  # noqa: PTH207
            listed = ((Path(entry).name, file) for entry, files in listings.items() for file in files)
            return {
                str(first.parent / wildcard): [
                    replace(file, relative_parts=(top, *file.relative_parts)) for top, file in listed
                ]
            }
    return listings


def select_files(
    pattern: str, files: list[InputFile], options: ReadOptions
) -> tuple[dict[InputFile, str], dict[str, str]]:
    """Divide one listing into the files to read, with their formats, and the names to leave out, with the reasons."""
    exists = functools.cache(files[0].path_exists)
    outputs = {file: find_enclosing_output(file, exists) for file in files}
    left_out = dict.fromkeys(filter(None, outputs.values()), OUTPUT)
    files = [file for file in files if outputs[file] is None]
    # A glob such as *.log or */README.md asks for files that would otherwise be left out.
    if classify_side_file([last := pattern.rpartition("/")[2]]):
        files = [
            replace(file, relative_parts=()) if fnmatch(file.name.rpartition("/")[2], last) else file for file in files
        ]
    stores = {file: store for file in files if (store := _find_enclosing_store(file))}
    formats = infer_formats([file for file in files if file not in stores], options.settings)
    pairs = find_token_files(list(formats))
    # An explicit binary file is rejected when it is read. A .bin that lacks its .idx may be a lost part of the corpus.
    kept = {file for file, kind in formats.items() if kind not in LEFT_OUT or file.is_explicit}
    kept |= {file for file in formats if pairs and file.name.endswith(".bin")}
    left_out |= {file.name: kind for file, kind in formats.items() if file not in kept}
    if stores and kept and not pairs and _could_be_their_source(kept, stores):
        left_out |= dict.fromkeys(stores.values(), OUTPUT)
    else:
        for file, store in stores.items():
            if not file.name.endswith(MANIFEST):
                raise UserError(
                    f"{store} is not a finished store, or the glob reaches into it. Name the store's folder; "
                    "if it is unfinished, run the same `blankverse prepare` again, on every shard."
                )
            kept.add(file)
    if not kept:
        raise UserError(
            f"the corpus is empty: {pattern} holds only {'; '.join(describe_left_out(left_out))}. Unpack or convert "
            f"them. If they are the text, name them in {options.setting('files')}, or give a glob such as *.log."
        )
    return {file: formats.get(file, BINARY) for file in files if file in kept}, left_out


def _find_enclosing_store(file: InputFile) -> str | None:
    store, inside, _ = f"/{file.name}".rpartition(f"/{PARTS}/")
    if not inside:
        store, _, name = f"/{file.name}".rpartition("/")
    return store[1:] or "." if inside or name == MANIFEST else None


def _could_be_their_source(texts: Iterable[InputFile], stores: Iterable[InputFile]) -> bool:
    """Return whether the text is large enough to be the source of the stores beside it, rather than a note."""
    stored = sum(read_manifest(file.name).contents.text_bytes for file in stores if file.name.endswith(MANIFEST))
    return sum(file.size for file in texts) * _MAX_COMPRESSION_RATIO >= stored


def find_token_files(files: list[InputFile]) -> list[InputFile]:
    """Return the store manifests and the Megatron files among `files`."""
    names = {file.name for file in files}
    has_no_text = all(name.endswith((".idx", ".bin", MANIFEST)) for name in names)

    def holds_tokens(name: str) -> bool:
        stem, _, extension = name.rpartition(".")
        if extension == "idx":
            return has_no_text or f"{stem}.bin" in names
        return name.rpartition("/")[2] == MANIFEST or (extension == "bin" and f"{stem}.idx" in names)

    return [file for file in files if holds_tokens(file.name)]


def read_manifest(name: str) -> Manifest:
    folder = Folder(name.removesuffix(MANIFEST).removesuffix("/") or ".")
    manifest = Manifest.find(folder)
    if manifest is None:
        raise UserError(f"cannot read {name}. Check that it is still there.")
    return manifest
