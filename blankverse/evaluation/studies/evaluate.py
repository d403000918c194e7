"""Judging a study's run by its tasks and cross-tests. Each result is kept in the run's folder."""

import functools
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from blankverse.checkpoint.loader import read_architecture, with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.configs.loader import as_overrides, read_config, with_overrides
from blankverse.configs.schema import Config, MeshConfig, ObjectiveConfig
from blankverse.configs.validation import Tree
from blankverse.data_pipeline.discovery import locate_labeled
from blankverse.errors import UserError
from blankverse.evaluation.studies.config import Downstream, Study
from blankverse.evaluation.studies.results import FORMAT_VERSION
from blankverse.evaluation.studies.trials import StudyTrial, yardstick
from blankverse.finetuning.defaults import make_base_overrides
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.run import FinetunePlan
from blankverse.inference.runner import Runner
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_version, json_bytes, json_hash, make_folder, read_json, write_file
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.metrics import Metrics, compute_metrics

# The last step is scored, since the best of several on the same examples would flatter a noisy arm.
_NO_SELECTION = ("checkpoint.best=null", "eval.every=null", "checkpoint.every=null", "log.tensorboard=false")


class StoppedError(Exception):
    def __init__(self, by: signal.Signals) -> None:
        super().__init__(by.name)
        self.by = by


def scores_of(study: Study, trial: StudyTrial) -> Metrics:
    run = RunFolder(trial.config.run.dir).path
    tests = {
        name: _remembered(run, name, test, functools.partial(_cross_test, trial, test))
        for name, test in study.cross_tests.items()
    }
    tasks = {
        name: _remembered(run, name, _identity(task), functools.partial(_downstream, trial, task))
        for name, task in study.tasks.items()
    }
    return {f"{name} {key}": value for name, figures in (tasks | tests).items() for key, value in figures.items()}


def check_task(task: Downstream, arm: Config, *, read_files: bool) -> None:
    settings = [
        *make_base_overrides("null", task.task, task.train, task.dev, "unused"),
        f"data.seq_len={arm.data.seq_len}",
    ]
    bare = Config(model=arm.sized_model(), data=DataConfig(seq_len=arm.data.seq_len))
    objective = Objective.of(with_overrides(bare, [*settings, *as_overrides(task.settings)]))
    if read_files and issubclass(host := objective.host_class, TaskHost):
        host.read(objective.for_training().settings, objective.config.data.validation_sets()["dev"], "data")


def check_cross_test(name: str, test: Tree, trials: Sequence[StudyTrial]) -> None:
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


def _identity(task: Downstream) -> dict[str, Any]:
    """It changes when a file does."""
    files = (locate_labeled(FilesConfig(files=(name,)), "data").signature() for name in (task.train, task.dev))
    return task.model_dump() | {"files": list(files)}


def _remembered(run: Path, name: str, settings: Mapping[str, Any], measure: Callable[[Path], Metrics]) -> Metrics:
    folder = run / "judged" / f"{name}-{json_hash(settings)[:8]}"
    if not (path := folder / "figures.json").exists():
        figures = measure(folder)
        make_folder(folder, "--out")
        write_file(path, json_bytes({"format_version": FORMAT_VERSION, "figures": figures}))
    try:
        check_version(stored := read_json(path), FORMAT_VERSION, path)
        return dict(stored["figures"])
    except (KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it, and run the same command again.") from None


def _downstream(trial: StudyTrial, task: Downstream, folder: Path) -> Metrics:
    settings = [*_NO_SELECTION, f"run.seed={trial.config.run.seed}", *as_overrides(task.settings)]
    first = make_base_overrides(trial.config.run.dir, task.task, task.train, task.dev, folder)
    config = read_config(None, settings, read_architecture, first)
    planned = FinetunePlan.create(config, settings, epochs=task.epochs, batch_size=task.batch_size)
    result = planned.run(export=False)
    if result.stopped_by is not None:
        raise StoppedError(result.stopped_by)
    return {planned.reported_metric: result.scores[planned.reported_metric]}


def _cross_test(trial: StudyTrial, test: Tree, _: Path) -> Metrics:
    """Nothing, if the arm lacks a head for it. With several terms, the accuracy of the objective's own."""
    if _refusal(trial.config, test):
        return {}
    objective = _tested(trial.config, test)

    def measure(source: PretrainedModel) -> Metrics:
        model = objective.device_half(source.vocab_size)
        try:
            source.require_weights(model, source.select_weights(model))
            source.extend_tokenizer(objective)
        except UserError:
            return {}
        runner = Runner(source, objective.config, model)
        inputs = open_inputs(objective, None, origin=source.metadata.origin if source.metadata else None)
        steps, sets = runner.steps(inputs.host.fields), inputs.loader.validation(objective.config.eval.max_rows)
        batches = (batch.arrays for own in sets.values() for batch in own)
        sums = list(runner.run_batches(steps, steps.evaluate, batches))
        if not sums:
            raise UserError("a cross-test needs held-out text. Set data.holdout.")
        figures, own = (
            compute_metrics(sums, steps.loss_weights(1, 1)),
            f"{model.term or objective.config.objective.name}_accuracy",
        )
        return {"accuracy": figures[own]} if len(sums[0].terms) > 1 and own in figures else {"loss": figures["loss"]}

    return with_model(trial.config.run.dir, None, measure)
