"""The base class of generators, which holds a Transformer's weights, its tokenizer and its context length."""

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
"""The context for T5's relative positions, which are unbounded but whose attention scores need quadratic memory."""


class TransformerGenerator(ABC):
    """Generates text with one model. It keeps its compiled functions between calls."""

    caches_encoder = False
    """Whether the encoder runs with a KV cache, as a decoder always does."""

    def __init__(self, trained: TrainedModel, dtype: Precision) -> None:
        self.pretrained, self.name = trained.pretrained, trained.pretrained.name
        self.is_run = trained.step is not None
        self.vocab_size = trained.vocab_size
        self.objective = Objective.of(trained.config)
        self.codec = TextCodec(*trained.pretrained.tokenizer_and_framing(), trained.vocab_size)
        self.device_model = DeviceModel(
            AbstractModel(trained.pretrained.model), trained.params, dtype, caches_encoder=self.caches_encoder
        )
        model = trained.config.sized_model()
        self._max_length = model.max_positions or 0
        if model.positions == "relative":
            self._max_length = max(self._max_length, _RELATIVE_CONTEXT)
        # A model trained from scratch has seen no position beyond its rows, whatever `max_positions` says.
        self._trained_length = trained.config.data.seq_len if self.is_run and not model.init_from else self._max_length

    @abstractmethod
    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]: ...

    def check_fits(self, prompt_length: int, new: int = 0) -> None:
        """Refuse a prompt that exceeds the context, and warn of one that is longer than the training rows."""
        if prompt_length + new > self._max_length:
            remark = ", which must also hold the new ones" if new else ""
            raise UserError(
                f"the prompt is too long: with any suffix it has {prompt_length:,} tokens, and the context of "
                f"{self.name} is {self._max_length:,}{remark}. Shorten it."
            )
        if prompt_length + new > self._trained_length:
            logger.warning(
                f"the prompt has {prompt_length:,} tokens, and {self.name} was trained on rows of "
                f"{self._trained_length:,}"
            )

    def new_token_limit(self, prompt_length: int, request: Request) -> tuple[int, FinishReason]:
        """Return the maximum number of new tokens, and the reason to report on reaching it."""
        self.check_fits(prompt_length, 1)
        room, wanted = self._max_length - prompt_length, request.max_new_tokens or DEFAULT_NEW_TOKENS
        if request.max_new_tokens is not None and wanted > room:
            logger.warning(f"the context of {self._max_length:,} tokens has room for {room:,} new ones, not {wanted:,}")
        return (room, "context") if room < wanted else (wanted, "length")
