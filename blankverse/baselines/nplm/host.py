"""The host half of Bengio's network, which has the same rows as causal LM."""

from collections.abc import Iterable, Iterator

import numpy as np

from blankverse.configs.settings import Settings
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids
from blankverse.objectives.causal.host import CausalHost


class NplmSettings(Settings):
    direct: bool = False
    """Add direct connections from the word embeddings to the output layer."""


class NplmHost(CausalHost):
    settings_schema = NplmSettings
    stack = "window"
    device_half = "blankverse.baselines.nplm.device:NplmDevice"
    may_join_documents = False

    @property
    def framing(self) -> Framing:
        return ("bos",), ()

    def likelihood_batches(
        self, sequences: Iterable[Ids], rows: int, stride: int | None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Score each document's EOS too, so that the perplexity is comparable with an n-gram model's."""
        return super().likelihood_batches((np.append(ids, self.tokenizer["eos"]) for ids in sequences), rows, stride)
