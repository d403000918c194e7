"""The part of a text that a run did not train on, if the text is one of the run's sources."""

from blankverse.baselines.runs import Documents
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.cache import cache_folder, cached_store
from blankverse.data_pipeline.discovery import locate_text
from blankverse.data_pipeline.sampling.holdout import SourceSplit
from blankverse.data_pipeline.sampling.mixture import key_fingerprint
from blankverse.data_pipeline.stores.manifest import MANIFEST
from blankverse.errors import UserError
from blankverse.storage.listing import list_files


def held_out_passages(source: PretrainedModel, text: FilesConfig) -> list[str] | None:
    """Return the passages of `text` that a run held out, in order, or None if it has not read the text.

    The text is recognised by its tokens, so the run may have read a copy of it, or a store that was prepared from it.
    """
    if (record := source.metadata) is None:
        return None
    for name, own in record.config.data.training_sources().items():
        shares_files = not _addresses(own).isdisjoint(_addresses(text))
        corpus = locate_text(own.model_copy(update={"files": text.files}) if shares_files else text, "data")
        store = cached_store(corpus, record.tokenizer, cache_folder(None) / "stores").open()
        if store.fingerprint == key_fingerprint(record.sources[name]):
            ranges = SourceSplit.create(name, store, own.holdout or 0, record.origin).held_out
            documents = Documents.read(store, ranges).each() if ranges else []
            # A range's edge can fall inside a character.
            return [record.tokenizer.decode(ids).strip("\ufffd") for ids in documents]
        if shares_files:
            raise UserError(
                f"{source.name} trained on some of these files, and can be scored only on what it held out. Give all "
                f"of its files, as they were then ({' '.join(own.files or ())}), or a text that it has not read."
            )
    return None


def _addresses(files: FilesConfig) -> set[str]:
    return {file.address for pattern in files.files or () for file in list_files(pattern, stop_at=MANIFEST)}
