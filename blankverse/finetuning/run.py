"""Fine-tuning as an ordinary run: choose its settings, train, then evaluate and export the best step."""

import contextlib
import logging
import math
import pkgutil
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from blankverse import plugins
from blankverse.checkpoint.corruption import CorruptCheckpointError, read_stored_json
from blankverse.checkpoint.export import check_destination, export_model
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.defaults import with_values
from blankverse.configs.effects import refuse_unread
from blankverse.configs.loader import as_overrides, override_keys, with_overrides
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.display import suppress_logging
from blankverse.errors import UserError
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.loader import ExampleSet
from blankverse.finetuning.predictions import PREDICTIONS_SIGNATURE, evaluate_task
from blankverse.huggingface.writer import SHARD_BYTES
from blankverse.objectives.registry import Objective
from blankverse.parallel.axes import max_batch_shards
from blankverse.storage.files import check_writable, is_remote, json_bytes, list_folder, make_folder, write_file
from blankverse.trainer import train
from blankverse.trainer.inputs import find_tokenizer_of_run

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SCORES, PREDICTIONS, EXPORT, OPTIONS = "scores.json", "predictions.jsonl", "export", "finetune.json"

_SIGNATURES = {
    SCORES: r'\{\s*"format_version": \d+,\s*"step": ',
    PREDICTIONS: PREDICTIONS_SIGNATURE,
    OPTIONS: r'\{\s*"format_version": \d+,\s*"batch_size": ',
}
_MIN_VALIDATIONS = 4
_INFERRED_SETTINGS = {"labels", "numbered", "missing", "unanswerable"}


@dataclass(frozen=True)
class FinetuneResult:
    """The outcome of `blankverse.finetune`.

    Attributes:
        run_dir: The run folder.
        step: The step with the best validation metric, or the last step if the run was stopped.
        scores: The task's metrics on the held-out examples at that step, with `loss`, `tokens` and `examples`.
            Empty if the run was stopped.
        predictions: The JSON Lines file with a prediction for each held-out example, or None if the run was stopped.
        export: The folder that the step was exported to. None with `export=False`, if the model cannot be exported,
            or if the run was stopped.
        stopped_by: The signal that stopped the run, or None if it finished. The same call resumes a stopped run.
    """

    run_dir: Path
    step: int
    scores: dict[str, float]
    predictions: Path | None
    export: Path | None
    stopped_by: signal.Signals | None


@dataclass(frozen=True)
class FinetunePlan:
    """A fine-tuning run with all its settings chosen. `batch_size` counts examples, whereas the config counts rows."""

    objective: Objective
    held_out: Sequence[Any]
    reported_metric: str
    batch_size: int

    @classmethod
    def create(cls, config: Config, overrides: Sequence[str], *, epochs: float, batch_size: int) -> "FinetunePlan":
        """Complete a config that names the model, the task and the files. `overrides` take precedence."""
        # Null means "infer this from the files", so it must not undo what is inferred.
        overrides = [override for override in overrides if not re.fullmatch(r"objective\.\w+=null", override)]
        folder = RunFolder(config.run.dir)
        stored = folder.read_metadata().config if folder.saved_steps() else None
        if stored is None or stored.objective.name != config.objective.name:
            return _make_plan(config, overrides, epochs, batch_size, None)
        try:
            if "train.batch_size" not in override_keys(overrides):
                _check_batch_size(folder.path, batch_size)
            inferred = stored.objective.model_dump(mode="json", include=_INFERRED_SETTINGS)
            values = {f"objective.{key}": value for key, value in inferred.items()}
            return _make_plan(with_values(config, values), overrides, epochs, batch_size, stored)
        except UserError as error:
            raise UserError(
                f"{error} This command resumes the run in {config.run.dir}. For a new run, choose another --out."
            ) from None

    def describe_files(self) -> None:
        """Log what is read from each file, as the run does when it starts."""
        task = self.objective.host_class
        assert issubclass(task, TaskHost)
        for files, section in self.objective.config.data.all_sets().values():
            task.read(self.objective.settings, files, section)

    def run(self, *, export: bool) -> FinetuneResult:
        config = self.objective.config
        run = RunFolder(config.run.dir)
        folder = run.path
        refuse_unread(config, config.given, "finetune without --dry-run", "training")
        if export and is_remote(folder):
            raise UserError("an export needs a local folder. Pass --no-export, and run `blankverse export` afterwards.")
        run.check_usable("--out", [SCORES, PREDICTIONS, EXPORT] if export else [SCORES, PREDICTIONS])
        # Even an existing run's folder may hold a file of the user's with one of these names.
        for name in _SIGNATURES.keys() & list_folder(folder):
            check_writable(folder / name, "--out", _SIGNATURES[name])
        if export:
            check_destination(folder / EXPORT, folder, overwrite=True)
        if not run.saved_steps():
            make_folder(folder, "--out")
            write_file(folder / OPTIONS, json_bytes({"format_version": FORMAT_VERSION, "batch_size": self.batch_size}))
        trained = train.train(self.objective)
        if trained.stopped_by is not None:
            return FinetuneResult(folder, trained.step, {}, None, None, trained.stopped_by)
        return with_model(folder, None, lambda best: self._finish(best, folder, export))

    def _finish(self, best: PretrainedModel, folder: Path, export: bool) -> FinetuneResult:
        mesh = as_overrides({"mesh": self.objective.config.mesh.model_dump()})
        scored = evaluate_task(best, (), mesh, self.held_out)
        scored.write_predictions(folder / PREDICTIONS)
        write_file(folder / SCORES, json_bytes({"format_version": FORMAT_VERSION, "step": best.step, **scored.metrics}))
        out = _try_export(best, folder / EXPORT) if export else None
        return FinetuneResult(folder, best.step or 0, scored.metrics, folder / PREDICTIONS, out, None)


