"""The scoring that fits a model and what `eval` was asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blankverse.baselines import evaluation
from blankverse.baselines.dispatch import has_ngrams
from blankverse.baselines.logprobs import LogProbScorer
from blankverse.baselines.settings import is_baseline
from blankverse.checkpoint.loader import with_model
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
    interpolate: str | Path | None
    weight: float | None
    analogies: bool

    def refuse(self, *names: str, since: str) -> None:
        refuse_flags(since, **{name: getattr(self, name) for name in names})


def score(source: PretrainedModel, asked: EvalOptions) -> Metrics:
    if asked.analogies or asked.interpolate is not None or is_baseline(source.config):
        return _as_a_baseline(source, asked)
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


def _as_a_baseline(source: PretrainedModel, asked: EvalOptions) -> Metrics:
    given = source, asked.files, asked.overrides
    asked.refuse("stride", "draws", "pseudo", "predictions", since="a baseline is scored")
    if asked.analogies:
        asked.refuse("max_tokens", "interpolate", since="the files are analogies")
        return evaluation.analogies(*given)
    if asked.interpolate is None and not has_ngrams(source):
        return evaluation.word2vec_loss(*given, asked.max_tokens)
    other = (
        None
        if asked.interpolate is None
        else with_model(asked.interpolate, None, lambda one: LogProbScorer(one, asked.overrides))
    )
    return evaluation.perplexity(*given, asked.max_tokens, other, 0.5 if asked.weight is None else asked.weight)
