"""Bits a character of one text under ever better models."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.baselines.logprobs import LogProbScorer
from blankverse.baselines.ngram.counts import fit
from blankverse.baselines.ngram.model import framed
from blankverse.baselines.readability.held_out import held_out_passages
from blankverse.baselines.readability.shannon import GameResult, compute_entropies
from blankverse.baselines.settings import NgramSettings
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import DataConfig
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.discovery import locate_text
from blankverse.data_pipeline.rows import GOLDEN_RATIO
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary, letters_normalizer
from blankverse.display import Table
from blankverse.errors import UserError
from blankverse.inference.runner import file_settings

Alphabet = Literal["letters", "characters"]

_NAMES = ("uniform", "unigram", "bigram", "trigram")
_HELD_OUT, _SHORTEST = 20_000, 100
_ALL_OF_UNICODE = 2**21


@dataclass(frozen=True)
class ScoredText:
    whole: str
    alphabet: Alphabet
    is_scored: Bool[np.ndarray, " characters"]
    """The characters on which the models are scored."""

    @classmethod
    def read(
        cls,
        files: Sequence[str],
        overrides: Sequence[str],
        alphabet: Alphabet,
        count: int | None,
        models: Sequence[str],
    ) -> "ScoredText":
        """Score `count` characters: of those that `models` held out if any trained on this text, or else its last."""
        if not files:
            raise UserError("no file is named. Give the text before any KEY=VALUE.")
        settings = file_settings(DataConfig(files=tuple(files)), overrides)
        whole = _in_alphabet(locate_text(settings, "data", override_keys(overrides)), alphabet)
        if len(whole) < _SHORTEST:
            hint = (
                "If it is not in the Latin script, pass --alphabet characters" if alphabet == "letters" else "Give more"
            )
            raise UserError(f"the text has {len(whole):,} {alphabet}, which is too few. {hint}.")
        found = {name: with_model(name, None, lambda source: held_out_passages(source, settings)) for name in models}
        masks = {name: _find(own, whole, alphabet, name) for name, own in found.items() if own is not None}
        if not masks:
            if count is not None and count >= len(whole):
                raise UserError(f"--held-out {count} is not under the text's {len(whole):,} {alphabet}. Lower it.")
            return cls(whole, alphabet, _keep(np.ones(len(whole), bool), count or min(_HELD_OUT, len(whole) // 10)))
        unseen = np.logical_and.reduce(list(masks.values()))
        if (size := int(unseen.sum())) < (count or 1):
            hint = "Lower --held-out" if size else "Train with one tokenizer and a data.holdout, or give another text"
            raise UserError(f"{' and '.join(masks)} trained on all but {size:,} of the text's {alphabet}. {hint}.")
        return cls(whole, alphabet, _keep(unseen, count or _HELD_OUT))

    @property
    def num_scored(self) -> int:
        return int(self.is_scored.sum())

    def spelt_by(self, reader: LogProbScorer) -> list[Ids]:
        """Tokenize each scored passage. Bits are a character's only if the tokens lose none of them."""
        passages = [self.whole[start:stop] for start, stop in _spans(self.is_scored).tolist()]
        documents = reader.tokenizer.encode_all(passages)
        for ids, passage in zip(documents, passages, strict=True):
            if reader.tokenizer.decode(ids).lstrip(" ") != passage.lstrip(" "):
                raise _cannot_spell(reader.name)
        return documents


def _in_alphabet(documents: Iterable[str], alphabet: Alphabet) -> str:
    if alphabet == "characters":
        return "\n".join(documents)
    # A line at a time, since the library's memory is many times its text.
    letters = letters_normalizer().normalize_str
    return " ".join(filter(None, (letters(line).strip() for one in documents for line in one.split("\n"))))


def _find(passages: Sequence[str], whole: str, alphabet: Alphabet, model: str) -> Bool[np.ndarray, " characters"]:
    """Mark the places of passages that a model's tokenizer has decoded, which are in order."""
    mask, stop = np.zeros(len(whole), bool), 0
    for passage in (_in_alphabet([one], alphabet) for one in passages):
        if (start := whole.find(passage, stop)) < 0:
            raise _cannot_spell(model)
        stop = start + len(passage)
        mask[start:stop] = True
    return mask


def _keep(mask: Bool[np.ndarray, " characters"], count: int) -> Bool[np.ndarray, " characters"]:
    """Keep up to `count` marks: whole spans from all through the text, and the end of one more."""
    spans, kept = _spans(mask).tolist(), np.zeros_like(mask)
    for at in sorted(range(len(spans)), key=lambda at: at * GOLDEN_RATIO % 2**64):
        start, stop = spans[at]
        taken = min(count, stop - start)
        kept[stop - taken : stop], count = True, count - taken
    return kept


def _spans(mask: Bool[np.ndarray, " characters"]) -> Int[np.ndarray, "spans 2"]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _cannot_spell(model: str) -> UserError:
    return UserError(
        f"{model} cannot spell this text: its tokens lose or change some of it. "
        "Use a model of characters or of bytes, or the --alphabet that it was trained on."
    )


class Rung(NamedTuple):
    name: str
    bits: float
    """On the held-out text."""
    counted: float | None = None
    """Shannon's F, from the counts of the whole text."""


def compute_ladder(text: ScoredText, models: Sequence[str]) -> list[Rung]:
    def of_model(source: PretrainedModel) -> Rung:
        reader = LogProbScorer(source)
        return Rung(source.name, _bits(reader.log_chances(text.spelt_by(reader)), text))

    others = [with_model(name, None, of_model) for name in models]
    tokenizer = count_vocabulary([text.whole], text.alphabet, _ALL_OF_UNICODE, ())
    ordinary = tokenizer.ordinary_ids
    # Each token is one character, so a table is enough, and many times as fast as the tokenizer.
    places = np.zeros(_ALL_OF_UNICODE, np.int32)
    places[_codes(tokenizer.decode(ordinary))] = np.arange(len(ordinary))
    symbols = places[_codes(text.whole)]
    ids, counted = ordinary[symbols], compute_entropies(symbols, len(ordinary), len(_NAMES) - 1)
    masks = ~text.is_scored, text.is_scored
    rest, scored = (framed(ids[mask], np.diff(_spans(mask)).ravel(), tokenizer, ends=False) for mask in masks)
    fitted = (
        fit(rest, tokenizer, NgramSettings(order=order, smoothing="kneser-ney")) for order in range(1, len(_NAMES))
    )
    bits = [counted[0], *(_bits(model.log_chances(scored), text) for model in fitted)]
    return [*map(Rung, _NAMES, bits, counted), *others]


def make_table(rungs: Sequence[Rung], text: ScoredText) -> Table:
    rows = [[one.name, f"{one.bits:.2f}", "" if one.counted is None else f"{one.counted:.2f}"] for one in rungs]
    header = ["Model", f"On {text.num_scored:,} held out", f"Counted on all {len(text.whole):,}"]
    return Table("Bits a character", header, rows)


def play_with_model(source: PretrainedModel, text: ScoredText) -> GameResult:
    reader = LogProbScorer(source)
    tokenizer = reader.tokenizer
    if any(len(tokenizer.render([index])) != 1 for index in tokenizer.ordinary_ids):
        raise UserError(
            f"the game is to guess characters, and {source.name} has longer tokens. "
            "Train a model with data.kind=letters, or use `blankverse ladder`."
        )
    return GameResult.of(np.concatenate([reader.ranks(ids) for ids in text.spelt_by(reader)]))


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _bits(log_chances: np.ndarray, text: ScoredText) -> float:
    return float(-log_chances.sum() / math.log(2) / text.num_scored)