def _make_plan(
    config: Config, overrides: Sequence[str], epochs: float, batch_size: int, stored: Config | None
) -> FinetunePlan:
    def apply_defaults(base: Config, defaults: dict[str, Any]) -> Objective:
        # Defaults do not count as given by the user, so a resumed run may keep other values.
        return Objective.of(with_overrides(with_values(base, defaults), overrides))

    # Read the examples with the longest rows allowed.
    task = Objective.host_class_for(config)
    assert issubclass(task, TaskHost)
    max_positions = config.model.max_positions if config.model.is_transformer else None
    seq_len = min(task.max_seq_len, max_positions or task.max_seq_len)
    objective = apply_defaults(config, {"data.seq_len": seq_len, **_choose_learning_rates(config.model)})
    with suppress_logging():  # The run reads the files again, and logs what it leaves out then.
        if stored is None:
            objective = objective.for_training()
        host = objective.host_half(find_tokenizer_of_run(objective))
        assert isinstance(host, TaskHost)
        loader = host.open_loader(objective.config.data, batch_size=1, seed=0, origin=None)
    train_sets, validation_sets = list(loader.train_rows.values()), list(loader.validation_rows.values())
    if not validation_sets:
        raise UserError("no example is held out, so the best step cannot be chosen. Pass --dev.")

    # Shorten the rows to what the examples need, and repack them to count the rows in an epoch.
    pieces = [piece for dataset in train_sets + validation_sets for piece in dataset.pieces]
    objective = apply_defaults(objective.config, host.fit_lengths(pieces))
    with suppress_logging():
        fitted = objective.host_half(host.tokenizer)
        assert isinstance(fitted, TaskHost)
        train_sets = [ExampleSet.pack(fitted, dataset.examples) for dataset in train_sets]

    config = objective.config
    fixed = {"batch_size": stored.train.batch_size} if stored else {}
    keys = override_keys(overrides)
    fixed |= {key: getattr(config.train, key) for key in ("steps", "batch_size") if f"train.{key}" in keys}
    schedule = _choose_schedule(config, train_sets, epochs, batch_size, fixed)
    objective = apply_defaults(config, {**schedule, "checkpoint.best": f"validation_{host.main_metric}"})
    held_out = [example for dataset in validation_sets for example in dataset.examples]
    return FinetunePlan(objective, held_out, host.reported_metric, batch_size)


def _check_batch_size(folder: Path, batch_size: int) -> None:
    """Reject a changed --batch-size, which would have no effect: a resumed run keeps its rows per batch."""
    if OPTIONS in list_folder(folder):
        with contextlib.suppress(CorruptCheckpointError):  # Then the file is not ours, and `run` will not replace it.
            if (before := read_stored_json(folder / OPTIONS, ["batch_size"])["batch_size"]) != batch_size:
                raise UserError(f"--batch-size is {batch_size}, but the run began with {before}. Restore it.")


def _choose_learning_rates(model: ModelConfig) -> dict[str, float]:
    """Return a learning rate and layer-wise decay that are close to ELECTRA's at its three sizes, for any size."""
    depth = model.layers + (model.num_decoder_layers if model.stack == "encoder-decoder" else 0)
    scale = 3 if model.init == "fan_in" else 1  # Fan-in initialization gives larger weights, which need larger steps.
    return {
        "optimizer.learning_rate": float(f"{0.077 / model.width * scale:.1e}"),
        "optimizer.layer_decay": max(0.8, round(0.06 ** (1 / (depth + 1)), 2)),
    }


def _choose_schedule(
    config: Config, train_sets: Sequence[ExampleSet], epochs: float, batch_size: int, fixed: dict[str, int]
) -> dict[str, int]:
    """Convert examples per batch and epochs to rows and steps, unless they are `fixed`. Validate about every epoch."""
    rows = sum(map(len, train_sets))
    pieces = sum(len(dataset.pieces) for dataset in train_sets)
    multiple = max_batch_shards(config.mesh, jax.device_count()) * config.train.microbatches
    batch = fixed.get("batch_size") or multiple * max(1, round(batch_size * rows / pieces / multiple))
    steps = fixed.get("steps") or math.ceil(epochs * rows / batch)
    every = math.ceil(steps / max(_MIN_VALIDATIONS, round(steps * batch / rows)))
    return {"train.batch_size": batch, "train.steps": steps, "eval.every": every, "checkpoint.every": every}


def _try_export(pretrained: PretrainedModel, out: Path) -> Path | None:
    options: dict[str, Any] = {"part": None, "dtype": "float32", "verify": None, "as_causal": False}
    try:
        if plugin := plugins.STACKS.get(pretrained.config.model.stack):
            return pkgutil.resolve_name(plugin.exporter)(pretrained, out, overwrite=True).out
        return export_model(pretrained, out, shard_bytes=SHARD_BYTES, overwrite=True, **options).out
    except UserError as error:
        logger.warning("The model was not exported: %s", error)
        return None
