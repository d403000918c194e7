"""The scoring that fits a model and what `eval` was asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.errors import refuse_flags
from blankverse.evaluation import likelihood
from blankverse.finetuning import predictions as tasks
from blankverse.objectives.registry import Objective
from blankverse.trainer.metrics import Metrics


@dataclass(frozen=True)
class EvalOptions:
    files: Sequence[str]
    overrides: Sequence[str]
    stride: int | None
    max_tokens: int | None
    draws: int | None
    pseudo: bool
    predictions: str | Path | None

    def refuse(self, *names: str, since: str) -> None:
        refuse_flags(since, **{name: getattr(self, name) for name in names})


def score(source: PretrainedModel, asked: EvalOptions) -> Metrics:
    given = source, asked.files, asked.overrides
    own = [one for one in asked.overrides if one.startswith("objective.")]
    if Objective.of(with_overrides(source.config, own)).has_own_loader:
        asked.refuse("stride", "max_tokens", "draws", "pseudo", since=f"{source.name} is fine-tuned")
        return tasks.evaluate(*given, asked.predictions)
    asked.refuse("predictions", since=f"{source.name} was not fine-tuned by blankverse")
    if asked.pseudo:
        asked.refuse("stride", "draws", since="--pseudo scores every token once")
        return likelihood.evaluate_pseudo(*given, asked.max_tokens)
    return likelihood.evaluate(*given, stride=asked.stride, max_tokens=asked.max_tokens, draws=asked.draws)
