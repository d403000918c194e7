"""A model's loss on a corpus, under the objective that fits it."""

import itertools
import logging
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.data_pipeline.discovery import TokenizedFiles, locate
from blankverse.data_pipeline.example_packing import Arrays
from blankverse.data_pipeline.loader import check_windows, evaluation_batches
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows
from blankverse.data_pipeline.sentences import DocumentEncoder, TokenMask
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import RunError, UserError
from blankverse.evaluation.scorer import Scorer
from blankverse.inference.runner import Runner, inference_config
from blankverse.objectives.host_half import HostHalf
from blankverse.objectives.registry import Objective
from blankverse.trainer.metrics import Metrics, compute_metrics

_DOCUMENTS_A_CALL = 256


@dataclass(frozen=True)
class EvalText:
    documents: list[Ids]
    bytes: int
    unknown: int
    is_lossless: bool
    """The tokens lose nothing but spacing, so their bits are the bytes'."""
    store: Callable[[], TokenStore]
    """One that begins with the documents, and has their sentences."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))


def read_text(corpus: Corpus | TokenizedFiles, tokenizer: Tokenizer, max_tokens: int | None) -> EvalText:
    documents: list[Ids] = []
    sentence_starts: list[TokenMask] = []
    size, left, is_spelt = 0, max_tokens or sys.maxsize, True

    def encoded(corpus: Corpus) -> Iterator[tuple[str, Ids]]:
        encode = DocumentEncoder(tokenizer, corpus.options.settings.sentences)
        texts = iter(corpus)
        # With a limit, no more is read than is scored.
        while batch := list(itertools.islice(texts, 1 if max_tokens else _DOCUMENTS_A_CALL)):
            own, starts = encode(batch)
            sentence_starts.append(starts[:left])
            yield from zip(batch, own, strict=True)

    def store() -> TokenStore:
        if isinstance(corpus, TokenizedFiles):
            return corpus.open(tokenizer)
        return store_in_memory(documents, len(tokenizer), np.concatenate(sentence_starts))

    both = encoded(corpus) if isinstance(corpus, Corpus) else ((tokenizer.decode(ids), ids) for ids in store())
    for text, ids in both:
        is_spelt = is_spelt and "".join(tokenizer.decode(ids).split()) == "".join(text.split())
        if len(ids):
            documents.append(ids[:left])
            size += len((text if len(ids) <= left else tokenizer.decode(ids[:left])).encode())
            left -= len(documents[-1])
        if not left:
            break
    if not documents:
        raise UserError("the tokenizer finds no tokens in the text. Check --data.")
    unknown = tokenizer.find("unk")
    return EvalText(documents, size, sum(int(np.count_nonzero(ids == unknown)) for ids in documents), is_spelt, store)


logger = logging.getLogger(__name__)

_DRAWS = 8


def evaluate(
    source: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    *,
    stride: int | None,
    max_tokens: int | None,
    draws: int | None,
) -> Metrics:
    objective = Objective.of(inference_config(source, files, overrides))
    config, corpus = objective.config, locate(objective.config.data, DATA_FLAG, objective.config.given)
    tokenizer = source.extend_tokenizer(objective)
    host, model = objective.host_half(tokenizer), objective.device_half(source.vocab_size)
    assert isinstance(host, HostHalf)
    runner = Runner(source, config, model)

    bounding = host.bounding()
    if draws is not None and bounding is None:
        raise UserError(
            "--draws is for diffusion models that bound the likelihood. Leave it out, or set objective.name=mdlm."
        )

    text = read_text(corpus, tokenizer, max_tokens)
    passes, scored_bytes = _batches(
        bounding or host, text, config.train.batch_size, stride, draws or _DRAWS if bounding else 1
    )
    logger.info(f"Scoring {text.tokens:,} tokens in rows of {host.seq_len:,}, as {config.objective.name}")
    steps = runner.steps(host.fields)
    by_pass = [list(runner.run_batches(steps, steps.evaluate, batches)) for batches in passes]

    sums, factors = by_pass[0], steps.loss_weights(source.step or 1, source.config.train.steps)
    tokens = (
        max((sum(int(one.terms[term].divisor) for one in sums) for term in sums[0].terms), default=0) if sums else 0
    )
    if not tokens:
        raise UserError("the text is too short to score. Give more of it.")
    figures = compute_metrics(list(itertools.chain(*by_pass)), factors) | {"tokens": tokens}
    if not math.isfinite(figures["loss"]):
        raise RunError(
            f"the loss of {source.name} is {figures['loss']}. Check its weights, or try model.dtype=float32."
        )
    if bounding is not None:
        estimates = [compute_metrics(one, factors)["loss"] for one in by_pass]
        figures["standard_error"] = statistics.stdev(estimates) / math.sqrt(len(estimates))
        # Which bytes the answers spell is not known where prompts go unscored.
        spelt = text.bytes if text.is_lossless and tokens == text.tokens else None
        figures |= compute_perplexity_metrics(figures["loss"], tokens, spelt, "_bound")
    elif scored_bytes is not None:
        figures["loss"] = figures[f"{model.term}_loss"] if model.term else figures["loss"]
        figures |= compute_perplexity_metrics(figures["loss"], tokens, scored_bytes if text.is_lossless else None)
    return figures


def evaluate_pseudo(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], max_tokens: int | None
) -> Metrics:
    """Each token is masked in turn, and predicted from the rest of its row (Salazar et al., 2020)."""
    config = inference_config(source, files, overrides)
    corpus, scorer = locate(config.data, DATA_FLAG, config.given), Scorer(source, config)
    if not scorer.is_masked:
        raise UserError(f"--pseudo is for a masked LM. Leave it out, and {source.name} is scored by its own objective.")
    text, size = read_text(corpus, scorer.tokenizer, max_tokens), scorer.room
    windows = [part for ids in text.documents for part in np.array_split(ids, -(-len(ids) // size))]
    logger.info(f"Scoring {text.tokens:,} tokens, each in a pass over up to {max(map(len, windows)):,}")
    loss = -sum(score.log_prob for score in scorer.score([(ids[:0], ids) for ids in windows])) / text.tokens
    return {
        "loss": loss,
        "tokens": text.tokens,
        "pseudo_perplexity": compute_perplexity_metrics(loss, 0, None)["perplexity"],
    }


def compute_perplexity_metrics(loss: float, tokens: int, spelt_bytes: int | None, suffix: str = "") -> Metrics:
    figures = {f"perplexity{suffix}": math.exp(min(loss, math.log(sys.float_info.max)))}
    if spelt_bytes is not None:
        figures[f"bits_per_byte{suffix}"] = loss * tokens / (math.log(2) * max(spelt_bytes, 1))
    return figures


def _batches(
    host: HostHalf, text: EvalText, rows: int, stride: int | None, draws: int
) -> tuple[list[Iterable[Arrays]], int | None]:
    """For each draw of noise. And the bytes that their targets spell, if the objective gives a text a likelihood."""
    tokenizer, opening = host.tokenizer, np.array([host.tokenizer[name] for name in host.framing[0]], np.int32)
    sequences = (np.concatenate([opening, ids]) for ids in text.documents)
    batches = host.likelihood_batches(sequences, rows, stride)
    if batches is not None:
        # With nothing before it, a document's first token is given, not predicted.
        given = 0 if len(opening) else sum(len(tokenizer.decode(ids[:1]).encode()) for ids in text.documents)
        return [batches], text.bytes - given
    if stride is not None:
        raise UserError("--stride is for causal models, which have a sliding window. Leave it out.")
    shape = host.row_shape
    windows = Windows(Stream(text.store(), shape.gap, sentences=shape.sentences), shape, 0, text.tokens)
    try:
        check_windows(windows, host)
    except UserError as error:
        raise UserError(f"in the {text.tokens:,} tokens to be scored, {error}") from None
    passes = (evaluation_batches(windows, host, rows, sys.maxsize, draw=draw) for draw in range(draws))
    return [batches.map(lambda batch: batch.arrays) for batches in passes], None
