"""A model's loss on a corpus under its own objective, and its perplexity where that is defined."""

import itertools
import logging
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.schema import Config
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

logger = logging.getLogger(__name__)

_DOCUMENTS_PER_CALL = 256
_DEFAULT_DRAWS = 8


@dataclass(frozen=True)
class EvalText:
    """A tokenized corpus in memory.

    Attributes:
        bytes: The size of the text in UTF-8.
        unknown: The number of unknown tokens.
        is_lossless: Whether the tokens preserve the text apart from whitespace, so that bits per byte are defined.
        store: Returns a token store that starts with these documents and has their sentence boundaries.
    """

    documents: list[Ids]
    bytes: int
    unknown: int
    is_lossless: bool
    store: Callable[[], TokenStore]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))


def read_text(corpus: Corpus | TokenizedFiles, tokenizer: Tokenizer, max_tokens: int | None) -> EvalText:
    documents: list[Ids] = []
    sentence_starts: list[TokenMask] = []
    remaining = max_tokens or sys.maxsize
    num_bytes, is_lossless = 0, True

    def tokenize(corpus: Corpus) -> Iterator[tuple[str, Ids]]:
        encode = DocumentEncoder(tokenizer, corpus.options.settings.sentences)
        texts = iter(corpus)
        # With a limit, read no more than is scored.
        while batch := list(itertools.islice(texts, 1 if max_tokens else _DOCUMENTS_PER_CALL)):
            encoded, starts = encode(batch)
            sentence_starts.append(starts[:remaining])
            yield from zip(batch, encoded, strict=True)

    def store() -> TokenStore:
        if isinstance(corpus, TokenizedFiles):
            return corpus.open(tokenizer)
        return store_in_memory(documents, len(tokenizer), np.concatenate(sentence_starts))

    pairs = tokenize(corpus) if isinstance(corpus, Corpus) else ((tokenizer.decode(ids), ids) for ids in store())
    for text, ids in pairs:
        is_lossless = is_lossless and "".join(tokenizer.decode(ids).split()) == "".join(text.split())
        if len(ids):
            documents.append(ids[:remaining])
            num_bytes += len((text if len(ids) <= remaining else tokenizer.decode(ids[:remaining])).encode())
            remaining -= len(documents[-1])
        if not remaining:
            break
    if not documents:
        raise UserError("the tokenizer finds no tokens in the text. Check its files.")
    unknown = sum(int(np.count_nonzero(ids == tokenizer.find("unk"))) for ids in documents)
    return EvalText(documents, num_bytes, unknown, is_lossless, store)


def evaluate(
    pretrained: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    *,
    stride: int | None,
    max_tokens: int | None,
    draws: int | None,
) -> Metrics:
    """Return the loss, with the perplexity of a causal model or the bound on that of a diffusion model."""
    config = inference_config(pretrained, files, overrides)
    corpus = locate(config.data, DATA_FLAG, config.given)
    return TextScorer(pretrained, config, corpus, stride=stride, max_tokens=max_tokens, draws=draws).score()


class TextScorer:
    """Holds a tokenized text, on which it can score a model any number of times."""

    def __init__(
        self,
        pretrained: PretrainedModel,
        config: Config,
        corpus: Corpus | TokenizedFiles,
        *,
        stride: int | None = None,
        max_tokens: int | None = None,
        draws: int | None = None,
    ) -> None:
        objective = Objective.of(config)
        tokenizer = pretrained.extend_tokenizer(objective)
        host = objective.host_half(tokenizer)
        if not isinstance(host, HostHalf):
            raise UserError(f"objective.name={config.objective.name} is a task, and gives plain text no loss.")
        self._runner = Runner(pretrained, objective.config, objective.device_half(pretrained.vocab_size))
        self._pretrained, self._host, self._bound, self._stride = pretrained, host, host.bounding(), stride
        if draws is not None and self._bound is None:
            raise UserError(
                "--draws is for diffusion models with a likelihood bound. Remove it, or set objective.name=mdlm."
            )
        self._draws = (draws or _DEFAULT_DRAWS) if self._bound else 1
        self.text = read_text(corpus, tokenizer, max_tokens)

    def score(self) -> Metrics:
        pretrained, runner, text, config = self._pretrained, self._runner, self.text, self._runner.config
        host = self._bound or self._host
        passes, scored_bytes = _make_passes(host, text, config.train.batch_size, self._stride, self._draws)
        logger.info(f"Scoring {text.tokens:,} tokens in rows of {host.seq_len:,}, as {config.objective.name}")
        steps = runner.steps(self._host.fields)
        by_pass = [list(runner.run_batches(steps, steps.evaluate, batches)) for batches in passes]

        terms = by_pass[0][0].terms if by_pass[0] else ()
        tokens = max((sum(int(batch.terms[term].divisor) for batch in by_pass[0]) for term in terms), default=0)
        if not tokens:
            raise UserError("the text is too short to score. Use a longer text.")
        weights = steps.loss_weights(pretrained.step or 1, pretrained.config.train.steps)
        metrics = compute_metrics(list(itertools.chain(*by_pass)), weights) | {"tokens": tokens}
        if not math.isfinite(loss := metrics["loss"]):
            raise RunError(f"the loss of {pretrained.name} is {loss}. Check its weights, or try model.dtype=float32.")
        if self._bound is not None:
            estimates = [compute_metrics(sums, weights)["loss"] for sums in by_pass]
            metrics["standard_error"] = statistics.stdev(estimates) / math.sqrt(len(estimates))
            # If prompts are not scored, the size of the scored text is unknown.
            num_bytes = text.bytes if text.is_lossless and tokens == text.tokens else None
            metrics |= compute_perplexity_metrics(loss, tokens, num_bytes, "_bound")
        elif scored_bytes is not None:
            metrics["loss"] = metrics[f"{runner.model.term}_loss"] if runner.model.term else loss
            metrics |= compute_perplexity_metrics(metrics["loss"], tokens, scored_bytes if text.is_lossless else None)
        return metrics


