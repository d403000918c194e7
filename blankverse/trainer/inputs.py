"""The data of a run, assembled from its config and, if it has begun, held to its record."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED, DataConfig, FilesConfig, source_section
from blankverse.configs.resume import check_resumable
from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder, cached_store, find_store, has_source
from blankverse.data_pipeline.loader import Loader, RowLoader
from blankverse.data_pipeline.locating import Tokenized, locate, locate_labelled, locate_text
from blankverse.data_pipeline.mixture import BranchPoint, fingerprint_in
from blankverse.data_pipeline.readers.applicability import READING_SETTINGS
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.repair import open_with_repair
from blankverse.data_pipeline.stores.folders import Folder
from blankverse.data_pipeline.stores.prepared import Manifest
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.reading import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.loader import ExampleLoader
from blankverse.objectives.host_half import Host, HostHalf
from blankverse.objectives.registry import Objective
from blankverse.trainer.branch import Parent
from blankverse.trainer.data_settings import check_reading_settings, check_tokenizer_settings
from blankverse.trainer.tokenizing import choose_tokenizer

if TYPE_CHECKING:
    from blankverse.distributed.hosts import Hosts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    host: Host
    loader: RowLoader


def resumed_record(objective: Objective, saved_steps: list[int]) -> RunMetadata | None:
    """The record of the run that this config goes on with. A folder with no checkpoint starts afresh."""
    if not saved_steps:
        return None
    record = RunFolder(objective.config.run.dir).read_record()
    saved = record.config if is_baseline(record.config) else Objective.of(record.config).config
    columns = ("objective.label", "objective.texts") if objective.is_task else ()  # Fingerprints check what they read.
    check_resumable(saved, objective.config, saved_steps[-1], objective.settings, columns)
    return record


def previewed_record(objective: Objective) -> RunMetadata | None:
    """As `resumed_record`, but other settings are no error: a preview of them writes nothing to the run."""
    try:
        record = resumed_record(objective, RunFolder(objective.config.run.dir).saved_steps())
    except UserError:
        return None
    return record if record and record.config.data == objective.config.data else None


def open_inputs(
    objective: Objective,
    resumed: RunMetadata | None,
    parent: Parent | None = None,
    hosts: "Hosts | None" = None,
    *,
    origin: BranchPoint | None = None,
) -> Inputs:
    """`origin` is that of a run of another objective, whose held-out text is wanted."""
    config, data = objective.config, objective.config.data
    earlier, sets = resumed or (parent.record if parent else None), data_sets(data)
    origin = resumed.origin if resumed else parent.origin if parent else origin
    order: dict[str, Any] = {"batch_size": config.train.batch_size, "seed": config.run.seed, "origin": origin}
    if hosts is None or hosts.count == 1:
        tokenizer, prepared = _prepare(objective, earlier, is_shared=False)
    else:

        def prepare() -> tuple[dict[str, Any], dict[str, str]]:
            tokenizer, prepared = _prepare(objective, earlier, is_shared=True)
            return tokenizer.to_json(), prepared

        stored_tokenizer, prepared = hosts.run_on_primary(prepare)
        tokenizer = tokenizer_from_json(stored_tokenizer)
    host = objective.host_half(tokenizer)
    loader: RowLoader
    if isinstance(host, TaskHost):
        loader = ExampleLoader(data, _examples(host, data), host, **order)
    else:
        assert isinstance(host, HostHalf)
        loader = Loader(data, {name: _open(prepared.get(name), *sets[name], tokenizer) for name in sets}, host, **order)
    if hosts is not None:
        fingerprints = {f"{sets[name][1]}.files": own for name, own in loader.fingerprints.items()}
        versions = {"the sizes and versions of its files": sorted(loader.mixture.origin.versions.items())}
        hosts.require_same("the data", fingerprints | versions, "Put it on a shared disk or in a bucket.")
    check_sources(config, loader.source_keys, loader.mixture.origin, resumed)
    if parent is not None:
        parent.check_sources(loader.source_keys)
    loader.check()
    return Inputs(tokenizer, host, loader)


def open_stores(baseline: Baseline, earlier: RunMetadata | None) -> tuple[Tokenizer, dict[str, TokenStore]]:
    tokenizer, prepared = _prepare(baseline, earlier, is_shared=False)
    sets = data_sets(baseline.config.data)
    return tokenizer, {name: _open(prepared.get(name), *sets[name], tokenizer) for name in sets}


def tokenizer_of(objective: Objective) -> Tokenizer:
    """The one that a run has, or would begin with."""
    config, folder = objective.config, RunFolder(objective.config.run.dir)
    if folder.saved_steps():
        return folder.read_record().tokenizer.with_special(objective.special_tokens)
    if not objective.is_task:
        config.data.require_files()
    names = () if objective.is_task else config.data.training_sources()
    sources = {name: locate(*data_sets(config.data)[name]) for name in names}
    return choose_tokenizer(objective, None, sources, cache_folder(config.run.cache_dir))


def examples_of(objective: Objective) -> tuple[TaskHost[Any], ExampleLoader]:
    """A task's data, before its sizes are settled."""
    config, host = objective.config, objective.host_half(tokenizer_of(objective))
    assert isinstance(host, TaskHost)
    return host, ExampleLoader(config.data, _examples(host, config.data), host, batch_size=1, seed=0)


