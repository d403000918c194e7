"""Carrying a study out. Whatever is done stays done, so the same command goes on after an interruption."""

import functools
import itertools
import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.configs.finetuning import first_settings
from blankverse.configs.loading import Tree, read_config, with_overrides
from blankverse.configs.schema import Config, MeshConfig, ObjectiveConfig
from blankverse.configs.study import Downstream, Study, as_overrides
from blankverse.data_pipeline.locating import locate_labelled
from blankverse.errors import RunError, UserError
from blankverse.evaluation.comparison.results import FORMAT_VERSION, Outcome, Results
from blankverse.evaluation.comparison.trials import Trial, plan_trials, yardstick
from blankverse.evaluation.finetuning import Finetuning
from blankverse.evaluation.running import Runner
from blankverse.files import json_bytes, json_hash, make_folder, read_json, write_file
from blankverse.launch import submitting
from blankverse.launch.job import ACTIVE, JobFolder
from blankverse.objectives.registry import Objective
from blankverse.objectives.task_host import TaskHost
from blankverse.trainer import start
from blankverse.trainer.inputs import open_inputs, resumed_record
from blankverse.trainer.metrics import Figures, figures_of
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.sources import Source, architecture_of, using

logger = logging.getLogger(__name__)

# The last step is scored, since the best of several on the same examples would flatter a noisy arm.
_NO_SELECTION = ("checkpoint.best=null", "eval.every=null", "checkpoint.every=null", "log.tensorboard=false")


class StoppedError(Exception):
    def __init__(self, by: signal.Signals) -> None:
        super().__init__(by.name)
        self.by = by


def prepare(study: Study, overrides: Sequence[str], out: Path) -> list[Trial]:
    """Whatever can be refused is refused here, before the first run."""
    arms = {}
    for arm in study.arms:
        source, settings = study.source_of(arm)
        try:
            arms[arm] = (
                Objective.of(read_config(source, [*settings, *overrides], architecture_of)).for_training().config
            )
            for task in study.tasks.values():
                _check_task(task, arms[arm], read_files=len(arms) == 1)
        except UserError as error:
            raise UserError(f"in the arm {arm}, {error}") from None
    trials = plan_trials(study, arms, out)
    for name, test in study.cross_tests.items():
        _check_cross_test(name, test, trials)
    begun = {}
    for trial in trials:
        if record := resumed_record(trial.objective, RunFolder(trial.config.run.dir).saved_steps()):
            begun[trial.arm] = trial.objective, record
    for objective, record in begun.values():
        open_inputs(objective, record)  # A finished run is not resumed, so nothing else would notice other text.
    return trials


def conduct(study: Study, trials: Sequence[Trial], out: Path, on: str | None, hosts: int | None) -> Results:
    """With `on`, the pretraining goes to a scheduler. The rest is done here."""
    if on not in (None, "local"):
        for trial in itertools.filterfalse(_is_trained, trials):
            _submit(trial, str(on), hosts)
    outcomes = []
    for number, trial in enumerate(trials, 1):
        logger.info(f"Run {number} of {len(trials)}: {trial.arm}, {trial.budget:g} FLOPs, seed {trial.config.run.seed}")
        while not _is_trained(trial):
            if on is not None:
                _wait_for(trial, on, hosts)
            elif stopped_by := start.train(trial.objective).stopped_by:
                raise StoppedError(stopped_by)
        outcomes.append(_outcome(study, trial))
        Results(outcomes).write(out)
    return Results(outcomes)


def _check_task(task: Downstream, arm: Config, *, read_files: bool) -> None:
    settings = [*first_settings("null", task.task, task.train, task.dev, "unused"), f"data.seq_len={arm.data.seq_len}"]
    bare = Config(model=arm.sized_model(), data=DataConfig(seq_len=arm.data.seq_len))
    objective = Objective.of(with_overrides(bare, [*settings, *as_overrides(task.settings)]))
    if read_files and issubclass(host := objective.host_class, TaskHost):
        host.read(objective.for_training().settings, objective.config.data.validation_sets()["dev"], "data")


def _check_cross_test(name: str, test: Tree, trials: Sequence[Trial]) -> None:
    fitting = [trial for trial in trials if _refusal(trial.config, test) is None]
    if not fitting:
        raise UserError(f"the cross-test {name} fits no arm: {_refusal(trials[0].config, test)}")
    arms = {yardstick(_tested(trial.config, test).config, trial.tokenizer): trial.arm for trial in fitting}
    if len(arms) > 1:
        raise UserError(
            f"the cross-test {name} would not measure the same thing in {' and '.join(arms.values())}, which differ in "
            "their tokenizers, rows or stacks. Leave it out, and judge them by --task."
        )


