"""The data of a run, assembled from its config and, if it has begun, held to its record."""

import logging
from dataclasses import dataclass
from pathlib import Path

from blankverse.configs.resuming import check_resumable
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.preparation import cache_folder, prepare_store, prepare_tokenizer
from blankverse.data_pipeline.readers import Corpus, find_corpus
from blankverse.data_pipeline.tokenizers.reading import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf
from blankverse.objectives.registry import Objective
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
    if not folder.saved_steps():
        return None
    record = folder.read_record()
    check_resumable(Objective.of(record.config).config, objective.config)
    return record


def previewed_record(objective: Objective) -> Record | None:
    """As `resumed_record`, but other settings are no error: a preview of them writes nothing to the run."""
    try:
        record = resumed_record(objective)
    except UserError:
        return None
    return record if record and record.config.data == objective.config.data else None


def open_inputs(objective: Objective, resumed: Record | None) -> Inputs:
    config = objective.config
    corpus, cache = find_corpus(config.data), cache_folder(config.run.cache_dir)
    tokenizer = _tokenizer(objective, resumed, corpus, cache)
    host = objective.host_half(tokenizer)
    store = prepare_store(corpus, tokenizer, cache)
    if resumed is not None and store.fingerprint != resumed.data_fingerprint:
        before, now = (", ".join(c.data.files or ["the built-in corpus"]) for c in (resumed.config, config))
        raise UserError(
            f"{config.run.dir} was trained on other text than data.files now gives (then: {before}; now: {now}). "
            "Restore the files to resume it, or choose another run.dir to start a new run."
        )
    loader = Loader(store, host, batch_size=config.train.batch_size, holdout=config.data.holdout, seed=config.run.seed)
    return Inputs(tokenizer, host, loader)


def _tokenizer(objective: Objective, resumed: Record | None, corpus: Corpus, cache: Path) -> Tokenizer:
    data = objective.config.data
    # A run keeps its own copy, and so outlives the cache and the file that it came from.
    unchanged = resumed is not None and data.tokenizer == resumed.config.data.tokenizer
    if resumed is not None and unchanged and not (data.tokenizer and Path(data.tokenizer).expanduser().exists()):
        return resumed.tokenizer
    init_from = objective.config.model.init_from
    if init_from is None or resumed is not None:
        tokenizer = prepare_tokenizer(data, corpus, objective.special_tokens, cache)
    else:
        tokenizer = using(init_from, None, lambda source: _inherited_tokenizer(objective, source))
    if resumed is not None and tokenizer.fingerprint != resumed.tokenizer.fingerprint:
        raise UserError(
            f"data.tokenizer={data.tokenizer} is not the tokenizer that {objective.config.run.dir} was trained with. "
            "Name that folder, which has a copy, to resume it, or choose another run.dir to start a new run."
        )
    return tokenizer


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