def _examples(host: TaskHost[Any], data: DataConfig) -> dict[str, list[Any]]:
    return {name: host.read(host.settings, *own) for name, own in data_sets(data).items()}


def data_sets(data: DataConfig) -> dict[str, tuple[FilesConfig, str]]:
    """The sources and then the validation sets, each with its place in the config."""
    sources = {name: (source, source_section(name)) for name, source in data.training_sources().items()}
    return {**sources, **{name: (files, f"data.validation.{name}") for name, files in data.validation_sets().items()}}


def locate_data(objective: Objective | Baseline, *, is_new: bool) -> dict[str, Corpus | Tokenized]:
    """Check every path, and the settings for its files, before any text is read. `is_new`: not resumed or branched."""
    config, sets = objective.config, data_sets(objective.config.data)
    if is_new:
        config.data.require_files()
    found = {section: locate(files, section) for files, section in sets.values()}
    check_reading_settings(config, found, is_labelled=objective.is_task)
    if is_new:
        check_tokenizer_settings(config, found)
    return {name: found[section] for name, (_, section) in sets.items()}


def check_labelled_settings(config: Config) -> None:
    """Refuse a reading setting of the user's that none of the files of labelled examples uses."""
    if any(key.rpartition(".")[2] in READING_SETTINGS for key in config.given):
        found = {section: locate_labelled(files, section) for files, section in data_sets(config.data).values()}
        check_reading_settings(config, found, is_labelled=True)


