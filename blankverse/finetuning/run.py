"""Fine-tuning is an ordinary run. This chooses its settings, and scores and exports its best step."""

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
from blankverse.finetuning.predictions import PREDICTIONS_SIGNATURE, judge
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
_FEWEST_VALIDATIONS = 4
_FOUND_IN_THE_FILES = {"labels", "numbered", "missing", "unanswerable"}


@dataclass(frozen=True)
class FinetunePlan:
    objective: Objective
    held_out: Sequence[Any]
    reported_metric: str
    batch_size: int
    """In examples, as it was asked for. The config has it in rows."""

    @classmethod
    def create(cls, config: Config, overrides: Sequence[str], *, epochs: float, batch_size: int) -> "FinetunePlan":
        """`config` has the model, the task and the files. `overrides` outrank whatever is chosen here."""
        # Null leaves a task's setting to the files, so it must not undo what is found there.
        overrides = [one for one in overrides if not re.fullmatch(r"objective\.\w+=null", one)]
        folder = RunFolder(config.run.dir)
        stored = folder.read_metadata().config if folder.saved_steps() else None
        if stored is None or stored.objective.name != config.objective.name:
            return cls._planned(config, overrides, epochs, batch_size, None)
        try:
            if "train.batch_size" not in override_keys(overrides):
                _check_batch_size(folder.path, batch_size)
            found = stored.objective.model_dump(mode="json", include=_FOUND_IN_THE_FILES)
            values = {f"objective.{key}": value for key, value in found.items()}
            return cls._planned(with_values(config, values), overrides, epochs, batch_size, stored)
        except UserError as error:
            raise UserError(
                f"{error} This command resumes the run in {config.run.dir}. For a new run, choose another --out."
            ) from None

    @classmethod
    def _planned(
        cls, config: Config, overrides: Sequence[str], epochs: float, batch_size: int, stored: Config | None
    ) -> "FinetunePlan":
        def chosen(settings: dict[str, Any]) -> Objective:
            # These are defaults: they do not count as the user's, and a resumed run may remember others.
            return Objective.of(with_overrides(with_values(config, settings), overrides))

        task = Objective.host_class_for(config)
        assert issubclass(task, TaskHost)
        context = config.model.max_positions if config.model.is_transformer else None
        longest = min(task.longest_row, context or task.longest_row)
        widest = chosen({"data.seq_len": longest, **_rates(config.model)})
        with suppress_logging():  # The run reads the files again, and says then what it leaves out.
            config = (widest := widest.for_training() if stored is None else widest).config
            host = widest.host_half(find_tokenizer_of_run(widest))
            assert isinstance(host, TaskHost)
            loader = host.open_loader(widest.config.data, batch_size=1, seed=0, origin=None)
        if not loader.validation_rows:
            raise UserError("no example is held out, so no step could be called the best. Give --dev.")
        sets = [*loader.train_rows.values(), *loader.validation_rows.values()]
        config = (fitted := chosen(host.fitted([piece for own in sets for piece in own.pieces]))).config
        with suppress_logging():
            final = fitted.host_half(host.tokenizer)
            assert isinstance(final, TaskHost)
            training = [ExampleSet.of(final, own.examples) for own in loader.train_rows.values()]
        given = ({"batch_size": stored.train.batch_size} if stored else {}) | _given(overrides, config)
        settings: dict[str, Any] = _schedule(config, training, epochs, batch_size, given)
        held_out = [example for own in loader.validation_rows.values() for example in own.examples]
        settings |= {"checkpoint.best": f"validation_{host.main_metric(host.settings)}"}
        return cls(chosen(settings), held_out, host.reported_metric(host.settings), batch_size)

    def describe_files(self) -> None:
        """Log what is read from each file, as the run does when it starts."""
        task = self.objective.host_class
        assert issubclass(task, TaskHost)
        for files, section in self.objective.config.data.all_sets().values():
            task.read(self.objective.settings, files, section)

    def run(self, *, export: bool) -> "FinetuneResult":
        config = self.objective.config
        run = RunFolder(config.run.dir)
        folder = run.path
        refuse_unread(config, config.given, "finetune without --dry-run", "training")
        if export and is_remote(folder):
            raise UserError("an export is written to a disk. Pass --no-export, and use `blankverse export` afterwards.")
        run.check_usable("--out", [SCORES, PREDICTIONS, EXPORT] if export else [SCORES, PREDICTIONS])
        # A user may also have put a file of one of these names in a run's folder.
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
        return with_model(folder, None, lambda source: self._finish(source, folder, export))

    def _finish(self, source: PretrainedModel, folder: Path, export: bool) -> "FinetuneResult":
        scored = judge(source, (), as_overrides({"mesh": self.objective.config.mesh.model_dump()}), self.held_out)
        scored.write_predictions(folder / PREDICTIONS)
        scores = {"format_version": FORMAT_VERSION, "step": source.step, **scored.metrics}
        write_file(folder / SCORES, json_bytes(scores))
        out = _exported(source, folder / EXPORT) if export else None
        return FinetuneResult(folder, source.step or 0, scored.metrics, folder / PREDICTIONS, out, None)


