"""The data of a run, assembled from its config and, if it has begun, held to its record."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from blankverse.configs.data import UNNAMED, DataConfig
from blankverse.configs.resuming import check_resumable
from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder, cached_store, cached_tokenizer
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.locating import Tokenized, locate
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.tokenizers.reading import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf
from blankverse.objectives.registry import Objective
from blankverse.trainer.branching import Parent
from blankverse.trainer.record import Record
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.sources import Source, using

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    host: HostHalf
    loader: Loader


def resumed_record(objective: Objective) -> Record | None:
    """The record of the run that this config goes on with. A folder with no checkpoint starts afresh."""
    folder = RunFolder(objective.config.run.dir)
    steps = folder.saved_steps()
    if not steps:
        return None
    record = folder.read_record()
    check_resumable(Objective.of(record.config).config, objective.config, steps[-1])
    return record


def previewed_record(objective: Objective) -> Record | None:
    """As `resumed_record`, but other settings are no error: a preview of them writes nothing to the run."""
    try:
        record = resumed_record(objective)
    except UserError:
        return None
    return record if record and record.config.data == objective.config.data else None


def open_inputs(objective: Objective, resumed: Record | None, parent: Parent | None = None) -> Inputs:
    config, data, cache = objective.config, objective.config.data, cache_folder(objective.config.run.cache_dir)
    # Every path is checked before any text is read.
    sources = {name: locate(source, _section(name)) for name, source in data.training_sources().items()}
    others = {name: locate(files, f"data.validation.{name}") for name, files in data.validation_sets().items()}
    tokenizer = _tokenizer(objective, resumed or (parent.record if parent else None), sources, cache)
    host = objective.host_half(tokenizer)
    stores = {name: found.open(tokenizer) for name, found in (sources | others).items() if isinstance(found, Tokenized)}
    stores = {
        name: cached_store(found, tokenizer, cache) if isinstance(found, Corpus) else stores[name]
        for name, found in (sources | others).items()
    }
    origin = resumed.origin if resumed else parent.origin if parent else None
    loader = Loader(data, stores, host, batch_size=config.train.batch_size, seed=config.run.seed, origin=origin)
    _check_sources(config, loader.source_keys, resumed)
    if parent is not None:
        parent.check_sources(loader.source_keys)
    return Inputs(tokenizer, host, loader)


def describe_data(config: Config, inputs: Inputs) -> None:
    loader = inputs.loader
    first, last = loader.mixture.origin.step, config.train.steps
    before, after = loader.mixture.cursors_after(first), loader.mixture.cursors_after(last)
    epochs, rows = loader.epochs_after(last), max(last - first, 1) * loader.batch_size
    logger.info(f"Vocabulary: {len(inputs.tokenizer):,} tokens")
    for name, store in loader.stores.items():
        held_out = loader.validation_windows[name].num_tokens if name in loader.validation_windows else 0
        line = f"{store.num_documents:,} document(s), {held_out:,} tokens held out"
        if windows := loader.train_windows.get(name):
            line += f", {windows.num_tokens:,} in {len(windows):,} rows to train on"
            line += f"; {(after[name] - before[name]) / rows:.1%} of the run's rows" * (name != UNNAMED)
            line += f", from its row {before[name]:,}" * (first > 0)
            line += f"; {epochs[name]:.3g} epochs by the end"
        logger.info("%s: %s", "Data" if name == UNNAMED else f"Data ({name})", line)


def _section(source: str) -> str:
    return "data" if source == UNNAMED else f"data.sources.{source}"


def _check_sources(config: Config, keys: Mapping[str, str], resumed: Record | None) -> None:
    for name, key in keys.items():
        twin = next(other for other in keys if keys[other] == key)
        if twin != name:
            raise UserError(f"the sources {twin} and {name} have the same text. Keep one, and give it both weights.")
        if resumed is not None and key != resumed.sources[name]:
            before, now = (_files(one.data, name) for one in (resumed.config, config))
            raise UserError(
                f"{config.run.dir} was trained on other text than {_section(name)}.files now gives (then: {before}; "
                f"now: {now}). Restore the files to resume it, or choose another run.dir to start a new run."
            )


def _files(data: DataConfig, source: str) -> str:
    return ", ".join(data.training_sources()[source].files or ["the built-in corpus"])


def _tokenizer(
    objective: Objective, earlier: Record | None, sources: Mapping[str, Corpus | Tokenized], cache: Path
) -> Tokenizer:
    config = objective.config
    named = config.data.tokenizer
    if earlier is not None:
        # A run keeps its own copy, and so outlives the cache and the file that it came from.
        is_gone = named == earlier.config.data.tokenizer and not Path(named or "").expanduser().exists()
        given = None if named is None or is_gone else read_tokenizer(named).with_special(objective.special_tokens)
        if given is not None and given.fingerprint != earlier.tokenizer.fingerprint:
            raise UserError(
                f"data.tokenizer={named} is not the tokenizer that {earlier.config.run.dir} was trained with. "
                "Name that folder, which has a copy, to go on from it, or start a new run."
            )
        return earlier.tokenizer
    if config.model.init_from is not None:
        return using(config.model.init_from, None, lambda source: _inherited_tokenizer(objective, source))
    if named is not None:
        return read_tokenizer(named).with_special(objective.special_tokens)
    corpora = [found for found in sources.values() if isinstance(found, Corpus)]
    if len(corpora) == len(sources):
        return cached_tokenizer(corpora, config.data.vocab_size, objective.special_tokens, cache)
    stored = (found.tokenizer() for found in sources.values() if isinstance(found, Tokenized))
    if (tokenizer := next(filter(None, stored), None)) is None:
        raise UserError("Megatron files do not say which tokenizer made them. Name it with data.tokenizer.")
    return tokenizer.with_special(objective.special_tokens)


def _inherited_tokenizer(objective: Objective, source: Source) -> Tokenizer:
    source.check_architecture(objective.config.model)
    named = objective.config.data.tokenizer
    given = None if named is None else read_tokenizer(named)
    own = source.tokenizer or given
    if own is None:
        raise UserError(f"model.init_from: {source.name} has no tokenizer. Name its own with data.tokenizer.")
    if given is not None and given.fingerprint != own.fingerprint:
        raise UserError(f"data.tokenizer={named} is not the one that {source.name} has. Leave data.tokenizer out.")
    tokenizer = own.with_special(objective.special_tokens)
    if added := [text for text in tokenizer.special if text not in own.special]:
        logger.info(
            "Added to the tokenizer: %s", ", ".join(added if len(added) < 9 else [*added[:4], "...", added[-1]])
        )
    return tokenizer
