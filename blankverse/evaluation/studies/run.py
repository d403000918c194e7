"""Running a study. Finished work is kept, so the same command resumes after an interruption."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from blankverse.checkpoint.loader import read_inherited_settings
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.effects import find_disabling_key, refuse_ineffective
from blankverse.configs.loader import as_overrides, override_keys, read_config
from blankverse.configs.validation import flatten
from blankverse.errors import UserError
from blankverse.evaluation.studies.config import Study
from blankverse.evaluation.studies.evaluate import StoppedError, check_cross_test, check_task, evaluate_trial
from blankverse.evaluation.studies.results import StudyResults, TrialResult
from blankverse.evaluation.studies.trials import StudyTrial, check_study_folder, compute_comparability_key, plan_trials
from blankverse.objectives.registry import Objective
from blankverse.parallel.xla_flags import configure_runtime
from blankverse.trainer import train
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.resume import read_resumed_metadata

logger = logging.getLogger(__name__)


class SubmitFn(Protocol):
    def __call__(self, trial: StudyTrial, *, wait: bool) -> None:
        """Submit a trial's pretraining unless its job is active. With `wait`, return only when the job has ended."""


def plan_study(study: Study, overrides: Sequence[str], out: Path) -> list[StudyTrial]:
    """Return the study's trials. Every mistake that can be found before the first run is raised here."""
    check_study_folder(out)
    objectives: dict[str, Objective] = {}
    for arm in study.arms:
        recipe, settings = study.resolve_arm(arm)
        try:
            objective = Objective.of(
                read_config(recipe, [*settings, *overrides], read_inherited_settings)
            ).for_training()
            objectives[arm] = objective
            refuse_ineffective(objective.config, flatten(study.arms[arm] or {}), objective.settings)
            for task in study.tasks.values():
                check_task(task, objective.config, read_files=len(objectives) == 1)
        except UserError as error:
            raise UserError(f"in the arm {arm}, {error}") from None
    # A shared setting only needs to affect one arm.
    for key in override_keys([*as_overrides(study.settings), *overrides]):
        if all(find_disabling_key(other.config, key, other.settings) for other in objectives.values()):
            refuse_ineffective(objective.config, [key], objective.settings)
    trials = plan_trials(study, {arm: objective.config for arm, objective in objectives.items()}, out)
    for name, test in study.cross_tests.items():
        check_cross_test(name, test, trials)
    # A finished run is not resumed, so nothing else would notice that its data has changed.
    started = {}
    for trial in trials:
        if metadata := read_resumed_metadata(trial.objective, RunFolder(trial.config.run.dir).saved_steps()):
            started[trial.arm] = trial.objective, metadata
    for objective, metadata in started.values():
        open_inputs(objective, metadata)
    return trials


def run_study(study: Study, trials: Sequence[StudyTrial], out: Path, submit: SubmitFn | None = None) -> StudyResults:
    """Pretrain and evaluate every trial. With `submit`, a scheduler pretrains, and only the evaluation runs here."""
    configure_runtime()  # A resumed study evaluates a model before it trains one.
    for trial in trials:
        if submit is not None and not trial.is_trained():
            submit(trial, wait=False)
    results = []
    for number, trial in enumerate(trials, 1):
        logger.info(f"Run {number} of {len(trials)}: {trial.arm}, {trial.budget:g} FLOPs, seed {trial.config.run.seed}")
        while not trial.is_trained():
            if submit is not None:
                submit(trial, wait=True)
            elif stopped_by := train.train(trial.objective).stopped_by:
                raise StoppedError(stopped_by)
        results.append(_summarize_trial(study, trial))
        StudyResults(results).write(out)
    return StudyResults(results)


def _summarize_trial(study: Study, trial: StudyTrial) -> TrialResult:
    config, folder = trial.config, RunFolder(trial.config.run.dir)
    lines = folder.read_metrics(config.train.steps)
    seconds = float(np.diff([line["step"] for line in lines], prepend=0) @ [line["step_seconds"] for line in lines])
    return TrialResult(
        arm=trial.arm,
        budget=trial.budget,
        seed=config.run.seed,
        run="/".join(folder.path.parts[-3:]),
        flops=trial.flops,
        steps=config.train.steps,
        parameters=trial.parameters,
        tokens_read=int(lines[-1]["tokens"]),
        tokens_scored=int(lines[-1]["scored_tokens"]),
        seconds=seconds,
        loss=lines[-1].get("validation_loss"),
        comparability_key=compute_comparability_key(config, trial.tokenizer),
        scores=evaluate_trial(study, trial),
    )
