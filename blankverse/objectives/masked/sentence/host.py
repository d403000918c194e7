"""Label 0 says that B follows A. The two tasks differ only in what a pair of label 1 is."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np

from blankverse.configs.settings import Fraction
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows
from blankverse.errors import UserError
from blankverse.objectives.masked.mlm.host import MlmHost
from blankverse.objectives.masked.mlm.pairs import SEARCHED, SHORTEST, PairMaker
from blankverse.objectives.masked.mlm.settings import MlmSettings, PairFormat
from blankverse.objectives.packing import Framed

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

    def laid_out(self, rows: RawRows) -> tuple[Framed, HostBatch]:
        framed, types, starts, labels, scored, dropped = self.pair_maker(rows)
        arrays = {"types": types, "pair_starts": starts, "pair_labels": labels, "pair_scored": scored}
        return framed, HostBatch(arrays, {"dropped_tokens": dropped})

    def notes(self, row: Mapping[str, np.ndarray]) -> dict[str, str]:
        scored = row["pair_scored"]
        labels = dict(zip(row["segments"][row["pair_starts"][scored]], row["pair_labels"][scored], strict=True))
        names = (self.label_names[labels[at]] if at in labels else "none" for at in range(1, row["segments"].max() + 1))
        return {"labels": " | ".join(names)}


class NspHost(_SentenceHost):
    device_half = "blankverse.objectives.masked.sentence.device:NspDevice"
    negatives = "elsewhere"
    label_names = ("0, follows", "1, from elsewhere")


class SopHost(_SentenceHost):
    device_half = "blankverse.objectives.masked.sentence.device:SopDevice"
    negatives = "swapped"
    label_names = ("0, in order", "1, not in order")
