"""From a run to a Hugging Face folder, which appears only once it is whole and, if asked, known to be right."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse.errors import UserError
from blankverse.files import staged_folder
from blankverse.huggingface import extras
from blankverse.huggingface import verify as verification
from blankverse.huggingface.card import model_card
from blankverse.huggingface.families import family_for
from blankverse.huggingface.tensor_files import DTYPES, INDEX, SINGLE, WEIGHT_FILES, Pending
from blankverse.huggingface.writing import write_model, write_tokenizer
from blankverse.models.parameters import Blueprint
from blankverse.models.weights import Weights, module_of
from blankverse.objectives.device_half import DeviceHalf
from blankverse.objectives.registry import OBJECTIVE_OF_TASK
from blankverse.trainer.sources import Source
from blankverse.trainer.trained import TrainedModel

logger = logging.getLogger(__name__)

_WRITTEN = (
    *WEIGHT_FILES,
    extras.OBJECTIVE,
    extras.HEADS,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
)
SUPERSEDED = (
    *WEIGHT_FILES,
    extras.OBJECTIVE,
    extras.HEADS,
    "pytorch_model*.bin*",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
"""What would be read in place of an export's files, if a push left it in the repository."""


@dataclass(frozen=True)
class ExportResult:
    out: Path
    step: int | None
    architecture: str
    dropped: tuple[str, ...]
    """Parameters that served training alone, or another task."""
    logit_difference: float | None
    """The largest gap to transformers' logits, if the export was verified."""
    weight_files: tuple[str, ...]
    extra_heads_file: str | None = None
    pushed_to: str | None = None


def check_destination(out: Path, model: str | Path, *, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / "config.json").is_file() or not any((out / name).is_file() for name in (SINGLE, INDEX)):
        raise UserError(f"{out} already exists and is not an exported model. Choose another --out.")
    if Path(model).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"--out {out} would replace the model that is being exported. Choose another.")
    if others := [path.name for path in out.iterdir() if not any(map(path.match, _WRITTEN))]:
        raise UserError(f"{out} already exists, and replacing it would lose its {min(others)}. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or pass --overwrite.")


def export_model(
    whole: Source,
    out: Path,
    *,
    part: str | None,
    dtype: str,
    shard_bytes: int,
    verify: bool,
    overwrite: bool,
    as_causal: bool,
) -> ExportResult:
    source = whole if part is None else whole.part(part)
    objective, _, weights = source.complete()
    model, device_half = objective.config.sized_model(), source.model
    if device_half.export_obstacle is not None:
        raise UserError(f"{source.name} was not exported: {device_half.export_obstacle}")
    if device_half.caveat is not None and not as_causal:
        raise UserError(f"{source.name} was not exported. {device_half.caveat} Pass --as-causal to export it anyway.")
    tokenizer, framing = source.framed()
    family = family_for(model, device_half.task, tokenizer, set(map(module_of, weights.shapes)))
    left_out = set(device_half.training_only) - {family.second_head and family.second_head.ours}
    kept = {name: shape for name, shape in weights.shapes.items() if module_of(name) not in left_out}
    name = objective.config.objective.name
    # A class that holds the whole model still would not say at what rate it masks, or which sentence task it learned.
    is_whole = not left_out and (family.second_head is not None or name in OBJECTIVE_OF_TASK.values())
    has_extras = device_half.exports_settings or (is_whole and not source.objective_is_guessed)
    has_extras = has_extras or source.store_fim is not None
    if has_extras and ":" in name:
        has_extras = False
        logger.warning("%s is left out of the export, with any heads of its own. Name it by an entry point", name)
    beside = _pending(weights, device_half) if has_extras else {}
    dropped = (*(name for name in weights.shapes if name not in kept | beside), *weights.unused)
    weights = Weights(kept, weights.read)
    difference = None
    with staged_folder(out.resolve(), "--out", replace=overwrite) as draft:
        labels = device_half.labels
        files = write_model(
            draft, family, model, weights, tokenizer, dtype=dtype, shard_bytes=shard_bytes, labels=labels
        )
        if has_extras:
            extras.write_extras(draft, objective.config, beside, dtype, source.store_fim)
        write_tokenizer(draft, tokenizer, framing, model)
        facts = whole.config, family, whole.base_model, whole.history, weights.size, device_half.caveat
        card = model_card(out.resolve().name, *facts)
        (draft / "README.md").write_text(card, "utf-8")
        if verify:
            verification.verify_tokenizer(draft, tokenizer, framing)
            judge = (
                functools.partial(verification.verify_scores, framing=framing) if labels else verification.verify_logits
            )
            difference = judge(draft, family, model, tokenizer, _rounded(source, dtype).logits)
    return ExportResult(
        out, source.step, family.architecture, dropped, difference, tuple(files), extras.HEADS if beside else None
    )


def _pending(weights: Weights, device_half: DeviceHalf) -> dict[str, Pending]:
    """The parameters that go into a file beside the model."""
    declarations = Blueprint(device_half).declarations

    def whole(name: str) -> np.ndarray:
        layers = range(declarations[name].shape[0]) if declarations[name].stacked else [None]
        return np.stack([weights.read(name, layer) for layer in layers]).reshape(weights.shapes[name])

    names = [name for name in weights.shapes if module_of(name) in device_half.exported_beside]
    return {name: Pending(weights.shapes[name], functools.partial(whole, name)) for name in names}


def _rounded(source: Source, dtype: str) -> TrainedModel:
    """With the weights as the export stores them, so that rounding is not taken for a fault."""
    trained = TrainedModel.of(source)
    params = {
        name: value.astype(DTYPES[dtype], copy=False).astype(np.float32, copy=False)
        for name, value in trained.params.items()
    }
    return dataclasses.replace(trained, params=params)
