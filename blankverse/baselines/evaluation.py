"""`eval` for n-grams, for a model mixed with n-grams, and for word vectors."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

from blankverse.baselines.dispatch import has_ngrams, load_vectors
from blankverse.baselines.logprobs import LogProbScorer
from blankverse.baselines.settings import Baseline
from blankverse.baselines.word2vec.train import Word2Vec, on_the_host
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import DataConfig
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.discovery import locate, locate_text
from blankverse.data_pipeline.loader import evaluation_batches
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError, refuse_flags
from blankverse.evaluation.dispatch import EvalOptions
from blankverse.evaluation.likelihood import compute_perplexity_metrics, read_text
from blankverse.inference.runner import data_like, file_settings
from blankverse.trainer.metrics import Metrics, metric_key


def score(
    source: PretrainedModel,
    options: EvalOptions,
    *,
    interpolate: str | Path | None,
    weight: float | None,
    analogies: bool,
) -> Metrics:
    """Score a model on `options.files`. The keywords are those of `blankverse.evaluate`."""
    files, overrides, max_tokens = options.files, options.overrides, options.max_tokens
    options.refuse("stride", "draws", "pseudo", "predictions", since="a baseline is scored")
    if analogies:
        refuse_flags("the files are analogies", max_tokens=max_tokens, interpolate=interpolate)
        return _score_analogies(source, files, overrides)
    if interpolate is not None:
        other = with_model(interpolate, None, lambda model: LogProbScorer(model, overrides))
        return _score_perplexity(source, files, overrides, max_tokens, other, 0.5 if weight is None else weight)
    if has_ngrams(source):
        return _score_perplexity(source, files, overrides, max_tokens)
    return _score_word2vec(source, files, overrides, max_tokens)


def _files(source: PretrainedModel, files: Sequence[str], overrides: Sequence[str]) -> DataConfig:
    return file_settings(data_like(source, files), overrides)


def _score_perplexity(
    source: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    max_tokens: int | None,
    other: LogProbScorer | None = None,
    weight: float = 0.0,
) -> Metrics:
    """Of each token and each document's EOS. With an `other` model, that has the `weight` in each chance."""
    own = overrides if other is None else [one for one in overrides if one.startswith("data.")]
    corpus, first = locate(_files(source, files, own), DATA_FLAG, override_keys(own)), LogProbScorer(source, overrides)
    tokenizer, readers = first.tokenizer, [first, *filter(None, [other])]
    if other is not None and not _are_alike(tokenizer, other.tokenizer):
        raise UserError(
            f"{other.name} has another vocabulary than {source.name}, so their chances cannot be mixed. "
            f"Train it with data.tokenizer={source.name}."
        )
    text = read_text(corpus, tokenizer, max_tokens)
    documents = [np.append(ids, tokenizer["eos"]) for ids in text.documents]
    each = np.stack([reader.log_chances(documents) for reader in readers])
    shares = np.array([1.0] if other is None else [1 - weight, weight])
    loss, tokens = float(-logsumexp(each, axis=0, b=shares[:, None]).mean()), each.shape[1]
    figures = {"loss": loss, "tokens": tokens, "unknown_tokens": text.unknown}
    alone = {
        metric_key("perplexity", one.name): math.exp(-logs.mean()) for one, logs in zip(readers, each, strict=True)
    }
    return (
        figures
        | compute_perplexity_metrics(loss, tokens, text.bytes if text.is_lossless else None)
        | (alone if other else {})
    )


def _are_alike(one: Tokenizer, other: Tokenizer) -> bool:
    return one.encodes_like(other) and other.encodes_like(one) and one["eos"] == other["eos"]


def _score_word2vec(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], max_tokens: int | None
) -> Metrics:
    """With the windows, subsampling and noise of training, drawn from a fixed seed."""
    assert source.tokenizer is not None
    text, arrays = (
        read_text(
            locate(_files(source, files, overrides), DATA_FLAG, override_keys(overrides)), source.tokenizer, max_tokens
        ),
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


def _score_analogies(source: PretrainedModel, files: Sequence[str], overrides: Sequence[str]) -> Metrics:
    """A line has four words, or a colon and the name of a section. Questions with an unknown word are left out."""
    vectors, settings = load_vectors(source), _files(source, files, overrides)
    corpus = locate_text(settings.model_copy(update={"format": "code"}), DATA_FLAG)
    sections, section = defaultdict[str, list[list[str]]](list), ""
    for file in corpus.formats:
        for number, line in enumerate(re.split(r"\r\n?|\n", "".join(corpus.subset([file]))), 1):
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
    by_section = {metric_key("accuracy", name): sum(own) / len(own) for name, own in answers.items() if name and own}
    return {"accuracy": sum(every) / len(every), "questions": len(every), "left_out": asked - len(every)} | by_section
