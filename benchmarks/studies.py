"""Shared helpers for the studies, which train each model once and reuse it on later calls."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import blankverse
from blankverse.objectives.registry import Objective

if TYPE_CHECKING:
    from blankverse.checkpoint.trained import TrainedModel


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"), help="where the models are kept")
    parser.add_argument("--train-only", action="store_true")
    return parser


def finished(recipe: str, *settings: str) -> Path:
    """Train to the end and return the run's path. Exit on a signal, so that no half-trained model is scored."""
    result = blankverse.train(blankverse.load_config(recipe, settings))
    if result.stopped_by is not None:
        raise SystemExit(f"{result.run_dir} was stopped by {result.stopped_by.name} at step {result.step}.")
    return result.run_dir


def trained(folder: Path, recipe: str, *settings: str) -> "TrainedModel":
    logging.getLogger("blankverse").setLevel(logging.ERROR)
    return blankverse.load(finished(recipe, *settings, f"run.dir={folder}", "eval.every=null"))


def held_out(model: "TrainedModel") -> list[np.ndarray]:
    """Return the token ids of each held-out document or document fragment."""
    from blankverse.baselines.runs import DocumentBatch
    from blankverse.trainer.inputs import open_inputs

    loader = open_inputs(Objective.of(model.config), model.pretrained.metadata).loader
    (ranges,) = loader.mixture.origin.holdouts.values()
    return DocumentBatch.read(loader.stores[""], ranges).split()


def token_losses(model: "TrainedModel", rows: list[np.ndarray], length: int) -> list[np.ndarray]:
    """Return a causal model's loss on every token after the first, for each row."""
    import jax

    losses = []
    for first in range(0, len(rows), 8):
        ids, segments = np.zeros((2, 8, length), np.int32)
        for at, row in enumerate(some := rows[first : first + 8]):
            ids[at, : len(row)], segments[at, : len(row)] = row, 1
        logits = model.logits(blankverse.Tokens(ids, segments, np.arange(length) * segments))
        chosen = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits[:, :-1])), ids[:, 1:, None], axis=2)
        losses += [-chosen[at, : len(row) - 1, 0] for at, row in enumerate(some)]
    return losses
