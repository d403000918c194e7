"""Carrying a study out. Whatever is done stays done, so the same command goes on after an interruption."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from blankverse.checkpoint.loader import read_architecture
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.effects import find_disabling_key, refuse_ineffective
from blankverse.configs.loader import as_overrides, override_keys, read_config
from blankverse.configs.validation import flatten
from blankverse.errors import UserError
from blankverse.evaluation.studies.config import Study
from blankverse.evaluation.studies.evaluate import StoppedError, check_cross_test, check_task, scores_of
from blankverse.evaluation.studies.results import Outcome, Results
from blankverse.evaluation.studies.trials import StudyTrial, check_study_folder, plan_trials, yardstick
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
    """Whatever can be refused is refused here, before the first run."""
    check_study_folder(out)
    arms, objectives = {}, {}
    for arm in study.arms:
        source, settings = study.source_of(arm)
        try:
            objective = Objective.of(read_config(source, [*settings, *overrides], read_architecture)).for_training()
            arms[arm], objectives[arm] = objective.config, objective
            refuse_ineffective(objective.config, flatten(study.arms[arm] or {}), objective.settings)
            for task in study.tasks.values():
                check_task(task, arms[arm], read_files=len(arms) == 1)
        except UserError as error:
            raise UserError(f"in the arm {arm}, {error}") from None
    for key in override_keys([*as_overrides(study.settings), *overrides]):  # A shared setting need only serve one arm.
        if all(find_disabling_key(one.config, key, one.settings) for one in objectives.values()):
            refuse_ineffective(objective.config, [key], objective.settings)
    trials = plan_trials(study, arms, out)
    for name, test in study.cross_tests.items():
        check_cross_test(name, test, trials)
    begun = {}
    for trial in trials:
        if record := read_resumed_metadata(trial.objective, RunFolder(trial.config.run.dir).saved_steps()):
            begun[trial.arm] = trial.objective, record
    for objective, record in begun.values():
        open_inputs(objective, record)  # A finished run is not resumed, so nothing else would notice other text.
    return trials


def run_study(study: Study, trials: Sequence[StudyTrial], out: Path, submit: SubmitFn | None = None) -> Results:
    """Pretrain and evaluate every trial. With `submit`, a scheduler pretrains, and only the evaluation runs here."""
    configure_runtime()  # A resumed study evaluates a model before it trains one.
    for trial in trials:
        if submit is not None and not trial.is_trained():
            submit(trial, wait=False)
    outcomes = []
    for number, trial in enumerate(trials, 1):
        logger.info(f"Run {number} of {len(trials)}: {trial.arm}, {trial.budget:g} FLOPs, seed {trial.config.run.seed}")
        while not trial.is_trained():
            if submit is not None:
                submit(trial, wait=True)
            elif stopped_by := train.train(trial.objective).stopped_by:
                raise StoppedError(stopped_by)
        outcomes.append(_outcome(study, trial))
        Results(outcomes).write(out)
    return Results(outcomes)


def _outcome(study: Study, trial: StudyTrial) -> Outcome:
    config, folder = trial.config, RunFolder(trial.config.run.dir)
    lines = folder.read_metrics(config.train.steps)
    seconds = float(np.diff([line["step"] for line in lines], prepend=0) @ [line["step_seconds"] for line in lines])
    return Outcome(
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
        yardstick=yardstick(config, trial.tokenizer),
        scores=scores_of(study, trial),
    )
