"""The rows of causal LM."""

from collections.abc import Iterable, Iterator

import numpy as np

from blankverse.configs.settings import Settings
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids
from blankverse.objectives.causal.host import CausalHost


class NplmSettings(Settings):
    direct: bool = False
    """Also connect the word vectors straight to the output."""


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
        """Each document's EOS is scored too, so that its perplexity can stand beside an n-gram model's."""
        return super().likelihood_batches((np.append(ids, self.tokenizer["eos"]) for ids in sequences), rows, stride)
