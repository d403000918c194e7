"""An adapter for lm-evaluation-harness, which the `lm-eval` extra installs.

python -m blankverse.evaluation.harness --model blankverse --model_args pretrained=RUN --tasks hellaswag
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.trained import TrainedModel
from blankverse.configs.validation import validate
from blankverse.errors import UserError
from blankverse.evaluation.scorer import Scorer
from blankverse.inference.dispatch import generator_for
from blankverse.inference.request import Request
from blankverse.inference.runner import inference_config

try:
    from lm_eval import utils
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
except ImportError:
    raise UserError("lm-evaluation-harness is not installed. Run `pip install 'blankverse[lm-eval]'`.") from None

_DEFAULT_NEW_TOKENS = 256
_PROMPTS_PER_BATCH = 16


@register_model("blankverse")
class BlankverseLM(LM):
    """A blankverse model for `lm_eval.simple_evaluate`.

    Args:
        pretrained: A run folder, a Hugging Face folder or a hub name.
        step: The checkpoint of a run to load. By default its best step, or else its latest.
        max_length: The maximum number of tokens in a context and its continuation together.
        **unused: The harness's `batch_size`, `max_batch_size` and `device`, which are ignored: rows are packed.
    """

    def __init__(
        self, pretrained: str | Path, step: int | None = None, max_length: int | None = None, **unused: Any
    ) -> None:
        super().__init__()
        if unknown := unused.keys() - {"batch_size", "max_batch_size", "device"}:
            raise UserError(f"--model_args has no option {min(unknown)}. Use pretrained, step and max_length.")
        self._pretrained, self._scorer = with_model(
            pretrained, step, lambda model: (model, Scorer(model, inference_config(model, (), (), max_length)))
        )
        self._trained: TrainedModel | None = None

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would produce it."""
        pairs = self._scorer.encode_pairs([request.args for request in requests])
        return [(score.log_prob, score.is_greedy) for score in self._scorer.score(pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return each text's log-probability, summed over the harness's own rolling windows."""
        owners, pairs = [], []
        for index, ids in enumerate(self._scorer.tokenizer.encode_all([request.args[0] for request in requests])):
            # The start token is a placeholder that is removed again, since the scorer adds the model's own.
            for window in utils.get_rolling_token_windows(ids.tolist(), -1, self._scorer.max_tokens, 1):
                context, targets = (np.array(part, np.int32) for part in utils.make_disjoint_window(window))
                owners.append(index)
                pairs.append((context[context >= 0], targets))
        log_probs = [score.log_prob for score in self._scorer.score(pairs)]
        return np.bincount(np.array(owners, np.intp), log_probs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return the text generated from each prompt, up to a stop string."""
        self._trained = self._trained or TrainedModel.from_pretrained(self._pretrained)
        generator = generator_for(self._trained, "auto")
        by_options = defaultdict[Request, list[int]](list)
        for index, request in enumerate(requests):
            by_options[self._parse_options(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for options, indices in by_options.items():
            for first in range(0, len(indices), _PROMPTS_PER_BATCH):
                batch = indices[first : first + _PROMPTS_PER_BATCH]
                prompts = [self._truncate(requests[index].args[0], options.max_new_tokens or 0) for index in batch]
                results = generator(prompts, None, options.model_copy(update={"seed": batch[0]}), None)
                texts |= {index: result.text for index, result in zip(batch, results, strict=True)}
        return [texts[index] for index in range(len(requests))]

    def _parse_options(self, kwargs: dict[str, Any]) -> Request:
        new_tokens = kwargs.get("max_gen_toks") or kwargs.get("max_new_tokens") or _DEFAULT_NEW_TOKENS
        options = {"max_new_tokens": min(new_tokens, self._scorer.max_tokens // 2), "stop": kwargs.get("until") or ()}
        if kwargs.get("do_sample", bool(kwargs.get("temperature"))):
            options["temperature"] = 1.0
            options |= {key: kwargs[key] for key in ("temperature", "top_k", "top_p") if key in kwargs}
        return validate(Request, options, ("gen_kwargs",))

    def _truncate(self, prompt: str, new_tokens: int) -> str:
        """Truncate a prompt from the left, to leave room for the new tokens."""
        ((_, offsets),) = self._scorer.tokenizer.encode_with_offsets([prompt])
        limit = self._scorer.max_tokens - new_tokens
        return prompt if len(offsets) <= limit else prompt[offsets[-limit - 1, 1] :]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
