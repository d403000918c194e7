"""Text is laid out between CLS and SEP, and a fixed share of each row's is selected and corrupted.

The batch lists the selected positions, so that the head runs on them alone. They cannot be found again by
looking for MASK: a fifth of them hold something else.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.masked.mlm import selection
from blankverse.objectives.masked.mlm.pairs import SPECIAL_TOKENS, PairMaker
from blankverse.objectives.masked.mlm.settings import MlmSettings
from blankverse.objectives.packing import Framed, frame, listed, lowest, positions_of

Selected = Int[np.ndarray, "rows most"]
Scored = Bool[np.ndarray, "rows most"]

_MOST_SLACK = 48
_SHORTEST_ROW = 8


class MlmHost(HostHalf):
    settings_schema = MlmSettings
    stack = "encoder"
    device_half = "blankverse.objectives.masked.mlm.device:MlmDevice"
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

    def laid_out(self, rows: RawRows) -> tuple[Framed, HostBatch]:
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

    def _select(self, rows: RawRows, framed: Framed) -> tuple[Selected, Scored, dict[str, int]]:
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
        return *listed(chosen, self._capacity), counters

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
