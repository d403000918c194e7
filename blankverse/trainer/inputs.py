"""Building a run's inputs from its config: the tokenizer, the token stores and the loader."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED, DataConfig, FilesConfig, SourceConfig, source_section
from blankverse.configs.schema import Config
from blankverse.configs.timeline import Phase, naming_errors
from blankverse.data_pipeline.cache import cache_folder, cached_store, find_store, has_source, open_with_repair
from blankverse.data_pipeline.discovery import TokenizedFiles, locate, locate_text
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.row_loader import OTHER_SOURCES, RowLoader
from blankverse.data_pipeline.sampling.mixture import BranchPoint, key_fingerprint
from blankverse.data_pipeline.sampling.sources import Sources
from blankverse.data_pipeline.setting_checks import check_reading_settings, check_tokenizer_settings
from blankverse.data_pipeline.stores.manifest import Manifest
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.loader import tokenizer_from_json
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.objectives.host_half import Host, HostHalf, LoaderHost
from blankverse.objectives.registry import Objective
from blankverse.storage.folders import Folder
from blankverse.storage.io_errors import is_url
from blankverse.trainer.resume import Parent, check_sources, find_parent, read_previewed_metadata
from blankverse.trainer.tokenizer import choose_tokenizer

if TYPE_CHECKING:
    from blankverse.distributed.hosts import Hosts

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Prepared = Mapping[str, str | TokenizedFiles]
"""By set: the location of the store that was made from its text, or its tokenized files if they have been found."""

_CONCURRENT_SETS = 32


@dataclass(frozen=True)
class PhaseInputs:
    """One phase, with the objective under its settings, that objective's host half, and its loader."""

    number: int
    phase: Phase
    objective: Objective
    host: Host
    loader: RowLoader


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    phases: Sequence[PhaseInputs]
    """The run's phases. A branch lacks those that ended in its parent."""

    def at(self, step: int) -> PhaseInputs:
        return next((own for own in self.phases if step <= own.phase.last_step), self.phases[-1])

    @property
    def host(self) -> Host:
        """The first phase's host half."""
        return self.phases[0].host

    @property
    def loader(self) -> RowLoader:
        """The first phase's loader. All phases have the same sources."""
        return self.phases[0].loader


def open_inputs(
    objective: Objective,
    resumed: RunMetadata | None,
    parent: Parent | None = None,
    hosts: "Hosts | None" = None,
    *,
    origin: BranchPoint | None = None,
) -> Inputs:
    """Tokenize the data if need be, and build the loader of every phase.

    Args:
        objective: The run's objective and config.
        resumed: The metadata of the run that is being resumed, whose tokenizer and sources must be kept.
        parent: The checkpoint from which a new run branches.
        hosts: The hosts of the job. The primary one prepares the data, and all must call this function.
        origin: For a new run, another run's branch point, whose held-out ranges are to be used.
    """
    config, sets = objective.config, objective.config.data.all_sets()
    earlier = resumed or (parent.metadata if parent else None)
    origin = resumed.origin if resumed else parent.origin if parent else origin
    if hosts is None or hosts.count == 1:
        tokenizer, stores = _prepare(objective, earlier, is_shared=False)
    else:

        def prepare() -> tuple[dict[str, Any], dict[str, str]]:
            tokenizer, stores = _prepare(objective, earlier, is_shared=True)
            return tokenizer.to_json(), {name: store for name, store in stores.items() if isinstance(store, str)}

        stored_tokenizer, stores = hosts.run_on_primary(prepare)
        tokenizer = tokenizer_from_json(stored_tokenizer)

    if earlier is not None:
        _check_special_tokens(objective, tokenizer)
    inputs = Inputs(tokenizer, list(_open_phases(objective, tokenizer, stores, origin or BranchPoint())))
    loader = inputs.loader
    if hosts is not None:
        fingerprints = {f"{sets[name][1]}.files": fingerprint for name, fingerprint in loader.fingerprints.items()}
        versions = {"the sizes and versions of its files": sorted(loader.mixture.origin.versions.items())}
        hosts.require_same("the data", fingerprints | versions, "Put it on a shared disk or in a bucket.")
    check_sources(config, loader.source_keys, loader.mixture.origin, resumed)
    if parent is not None:
        parent.check_sources(loader.source_keys)
    checked = []
    for own in inputs.phases:
        if (rows := (own.objective.host_class, own.objective.settings, own.phase.config.data.seq_len)) not in checked:
            checked.append(rows)
            with naming_errors(own.phase.name):
                own.loader.check()
    return inputs


def open_outside_training(objective: Objective) -> tuple[Objective, Inputs]:
    """Open the inputs that `train` would, and return them with the objective under any remembered settings."""
    metadata = read_previewed_metadata(objective)
    parent = None if metadata else find_parent(objective)
    earlier = metadata or (parent.metadata if parent else None)
    objective = objective.with_stored_settings(earlier.config if earlier else None)
    return objective, open_inputs(objective, metadata, parent)


