"""Resolution of a `files` setting into either a corpus of text or files that are already tokenized."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers.corpus import Corpus, describe_left_out
from blankverse.data_pipeline.readers.options import READING_SETTINGS, ReadOptions, is_default_setting
from blankverse.data_pipeline.selection import find_token_files, read_manifest, regroup_expanded_glob, select_files
from blankverse.data_pipeline.stores.manifest import MANIFEST, Manifest
from blankverse.data_pipeline.stores.megatron import open_megatron
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import FIM_ROLES, Tokenizer
from blankverse.errors import UserError
from blankverse.storage.io_errors import is_url
from blankverse.storage.listing import InputFile, list_files

logger = logging.getLogger(__name__)

_UNUSED_REASONS = {
    "split": "no file is plain text, and a record or a source file is always one document",
    "text_field": "no file has fields or columns",
    "encoding": "Parquet, Arrow and ArrayRecord files are always UTF-8",
}


@dataclass(frozen=True)
class TokenizedFiles:
    """Prepared stores, and the .idx files of Megatron pairs, which are read in order as one store."""

    entries: Sequence[Manifest | str]

    def tokenizer(self) -> Tokenizer | None:
        """Return the first store's tokenizer, if any. A Megatron pair does not record its own."""
        return next((entry.tokenizer() for entry in self.entries if isinstance(entry, Manifest)), None)

    def open(self, tokenizer: Tokenizer, compatible: dict[int, Tokenizer] | None = None) -> TokenStore:
        """Open the files for a tokenizer.

        `compatible` collects the stores' tokenizers that have passed the comparison with it, by checksum, since that
        is slow and a mixture may have thousands of stores.
        """
        compatible = {} if compatible is None else compatible

        def open_entry(entry: Manifest | str) -> TokenStore:
            if isinstance(entry, str):
                return open_megatron(entry, tokenizer)
            checksum = entry.crcs.get(entry.tokenizer_file, -1)
            if (stored := compatible.get(checksum)) is None:
                stored = entry.tokenizer()
                if not tokenizer.encodes_like(stored):
                    raise UserError(
                        f"the store {entry.folder.location} was prepared with another tokenizer than the one in use "
                        "here. Prepare the text again with this one, or name no tokenizer to use the store's."
                    )
                if entry.crcs:
                    compatible[checksum] = stored
            if entry.fim and any(tokenizer.find(role) != stored.find(role) for role in FIM_ROLES):
                raise UserError(
                    f"the store {entry.folder.location} holds FIM tokens that the tokenizer in use lacks, or numbers "
                    "differently. Leave data.tokenizer unset, or add them with objective.name=fim objective.fim_rate=0."
                )
            return entry.open()

        with ThreadPoolExecutor(16) as pool:
            return TokenStore.concatenate(list(pool.map(open_entry, self.entries)))


def locate(settings: FilesConfig, section: str | None, given: Collection[str] = ()) -> Corpus | TokenizedFiles:
    """List the files, and reject any setting that the user gave but none of the files uses.

    `section` is the config section that holds the settings, and `given` has the keys that the user set. With no
    section, the settings are a command's flags, so all of them count as given.
    """
    options = ReadOptions(settings, section)
    found = _locate(options)
    for name in READING_SETTINGS:
        if (section is None or options.setting(name) in given) and not is_default_setting(settings, name):
            check_setting_is_used(options.setting(name), name, [found])
    return found


def check_setting_is_used(
    key: str, name: str, sets: Sequence[Corpus | TokenizedFiles], *, is_labeled: bool = False
) -> None:
    """Raise `UserError` unless a file in `sets` is read with the setting `name`, which the user wrote as `key`."""
    corpora = [found for found in sets if isinstance(found, Corpus)]
    is_applicable = not (is_labeled and name in ("split", "sentences", "text_field"))
    if is_applicable and any(corpus.uses_setting(name) for corpus in corpora):
        return
    if not sets:
        cause = "every source has its own"
    elif not corpora:
        cause = "the files are already tokenized"
    elif is_labeled and name != "encoding":
        cause = "the files hold labeled examples"
    else:
        cause = _UNUSED_REASONS[name]
    raise UserError(f"{key} has no effect, since {cause}. Leave it out.")


def _locate(options: ReadOptions) -> Corpus | TokenizedFiles:
    settings, section = options.settings, options.section
    if settings.files is None:
        return Corpus.built_in(options)
    listings = {pattern: _expand_pattern(pattern, options) for pattern in settings.files}
    if section is None:
        listings = regroup_expanded_glob(listings)
    found: dict[str, tuple[InputFile, str]] = {}
    left_out: dict[str, str] = {}
    for pattern, listed in listings.items():
        formats, others = select_files(pattern, listed, options)
        left_out |= others
        # A file that several folders or globs name is read once, at its first occurrence.
        for file, kind in formats.items():
            found.setdefault(file.address, (file, kind))
    formats = dict(found.values())
    names = {file.name for file in formats}
    left_out = {name: reason for name, reason in left_out.items() if name not in names}
    for line in describe_left_out(left_out):
        logger.info("Left out %s", line)
    tokenized = dict.fromkeys(file.name for file in find_token_files(list(formats)))
    if not tokenized:
        return Corpus(formats, options, left_out)
    if text := next((file for file in formats if file.name not in tokenized), None):
        raise UserError(
            f"{options.setting('files')} names both tokens ({next(iter(tokenized))}) and another file ({text.name}). "
            "Name only one kind, as the glob *.idx does, or mix them with data.sources."
        )
    entries = dict.fromkeys(name[:-4] + ".idx" if name.endswith(".bin") else name for name in tokenized)
    return TokenizedFiles([read_manifest(name) if name.endswith(MANIFEST) else name for name in entries])


def locate_text(settings: FilesConfig, section: str | None = None, given: Collection[str] = ()) -> Corpus:
    """Locate the files of a command that accepts only text."""
    found = locate(settings, section, given)
    if isinstance(found, TokenizedFiles):
        files = ReadOptions(settings, section).setting("files")
        raise UserError(
            f"{files} names tokens, and this command reads text. A run reads them in place: set data.files."
        )
    return found


def locate_labeled(settings: FilesConfig, section: str) -> Corpus:
    """Locate files of labeled examples."""
    found = None if settings.files is None else locate(settings, section)
    if not isinstance(found, Corpus):
        raise UserError(
            "a task reads labeled examples, not tokens or the built-in corpus. "
            f"Set {ReadOptions(settings, section).setting('files')}."
        )
    return found


def _expand_pattern(pattern: str, options: ReadOptions) -> list[InputFile]:
    # Megatron's own settings name a pair without its extensions.
    files = list_files(pattern, stop_at=MANIFEST) or list_files(f"{pattern}.idx", stop_at=MANIFEST)
    if not files:
        is_folder = Path(os.path.expanduser(pattern)).is_dir()  # noqa: PTH111
        problem = "holds no files" if is_folder else "matches no file"
        origin = "" if is_url(pattern) else f" (from {Path.cwd()})"
        is_hub_name = re.fullmatch(r"\w[\w-]*/\w[\w-]*", pattern) and not Path(pattern).parent.exists()
        hint = f", or for a dataset on the Hub, write dataset://{pattern}" if is_hub_name else ""
        raise UserError(f"{options.setting('files')}: {pattern} {problem}{origin}. Check the path{hint}.")
    # A .bin is half of a pair if its .idx is beside it, though the glob may have matched only the first.
    if all(file.name.endswith(".bin") for file in files):
        files += [index for file in files for index in list_files(f"{file.name[:-4]}.idx", stop_at=MANIFEST)]
    return files
