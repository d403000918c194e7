"""The host halves of masked LM and of the objectives that add to it: SBO, NSP, SOP and replaced-token detection."""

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
from blankverse.objectives.alignment import AlignmentSettings
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.masked import selection
from blankverse.objectives.masked.pairs import MIN_PAIR_LENGTH, SEARCH_MARGIN, SPECIAL_TOKENS, PairMaker
from blankverse.objectives.packing import FramedRows, frame, list_columns, lowest, token_arrays

Masking = Literal["token", "word", "ngram", "span", "nth-word"]
PairFormat = Literal["segment-pair", "sentence-pair"]
Format = Literal["documents", "doc-sentences", "full-sentences", PairFormat]


class MaskingSettings(Settings):
    masking: Masking = "token"
    """The unit of selection: a token, a whole word, ALBERT's n-gram, SpanBERT's span, or every nth word."""
    rate: Annotated[float, pydantic.Field(gt=0, le=1), unless("objective.masking", "nth-word")] = 0.15
    """The fraction of a row's tokens that is selected. CLS and SEP count toward it but are never selected."""
    max_predictions: Count | None = None
    """The maximum number of selected positions in a row. Unset: no limit, or twice the expected for `nth-word`."""
    max_words: Annotated[Count | None, only("objective.masking", "ngram", "span")] = None
    """The maximum number of words in an n-gram (unset: 3) or a span (unset: 10)."""
    span_stop: Annotated[float, pydantic.Field(gt=0, le=1), only("objective.masking", "span")] = 0.2
    """The probability that a span ends after each word."""
    nth: Annotated[Count, only("objective.masking", "nth-word")] = 5
    """The n of `nth-word` masking, which replaces `rate`."""
    copies: Count | None = None
    """For static masking, the number of maskings that each row cycles through. Unset: a new one in every epoch."""
    mask_share: Fraction = 0.8
    """The probability that a selected token becomes MASK."""
    random_share: Fraction = 0.1
    """The probability that a selected token becomes a random ordinary token. The rest are unchanged."""
    format: Format = "documents"
    """The input format: `documents` cuts text anywhere, and RoBERTa's four formats keep sentences whole."""
    sentence_slack: Annotated[Count | None, unless("objective.format", "documents")] = None
    """The maximum number of tokens moved to the next row to keep a sentence whole. Unset: 1/8 of a row, up to 48."""
    short_share: Annotated[Fraction, only("objective.format", "segment-pair")] = 0.1
    """For `segment-pair`, the probability that a text is split into two shorter pairs."""

    @pydantic.model_validator(mode="after")
    def _check_probabilities(self) -> Self:
        if self.mask_share + self.random_share > 1:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1. Lower one")
        return self

    @property
    def has_pairs(self) -> bool:
        return self.format in ("segment-pair", "sentence-pair")


class MlmSettings(AlignmentSettings, MaskingSettings):
    pass


Selected = Int[np.ndarray, "rows capacity"]
Scored = Bool[np.ndarray, "rows capacity"]

_MAX_SLACK = 48
_MIN_SENTENCE_ROW = 8