def _prepare(
    objective: Objective | Baseline, earlier: RunMetadata | None, *, is_shared: bool
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and where the tokens are of each set that was given as text."""
    config, cache = objective.config, cache_folder(objective.config.run.cache_dir)
    if objective.is_task:
        if not (earlier or config.model.init_from or config.data.tokenizer):
            raise UserError(
                f"{config.objective.name} is a task for a trained model. Set model.init_from, or data.tokenizer."
            )
        check_labelled_settings(config)
        return choose_tokenizer(objective, earlier, {}, cache), {}
    found = locate_data(objective, is_new=earlier is None)
    corpora = {name: corpus for name, corpus in found.items() if isinstance(corpus, Corpus)}
    # A host's default cache may be its own disk, but every host sees the run folder.
    own = RunFolder(config.run.dir).stores
    shelf = own if corpora and config.run.cache_dir is None and (is_shared or own.is_dir()) else cache / "stores"
    if corpora:
        Folder(str(shelf))  # Refuses a path that cannot hold a store.
    tokenizer = choose_tokenizer(
        objective, earlier, {name: found[name] for name in config.data.training_sources()}, cache
    )
    stores = {name: cached_store(corpus, tokenizer, shelf) for name, corpus in corpora.items()}
    if earlier is not None:
        stores |= _first_release_stores(config.data, earlier, stores, shelf)
    return tokenizer, {name: manifest.folder.location for name, manifest in stores.items()}


def _first_release_stores(
    data: DataConfig, earlier: RunMetadata, stores: Mapping[str, Manifest], shelf: Path
) -> dict[str, Manifest]:
    """Find the cached stores of a run of release 0.1.0 whose files now give other documents or sentences."""
    before, now, found = earlier.config.data.training_sources(), data.training_sources(), {}
    reading = set(FilesConfig.model_fields)
    for name in earlier.sources.keys() & stores.keys() & now.keys():
        key = earlier.sources[name]
        is_legacy = fingerprint_in(key) in map(fingerprint_in, earlier.origin.legacy_sources)
        is_alike = before[name].model_dump(include=reading) == now[name].model_dump(include=reading)
        if is_legacy and is_alike and not has_source(stores[name], key) and (manifest := find_store(shelf, key)):
            logger.info(
                f"{source_section(name)}.files now gives other text or sentences, so the run goes on with the tokens "
                f"that it began with, in {manifest.folder.location}"
            )
            found[name] = manifest
    return found


def _open(prepared: str | None, files: FilesConfig, section: str, tokenizer: Tokenizer) -> TokenStore:
    if prepared is None:
        found = locate(files, section)
        if isinstance(found, Tokenized):
            return found.open(tokenizer)
    elif manifest := Manifest.find(Folder(prepared)):
        return open_with_repair(manifest, lambda: locate_text(files, section), tokenizer)
    where = prepared or f"{section}.files"
    raise UserError(f"the hosts do not share {where}: this one finds no tokens there. Use a shared disk or a bucket.")


def describe_data(config: Config, inputs: Inputs) -> None:
    loader = inputs.loader
    first, last = loader.mixture.origin.step, config.train.steps
    before, after = loader.mixture.cursors_after(first), loader.mixture.cursors_after(last)
    epochs, rows = loader.epochs_after(last), max(last - first, 1) * loader.batch_size
    logger.info(f"Vocabulary: {len(inputs.tokenizer):,} tokens")
    for name in data_sets(config.data):
        line = loader.describe(name)
        if name in loader.train_rows:
            if name != UNNAMED:
                line += f"; {(after[name] - before[name]) / rows:.1%} of the run's rows"
            if first > 0:
                line += f", from its row {before[name]:,}"
            line += f"; {epochs[name]:.3g} epochs by the end"
        logger.info("%s: %s", "Data" if name == UNNAMED else f"Data ({name})", line)


def check_sources(config: Config, keys: Mapping[str, str], origin: BranchPoint, resumed: RunMetadata | None) -> None:
    for name, key in keys.items():
        twin = next(other for other in keys if keys[other] == key)
        if twin != name:
            raise UserError(f"the sources {twin} and {name} have the same text. Keep one, and give it both weights.")
        if resumed is not None and key != resumed.sources[name]:
            before, now = (_files(one.data, name) for one in (resumed.config, config))
            raise UserError(
                f"{config.run.dir} was trained on other text than {source_section(name)}.files now gives (then: {before}; "
                f"now: {now}). Restore the files to resume it, or choose another run.dir to start a new run."
            )
        version = origin.versions.get(fingerprint := fingerprint_in(key))
        if resumed is not None and resumed.origin.versions.get(fingerprint, version) != version:
            raise UserError(
                f"the Megatron files in {source_section(name)}.files have another size or version (time of modification) "
                f"than when {config.run.dir} read them. Restore them to resume it. If they are an exact copy, go on in "
                f"a new run.dir with run.branch_from={config.run.dir}, which keeps its place."
            )


def _files(data: DataConfig, source: str) -> str:
    return ", ".join(data.training_sources()[source].files or ["the built-in corpus"])
