"""What generating with any model needs: its weights on the device, its tokenizer and its context."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

from blankverse.checkpoint.trained import TrainedModel
from blankverse.errors import UserError
from blankverse.inference.device_model import DeviceModel
from blankverse.inference.request import FinishReason, Generation, OnProgress, Precision, Request
from blankverse.inference.text import TextCodec
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 64
_RELATIVE_CONTEXT = 8192
"""T5's positions have no end, but its attention scores need the square of this in memory."""


class TransformerGenerator(ABC):
    """It keeps what it has compiled."""

    def __init__(self, trained: TrainedModel, dtype: Precision) -> None:
        self.name, self.is_run, self.vocab_size = trained.pretrained.name, trained.step is not None, trained.vocab_size
        self.source, self.objective = trained.pretrained, Objective.of(trained.config)
        self.texts = TextCodec(*trained.pretrained.tokenizer_and_framing())
        self.placed = DeviceModel(AbstractModel(trained.pretrained.model), trained.params, dtype)
        model = trained.config.sized_model()
        self._context = max(model.max_positions or 0, _RELATIVE_CONTEXT * (model.positions == "relative"))
        # A model that began from random weights has seen no position past its rows, whatever `max_positions` says.
        self._trained_on = trained.config.data.seq_len if self.is_run and not model.init_from else self._context
        self.prepare()

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]: ...

    def check_fits(self, given: int, new: int = 0) -> None:
        if given + new > self._context:
            raise UserError(
                f"the prompt is too long: with any suffix it has {given:,} tokens, and the context of {self.name} is "
                f"{self._context:,}{', which must hold the new ones too' * bool(new)}. Shorten it."
            )
        if given + new > self._trained_on:
            logger.warning(f"the prompt has {given:,} tokens, and {self.name} trained on rows of {self._trained_on:,}")

    def limit(self, given: int, request: Request) -> tuple[int, FinishReason]:
        """The most tokens to add to that many, and what sets that limit."""
        self.check_fits(given, 1)
        room, wanted = self._context - given, request.max_new_tokens
        if wanted is not None and wanted > room:
            logger.warning(f"the context of {self._context:,} tokens has room for {room:,} new ones, not {wanted:,}")
        return (room, "context") if room < (wanted or DEFAULT_NEW_TOKENS) else (wanted or DEFAULT_NEW_TOKENS, "length")
