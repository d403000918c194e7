"""Choosing a run's tokenizer."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder, cached_tokenizer
from blankverse.data_pipeline.discovery import TokenizedFiles
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError

logger = logging.getLogger(__name__)


def choose_tokenizer(
    config: Config,
    special_tokens: Sequence[str],
    earlier: RunMetadata | None,
    sources: Mapping[str, Corpus | TokenizedFiles],
) -> Tokenizer:
    """Return the first of these that exists, with the objective's special tokens added.

    In order: the tokenizer of the `earlier` run, of `model.init_from`, of `data.tokenizer` or of a token store, or a
    new one that is trained on the sources.
    """
    named = config.data.tokenizer
    if earlier is not None:
        # A run keeps its own copy, and so outlives the cache and the file that it came from.
        is_gone = named == earlier.config.data.tokenizer and not Path(named or "").expanduser().exists()
        given = None if named is None or is_gone else read_tokenizer(named).with_special(special_tokens)
        if given is not None and given.fingerprint != earlier.tokenizer.fingerprint:
            raise UserError(
                f"data.tokenizer={named} is not the tokenizer that {earlier.config.run.dir} was trained with. "
                "Name that folder, which has a copy, to continue from it, or start a new run."
            )
        return earlier.tokenizer
    if config.model.init_from is not None:
        return with_model(
            config.model.init_from, None, lambda source: _inherit_tokenizer(source, config, special_tokens)
        )
    if named is not None:
        return read_tokenizer(named).with_special(special_tokens)
    corpora = [found for found in sources.values() if isinstance(found, Corpus)]
    if len(corpora) == len(sources):
        return cached_tokenizer(
            corpora, config.data.new_tokenizer(), special_tokens, cache_folder(config.run.cache_dir)
        )
    stored = (found.tokenizer() for found in sources.values() if isinstance(found, TokenizedFiles))
    if (tokenizer := next(filter(None, stored), None)) is None:
        raise UserError("Megatron files do not say which tokenizer made them. Name it with data.tokenizer.")
    return tokenizer.with_special(special_tokens)


def _inherit_tokenizer(source: PretrainedModel, config: Config, special_tokens: Sequence[str]) -> Tokenizer:
    source.check_architecture(config.model)
    named = config.data.tokenizer
    given = None if named is None else read_tokenizer(named)
    own = source.tokenizer or (given and given.with_settings(source.defaults))
    if own is None:
        raise UserError(f"model.init_from: {source.name} has no tokenizer. Name its own with data.tokenizer.")
    if given is not None and given.fingerprint != own.fingerprint:
        raise UserError(f"data.tokenizer={named} is not the one that {source.name} has. Leave data.tokenizer out.")
    tokenizer = own.with_special(special_tokens)
    if added := [text for text in tokenizer.special if text not in own.special]:
        logger.info(
            "Added to the tokenizer: %s", ", ".join(added if len(added) < 9 else [*added[:4], "...", added[-1]])
        )
    return tokenizer