@dataclass(frozen=True)
class FinetuneResult:
    run_dir: Path
    step: int
    """The best one, or the one at which it was stopped."""
    scores: dict[str, float]
    predictions: Path | None
    export: Path | None
    stopped_by: signal.Signals | None


def _check_batch_size(folder: Path, batch_size: int) -> None:
    """A resumed run keeps its rows a batch on any devices, so another --batch-size would have no effect."""
    if OPTIONS in list_folder(folder):
        with contextlib.suppress(CorruptCheckpointError):  # Then it is not ours, and `run` refuses to replace it.
            if (before := read_stored_json(folder / OPTIONS, ["batch_size"])["batch_size"]) != batch_size:
                raise UserError(f"--batch-size is {batch_size}, and the run began with {before}. Restore it.")


def _rates(model: ModelConfig) -> dict[str, Any]:
    """Near ELECTRA's for its three sizes, and continued to any. Fan-in initialization has larger weights and steps."""
    depth = model.layers + model.num_decoder_layers * (model.stack == "encoder-decoder")
    return {
        "optimizer.learning_rate": float(f"{0.077 / model.width * (3 if model.init == 'fan_in' else 1):.1e}"),
        "optimizer.layer_decay": max(0.8, round(0.06 ** (1 / (depth + 1)), 2)),
    }


def _given(overrides: Sequence[str], config: Config) -> dict[str, int]:
    keys = override_keys(overrides)
    return {key: getattr(config.train, key) for key in ("steps", "batch_size") if f"train.{key}" in keys}


def _schedule(
    config: Config, training: Sequence[ExampleSet], epochs: float, batch_size: int, given: dict[str, int]
) -> dict[str, int]:
    rows, pieces = sum(map(len, training)), sum(len(own.pieces) for own in training)
    parts = max_batch_shards(config.mesh, jax.device_count()) * config.train.microbatches
    batch = given.get("batch_size") or parts * max(1, round(batch_size * rows / pieces / parts))
    steps = given.get("steps") or math.ceil(epochs * rows / batch)
    every = math.ceil(steps / max(_FEWEST_VALIDATIONS, round(steps * batch / rows)))
    return {"train.batch_size": batch, "train.steps": steps, "eval.every": every, "checkpoint.every": every}


def _exported(source: PretrainedModel, out: Path) -> Path | None:
    options: dict[str, Any] = {"part": None, "dtype": "float32", "verify": None, "as_causal": False}
    try:
        if plugin := plugins.STACKS.get(source.config.model.stack):
            return pkgutil.resolve_name(plugin.exporter)(source, out, overwrite=True).out
        return export_model(source, out, shard_bytes=SHARD_BYTES, overwrite=True, **options).out
    except UserError as error:
        logger.warning("It was not exported: %s", error)
        return None