def _open_phases(
    objective: Objective, tokenizer: Tokenizer, prepared: Prepared, origin: BranchPoint
) -> Iterator[PhaseInputs]:
    """Build each phase's loader, which starts where the one before it ends."""
    config, timeline, sources = objective.config, objective.timeline, None
    if not objective.has_own_loader:
        sources = Sources(config.data, _open_all(config.data, prepared, tokenizer), config.run.seed, origin)
        origin = sources.origin
    for index in range(timeline.index(origin.step + 1), len(timeline.phases)):
        phase, own = timeline.phases[index], objective.phases[index]
        with naming_errors(phase.name):
            host, data = own.host_half(tokenizer), phase.config.data
            if isinstance(host, LoaderHost):
                loader = host.open_loader(data, phase.batches, config.run.seed, origin)
            else:
                assert isinstance(host, HostHalf) and sources is not None
                later = [(one.first_step, one.config.data) for one in timeline.phases[index + 1 :]]
                loader = Loader(
                    data, sources, host, batch_size=phase.batches, seed=config.run.seed, origin=origin, later=later
                )
        yield PhaseInputs(index + 1, phase, own, host, loader)
        origin = loader.mixture.branch_at(phase.last_step)


def _check_special_tokens(objective: Objective, tokenizer: Tokenizer) -> None:
    """Refuse a phase that needs tokens which the run's vocabulary, fixed at its start, does not have."""
    for phase, own in zip(objective.timeline.phases, objective.phases, strict=True):
        if missing := [name for name in own.special_tokens if tokenizer.find(name) is None]:
            keys = " or ".join(key for key in phase.changes if key.startswith("objective.")) or "the objective"
            with naming_errors(phase.name):
                raise UserError(
                    f"{keys} needs the special token {missing[0]}, which the run's vocabulary lacks. "
                    "Start another run with model.init_from, which can add it."
                )


def open_stores(
    config: Config, special_tokens: Sequence[str], earlier: RunMetadata | None
) -> tuple[Tokenizer, dict[str, TokenStore]]:
    """Tokenize the data if need be, and open every store, for a model that has a training loop of its own."""
    tokenizer, stores = _tokenize(config, special_tokens, earlier, is_shared=False)
    return tokenizer, _open_all(config.data, stores, tokenizer)


def find_tokenizer_of_run(objective: Objective) -> Tokenizer:
    """Return the tokenizer that a run has, or the one that it would begin with."""
    config, folder = objective.config, RunFolder(objective.config.run.dir)
    if folder.saved_steps():
        return folder.read_metadata().tokenizer.with_special(objective.special_tokens)
    sources = {}
    if not objective.has_own_loader:
        config.data.require_files()
        sources = {name: locate(files, source_section(name)) for name, files in config.data.training_sources().items()}
    return choose_tokenizer(config, objective.special_tokens, None, sources)


def locate_data(config: Config, *, is_new: bool, is_labeled: bool = False) -> dict[str, Corpus | TokenizedFiles]:
    """Find every set's files and check the settings for them, without reading any text.

    `is_new` is False for a run that resumes or branches, and so already has a tokenizer.
    """
    sets = config.data.all_sets()
    if is_new:
        config.data.require_files()
    located = _map_sets(lambda name: locate(*sets[name]), list(sets), config.data)
    found = {section: files for (_, section), files in zip(sets.values(), located, strict=True)}
    check_reading_settings(config, found, is_labeled=is_labeled)
    if is_new:
        check_tokenizer_settings(config, found)
    return {name: found[section] for name, (_, section) in sets.items()}


def describe_data(config: Config, inputs: Inputs) -> None:
    """Log each set's size and, for a source, its share of the rows and the epochs that it will reach."""
    loader, final, last = inputs.loader, inputs.phases[-1].loader, config.train.steps
    first = loader.mixture.origin.step
    before, after = loader.mixture.cursors_after(first), final.mixture.cursors_after(last)
    epochs, rows = final.epochs_after(last), max(1, sum(after.values()) - sum(before.values()))
    logger.info(f"Vocabulary: {len(inputs.tokenizer):,} tokens")
    pooled = set(loader.pooled)
    for name in (name for name in config.data.all_sets() if name not in pooled):
        line = loader.describe(name)
        if name in loader.train_rows:
            if name != UNNAMED:
                line += f"; {(after[name] - before[name]) / rows:.1%} of the run's rows"
            if first > 0:
                line += f", from its row {before[name]:,}"
            line += f"; {epochs[name]:.3g} epochs by the end"
        logger.info("%s: %s", "Data" if name == UNNAMED else f"Data ({name})", line)
    if pooled:
        logger.info(f"Data ({len(pooled):,} other sources): {loader.describe(OTHER_SOURCES)}")
    for own in inputs.phases:
        if note := own.loader.describe_remainders():
            logger.info(f"In phase {own.number}, {note}")


