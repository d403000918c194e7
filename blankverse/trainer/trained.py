"""A trained model, read from a checkpoint, and its export."""

import functools
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array

from blankverse.configs.schema import Config
from blankverse.data_pipeline.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.files import staged_folder
from blankverse.huggingface import verify as verification
from blankverse.huggingface.families import family_for
from blankverse.huggingface.writing import write_model, write_tokenizer
from blankverse.models.backbones import Tokens
from blankverse.models.context import Context
from blankverse.models.parameters import Blueprint, Params
from blankverse.objectives.device_half import DeviceHalf
from blankverse.objectives.registry import Objective
from blankverse.trainer.checkpoints import read_weights
from blankverse.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class TrainedModel:
    config: Config
    tokenizer: Tokenizer
    params: dict[str, np.ndarray]
    step: int

    @classmethod
    def load(cls, run: str | Path, step: int | None = None) -> "TrainedModel":
        step, params, record = read_weights(RunFolder(run), step)
        return cls(record.config, record.tokenizer, params, step)

    @functools.cached_property
    def _blueprint(self) -> Blueprint[DeviceHalf]:
        return Blueprint(Objective.of(self.config).device_half(len(self.tokenizer)))

    def logits(self, *inputs: Tokens) -> Array:
        """In float32, with no dropout. An encoder-decoder takes a source and a target."""
        with jax.default_matmul_precision("highest"):
            return self._logits(self.params, *inputs)

    @functools.cached_property
    def _logits(self) -> jax.stages.Wrapped:
        def logits(params: Params, *inputs: Tokens) -> Array:
            return self._blueprint.bind(params).logits(*inputs, context=Context())

        return jax.jit(logits)


@dataclass(frozen=True)
class ExportResult:
    out: Path
    step: int
    architecture: str
    dropped: tuple[str, ...]
    """Parameters that served training alone."""
    logit_difference: float | None
    """The largest gap to transformers' logits, if the export was verified."""


def check_destination(out: Path, *, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / "config.json").is_file() or not (out / "model.safetensors").is_file():
        raise UserError(f"{out} already exists and is not an exported model. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or pass --overwrite.")


def export_model(trained: TrainedModel, out: Path, *, verify: bool) -> ExportResult:
    """The folder appears only once it is whole and, with `verify`, known to be right."""
    objective, tokenizer, model = (
        Objective.of(trained.config),
        trained.tokenizer,
        trained.config.sized_model(),
    )
    device_half = objective.device_half(len(tokenizer))
    family, framing = family_for(model, device_half.task), objective.host_half(tokenizer).framing
    dropped = tuple(name for name in trained.params if name.partition(".")[0] in device_half.training_only)
    params = {name: value for name, value in trained.params.items() if name not in dropped}
    difference = None
    with staged_folder(out.resolve(), "--out", replace=True) as draft:
        write_model(draft, family, model, params, tokenizer)
        write_tokenizer(draft, tokenizer, framing, model)
        if verify:
            verification.verify_tokenizer(draft, tokenizer, framing)
            difference = verification.verify_logits(draft, family, model, tokenizer, trained.logits)
    return ExportResult(out, trained.step, family.architecture, dropped, difference)
