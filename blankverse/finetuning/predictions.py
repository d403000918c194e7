"""A fine-tuned model's predictions for labelled files, and their scores."""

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
from blankverse.finetuning.host import TaskHost, check_file_settings
from blankverse.finetuning.loader import ExampleSet
from blankverse.inference.autoregressive import AutoregressiveGenerator
from blankverse.inference.runner import Runner, inference_config
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_writable, to_path, write_file
from blankverse.trainer.metrics import Metrics, compute_metrics

PREDICTIONS_SIGNATURE = r'\{"prediction": [^\n]*"label": [^\n]*\}\n'
"""The first line of a file of predictions."""


@dataclass(frozen=True)
class ScoredPredictions:
    metrics: Metrics
    """Only the count of examples, if none has an answer."""
    predictions: list[dict[str, Any]]
    """In the order of the files."""

    def write_predictions(self, path: Path) -> None:
        write_file(path, "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in self.predictions))


def evaluate(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], predictions: str | Path | None
) -> Metrics:
    if predictions is not None:
        check_writable(predictions := to_path(predictions), "--predictions", PREDICTIONS_SIGNATURE, files)
    scored = judge(source, files, overrides)
    if predictions is not None:
        scored.write_predictions(predictions)
    elif len(scored.metrics) == 1:
        raise UserError("no example has a label, so there is nothing to score. To label them, give --predictions FILE.")
    return scored.metrics


def check_overrides(objective: Objective, overrides: Sequence[str]) -> None:
    """Refuse an override that the task does not read, or reads only in training."""
    refuse_ineffective(objective.config, keys := override_keys(overrides), objective.settings)
    for key in keys:
        if any("scoring" not in mark.uses for mark in find_marks(UsedBy, objective.config, key, objective.settings)):
            raise UserError(f"{key} has no effect on a trained model's scores. Leave it out.")


def judge(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], examples: Sequence[Any] = ()
) -> ScoredPredictions:
    """On the files, or else on examples that have been read."""
    objective = Objective.of(inference_config(source, files, overrides, source.config.data.seq_len))
    check_overrides(objective, overrides)
    config, host = objective.config, objective.host_half(source.extend_tokenizer(objective))
    assert isinstance(host, TaskHost)
    check_file_settings(config)
    examples = examples or host.read(host.settings, config.data, DATA_FLAG, is_labelled=False)
    own, model = ExampleSet.of(host, examples), objective.device_half(source.vocab_size)
    runner = Runner(source, config, model, optional=model.training_only)
    steps = runner.steps(host.fields)
    batches = own.batches(config.train.batch_size).map(lambda batch: batch.arrays)
    sums = list(runner.run_batches(steps, steps.evaluate, batches))
    if sums[0].outputs:
        predictions = own.predictions(one.outputs for one in sums)
    else:
        pieces = sorted(own.pieces, key=lambda piece: piece.example)
        generator = AutoregressiveGenerator(TrainedModel.from_pretrained(source), config.model.dtype)
        texts = generator.generate_greedy([piece.notes for piece in pieces], host.longest_answer)
        answers = [[PieceOutput(piece, {"text": np.array(text)})] for piece, text in zip(pieces, texts, strict=True)]
        predictions = host.predictions(examples, answers)
    figures = host.scores(examples, predictions)
    if figures:
        figures["loss"] = compute_metrics(sums, steps.loss_weights(1, 1))[f"{model.term}_loss"]
        figures["tokens"] = sum(int(one.terms[model.term].divisor) for one in sums)
    return ScoredPredictions(figures | {"examples": len(examples)}, predictions)