def evaluate_pseudo(
    pretrained: PretrainedModel, files: Sequence[str], overrides: Sequence[str], max_tokens: int | None
) -> Metrics:
    """Return the pseudo-perplexity: each token is masked in turn, and predicted from its row (Salazar et al., 2020)."""
    config = inference_config(pretrained, files, overrides)
    corpus = locate(config.data, DATA_FLAG, config.given)
    scorer = Scorer(pretrained, config)
    if not scorer.is_masked:
        raise UserError(f"--pseudo is for a masked LM. Remove it to score {pretrained.name} by its own objective.")
    text, size = read_text(corpus, scorer.tokenizer, max_tokens), scorer.max_tokens
    windows = [part for ids in text.documents for part in np.array_split(ids, -(-len(ids) // size))]
    logger.info(f"Scoring {text.tokens:,} tokens, each with its own pass over up to {max(map(len, windows)):,} tokens")
    loss = -sum(score.log_prob for score in scorer.score([(ids[:0], ids) for ids in windows])) / text.tokens
    perplexity = compute_perplexity_metrics(loss, text.tokens, None)["perplexity"]
    return {"loss": loss, "tokens": text.tokens, "pseudo_perplexity": perplexity}


def compute_perplexity_metrics(loss: float, tokens: int, num_bytes: int | None, suffix: str = "") -> Metrics:
    """Return the perplexity for a mean loss in nats, and the bits per byte if the text's size is known."""
    metrics = {f"perplexity{suffix}": math.exp(min(loss, math.log(sys.float_info.max)))}
    if num_bytes is not None:
        metrics[f"bits_per_byte{suffix}"] = loss * tokens / (math.log(2) * max(num_bytes, 1))
    return metrics


def _make_passes(
    host: HostHalf, text: EvalText, rows: int, stride: int | None, draws: int
) -> tuple[list[Iterable[Arrays]], int | None]:
    """Return the batches for each draw of noise, and the bytes that they score if the objective has a likelihood."""
    tokenizer = host.tokenizer
    opening = np.array([tokenizer[name] for name in host.framing[0]], np.int32)
    batches = host.likelihood_batches((np.concatenate([opening, ids]) for ids in text.documents), rows, stride)
    if batches is not None:
        # With no start token, a document's first token is given and not predicted.
        given = 0 if len(opening) else sum(len(tokenizer.decode(ids[:1]).encode()) for ids in text.documents)
        return [batches], text.bytes - given
    if stride is not None:
        raise UserError("--stride is for causal models, which are scored with a sliding window. Remove it.")
    shape = host.row_shape
    windows = Windows(Stream(text.store(), shape.gap, sentences=shape.sentences), shape, 0, text.tokens)
    try:
        check_windows(windows, host)
    except UserError as error:
        raise UserError(f"in the {text.tokens:,} tokens to be scored, {error}") from None
    passes = (evaluation_batches(windows, host, rows, sys.maxsize, draw=draw) for draw in range(draws))
    return [batches.map(lambda batch: batch.arrays) for batches in passes], None