def _tested(config: Config, test: Tree) -> Objective:
    bare = config.model_copy(update={"objective": ObjectiveConfig(name=config.objective.name), "mesh": MeshConfig()})
    return Objective.of(with_overrides(bare, as_overrides(test, "objective.")))


def _refusal(config: Config, test: Tree) -> str | None:
    try:
        _tested(config, test)
    except UserError as error:
        return str(error)
    return None


def _is_trained(trial: Trial) -> bool:
    return trial.config.train.steps in RunFolder(trial.config.run.dir).saved_steps()


def _submit(trial: Trial, on: str, hosts: int | None) -> JobFolder:
    job, submission = submitting.describe_job(trial.objective, on, hosts)
    if not job.folder.record.exists() or submitting.status(job.folder).state.name not in ACTIVE:
        logger.info("Submitted %s as %s", job.folder.run, submitting.submit(job, submission, on).id)
    return job.folder


def _wait_for(trial: Trial, on: str, hosts: int | None) -> None:
    folder = _submit(trial, on, hosts)
    state = submitting.follow(folder, None, lambda text: None).state
    if state.name != "preempted" and not _is_trained(trial):
        raise RunError(f"the job of {folder.run} has {state.name} {state.detail}. See `blankverse logs {folder.run}`.")


def _outcome(study: Study, trial: Trial) -> Outcome:
    config, folder = trial.config, RunFolder(trial.config.run.dir)
    lines = folder.logged(config.train.steps)
    seconds = float(np.diff([line["step"] for line in lines], prepend=0) @ [line["step_seconds"] for line in lines])
    tests = {
        name: _remembered(folder.path, name, test, functools.partial(_cross_test, trial, test))
        for name, test in study.cross_tests.items()
    }
    tasks = {
        name: _remembered(folder.path, name, _identity(task), functools.partial(_downstream, trial, task))
        for name, task in study.tasks.items()
    }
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
        scores={f"{name} {key}": value for name, figures in (tasks | tests).items() for key, value in figures.items()},
    )


def _identity(task: Downstream) -> dict[str, Any]:
    """It changes when a file does."""
    files = (locate_labelled(FilesConfig(files=(name,)), "data").signature() for name in (task.train, task.dev))
    return task.model_dump() | {"files": list(files)}


def _remembered(run: Path, name: str, settings: Mapping[str, Any], measure: Callable[[Path], Figures]) -> Figures:
    folder = run / "judged" / f"{name}-{json_hash(settings)[:8]}"
    if not (path := folder / "figures.json").exists():
        figures = measure(folder)
        make_folder(folder, "--out")
        write_file(path, json_bytes({"format_version": FORMAT_VERSION, "figures": figures}))
    return dict(read_json(path)["figures"])


def _downstream(trial: Trial, task: Downstream, folder: Path) -> Figures:
    settings = [*_NO_SELECTION, f"run.seed={trial.config.run.seed}", *as_overrides(task.settings)]
    first = first_settings(trial.config.run.dir, task.task, task.train, task.dev, folder)
    config = read_config(None, [*first, *settings], architecture_of)
    planned = Finetuning.planned(config, settings, epochs=task.epochs, batch_size=task.batch_size)
    result = planned.run(export=False)
    if result.stopped_by is not None:
        raise StoppedError(result.stopped_by)
    main = planned.main_figure if planned.main_figure in result.scores else "exact_match"
    return {main: result.scores[main]}


def _cross_test(trial: Trial, test: Tree, _: Path) -> Figures:
    """Nothing, if the arm lacks a head for it. With several terms, the accuracy of the objective's own."""
    if _refusal(trial.config, test):
        return {}
    objective = _tested(trial.config, test)

    def measure(source: Source) -> Figures:
        model = objective.device_half(source.vocab_size)
        try:
            runner = Runner(source, objective.config, model)
            source.tokenizer_for(objective)
        except UserError:
            return {}
        inputs = open_inputs(objective, None)
        steps, sets = runner.steps(inputs.host.fields), inputs.loader.validation(objective.config.eval.max_rows)
        batches = (batch.arrays for own in sets.values() for batch in own)
        sums = list(runner.over(steps, steps.evaluate, batches))
        if not sums:
            raise UserError("a cross-test needs held-out text. Set data.holdout.")
        figures, own = figures_of(sums, steps.weights_at(1)), f"{objective.config.objective.name}_accuracy"
        return {"accuracy": figures[own]} if len(sums[0].terms) > 1 and own in figures else {"loss": figures["loss"]}

    return using(trial.config.run.dir, None, measure)
