"""Choosing a run's tokenizer."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from blankverse.checkpoint.adaptation import adapt_architecture, adapt_tokenizer, is_new_vocabulary
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.upcycling import is_upcycled, upcycle_architecture
from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder, cached_tokenizer
from blankverse.data_pipeline.discovery import TokenizedFiles
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import DECODER_START, Tokenizer
from blankverse.data_pipeline.tokenizers.trainer import measure_compression, sample_passages
from blankverse.errors import UserError

logger = logging.getLogger(__name__)

_COMPARED_CHARACTERS = 200_000


def choose_tokenizer(
    config: Config,
    special_tokens: Sequence[str],
    earlier: RunMetadata | None,
    sources: Mapping[str, Corpus | TokenizedFiles],
) -> Tokenizer:
    """Return the first of these that exists, with the objective's special tokens added.

    In order: the tokenizer of the `earlier` run, of `data.tokenizer`, of `model.init_from` or of a token store, or a
    new one that is trained on the sources.
    """
    named = config.data.tokenizer
    if earlier is not None:
        # A run keeps its own copy, and so outlives the cache and the file that it came from.
        is_gone = named == earlier.config.data.tokenizer and not Path(named or "").expanduser().exists()
        given = None if named is None or is_gone else read_tokenizer(named)
        if given is not None and not _is_origin_of(given, earlier.tokenizer, special_tokens):
            raise UserError(
                f"data.tokenizer={named} is not the tokenizer that {earlier.config.run.dir} was trained with. "
                "Name that folder, which has a copy, to continue from it, or start a new run."
            )
        return earlier.tokenizer
    corpora = [found for found in sources.values() if isinstance(found, Corpus)]
    if config.model.init_from is not None:
        return with_model(
            config.model.init_from, None, lambda source: _inherit_tokenizer(source, config, special_tokens, corpora)
        )
    if named is not None:
        return read_tokenizer(named).with_special(special_tokens)
    if len(corpora) == len(sources):
        return cached_tokenizer(
            corpora, config.data.new_tokenizer(), special_tokens, cache_folder(config.run.cache_dir)
        )
    stored = (found.tokenizer() for found in sources.values() if isinstance(found, TokenizedFiles))
    if (tokenizer := next(filter(None, stored), None)) is None:
        raise UserError("Megatron files do not say which tokenizer made them. Name it with data.tokenizer.")
    return tokenizer.with_special(special_tokens)


def _is_origin_of(given: Tokenizer, stored: Tokenizer, special_tokens: Sequence[str]) -> bool:
    """Return whether a run's tokenizer is `given`, with the special tokens that the run added to it."""
    start = [stored.decoder_start] if DECODER_START in stored.settings else []
    return given.with_special(start).with_special(special_tokens).fingerprint == stored.fingerprint


def _inherit_tokenizer(
    source: PretrainedModel, config: Config, special_tokens: Sequence[str], corpora: Sequence[Corpus]
) -> Tokenizer:
    named, stack = config.data.tokenizer, config.model.stack
    given = None if named is None else read_tokenizer(named)
    adapted = adapt_architecture(source, stack, given)
    if is_upcycled(adapted, config.model):
        adapted = upcycle_architecture(adapted, config.model, source.name)
    source.check_architecture(config.model, adapted)
    own = adapt_tokenizer(source, stack, given)
    if corpora and is_new_vocabulary(source, given):
        passages = sample_passages(corpora, len(own), _COMPARED_CHARACTERS)
        before, after = (measure_compression(one, passages) for one in (source.require_tokenizer(), own))
        logger.info(
            f"A sample of the data has {before} with the tokenizer of {source.name}, and {after} with the new one"
        )
    tokenizer = own.with_special(special_tokens)
    if added := [text for text in tokenizer.special if text not in own.special]:
        logger.info(
            "Added to the tokenizer: %s", ", ".join(added if len(added) < 9 else [*added[:4], "...", added[-1]])
        )
    return tokenizer
