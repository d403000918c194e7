"""Checks that reject a `data` setting that the user gave but that has no effect on the run's files."""

from collections.abc import Iterable, Mapping

from blankverse.configs.data import FilesConfig, NewTokenizer, source_section
from blankverse.configs.effects import is_default as is_schema_default
from blankverse.configs.schema import Config
from blankverse.data_pipeline.discovery import TokenizedFiles, check_setting_is_used
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.readers.options import READING_SETTINGS, is_default_setting
from blankverse.data_pipeline.stores.manifest import Manifest
from blankverse.errors import UserError


def check_reading_settings(config: Config, found: Mapping[str, Corpus | TokenizedFiles], *, is_labeled: bool) -> None:
    """Reject unused reading settings. `found` has the files of each source and validation set, by config section."""
    data = config.data
    groups: dict[str, FilesConfig] = {"data": data}
    groups |= {source_section(name): source for name, source in data.sources.items()}
    groups |= {f"data.validation.{name}": files for name, files in data.validation.items()}
    for name, source in data.training_sources().items():
        if source.max_tokens and (is_labeled or isinstance(found[source_section(name)], TokenizedFiles)):
            owner = source_section(name) if name in data.sources and data.sources[name].max_tokens else "data"
            raise UserError(
                f"{owner}.max_tokens has no effect, since {source_section(name)}.files is not text to tokenize. "
                "Leave it out; train.tokens limits a run, and `prepare --max-tokens` a store."
            )
    for key in config.given:
        section, _, name = key.rpartition(".")
        if section not in groups or name not in READING_SETTINGS or is_default_setting(groups[section], name):
            continue
        # A source or validation set that leaves a setting unset inherits it from `data`.
        heirs = [other for other in found if section == "data" and getattr(groups[other], name) is None]
        readers = [other for other in found if other == section or other in heirs]
        if not _has_later_files(config, key, readers):
            check_setting_is_used(key, name, [found[reader] for reader in readers], is_labeled=is_labeled)


def check_tokenizer_settings(config: Config, found: Mapping[str, Corpus | TokenizedFiles]) -> None:
    """Reject settings for a new tokenizer in a new run that takes its tokenizer from a store."""
    if config.data.tokenizer or config.model.init_from:
        return
    sources = {section: found[section] for section in map(source_section, config.data.training_sources())}
    stores = {
        section: entry
        for section, files in sources.items()
        if isinstance(files, TokenizedFiles)
        for entry in files.entries
        if isinstance(entry, Manifest)
    }
    for key in (f"data.{name}" for name in NewTokenizer.model_fields if stores):
        if key in config.given and not is_schema_default(config, key) and not _has_later_files(config, key, stores):
            store = next(iter(stores.values())).folder.location
            raise UserError(f"{key} has no effect, since the store {store} has its own tokenizer. Leave it out.")


def _has_later_files(config: Config, key: str, sections: Iterable[str]) -> bool:
    """Return whether a later config file or override replaced the files that the setting was written for."""
    return any(config.rank(f"{section}.files") > config.rank(key) for section in sections)
