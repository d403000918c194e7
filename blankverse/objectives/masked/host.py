"""Text is laid out between CLS and SEP, and a fixed share of each row's is selected and corrupted.

The batch lists the selected positions, so that the head runs on them alone. They cannot be found again by
looking for MASK: a fifth of them hold something else.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Bool, Int

from blankverse.configs.effects import only, unless
from blankverse.configs.settings import Count, Fraction, Positive, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.masked import selection
from blankverse.objectives.masked.pairs import SEARCHED, SHORTEST, SPECIAL_TOKENS, PairMaker
from blankverse.objectives.masked.selection import run_edges
from blankverse.objectives.packing import FramedRows, frame, list_columns, lowest, positions_of

Masking = Literal["token", "word", "ngram", "span", "nth-word"]
PairFormat = Literal["segment-pair", "sentence-pair"]
Format = Literal["documents", "doc-sentences", "full-sentences", PairFormat]


class MlmSettings(Settings):
    masking: Masking = "token"
    """What is selected at a time: a token, a word, ALBERT's n-gram, SpanBERT's span, or every nth word."""
    rate: Annotated[float, pydantic.Field(gt=0, le=1), unless("objective.masking", "nth-word")] = 0.15
    """The share of a row's tokens that is selected. CLS and SEP count towards it but are never selected."""
    max_predictions: Count | None = None
    """The most positions selected in a row. Unset: no cap; for `nth-word`, twice what is expected."""
    max_words: Annotated[Count | None, only("objective.masking", "ngram", "span")] = None
    """The longest n-gram or span. Unset: 3 and 10."""
    span_stop: Annotated[float, pydantic.Field(gt=0, le=1), only("objective.masking", "span")] = 0.2
    """The chance that a span ends after each word."""
    nth: Annotated[Count, only("objective.masking", "nth-word")] = 5
    """For `nth-word`, in place of `rate`."""
    copies: Count | None = None
    """Static masking: each row has this many forms, which it takes in turn. Unset: a new one in each epoch."""
    mask_share: Fraction = 0.8
    """The chance that a selected token becomes MASK."""
    random_share: Fraction = 0.1
    """The chance that it becomes a random ordinary token. Otherwise it stays."""
    format: Format = "documents"
    """How text is laid out: cut anywhere, or in one of RoBERTa's four formats of whole sentences."""
    sentence_slack: Annotated[Count | None, unless("objective.format", "documents")] = None
    """The most tokens that move to the next row to keep a sentence whole. Unset: an eighth of a row, up to 48."""
    short_share: Annotated[Fraction, only("objective.format", "segment-pair")] = 0.1
    """For `segment-pair`: the chance that a text makes two shorter pairs."""

    @pydantic.model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_share + self.random_share > 1:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1. Lower one")
        return self

    @property
    def has_pairs(self) -> bool:
        return self.format in ("segment-pair", "sentence-pair")


Selected = Int[np.ndarray, "rows most"]
Scored = Bool[np.ndarray, "rows most"]

_MOST_SLACK = 48
_SHORTEST_ROW = 8