def _prepare(objective: Objective, earlier: RunMetadata | None, *, is_shared: bool) -> tuple[Tokenizer, Prepared]:
    config = objective.config
    if issubclass(objective.host_class, LoaderHost):
        objective.host_class.check_data(config, is_new=earlier is None)
        return choose_tokenizer(config, objective.special_tokens, earlier, {}), {}
    return _tokenize(config, objective.special_tokens, earlier, is_shared=is_shared)


def _tokenize(
    config: Config, special_tokens: Sequence[str], earlier: RunMetadata | None, *, is_shared: bool
) -> tuple[Tokenizer, Prepared]:
    """Return the tokenizer, and where each set's tokens are."""
    found = locate_data(config, is_new=earlier is None)
    corpora = {name: corpus for name, corpus in found.items() if isinstance(corpus, Corpus)}
    # A host's default cache may be on its own disk, but every host sees the run folder.
    in_run = RunFolder(config.run.dir).stores
    uses_run_folder = corpora and config.run.cache_dir is None and (is_shared or in_run.is_dir())
    parent_folder = in_run if uses_run_folder else cache_folder(config.run.cache_dir) / "stores"
    if corpora:
        Folder(str(parent_folder))  # Refuses a path that cannot hold a store.
    sources = {name: found[name] for name in config.data.training_sources()}
    tokenizer = choose_tokenizer(config, special_tokens, earlier, sources)
    limits = {name: source.max_tokens for name, source in config.data.training_sources().items()}
    stores = {name: cached_store(one, tokenizer, parent_folder, limits.get(name)) for name, one in corpora.items()}
    if earlier is not None:
        stores |= _find_format_1_stores(config.data, earlier, stores, parent_folder)
    tokenized = {name: files for name, files in found.items() if isinstance(files, TokenizedFiles)}
    return tokenizer, tokenized | {name: manifest.folder.location for name, manifest in stores.items()}


def _find_format_1_stores(
    data: DataConfig, earlier: RunMetadata, stores: Mapping[str, Manifest], parent_folder: Path
) -> dict[str, Manifest]:
    """Find the cached stores of a format 1 run whose files now give other documents or sentences."""
    before, now, found = earlier.config.data.training_sources(), data.training_sources(), {}
    reading = set(FilesConfig.model_fields)
    for name in earlier.sources.keys() & stores.keys() & now.keys():
        key = earlier.sources[name]
        is_legacy = key_fingerprint(key) in map(key_fingerprint, earlier.origin.legacy_sources)
        is_alike = before[name].model_dump(include=reading) == now[name].model_dump(include=reading)
        if is_legacy and is_alike and not has_source(stores[name], key) and (store := find_store(parent_folder, key)):
            logger.info(
                f"{source_section(name)}.files now gives other text or sentences, so the run continues with the "
                f"tokens that it began with, in {store.folder.location}"
            )
            found[name] = store
    return found


def _open_all(data: DataConfig, prepared: Prepared, tokenizer: Tokenizer) -> dict[str, TokenStore]:
    sets, compatible = data.all_sets(), dict[int, Tokenizer]()

    def open_set(name: str) -> TokenStore:
        return _open_store(prepared.get(name), *sets[name], tokenizer, compatible)

    return dict(zip(sets, _map_sets(open_set, list(sets), data), strict=True))


def _map_sets(function: Callable[[str], Item], names: Sequence[str], data: DataConfig) -> list[Item]:
    """Call `function` on each name: concurrently if that waits for a bucket, after a first call has filled caches."""
    is_remote = any(is_url(path) for files, _ in data.all_sets().values() for path in files.files or ())
    with ThreadPoolExecutor(_CONCURRENT_SETS) as pool:
        return [*map(function, names[:1]), *(pool.map if is_remote else map)(function, names[1:])]


def _open_store(
    prepared: str | TokenizedFiles | None,
    files: FilesConfig,
    section: str,
    tokenizer: Tokenizer,
    compatible: dict[int, Tokenizer],
) -> TokenStore:
    found = prepared or locate(files, section)
    if isinstance(found, TokenizedFiles):
        return found.open(tokenizer, compatible)
    if isinstance(found, str) and (manifest := Manifest.find(Folder(found))):
        max_tokens = files.max_tokens if isinstance(files, SourceConfig) else None
        return open_with_repair(manifest, lambda: locate_text(files, section), tokenizer, max_tokens)
    where = prepared or f"{section}.files"
    raise UserError(f"the hosts do not share {where}: this one finds no tokens there. Use a shared disk or a bucket.")
