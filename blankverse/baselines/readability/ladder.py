"""Bits per character of one text under increasingly good models."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.baselines.logprobs import LogProbScorer
from blankverse.baselines.ngram.counts import fit_ngrams
from blankverse.baselines.ngram.model import frame_documents
from blankverse.baselines.readability.shannon import GameResult, compute_entropies
from blankverse.baselines.runs import DocumentBatch
from blankverse.baselines.settings import NgramSettings
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.cache import cache_folder, cached_store
from blankverse.data_pipeline.discovery import locate_text
from blankverse.data_pipeline.rows import GOLDEN_RATIO
from blankverse.data_pipeline.sampling.holdout import SourceSplit
from blankverse.data_pipeline.sampling.mixture import key_fingerprint
from blankverse.data_pipeline.stores.manifest import MANIFEST
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary, letters_normalizer
from blankverse.display import Table
from blankverse.errors import UserError
from blankverse.inference.runner import file_settings
from blankverse.storage.listing import list_files

Alphabet = Literal["letters", "characters"]

_NAMES = ("uniform", "unigram", "bigram", "trigram")
_DEFAULT_HELD_OUT, _MIN_LENGTH = 20_000, 100
_MAX_CODE_POINTS = 2**21


@dataclass(frozen=True)
class ScoredText:
    """A text that is reduced to an alphabet, and the part of it on which models are scored."""

    whole: str
    alphabet: Alphabet
    is_scored: Bool[np.ndarray, " characters"]

    @classmethod
    def read(
        cls,
        files: Sequence[str],
        overrides: Sequence[str],
        alphabet: Alphabet,
        count: int | None,
        models: Sequence[str],
    ) -> "ScoredText":
        """Read a text and choose `count` characters: from what `models` held out if any trained on it, else its end."""
        if not files:
            raise UserError("no file is named. Give the text before any KEY=VALUE.")
        settings = file_settings(DataConfig(files=tuple(files)), overrides)
        whole = _to_alphabet(locate_text(settings, "data", override_keys(overrides)), alphabet)
        if len(whole) < _MIN_LENGTH:
            hint = "For a non-Latin script, pass --alphabet characters" if alphabet == "letters" else "Use more text"
            raise UserError(f"the text has {len(whole):,} {alphabet}, which is too few. {hint}.")
        found = {name: with_model(name, None, lambda source: _read_held_out(source, settings)) for name in models}
        masks = {
            name: _locate_passages(held, whole, alphabet, name) for name, held in found.items() if held is not None
        }
        if not masks:
            if count is not None and count >= len(whole):
                raise UserError(f"--held-out {count} must be less than the text's {len(whole):,} {alphabet}.")
            count = count or min(_DEFAULT_HELD_OUT, len(whole) // 10)
            return cls(whole, alphabet, _limit_mask(np.ones(len(whole), bool), count))
        unseen = np.logical_and.reduce(list(masks.values()))
        if (size := int(unseen.sum())) < (count or 1):
            hint = "Lower --held-out" if size else "Train with one tokenizer and a data.holdout, or give another text"
            raise UserError(f"{' and '.join(masks)} trained on all but {size:,} of the text's {alphabet}. {hint}.")
        return cls(whole, alphabet, _limit_mask(unseen, count or _DEFAULT_HELD_OUT))

    @property
    def num_scored(self) -> int:
        return int(self.is_scored.sum())

    def tokenize(self, scorer: LogProbScorer) -> list[Ids]:
        """Tokenize each scored passage. Bits per character are valid only if tokenization is lossless."""
        passages = [self.whole[start:stop] for start, stop in _find_spans(self.is_scored).tolist()]
        documents = scorer.tokenizer.encode_all(passages)
        for ids, passage in zip(documents, passages, strict=True):
            if scorer.tokenizer.decode(ids).lstrip(" ") != passage.lstrip(" "):
                raise _lossy_tokenizer_error(scorer.name)
        return documents


def _read_held_out(source: PretrainedModel, text: FilesConfig) -> list[str] | None:
    """Return the passages of `text` that a run held out, in order, or None if it has not read the text.

    The text is recognized by its tokens, so the run may have read a copy of it, or a store that was prepared from it.
    """
    if (metadata := source.metadata) is None:
        return None
    for name, data in metadata.config.data.training_sources().items():
        shares_files = not _list_addresses(data).isdisjoint(_list_addresses(text))
        corpus = locate_text(data.model_copy(update={"files": text.files}) if shares_files else text, "data")
        store = cached_store(corpus, metadata.tokenizer, cache_folder(None) / "stores").open()
        if store.fingerprint == key_fingerprint(metadata.sources[name]):
            ranges = SourceSplit.create(name, store, data.holdout or 0, metadata.origin).held_out
            documents = DocumentBatch.read(store, ranges).split() if ranges else []
            # A range's edge can fall inside a character.
            return [metadata.tokenizer.decode(ids).strip("\ufffd") for ids in documents]
        if shares_files:
            raise UserError(
                f"{source.name} trained on some of these files, and can be scored only on what it held out. Give all "
                f"of its files, as they were then ({' '.join(data.files or ())}), or a text that it has not read."
            )
    return None


def _list_addresses(files: FilesConfig) -> set[str]:
    return {file.address for pattern in files.files or () for file in list_files(pattern, stop_at=MANIFEST)}


def _to_alphabet(documents: Iterable[str], alphabet: Alphabet) -> str:
    if alphabet == "characters":
        return "\n".join(documents)
    # Normalize one line at a time, since the library needs many times the text's size in memory.
    letters = letters_normalizer().normalize_str
    return " ".join(filter(None, (letters(line).strip() for text in documents for line in text.split("\n"))))


def _locate_passages(
    passages: Sequence[str], whole: str, alphabet: Alphabet, model: str
) -> Bool[np.ndarray, " characters"]:
    """Return a mask of where some decoded passages, which are in order, occur in the text."""
    mask, stop = np.zeros(len(whole), bool), 0
    for passage in (_to_alphabet([text], alphabet) for text in passages):
        if (start := whole.find(passage, stop)) < 0:
            raise _lossy_tokenizer_error(model)
        stop = start + len(passage)
        mask[start:stop] = True
    return mask


def _limit_mask(mask: Bool[np.ndarray, " characters"], count: int) -> Bool[np.ndarray, " characters"]:
    """Keep up to `count` characters of a mask: whole spans from throughout the text, and the end of one more."""
    spans, kept = _find_spans(mask).tolist(), np.zeros_like(mask)
    for at in sorted(range(len(spans)), key=lambda at: at * GOLDEN_RATIO % 2**64):
        start, stop = spans[at]
        taken = min(count, stop - start)
        kept[stop - taken : stop], count = True, count - taken
    return kept


def _find_spans(mask: Bool[np.ndarray, " characters"]) -> Int[np.ndarray, "spans 2"]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _lossy_tokenizer_error(model: str) -> UserError:
    return UserError(
        f"{model} cannot encode this text: its tokenizer loses or changes some of it. "
        "Use a model of characters or of bytes, or the --alphabet that it was trained on."
    )


class Rung(NamedTuple):
    name: str
    bits: float
    """Bits per character on the held-out text."""
    counted: float | None = None
    """Shannon's F, from the counts of the whole text."""


