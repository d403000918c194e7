"""Evaluating a fine-tuned model: its predictions for labeled files, and their metrics."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.configs.effects import UsedBy, find_marks, refuse_ineffective
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.example_packing import PieceOutput
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.errors import UserError
from blankverse.finetuning.host import Predictions, TaskHost, check_file_settings
from blankverse.finetuning.loader import ExampleSet
from blankverse.finetuning.text2text import Text2TextHost
from blankverse.inference.autoregressive import AutoregressiveGenerator
from blankverse.inference.runner import Runner, inference_config
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_writable, to_path, write_file
from blankverse.trainer.metrics import Metrics, compute_metrics

PREDICTIONS_SIGNATURE = r'\{"prediction": [^\n]*"label": [^\n]*\}\n'
"""A pattern for the first line of a predictions file, which shows that it may be overwritten."""


@dataclass(frozen=True)
class ScoredPredictions:
    """Predictions in file order. If no example has a label, `metrics` holds only the number of `examples`."""

    metrics: Metrics
    predictions: Predictions

    def write_predictions(self, path: Path) -> None:
        write_file(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in self.predictions))


def evaluate_files(
    pretrained: PretrainedModel, files: Sequence[str], overrides: Sequence[str], predictions: str | Path | None
) -> Metrics:
    """Return the task's metrics on `files`, and write the predictions if given a path for them."""
    if predictions is not None:
        check_writable(predictions := to_path(predictions), "--predictions", PREDICTIONS_SIGNATURE, files)
    scored = evaluate_task(pretrained, files, overrides)
    if predictions is not None:
        scored.write_predictions(predictions)
    elif len(scored.metrics) == 1:
        raise UserError("no example has a label, so there is nothing to score. To label them, pass --predictions FILE.")
    return scored.metrics


def check_overrides(objective: Objective, overrides: Sequence[str]) -> None:
    """Reject an override that the task does not read, or reads only in training."""
    refuse_ineffective(objective.config, keys := override_keys(overrides), objective.settings)
    for key in keys:
        if any("scoring" not in mark.uses for mark in find_marks(UsedBy, objective.config, key, objective.settings)):
            raise UserError(f"{key} has no effect on a trained model's scores. Remove it.")


def evaluate_task(
    pretrained: PretrainedModel, files: Sequence[str], overrides: Sequence[str], examples: Sequence[Any] = ()
) -> ScoredPredictions:
    """Predict and score `examples`, or if there are none, the examples in `files`."""
    objective = Objective.of(inference_config(pretrained, files, overrides, pretrained.config.data.seq_len))
    check_overrides(objective, overrides)
    config = objective.config
    host = objective.host_half(pretrained.extend_tokenizer(objective))
    assert isinstance(host, TaskHost)
    check_file_settings(config)
    examples = examples or host.read(host.settings, config.data, DATA_FLAG, needs_labels=False)
    dataset = ExampleSet.pack(host, examples)

    model = objective.device_half(pretrained.vocab_size)
    runner = Runner(pretrained, config, model, optional=model.training_only)
    steps = runner.steps(host.fields)
    batches = dataset.batches(config.train.batch_size).map(lambda batch: batch.arrays)
    sums = list(runner.run_batches(steps, steps.evaluate, batches))
    if isinstance(host, Text2TextHost):
        pieces = sorted(dataset.pieces, key=lambda piece: piece.example)
        generator = AutoregressiveGenerator(TrainedModel.from_pretrained(pretrained), config.model.dtype)
        texts = generator.generate_greedy([piece.notes for piece in pieces], host.target_len)
        outputs = [[PieceOutput(piece, {"text": np.array(text)})] for piece, text in zip(pieces, texts, strict=True)]
        predictions = host.predict(examples, outputs)
    else:
        predictions = dataset.predict(batch.outputs for batch in sums)

    metrics = host.score(predictions)
    if metrics:
        metrics["loss"] = compute_metrics(sums, steps.loss_weights(1, config.train.steps))[f"{model.term}_loss"]
        metrics["tokens"] = sum(int(batch.terms[model.term].divisor) for batch in sums)
    return ScoredPredictions(metrics | {"examples": len(examples)}, predictions)