class MlmHost(HostHalf):
    settings_schema = MlmSettings
    stack = "encoder"
    device_half = "blankverse.objectives.masked.device:MlmDevice"
    settings: MlmSettings

    @classmethod
    def special_tokens(cls, settings: MlmSettings) -> Sequence[str]:
        return ("cls", "sep", "mask")

    @classmethod
    def check(cls, settings: MlmSettings, seq_len: int) -> None:
        if settings.format != "documents" and seq_len < _SHORTEST_ROW:
            raise UserError(f"objective.format={settings.format} needs a data.seq_len of at least {_SHORTEST_ROW}.")
        shape = _row_shape(settings, seq_len)
        if shape.slack >= shape.width - shape.slack:
            raise UserError(
                f"objective.sentence_slack={shape.slack} would leave rows mostly empty. "
                f"At data.seq_len={seq_len}, set at most {(shape.width - 1) // 2}."
            )

    def check_sample(self, rows: RawRows) -> None:
        if self.settings.masking != "token":
            self.words.require_marks(purpose := f"objective.masking={self.settings.masking}")
            self.words.require_in(rows.tokens[rows.is_text], purpose, "Set objective.masking=token")
        super().check_sample(rows)

    @property
    def framing(self) -> Framing:
        return ("cls",), ("sep",)

    @property
    def row_shape(self) -> RowShape:
        return _row_shape(self.settings, self.seq_len)

    @property
    def fields(self) -> Mapping[str, Field]:
        row, selected = (self.seq_len,), (self._capacity,)
        return {
            **dict.fromkeys(("inputs", "segments", "positions", *["types"] * self.settings.has_pairs), Field(row)),
            **dict.fromkeys(("selected", "targets"), Field(selected)),
            "scored": Field(selected, "bool"),
        }

    def make_batch(self, rows: RawRows) -> HostBatch:
        rows = rows if self.settings.copies is None else rows.repeating(self.settings.copies)
        framed, layout = self.laid_out(rows)
        selected, scored, counters = self._select(rows, framed)
        ids, originals = framed.ids, np.take_along_axis(framed.ids, selected, axis=1)

        fate, ordinary = rows.uniform("fate", self._capacity), self.tokenizer.ordinary_ids
        if self.settings.masking == "span":
            fate = np.take_along_axis(fate, selection.run_edges(selected, scored)[0], axis=1)
        random_ids = ordinary[(rows.uniform("replacement", self._capacity) * len(ordinary)).astype(np.intp)]
        masked, replaced = fate < self.settings.mask_share, fate >= 1 - self.settings.random_share
        shown = np.select([masked, replaced], [self.tokenizer["mask"], random_ids], originals)
        np.put_along_axis(ids, selected, np.where(scored, shown, originals), axis=1)
        arrays = {
            "inputs": ids,
            "segments": framed.segments,
            "positions": positions_of(framed.segments),
            "selected": selected,
            "targets": np.where(scored, originals, self.filler),
            "scored": scored,
        }
        return HostBatch(arrays | layout.arrays, counters | layout.counters)

    def laid_out(self, rows: RawRows) -> tuple[FramedRows, HostBatch]:
        """The rows before masking, and the fields that only their format has."""
        cls, sep = self.tokenizer["cls"], self.tokenizer["sep"]
        if self.settings.has_pairs:
            pairs = self.pair_maker(rows)
            return pairs.framed, HostBatch({"types": pairs.types}, {"dropped_tokens": pairs.dropped_tokens})
        if self.settings.format != "full-sentences":
            return frame(rows, cls, sep, self.filler), HostBatch({})
        tokens, is_text = rows.tokens.copy(), rows.is_text
        tokens[:, 1:-1][is_text[:, :-2] & ~is_text[:, 1:-1] & is_text[:, 2:]] = sep
        framed = frame(dataclasses.replace(rows, tokens=tokens), cls, sep, self.filler)
        return framed._replace(is_text=framed.is_text & (framed.ids != sep)), HostBatch({})

    @property
    def pair_maker(self) -> PairMaker:
        special = (self.tokenizer["cls"], self.tokenizer["sep"], self.filler)
        return PairMaker(self.seq_len, special, self.settings.format == "sentence-pair", self.settings.short_share)

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        selected = row["selected"][row["scored"]]
        marked = np.isin(np.arange(self.seq_len), selected)
        original = row["inputs"].copy()
        original[selected] = row["targets"][row["scored"]]
        return {
            "inputs": View(row["inputs"], row["segments"], marked),
            "targets": View(original, row["segments"], marked),
        }

    def _select(self, rows: RawRows, framed: FramedRows) -> tuple[Selected, Scored, dict[str, int]]:
        settings, draws, counters = self.settings, rows.uniform("selection", self.seq_len), dict[str, int]()
        budgets = np.minimum(self._budget((framed.segments > 0).sum(axis=1)), framed.is_text.sum(axis=1))
        if settings.masking == "token":
            # The lowest draws are a uniform choice without replacement. All but text is lifted out of their reach.
            order, scored = (
                lowest(draws + ~framed.is_text, self._capacity),
                np.arange(self._capacity) < budgets[:, None],
            )
            selected = np.where(scored, np.sort(np.where(scored, order, self.seq_len), axis=1), 0)
            return selected.astype(np.int32), scored, counters
        words = selection.RowWords(self.words.starts(framed.ids), framed.is_text)
        match settings.masking:
            case "word":
                chosen = selection.whole_words(words, budgets, draws)
            case "ngram":
                size_draws = rows.uniform("sizes", self.seq_len)
                chosen = selection.ngrams(words, budgets, draws, size_draws, settings.max_words or 3)
            case "span":
                size_draws = rows.uniform("sizes", self._capacity)
                sizes = selection.span_sizes(size_draws, settings.span_stop, settings.max_words or 10)
                chosen = selection.spans(words, budgets, draws, sizes)
            case "nth-word":
                # Each epoch moves on by one, so that n of them delete each word once.
                first = (rows.repeating(1).uniform("offset", 1)[:, 0] * settings.nth).astype(np.intp)
                offsets, has_letters = (first + rows.epochs) % settings.nth, self.words.has_letters[framed.ids]
                chosen, counters["unselected_words"] = selection.nth_words(
                    words, has_letters, settings.nth, offsets, self._capacity
                )
        return *list_columns(chosen, self._capacity), counters

    @functools.cached_property
    def words(self) -> Words:
        return Words(self.tokenizer)

    @functools.cached_property
    def _capacity(self) -> int:
        if self.settings.masking == "nth-word":
            return min(self.settings.max_predictions or -(-2 * self.seq_len // self.settings.nth), self.seq_len)
        return int(self._budget(np.array(self.seq_len)))

    def _budget(self, tokens: Int[np.ndarray, "*rows"]) -> Int[np.ndarray, "*rows"]:
        """BERT's count of selected positions, or SpanBERT's."""
        rounded = np.ceil if self.settings.masking == "span" else np.rint
        cap = self.settings.max_predictions or self.seq_len
        return np.clip(rounded(self.settings.rate * tokens).astype(int), 1, cap)


def _row_shape(settings: MlmSettings, seq_len: int) -> RowShape:
    if settings.format == "documents":
        return RowShape(seq_len - 2, gap=2)
    reserved, gap = {
        "doc-sentences": (2, 2),
        "full-sentences": (2, 1),
        "segment-pair": (SPECIAL_TOKENS, SPECIAL_TOKENS),
        "sentence-pair": (max(SPECIAL_TOKENS, seq_len // 8), SPECIAL_TOKENS),  # Enough for pairs of 21 tokens.
    }[settings.format]
    slack = settings.sentence_slack or min(seq_len // 8, _MOST_SLACK)
    return RowShape(seq_len - reserved, gap, sentences=True, slack=slack)


class SboSettings(MlmSettings):
    masking: Masking = "span"
    """As in `mlm`."""
    boundary_targets: Count = 15
    """How many of a span's first tokens are predicted from its boundary."""
    offset_width: Count = 200
    """Width of the embedding of a token's place in its span."""


class SboHost(MlmHost):
    settings_schema = SboSettings
    device_half = "blankverse.objectives.masked.device:SboDevice"
    settings: SboSettings

    @property
    def fields(self) -> Mapping[str, Field]:
        fields = super().fields
        return {**fields, **dict.fromkeys(("before", "after"), fields["selected"]), "boundary_scored": fields["scored"]}

    def make_batch(self, rows: RawRows) -> HostBatch:
        batch = super().make_batch(rows)
        selected, scored = batch.arrays["selected"], batch.arrays["scored"]
        first, last = (np.take_along_axis(selected, edge, axis=1) for edge in run_edges(selected, scored))
        is_near = selected - first < self.settings.boundary_targets
        arrays = {"before": (first - 1) * scored, "after": (last + 1) * scored, "boundary_scored": scored & is_near}
        return HostBatch(batch.arrays | arrays, batch.counters)


_LEAST_IN_PAIRS = 0.25
_MOST_WITHOUT_BOUNDARIES = 0.2


class SentenceSettings(MlmSettings):
    format: PairFormat = "segment-pair"
    """Each text of a pair is several sentences, or one."""
    negative_share: Fraction = 0.5
    """The chance that B does not follow A."""
    lone_sentences: Literal["unlabelled", "negative"] = "unlabelled"
    """A sentence with no partner in its row is only masked, or as in BERT gets a B from another document."""


class _SentenceHost(MlmHost):
    settings_schema = SentenceSettings
    settings: SentenceSettings
    negatives: ClassVar[Literal["elsewhere", "swapped"]]
    label_names: ClassVar[tuple[str, str]]

    def check_sample(self, rows: RawRows) -> None:
        texts = rows.texts()
        if self.negatives == "elsewhere" or self.settings.lone_sentences == "negative":
            self._check_negatives(rows)
        counted = rows.sentence_starts.cumsum(axis=1)
        has_two = counted[texts.rows, texts.columns + texts.lengths - 1] > counted[texts.rows, texts.columns]
        if (share := np.average(has_two, weights=texts.lengths)) < _LEAST_IN_PAIRS:
            raise UserError(
                f"the objective needs pairs of sentences, and {1 - share:.0%} of the text is alone in its document or "
                "its row. If each document is one sentence, join them. If stops do not show sentences, "
                "give one a line, with data.sentences=lines. If they are long, raise data.seq_len."
            )
        super().check_sample(rows)

    def _check_negatives(self, rows: RawRows) -> None:
        """Refuse text in which a B from elsewhere would often begin inside a sentence, and so reveal its label."""
        texts = rows.texts()
        _, firsts = np.unique(texts.rows, return_index=True)
        asking, draws = texts.rows[firsts], np.linspace(0, 1, len(firsts), endpoint=False)
        other = rows.other_text(asking, rows.segments[asking, texts.columns[firsts]], draws, self.seq_len + SEARCHED)
        if (share := 1 - other.sentence_starts.any(axis=1).mean()) > _MOST_WITHOUT_BOUNDARIES:
            raise UserError(
                f"the objective needs sentences, and about {share:.0%} of the text has no sentence boundaries. "
                "Leave that text out, or give it a sentence a line, with data.sentences=lines."
            )

    @property
    def fields(self) -> Mapping[str, Field]:
        pairs = (self.seq_len // SHORTEST,)
        listed = {"pair_starts": Field(pairs), "pair_labels": Field(pairs), "pair_scored": Field(pairs, "bool")}
        return {**super().fields, **listed}

    @property
    def pair_maker(self) -> PairMaker:
        return dataclasses.replace(
            super().pair_maker,
            negatives=self.negatives,
            negative_share=self.settings.negative_share,
            lone_negatives=self.settings.lone_sentences == "negative",
            words=self.words,
        )

    def laid_out(self, rows: RawRows) -> tuple[FramedRows, HostBatch]:
        framed, types, starts, labels, scored, dropped = self.pair_maker(rows)
        arrays = {"types": types, "pair_starts": starts, "pair_labels": labels, "pair_scored": scored}
        return framed, HostBatch(arrays, {"dropped_tokens": dropped})

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        scored = row["pair_scored"]
        labels = dict(zip(row["segments"][row["pair_starts"][scored]], row["pair_labels"][scored], strict=True))
        names = (self.label_names[labels[at]] if at in labels else "none" for at in range(1, row["segments"].max() + 1))
        return {"labels": " | ".join(names)}


class NspHost(_SentenceHost):
    device_half = "blankverse.objectives.masked.device:NspDevice"
    negatives = "elsewhere"
    label_names = ("0, follows", "1, from elsewhere")


class SopHost(_SentenceHost):
    device_half = "blankverse.objectives.masked.device:SopDevice"
    negatives = "swapped"
    label_names = ("0, in order", "1, not in order")


class RtdSettings(MlmSettings):
    # A generator that is narrower than the embeddings needs the head's dense layer anyway.
    conditions: ClassVar = {"model.head_dense": (only("objective.generator_size", 1),)}

    mask_share: Fraction = 0.85
    """The chance that a selected token becomes MASK in the generator's input."""
    random_share: Fraction = 0.0
    """The chance that it becomes a random ordinary token there. Otherwise it stays."""
    generator_size: Positive = 0.25
    """The generator's width, as a share of the discriminator's."""
    discriminator_weight: Positive = 50.0
    """The factor of the discriminator's mean loss."""
    sharing: Literal["tied", "disentangled"] = "tied"
    """`disentangled` is DeBERTa-v3's: the discriminator trains only offsets to the generator's embeddings."""


class RtdHost(MlmHost):
    settings_schema = RtdSettings
    device_half = "blankverse.objectives.masked.device:RtdDevice"
