"""A model for lm-evaluation-harness, which the `lm-eval` extra installs.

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

_NEW_TOKENS, _PROMPTS_AT_A_TIME = 256, 16


@register_model("blankverse")
class BlankverseLM(LM):
    """`pretrained` is a run, a Hugging Face folder or a hub name. Rows are packed, so a `batch_size` is not needed."""

    def __init__(
        self, pretrained: str | Path, step: int | None = None, max_length: int | None = None, **unused: Any
    ) -> None:
        super().__init__()
        if unknown := unused.keys() - {"batch_size", "max_batch_size", "device"}:
            raise UserError(f"--model_args has no {min(unknown)}. It takes pretrained, step and max_length.")
        self._source, self._scorer = with_model(
            pretrained, step, lambda source: (source, Scorer(source, inference_config(source, (), (), max_length)))
        )
        self._trained: TrainedModel | None = None

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return list(map(tuple, self._scorer.score(self._scorer.split([request.args for request in requests]))))  # type: ignore[arg-type]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """In the harness's own windows. Its start token is left to the scorer, which knows the model's."""
        owners, pairs = [], []
        for at, ids in enumerate(self._scorer.tokenizer.encode_all([request.args[0] for request in requests])):
            for window in utils.get_rolling_token_windows(ids.tolist(), -1, self._scorer.room, 1):
                context, targets = (np.array(part, np.int32) for part in utils.make_disjoint_window(window))
                owners.append(at)
                pairs.append((context[context >= 0], targets))
        chances = [score.log_prob for score in self._scorer.score(pairs)]
        return np.bincount(np.array(owners, np.intp), chances, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        self._trained = self._trained or TrainedModel.from_pretrained(self._source)
        generator = generator_for(self._trained, "auto")
        answers, alike = dict[int, str](), defaultdict[Request, list[int]](list)
        for at, request in enumerate(requests):
            alike[self._request(request.args[1])].append(at)
        for asked, own in alike.items():
            for first in range(0, len(own), _PROMPTS_AT_A_TIME):
                some = own[first : first + _PROMPTS_AT_A_TIME]
                prompts = [self._ending(requests[at].args[0], asked.max_new_tokens or 0) for at in some]
                results = generator(prompts, None, asked.model_copy(update={"seed": some[0]}), None)
                answers |= {at: result.text for at, result in zip(some, results, strict=True)}
        return [answers[at] for at in range(len(requests))]

    def _request(self, options: dict[str, Any]) -> Request:
        most = min(options.get("max_gen_toks") or options.get("max_new_tokens") or _NEW_TOKENS, self._scorer.room // 2)
        is_drawn = options.get("do_sample", bool(options.get("temperature")))
        sampling = {"temperature": 1.0} | {
            key: options[key] for key in ("temperature", "top_k", "top_p") if key in options
        }
        limits = {"max_new_tokens": most, "stop": options.get("until") or ()}
        return validate(Request, limits | (sampling if is_drawn else {}), ("gen_kwargs",))

    def _ending(self, prompt: str, new_tokens: int) -> str:
        """As much of it as leaves room for the answer."""
        ((_, offsets),), room = self._scorer.tokenizer.encode_with_offsets([prompt]), self._scorer.room - new_tokens
        return prompt if len(offsets) <= room else prompt[offsets[-room - 1, 1] :]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
