"""`eval` for n-grams, for a model mixed with n-grams, and for word vectors."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from blankverse.baselines.using import vectors_of
from blankverse.baselines.word2vec.fitting import Word2Vec, on_the_host
from blankverse.configs.baselines import Baseline
from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.configs.loading import with_overrides
from blankverse.configs.schema import Config
from blankverse.data_pipeline.loader import evaluation_batches
from blankverse.data_pipeline.locating import locate, locate_text
from blankverse.data_pipeline.stream import Stream
from blankverse.data_pipeline.windows import Windows
from blankverse.errors import UserError
from blankverse.evaluation.chances import Reader
from blankverse.evaluation.likelihood import as_likelihood, read_text
from blankverse.trainer.metrics import Figures, named
from blankverse.trainer.sources import Source


def _reading(source: Source, files: Sequence[str], overrides: Sequence[str]) -> FilesConfig:
    data = DataConfig(files=tuple(files), split=source.config.data.split, sentences=source.config.data.sentences)
    return with_overrides(Config(data=data), [one for one in overrides if one.startswith("data.")]).data


def _only_data(overrides: Sequence[str]) -> None:
    if other := next((one for one in overrides if not one.startswith("data.")), None):
        raise UserError(f"{other} has no use here: only the settings that read files do. Leave it out.")


def perplexity(
    sources: Sequence[Source],
    weights: Sequence[float],
    files: Sequence[str],
    overrides: Sequence[str],
    max_tokens: int | None,
) -> Figures:
    """Of the models' weighted mean chance for each token, and for each document's EOS."""
    if len(sources) == 1:
        _only_data(overrides)
    corpus = locate(_reading(sources[0], files, overrides), "data")
    readers = [Reader(source, overrides) for source in sources]
    tokenizer = readers[0].tokenizer
    for source, other in zip(sources[1:], (one.tokenizer for one in readers[1:]), strict=True):
        if not (tokenizer.encodes_like(other) and other.encodes_like(tokenizer) and other["eos"] == tokenizer["eos"]):
            raise UserError(
                f"{source.name} has another vocabulary than {sources[0].name}, so their chances cannot be mixed. "
                f"Train it with data.tokenizer={sources[0].name}."
            )
    text = read_text(corpus, tokenizer, max_tokens)
    documents = [np.append(ids, tokenizer["eos"]) for ids in text.documents]
    each = np.stack([reader.log_chances(documents) for reader in readers])
    with np.errstate(divide="ignore"):
        loss, tokens = float(-np.logaddexp.reduce(each + np.log(weights)[:, None]).mean()), each.shape[1]
    figures = {"loss": loss, "tokens": tokens, "unknown_tokens": text.unknown}
    figures |= as_likelihood(loss, tokens, None if text.unknown else text.bytes)
    if len(sources) > 1:
        figures |= {
            named("perplexity", one.name): math.exp(-own.mean()) for one, own in zip(sources, each, strict=True)
        }
    return figures


def word2vec_loss(source: Source, files: Sequence[str], overrides: Sequence[str], max_tokens: int | None) -> Figures:
    """With the windows, subsampling and noise of training, drawn from a fixed seed."""
    _only_data(overrides)
    assert source.tokenizer is not None
    text, arrays = (
        read_text(locate(_reading(source, files, overrides), "data"), source.tokenizer, max_tokens),
        source.arrays(),
    )
    with on_the_host():
        model = Word2Vec(Baseline.of(source.config), arrays["counts"], arrays)
        windows = Windows(Stream(text.store(), gap=0), model.centres.row_shape, 0, text.tokens)
        total, count = model.sums(
            evaluation_batches(windows, model.centres, source.config.train.batch_size, sys.maxsize)
        )
    if not count:
        raise UserError("the text has no two known words near each other. Give more of it.")
    return {"loss": total / count, "tokens": int(count), "unknown_tokens": text.unknown}


def analogies(source: Source, files: Sequence[str], overrides: Sequence[str]) -> Figures:
    """A line has four words, or a colon and the name of a section. Questions with an unknown word are left out."""
    _only_data(overrides)
    vectors, settings = vectors_of(source), _reading(source, files, overrides)
    corpus = locate_text(settings.model_copy(update={"format": "code"}), "data")
    sections, section = defaultdict[str, list[list[str]]](list), ""
    for file in corpus.formats:
        for number, line in enumerate("".join(corpus.subset([file])).split("\n"), 1):
            if line.lstrip().startswith(":"):
                section = line.strip(": \t\r")
            elif len(words := line.split()) == 4:
                sections[section].append(words)
            elif words:
                raise UserError(f"{file.name}, line {number}: an analogy has four words, as in `man king woman queen`.")
    answers = {name: [one for one in vectors.answers(own) if one is not None] for name, own in sections.items()}
    every, asked = [one for own in answers.values() for one in own], sum(map(len, sections.values()))
    if not every:
        raise UserError(f"none of the {asked:,} questions has four words that {source.name} knows. Check --data.")
    by_section = {named("accuracy", name): sum(own) / len(own) for name, own in answers.items() if name and own}
    return {"accuracy": sum(every) / len(every), "questions": len(every), "left_out": asked - len(every)} | by_section
