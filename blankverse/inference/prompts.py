"""The special tokens around a prompt, which generation and scoring place as training did."""

from collections.abc import Iterable

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.objectives.registry import Objective


class PromptFormat:
    """How one model is asked for a continuation, or for the spans that a prompt's sentinels stand for."""

    def __init__(self, source: PretrainedModel) -> None:
        self.tokenizer, framing = source.tokenizer_and_framing()
        objective = Objective.of(source.config)
        host, settings = objective.host_class, objective.settings
        self._opening, self.closing = map(self._ids, framing)
        self._modes = self._ids(host.prompt_openings(settings))
        self._default_mode = {
            has_sentinels: self._ids([host.default_opening(settings, has_sentinels=has_sentinels)])
            for has_sentinels in (False, True)
        }
        # A published T5 may have been fine-tuned to answer without a sentinel, and none of its files says so.
        self.gap = self._ids([] if source.objective_is_guessed else [host.gap_token])
        """The sentinel that stands for a continuation. It ends the prompt and begins the answer."""
        is_paired = source.config.model.stack == "encoder-decoder"
        self.answer_continues = not (is_paired and (source.objective_is_guessed or objective.has_own_loader))
        """Whether the answer is the rest of the prompt's text, and not a text of its own."""

    def framed(self, prompt: Ids, *, has_sentinels: bool = False) -> Ids:
        """Return what the model reads before it answers. A mode token that begins the prompt is kept."""
        mode = prompt[:0] if np.isin(prompt[:1], self._modes).any() else self._default_mode[has_sentinels]
        gap = prompt[:0] if has_sentinels else self.gap
        return np.concatenate([self._opening, mode, prompt, gap, self.closing]).astype(np.int32)

    def _ids(self, names: Iterable[str | None]) -> Ids:
        return np.array([self.tokenizer[name] for name in names if name is not None], np.int32)