class MlmHost(HostHalf):
    """Masked LM, as in BERT and RoBERTa: a fixed fraction of each row's text is selected and corrupted.

    The batch lists the selected positions, so that the head runs on them alone. They cannot be recovered by looking for
    MASK, since a fifth of them hold another token.
    """

    settings_schema: ClassVar[type[MaskingSettings]] = MlmSettings
    stack = "encoder"
    device_half = "blankverse.objectives.masked.device:MlmDevice"
    settings: MaskingSettings

    @classmethod
    def special_tokens(cls, settings: MaskingSettings) -> Sequence[str]:
        return ("cls", "sep", "mask")

    @classmethod
    def check(cls, settings: MaskingSettings, seq_len: int) -> None:
        if settings.format != "documents" and seq_len < _MIN_SENTENCE_ROW:
            raise UserError(f"objective.format={settings.format} needs a data.seq_len of at least {_MIN_SENTENCE_ROW}.")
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
        per_token = ["inputs", "segments", "positions"]
        if self.settings.has_pairs:
            per_token.append("types")
        return {
            **dict.fromkeys(per_token, Field(row)),
            **dict.fromkeys(("selected", "targets"), Field(selected)),
            "scored": Field(selected, "bool"),
        }

    def make_batch(self, rows: RawRows) -> HostBatch:
        rows = rows if self.settings.copies is None else rows.repeating(self.settings.copies)
        framed, layout = self.lay_out(rows)
        selected, scored, counters = self._select(rows, framed)
        ids, originals = framed.ids, np.take_along_axis(framed.ids, selected, axis=1)

        ordinary = self.tokenizer.ordinary_ids
        action = rows.uniform("fate", self._capacity)
        if self.settings.masking == "span":
            action = np.take_along_axis(action, selection.run_edges(selected, scored)[0], axis=1)
        random_ids = ordinary[(rows.uniform("replacement", self._capacity) * len(ordinary)).astype(np.intp)]
        masked, replaced = action < self.settings.mask_share, action >= 1 - self.settings.random_share
        corrupted = np.select([masked, replaced], [self.tokenizer["mask"], random_ids], originals)
        np.put_along_axis(ids, selected, np.where(scored, corrupted, originals), axis=1)
        targets = np.where(scored, originals, self.filler)
        arrays = token_arrays(ids, framed.segments) | {"selected": selected, "targets": targets, "scored": scored}
        return HostBatch(arrays | layout.arrays, counters | layout.counters)

    def lay_out(self, rows: RawRows) -> tuple[FramedRows, HostBatch]:
        """Return the rows before masking, and the fields that are specific to their format."""
        cls, sep = self.tokenizer["cls"], self.tokenizer["sep"]
        if self.settings.has_pairs:
            framed, pairs = self.pair_maker(rows)
            arrays = {name: pairs.arrays[name] for name in self.fields if name in pairs.arrays}
            return framed, HostBatch(arrays, pairs.counters)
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
        sides = {"inputs": row["inputs"], "targets": original}
        return {name: View(ids, row["segments"], marked) for name, ids in sides.items()}

    def _select(self, rows: RawRows, framed: FramedRows) -> tuple[Selected, Scored, dict[str, int]]:
        settings, counters = self.settings, dict[str, int]()
        draws = rows.uniform("selection", self.seq_len)
        budgets = np.minimum(self._budget((framed.segments > 0).sum(axis=1)), framed.is_text.sum(axis=1))
        if settings.masking == "token":
            # The lowest draws are a uniform choice without replacement. Adding 1 excludes all but text.
            order = lowest(draws + ~framed.is_text, self._capacity)
            scored = np.arange(self._capacity) < budgets[:, None]
            selected = np.where(scored, np.sort(np.where(scored, order, self.seq_len), axis=1), 0)
            return selected.astype(np.int32), scored, counters
        words = selection.RowWords(self.words.starts(framed.ids), framed.is_text)
        match settings.masking:
            case "word":
                chosen = selection.select_words(words, budgets, draws)
            case "ngram":
                size_draws = rows.uniform("sizes", self.seq_len)
                chosen = selection.select_ngrams(words, budgets, draws, size_draws, settings.max_words or 3)
            case "span":
                size_draws = rows.uniform("sizes", self._capacity)
                sizes = selection.span_sizes(size_draws, settings.span_stop, settings.max_words or 10)
                chosen = selection.select_spans(words, budgets, draws, sizes)
            case "nth-word":
                # The offset advances by one per epoch, so that n epochs delete each word once.
                first = (rows.repeating(1).uniform("offset", 1)[:, 0] * settings.nth).astype(np.intp)
                offsets, has_letters = (first + rows.epochs) % settings.nth, self.words.has_letters[framed.ids]
                chosen, counters["unselected_words"] = selection.select_nth_words(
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
        """Return how many positions to select in rows of that many tokens, rounded as BERT or SpanBERT does."""
        round_count = np.ceil if self.settings.masking == "span" else np.rint
        cap = self.settings.max_predictions or self.seq_len
        return np.clip(round_count(self.settings.rate * tokens).astype(int), 1, cap)


def _row_shape(settings: MaskingSettings, seq_len: int) -> RowShape:
    if settings.format == "documents":
        return RowShape(seq_len - 2, gap=2)
    reserved, gap = {
        "doc-sentences": (2, 2),
        "full-sentences": (2, 1),
        "segment-pair": (SPECIAL_TOKENS, SPECIAL_TOKENS),
        "sentence-pair": (max(SPECIAL_TOKENS, seq_len // 8), SPECIAL_TOKENS),  # Enough for pairs of 21 tokens.
    }[settings.format]
    slack = settings.sentence_slack or min(seq_len // 8, _MAX_SLACK)
    return RowShape(seq_len - reserved, gap, sentences=True, slack=slack)


class SboSettings(MaskingSettings):
    masking: Masking = "span"
    """The unit of selection, as for `mlm`."""
    boundary_targets: Count = 15
    """The number of tokens at the start of a span that are predicted from its boundary."""
    offset_width: Count = 200
    """The width of the embedding of a token's offset in its span."""


class SboHost(MlmHost):
    """SpanBERT's span boundary objective. Text lies between CLS and SEP, so every span has a neighbor on each side."""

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
        first, last = (np.take_along_axis(selected, edge, axis=1) for edge in selection.run_edges(selected, scored))
        is_near = selected - first < self.settings.boundary_targets
        arrays = {"before": (first - 1) * scored, "after": (last + 1) * scored, "boundary_scored": scored & is_near}
        return HostBatch(batch.arrays | arrays, batch.counters)


_MIN_PAIRED_FRACTION = 0.25
_MAX_UNSEGMENTED_FRACTION = 0.2


class SentenceSettings(MaskingSettings):
    format: PairFormat = "segment-pair"
    """Whether each text of a pair is several sentences (`segment-pair`) or one (`sentence-pair`)."""
    negative_share: Fraction = 0.5
    """The probability that the second text of a pair does not follow the first."""
    lone_sentences: Literal["unlabelled", "negative"] = "unlabelled"
    """A sentence with no partner in its row is only masked, or as in BERT is paired with another document's text."""


class _SentenceHost(MlmHost):
    """Masked LM with a sentence task. Label 0 means that B follows A, and the tasks differ in what label 1 means."""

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
        if (fraction := np.average(has_two, weights=texts.lengths)) < _MIN_PAIRED_FRACTION:
            raise UserError(
                f"the objective needs pairs of sentences, and {1 - fraction:.0%} of the text is alone in its document "
                "or its row. If each document is one sentence, join them. If punctuation does not mark sentences, "
                "put one on each line and set data.sentences=lines. If they are long, raise data.seq_len."
            )
        super().check_sample(rows)

    def _check_negatives(self, rows: RawRows) -> None:
        """Refuse text in which a B from another document would often begin inside a sentence and reveal its label."""
        texts = rows.texts()
        _, firsts = np.unique(texts.rows, return_index=True)
        first_rows, draws = texts.rows[firsts], np.linspace(0, 1, len(firsts), endpoint=False)
        segments = rows.segments[first_rows, texts.columns[firsts]]
        other = rows.other_text(first_rows, segments, draws, self.seq_len + SEARCH_MARGIN)
        if (fraction := 1 - other.sentence_starts.any(axis=1).mean()) > _MAX_UNSEGMENTED_FRACTION:
            raise UserError(
                f"the objective needs sentences, and about {fraction:.0%} of the text has no sentence boundaries. "
                "Leave that text out, or put one sentence on each line and set data.sentences=lines."
            )

    @property
    def fields(self) -> Mapping[str, Field]:
        pairs = (self.seq_len // MIN_PAIR_LENGTH,)
        pair_fields = {"pair_starts": Field(pairs), "pair_labels": Field(pairs), "pair_scored": Field(pairs, "bool")}
        return {**super().fields, **pair_fields}

    @property
    def pair_maker(self) -> PairMaker:
        return dataclasses.replace(
            super().pair_maker,
            negatives=self.negatives,
            negative_probability=self.settings.negative_share,
            lone_negatives=self.settings.lone_sentences == "negative",
            words=self.words,
        )

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        scored = row["pair_scored"]
        labels = dict(zip(row["segments"][row["pair_starts"][scored]], row["pair_labels"][scored], strict=True))
        names = (self.label_names[labels[at]] if at in labels else "none" for at in range(1, row["segments"].max() + 1))
        return {"labels": " | ".join(names)}


class NspHost(_SentenceHost):
    """BERT's next-sentence prediction."""

    device_half = "blankverse.objectives.masked.device:NspDevice"
    negatives = "elsewhere"
    label_names = ("0, follows", "1, from elsewhere")


class SopHost(_SentenceHost):
    """ALBERT's sentence-order prediction."""

    device_half = "blankverse.objectives.masked.device:SopDevice"
    negatives = "swapped"
    label_names = ("0, in order", "1, not in order")


class RtdSettings(MaskingSettings):
    # A generator that is narrower than the embeddings needs the head's dense layer anyway.
    conditions: ClassVar = {"model.head_dense": (only("objective.generator_size", 1),)}

    mask_share: Fraction = 0.85
    """The probability that a selected token becomes MASK in the generator's input."""
    random_share: Fraction = 0.0
    """The probability that a selected token becomes a random ordinary token in the generator's input."""
    generator_size: Positive = 0.25
    """The generator's width, as a fraction of the discriminator's."""
    discriminator_weight: Positive = 50.0
    """The weight of the discriminator's mean loss."""
    sharing: Literal["tied", "disentangled"] = "tied"
    """With `disentangled` (DeBERTa-v3), the discriminator trains only offsets to the generator's embeddings."""


class RtdHost(MlmHost):
    """ELECTRA's replaced-token detection. The host only masks, and the device half samples the replacements."""

    settings_schema = RtdSettings
    device_half = "blankverse.objectives.masked.device:RtdDevice"
