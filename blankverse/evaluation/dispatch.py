"""Choosing the evaluation that suits a model and the options of `eval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.errors import refuse_flags
from blankverse.evaluation import likelihood
from blankverse.finetuning.predictions import evaluate_files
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


def score(pretrained: PretrainedModel, options: EvalOptions) -> Metrics:
    """Return a fine-tuned model's task metrics, or any other model's loss."""
    args = pretrained, options.files, options.overrides
    objective_overrides = [override for override in options.overrides if override.startswith("objective.")]
    if Objective.of(with_overrides(pretrained.config, objective_overrides)).has_own_loader:
        options.refuse("stride", "max_tokens", "draws", "pseudo", since=f"{pretrained.name} is fine-tuned")
        return evaluate_files(*args, options.predictions)
    options.refuse("predictions", since=f"{pretrained.name} was not fine-tuned by blankverse")
    if options.pseudo:
        options.refuse("stride", "draws", since="--pseudo scores every token once")
        return likelihood.evaluate_pseudo(*args, options.max_tokens)
    return likelihood.evaluate(*args, stride=options.stride, max_tokens=options.max_tokens, draws=options.draws)
