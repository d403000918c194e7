"""Evaluating a study's run on its tasks and cross-tests. Each result is cached in the run's folder."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blankverse.checkpoint.loader import read_inherited_settings, with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import DataConfig, FilesConfig
from blankverse.configs.loader import as_overrides, read_config, with_overrides
from blankverse.configs.schema import Config, MeshConfig, ObjectiveConfig
from blankverse.configs.validation import Tree
from blankverse.data_pipeline.discovery import locate_labeled
from blankverse.errors import UserError
from blankverse.evaluation.studies.config import DownstreamTask, Study
from blankverse.evaluation.studies.results import FORMAT_VERSION
from blankverse.evaluation.studies.trials import StudyTrial, compute_comparability_key
from blankverse.finetuning.defaults import make_base_overrides
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.run import FinetunePlan
from blankverse.inference.runner import Runner
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_version, json_bytes, json_hash, make_folder, read_json, write_file
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.metrics import Metrics, compute_metrics

# Score the last step, since choosing the best of several on the same examples would favor a noisy arm.
_NO_SELECTION = ("checkpoint.best=null", "eval.every=null", "checkpoint.every=null", "log.tensorboard=false")


class StoppedError(Exception):
    """A signal stopped one of a study's runs."""

    def __init__(self, by: signal.Signals) -> None:
        super().__init__(by.name)
        self.by = by


def evaluate_trial(study: Study, trial: StudyTrial) -> Metrics:
    """Return a trained run's metrics, each keyed by its task or cross-test and its own name."""
    tests = {name: _load_or_compute(trial, name, test) for name, test in study.cross_tests.items()}
    tasks = {name: _load_or_compute(trial, name, task) for name, task in study.tasks.items()}
    return {f"{name} {key}": value for name, metrics in (tasks | tests).items() for key, value in metrics.items()}


def check_task(task: DownstreamTask, arm: Config, *, read_files: bool) -> None:
    """Raise `UserError` if the arm's model cannot be fine-tuned on the task, or if its files are invalid."""
    base = Config(model=arm.sized_model(), data=DataConfig(seq_len=arm.data.seq_len))
    overrides = make_base_overrides("null", task.task, task.train, task.dev, "unused")
    overrides += [f"data.seq_len={arm.data.seq_len}", *as_overrides(task.settings)]
    objective = Objective.of(with_overrides(base, overrides))
    if read_files and issubclass(host := objective.host_class, TaskHost):
        host.read(objective.for_training().settings, objective.config.data.validation_sets()["dev"], "data")


def check_cross_test(name: str, test: Tree, trials: Sequence[StudyTrial]) -> None:
    """Raise `UserError` unless the cross-test fits some arms, and is comparable across them."""
    arms, errors = {}, []
    for trial in trials:
        try:
            arms[compute_comparability_key(_make_objective(trial.config, test).config, trial.tokenizer)] = trial.arm
        except UserError as error:
            errors.append(error)
    if not arms:
        raise UserError(f"the cross-test {name} fits no arm: {errors[0]}")
    if len(arms) > 1:
        raise UserError(
            f"the cross-test {name} would not measure the same thing in {' and '.join(arms.values())}, which differ in "
            "their tokenizers, rows or stacks. Remove it, and compare them with --task."
        )


def _make_objective(config: Config, test: Tree) -> Objective:
    base = config.model_copy(update={"objective": ObjectiveConfig(name=config.objective.name), "mesh": MeshConfig()})
    return Objective.of(with_overrides(base, as_overrides(test, "objective.")))


def _make_cache_key(task: DownstreamTask) -> dict[str, Any]:
    """Return the task's settings with its files' signatures, so that a changed file is evaluated again."""
    files = (locate_labeled(FilesConfig(files=(name,)), "data").signature() for name in (task.train, task.dev))
    return task.model_dump() | {"files": list(files)}


def _load_or_compute(trial: StudyTrial, name: str, test: DownstreamTask | Tree) -> Metrics:
    key = _make_cache_key(test) if isinstance(test, DownstreamTask) else test
    folder = RunFolder(trial.config.run.dir).path / "judged" / f"{name}-{json_hash(key)[:8]}"
    if not (path := folder / "figures.json").exists():
        metrics = _run_task(trial, test, folder) if isinstance(test, DownstreamTask) else _run_cross_test(trial, test)
        make_folder(folder, "--out")
        write_file(path, json_bytes({"format_version": FORMAT_VERSION, "figures": metrics}))
    try:
        check_version(stored := read_json(path), FORMAT_VERSION, path)
        return dict(stored["figures"])
    except (KeyError, TypeError):
        raise UserError(f"{path} is corrupt. Delete it, and run the same command again.") from None


def _run_task(trial: StudyTrial, task: DownstreamTask, folder: Path) -> Metrics:
    overrides = [*_NO_SELECTION, f"run.seed={trial.config.run.seed}", *as_overrides(task.settings)]
    base = make_base_overrides(trial.config.run.dir, task.task, task.train, task.dev, folder)
    config = read_config(None, overrides, read_inherited_settings, base)
    plan = FinetunePlan.create(config, overrides, epochs=task.epochs, batch_size=task.batch_size)
    result = plan.run(export=False)
    if result.stopped_by is not None:
        raise StoppedError(result.stopped_by)
    return {plan.reported_metric: result.scores[plan.reported_metric]}


def _run_cross_test(trial: StudyTrial, test: Tree) -> Metrics:
    """Return the loss, or with several terms the objective's own accuracy. Return nothing if the arm lacks a head."""
    try:
        objective = _make_objective(trial.config, test)
    except UserError:
        return {}

    def measure(pretrained: PretrainedModel) -> Metrics:
        model = objective.device_half(pretrained.vocab_size)
        try:
            pretrained.require_weights(model, pretrained.select_weights(model))
            pretrained.extend_tokenizer(objective)
        except UserError:
            return {}
        runner = Runner(pretrained, objective.config, model)
        inputs = open_inputs(objective, None, origin=pretrained.metadata.origin if pretrained.metadata else None)
        steps = runner.steps(inputs.host.fields)
        datasets = inputs.loader.validation(objective.config.eval.max_rows)
        batches = (batch.arrays for dataset in datasets.values() for batch in dataset)
        sums = list(runner.run_batches(steps, steps.evaluate, batches))
        if not sums:
            raise UserError("a cross-test needs held-out text. Set data.holdout.")
        metrics = compute_metrics(sums, steps.loss_weights(1, objective.config.train.steps))
        key = f"{model.term or objective.config.objective.name}_accuracy"
        return {"accuracy": metrics[key]} if len(sums[0].terms) > 1 and key in metrics else {"loss": metrics["loss"]}

    return with_model(trial.config.run.dir, None, measure)
