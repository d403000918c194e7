"""Evaluation of n-gram models, interpolated models and word vectors."""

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
from blankverse.baselines.word2vec.train import Word2Vec, use_cpu
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.discovery import TokenizedFiles, locate, locate_text
from blankverse.data_pipeline.loader import evaluation_batches
from blankverse.data_pipeline.readers.corpus import Corpus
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
    options.refuse("stride", "draws", "pseudo", "predictions", since="a baseline is scored")
    if analogies:
        refuse_flags("the files are analogies", max_tokens=options.max_tokens, interpolate=interpolate)
        return _score_analogies(source, options)
    if interpolate is not None:
        other = with_model(interpolate, None, lambda model: LogProbScorer(model, options.overrides))
        return _score_perplexity(source, options, other, 0.5 if weight is None else weight)
    return _score_perplexity(source, options) if has_ngrams(source) else _score_word2vec(source, options)


def _locate(source: PretrainedModel, files: Sequence[str], overrides: Sequence[str]) -> Corpus | TokenizedFiles:
    return locate(file_settings(data_like(source, files), overrides), DATA_FLAG, override_keys(overrides))


def _score_perplexity(
    source: PretrainedModel, options: EvalOptions, other: LogProbScorer | None = None, weight: float = 0.0
) -> Metrics:
    """Score each token and each document's EOS, interpolating the probabilities of `other` with `weight`."""
    data_overrides = [override for override in options.overrides if other is None or override.startswith("data.")]
    corpus = _locate(source, options.files, data_overrides)
    scorers, weights = [LogProbScorer(source, options.overrides)], [1 - weight]
    tokenizer = scorers[0].tokenizer
    if other is not None:
        if not _have_same_vocabulary(tokenizer, other.tokenizer):
            raise UserError(
                f"{other.name} and {source.name} have different vocabularies, so they cannot be interpolated. "
                f"Train the first with data.tokenizer={source.name}."
            )
        scorers.append(other)
        weights.append(weight)
    text = read_text(corpus, tokenizer, options.max_tokens)
    documents = [np.append(ids, tokenizer["eos"]) for ids in text.documents]
    log_probs = np.stack([scorer.log_probs(documents) for scorer in scorers])
    loss, tokens = float(-logsumexp(log_probs, axis=0, b=np.array(weights)[:, None]).mean()), log_probs.shape[1]
    metrics = {"loss": loss, "tokens": tokens, "unknown_tokens": text.unknown}
    metrics |= compute_perplexity_metrics(loss, tokens, text.bytes if text.is_lossless else None)
    if other is not None:
        for scorer, row in zip(scorers, log_probs, strict=True):
            metrics[metric_key("perplexity", scorer.name)] = math.exp(-row.mean())
    return metrics


def _have_same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    return one.encodes_like(other) and other.encodes_like(one) and one["eos"] == other["eos"]


def _score_word2vec(source: PretrainedModel, options: EvalOptions) -> Metrics:
    """Compute the training loss, with the windows, subsampling and negative samples drawn from a fixed seed."""
    assert source.tokenizer is not None
    corpus = _locate(source, options.files, options.overrides)
    text, arrays = read_text(corpus, source.tokenizer, options.max_tokens), source.arrays()
    with use_cpu():
        model = Word2Vec(Baseline.of(source.config), arrays["counts"], arrays)
        windows = Windows(Stream(text.store(), gap=0), model.batcher.row_shape, 0, text.tokens)
        batches = evaluation_batches(windows, model.batcher, source.config.train.batch_size, sys.maxsize)
        total, count = model.evaluate(batches)
    if not count:
        raise UserError("the text has no two known words near each other. Use a longer text.")
    return {"loss": total / count, "tokens": int(count), "unknown_tokens": text.unknown}


def _score_analogies(source: PretrainedModel, options: EvalOptions) -> Metrics:
    """Score files in which a line is four words, or a colon and a section name. Skip questions with unknown words."""
    vectors, settings = load_vectors(source), file_settings(data_like(source, options.files), options.overrides)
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
    answers = {
        name: [answer for answer in vectors.solve_analogies(questions) if answer is not None]
        for name, questions in sections.items()
    }
    scored = [answer for section_answers in answers.values() for answer in section_answers]
    total = sum(map(len, sections.values()))
    if not scored:
        raise UserError(f"none of the {total:,} questions has four words that {source.name} knows. Check --data.")
    metrics = {"accuracy": sum(scored) / len(scored), "questions": len(scored), "left_out": total - len(scored)}
    by_section = {name: sum(correct) / len(correct) for name, correct in answers.items() if name and correct}
    return metrics | {metric_key("accuracy", name): accuracy for name, accuracy in by_section.items()}
