"""From a run to a Hugging Face folder, which appears only once it is complete and has passed verification."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.verification import Verification, reason_to_skip, verify_export
from blankverse.configs.schema import Config
from blankverse.errors import RunError, UserError
from blankverse.huggingface import extras, manifest
from blankverse.huggingface.families import select_family
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.model_card import model_card
from blankverse.huggingface.tensor_files import Pending
from blankverse.huggingface.writer import write_model, write_tokenizer
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import Weights, top_module
from blankverse.objectives.device_half import DeviceHalf
from blankverse.objectives.protocols import get_export_obstacle, get_labels
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective, get_host_class, objectives
from blankverse.plugins import TASKS
from blankverse.storage.files import staged_folder

_PREFIX_CAVEAT = (
    "This is a prefix decoder: it was trained to read its prompt in both directions. A causal class reads the "
    "prompt from left to right, and so predicts differently, unless it is given a prefix attention mask."
)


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
    verified: tuple[str, ...] = ()
    """What verification established."""
    not_verified: tuple[str, ...] = ()
    """What it left out, and why."""


def check_destination(out: Path, model: str | Path, *, overwrite: bool) -> None:
    """Refuse `out` unless it is new, empty, or an unchanged export that may be replaced."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (out / "config.json").is_file() and Path(model).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"--out {out} would replace the model that is being exported. Choose another.")
    manifest.check_folder(out)
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or pass --overwrite.")


@contextlib.contextmanager
def staged_export(out: Path, model: str | Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft folder that becomes `out`, with a manifest of its files, if the block succeeds."""
    with staged_folder(out.resolve(), "--out", replace=overwrite) as draft:
        yield draft
        manifest.write_manifest(draft)
        check_destination(out, model, overwrite=overwrite)  # It may have changed while the draft was written.


def export_model(
    whole: PretrainedModel,
    out: Path,
    *,
    part: str | None,
    dtype: str,
    shard_bytes: int,
    verify: bool | None,
    overwrite: bool,
    as_causal: bool,
) -> ExportResult:
    """Write a model as a Hugging Face folder. With `verify=None`, it is verified if that is possible here."""
    source = whole if part is None else whole.part(part)
    objective, _, weights = source.open_complete()
    model, device_half = objective.config.sized_model(), source.model
    if obstacle := get_export_obstacle(device_half):
        raise UserError(f"{source.name} was not exported: {obstacle}")
    tokenizer, framing = source.tokenizer_and_framing()
    family = select_family(model, device_half.task, tokenizer, set(map(top_module, weights.shapes)))
    source.check_standard()
    caveat = _PREFIX_CAVEAT if source.is_prefix_decoder else None
    if caveat is not None and not as_causal:
        raise UserError(f"{source.name} was not exported. {caveat} Pass --as-causal to export it anyway.")
    kept = _class_weights(source, family, weights)
    beside = _pending(weights, device_half, set(device_half.exported_beside) | source.extra_modules)
    described = _described(source, objective, family, has_heads=bool(beside))
    dropped = (*(name for name in weights.shapes if name not in {*kept.shapes, *beside}), *weights.unused)
    skipped = reason_to_skip(verify, family, weights.size, source.vocab_size)
    with staged_export(out, whole.name, overwrite=overwrite) as draft:
        labels, options = get_labels(device_half), {"is_trained": bool(source.step)}
        files = write_model(
            draft, family, model, kept, tokenizer, dtype=dtype, shard_bytes=shard_bytes, labels=labels, **options
        )
        if described is not None:
            extras.write_extras(draft, described, beside, dtype, source.store_fim)
        write_tokenizer(draft, tokenizer, framing, model, is_task=bool(labels))
        facts = whole.config, family, whole.base_model, whole.history, kept.size, caveat
        (draft / "README.md").write_text(model_card(out.resolve().name, *facts), "utf-8", "replace")
        try:
            checked = (
                verify_export(draft, source, family, dtype, kept.shapes, beside)
                if skipped is None
                else Verification(not_verified=(f"the export, as {skipped}",))
            )
        except RunError as error:
            raise RunError(f"{error} Nothing was written. To inspect the export, pass --no-verify.") from None
    heads_file = extras.HEADS if beside else None
    return ExportResult(
        out,
        source.step,
        family.architecture,
        dropped,
        weight_files=tuple(files),
        extra_heads_file=heads_file,
        **vars(checked),
    )


def _class_weights(source: PretrainedModel, family: Family, weights: Weights) -> Weights:
    """Return the weights that the class has a place for, which must be all that it needs."""
    left_out = (set(source.model.training_only) | source.extra_modules) - {
        family.second_head and family.second_head.ours
    }
    kept = weights.without([name for name in weights.shapes if top_module(name) in left_out])
    needed = {name for rule in family.table(source.config.sized_model()) for name in rule.ours}
    if unmatched := sorted(needed ^ kept.shapes.keys()):
        raise UserError(
            f"{source.name} was not exported: its parameters are not those of {family.architecture}, which its task "
            f"{family.task!r} selects. Only one of them has {unmatched[0]}. Use it through blankverse."
        )
    return kept


def _described(source: PretrainedModel, objective: Objective, family: Family, *, has_heads: bool) -> Config | None:
    """Return the config whose objective the export names, or None if it is a plain model of its class."""
    name, model = objective.config.objective.name, source.model
    # A class that holds the whole model still would not say at what rate it masks, or which sentence task it learned.
    is_whole = family.second_head is not None or (name in OBJECTIVE_OF_TASK.values() and not model.training_only)
    if not (has_heads or model.exports_settings or source.store_fim or (is_whole and not source.objective_is_guessed)):
        return None
    # Reading a model never imports a module that its files name, so an import path cannot be written.
    known = (other for other, found in (objectives() | TASKS).items() if found in (name, get_host_class(name)))
    if ":" not in name or (name := next(known, "")):
        named = objective.config.objective.model_copy(update={"name": name})
        return objective.config.model_copy(update={"objective": named})
    if has_heads:
        path = objective.config.objective.name
        raise UserError(
            f"{source.name} was not exported: its extra heads could not be read back, as {path} has no entry point. "
            f'Add `NAME = "{path}"` to its package\'s entry points in the group blankverse.objectives. '
            "Or, to leave the heads out, list them in its training_only and not in exported_beside."
        )
    return None


def _pending(weights: Weights, device_half: DeviceHalf, modules: set[str]) -> dict[str, Pending]:
    """Return the parameters of the `modules` that go into a file beside the model."""
    param_specs = AbstractModel(device_half).param_specs

    def whole(name: str) -> np.ndarray:
        layers = range(param_specs[name].shape[0]) if param_specs[name].stacked else [None]
        return np.stack([weights.read(name, layer) for layer in layers]).reshape(weights.shapes[name])

    names = [name for name in weights.shapes if top_module(name) in modules]
    return {name: Pending(weights.shapes[name], functools.partial(whole, name)) for name in names}
