"""The loss of each row of a training batch, under a stored model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.defaults import with_values
from blankverse.configs.schema import MeshConfig
from blankverse.errors import UserError
from blankverse.inference.runner import Runner
from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch
from blankverse.trainer.inputs import PhaseInputs


def compute_row_losses(
    source: PretrainedModel, phase: PhaseInputs, arrays: Mapping[str, np.ndarray], step: int
) -> list[float | None]:
    """Return each row's mean loss under the objective of `step`, without dropout. None if nothing in it is scored."""
    config = phase.objective.config
    if source.require_tokenizer().fingerprint != phase.host.tokenizer.fingerprint:
        raise UserError(f"--checkpoint: {source.name} has another tokenizer than this run. Name one of its own steps.")
    source.check_architecture(config.sized_model().model_copy(update={"stack": source.config.model.stack}))
    # One row for each device, which fits wherever the weights do.
    size, total = jax.device_count(), len(next(iter(arrays.values())))
    values = {"train.batch_size": size, "train.microbatches": 1, "train.ramp_from": None, "model.attention": "auto"}
    config = with_values(config, values).model_copy(update={"mesh": MeshConfig()})
    model = phase.objective.device_half(source.vocab_size)
    runner = Runner(source, config, model)
    steps = runner.steps(phase.host.fields)
    batches = (
        {name: array.take(range(first, first + size), axis=0, mode="wrap") for name, array in arrays.items()}
        for first in range(0, total, size)
    )
    results = list(runner.run_batches(steps, steps.compile_forward(_sums_by_row), batches))
    losses, is_scored = np.zeros(total), np.zeros(total, bool)
    for term, weight in steps.loss_weights(max(step, 1), config.train.steps).items():
        sums, counts = np.concatenate([result[term] for result in results], axis=1)[:, :total]
        losses += weight * sums / np.where(counts > 0, counts, 1)
        is_scored |= counts > 0
    return [loss if scored else None for loss, scored in zip(losses.tolist(), is_scored, strict=True)]


def _sums_by_row(model: Any, batch: Batch, context: Context) -> dict[str, tuple[Array, Array]]:
    losses = model.losses(batch, context)
    if losses.by_row.keys() != losses.terms.keys():
        raise UserError("--checkpoint needs each row's loss, and this objective gives none. Fill in `Losses.by_row`.")
    counts = jax.vmap(model.counts)(jax.tree.map(lambda field: field[:, None], batch))
    return {term: (sums, counts[term]) for term, sums in losses.by_row.items()}