def compute_ladder(text: ScoredText, models: Sequence[str]) -> list[Rung]:
    def score_model(source: PretrainedModel) -> Rung:
        scorer = LogProbScorer(source)
        return Rung(source.name, _bits_per_character(scorer.log_probs(text.tokenize(scorer)), text))

    others = [with_model(name, None, score_model) for name in models]
    tokenizer = count_vocabulary([text.whole], text.alphabet, _MAX_CODE_POINTS, ())
    ordinary = tokenizer.ordinary_ids
    # Each token is one character, so a lookup table suffices, and is many times faster than the tokenizer.
    symbol_of_code = np.zeros(_MAX_CODE_POINTS, np.int32)
    symbol_of_code[_code_points(tokenizer.decode(ordinary))] = np.arange(len(ordinary))
    symbols = symbol_of_code[_code_points(text.whole)]
    ids, counted = ordinary[symbols], compute_entropies(symbols, len(ordinary), len(_NAMES) - 1)
    rest, scored = (
        frame_documents(ids[mask], np.diff(_find_spans(mask)).ravel(), tokenizer, ends=False)
        for mask in (~text.is_scored, text.is_scored)
    )
    bits = [counted[0]]
    for order in range(1, len(_NAMES)):
        model = fit_ngrams(rest, tokenizer, NgramSettings(order=order, smoothing="kneser-ney"))
        bits.append(_bits_per_character(model.log_probs(scored), text))
    return [*map(Rung, _NAMES, bits, counted), *others]


def make_table(rungs: Sequence[Rung], text: ScoredText) -> Table:
    rows = [[name, f"{bits:.2f}", "" if counted is None else f"{counted:.2f}"] for name, bits, counted in rungs]
    header = ["Model", f"On {text.num_scored:,} held out", f"Counted on all {len(text.whole):,}"]
    return Table("Bits per character", header, rows)


def play_with_model(source: PretrainedModel, text: ScoredText) -> GameResult:
    scorer = LogProbScorer(source)
    tokenizer = scorer.tokenizer
    if any(len(tokenizer.render([index])) != 1 for index in tokenizer.ordinary_ids):
        raise UserError(
            f"the game is to guess characters, and {source.name} has longer tokens. "
            "Train a model with data.kind=letters, or use `blankverse ladder`."
        )
    return GameResult.of(np.concatenate([scorer.ranks(ids) for ids in text.tokenize(scorer)]))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _bits_per_character(log_probs: np.ndarray, text: ScoredText) -> float:
    return float(-log_probs.sum() / math.log(2) / text.num_scored)
