"""ELMo's host half. A document is framed by BOS and EOS, and a word's first token predicts the adjacent words."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from blankverse.configs.settings import Count, Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.tokenizers.tokenizer import Framing
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.errors import UserError
from blankverse.objectives.host_half import HostHalf, View
from blankverse.objectives.packing import frame, positions_of


class ElmoSettings(Settings):
    samples: Count | None = None
    """Number of negative samples for a sampled softmax in training. Unset: the full softmax, as in validation."""


class ElmoHost(HostHalf):
    settings_schema = ElmoSettings
    stack = "lstm"
    device_half = "blankverse.baselines.elmo.device:ElmoDevice"

    @classmethod
    def special_tokens(cls, settings: ElmoSettings) -> Sequence[str]:
        return ("bos", "eos", "unk", "pad")

    @property
    def framing(self) -> Framing:
        return ("bos",), ("eos",)

    @property
    def row_shape(self) -> RowShape:
        return RowShape(self.seq_len - 2, gap=2)

    @property
    def fields(self) -> Mapping[str, Field]:
        return dict.fromkeys(("inputs", "segments", "positions", "forward", "backward"), Field((self.seq_len,)))

    def check_sample(self, rows: RawRows) -> None:
        targets, unknown = self.make_batch(rows).arrays["forward"], self.tokenizer["unk"]
        if unknown == self.tokenizer["eos"] or 2 * np.sum(targets == unknown) > np.sum(targets != NO_TOKEN):
            raise UserError(
                "elmo predicts whole words, and this tokenizer has no token for most of them, or none for an unknown "
                "one. Set data.kind=words-or-bytes, with a large enough data.vocab_size."
            )

    def make_batch(self, rows: RawRows) -> HostBatch:
        ids, segments, is_text = frame(rows, self.tokenizer["bos"], self.tokenizer["eos"], self.filler)
        is_alone = np.isin(ids, list(self.tokenizer.special.values())) | ~is_text
        starts = self._words.starts(ids[..., None])[..., 0] | is_alone | np.roll(is_alone, 1, axis=1)
        # A word of several tokens is out of vocabulary.
        words = np.where(np.roll(starts, -1, axis=1), ids, self.tokenizer["unk"])
        # Where a row's edge splits a document, the added BOS or EOS is not part of the text, so it is not a target.
        words[(rows.previous != NO_TOKEN) & rows.is_text[:, 0], 0] = NO_TOKEN
        words[rows.is_text[:, -1], np.count_nonzero(segments[rows.is_text[:, -1]], axis=1) - 1] = NO_TOKEN

        row, column = np.nonzero(starts & (segments > 0))
        pairs = np.flatnonzero((np.diff(row) == 0) & (np.diff(segments[row, column]) == 0))
        left, right = (row[pairs], column[pairs]), (row[pairs], column[pairs + 1])
        forward, backward = np.full((2, *ids.shape), NO_TOKEN, np.int32)
        forward[left], backward[right] = words[right], words[left]
        arrays = {"inputs": ids, "segments": segments, "positions": positions_of(segments)}
        return HostBatch(arrays | {"forward": forward, "backward": backward})

    def views(self, row: Mapping[str, np.ndarray]) -> dict[str, View]:
        targets = {"targets": row["forward"], "backward": row["backward"]}
        views = {name: View(ids[ids != NO_TOKEN], row["segments"][ids != NO_TOKEN]) for name, ids in targets.items()}
        return super().views(row) | views

    @functools.cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)
