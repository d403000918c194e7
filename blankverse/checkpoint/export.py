"""Exporting a model as a Hugging Face folder, which appears only once it is complete and verified."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.verification import Verification, find_skip_reason, verify_export
from blankverse.configs.schema import Config
from blankverse.errors import RunError, UserError
from blankverse.huggingface import extras, manifest
from blankverse.huggingface.families import select_family
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.model_card import render_model_card
from blankverse.huggingface.tensor_files import LazyTensor
from blankverse.huggingface.writer import write_model, write_tokenizer
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import Weights, top_module
from blankverse.objectives.device_half import DeviceHalf
from blankverse.objectives.protocols import get_export_obstacle, get_labels
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective, get_host_class, objectives
from blankverse.plugins import TASKS
from blankverse.storage.files import resolve_path, staged_folder

_PREFIX_WARNING = (
    "This is a prefix decoder: it was trained to read its prompt in both directions. A causal class reads the "
    "prompt from left to right, and so predicts differently, unless it is given a prefix attention mask."
)


@dataclass(frozen=True)
class AveragedModel:
    """One member of an average: the name under which it was opened, and its step if it is a run's checkpoint."""

    model: str
    step: int | None


@dataclass(frozen=True)
class ExportResult:
    """The outcome of `blankverse.export`.

    Attributes:
        out: The folder that was written.
        step: The step of the exported checkpoint, or None if the model came from Hugging Face. For an average, it
            is that of the checkpoint whose settings the export has.
        architecture: The class that loads the export, such as "BertForMaskedLM".
        dropped: The parameters that were left out, because only training or another task uses them.
        logit_difference: The largest absolute difference from transformers' logits, or None if it was not verified.
        weight_files: The names of the files in `out` that hold the weights.
        extra_heads_file: The name of the file that holds heads which the class has no place for, if there are any.
        pushed_to: The URL of the hub repository, if the export was pushed.
        verified: A description of each check that passed.
        not_verified: A description of each check that was skipped, with the reason.
        averaged: The models whose average was exported, if it is one.
        ema: Whether the weights are the exponential moving average that training kept, or an average of those.
    """

    out: Path
    step: int | None
    architecture: str
    dropped: tuple[str, ...]
    logit_difference: float | None
    weight_files: tuple[str, ...]
    extra_heads_file: str | None = None
    pushed_to: str | None = None
    verified: tuple[str, ...] = ()
    not_verified: tuple[str, ...] = ()
    averaged: tuple[AveragedModel, ...] = ()
    ema: bool = False


def list_averaged(pretrained: PretrainedModel) -> tuple[AveragedModel, ...]:
    return tuple(AveragedModel(member.name, member.step) for member in pretrained.members)


def check_destination(out: Path, *models: str | Path, overwrite: bool) -> None:
    """Refuse `out` unless it is new, empty, or an unchanged export that may be replaced."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    holds_a_source = any(Path(model).expanduser().resolve().is_relative_to(out.resolve()) for model in models)
    if (out / "config.json").is_file() and holds_a_source:
        raise UserError(f"--out {out} would replace the model that is being exported. Choose another.")
    manifest.check_folder(out)
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or pass --overwrite.")


@contextlib.contextmanager
def staged_export(out: Path, model: str | Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging folder that becomes `out`, with a manifest of its files, if the block succeeds."""
    with staged_folder(out.resolve(), "--out", replace=overwrite) as staging:
        yield staging
        manifest.write_manifest(staging)
        check_destination(out, model, overwrite=overwrite)  # It may have changed during the export.


def export_model(
    pretrained: PretrainedModel,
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
    run_config = pretrained.config  # The model card describes the whole run, even for a part.
    if part is not None:
        pretrained = pretrained.select_part(part)
    objective, _, weights = pretrained.open_complete()
    model = objective.config.sized_model()
    device_half = pretrained.model
    if reason := get_export_obstacle(device_half):
        raise UserError(f"{pretrained.name} was not exported: {reason}")
    tokenizer, framing = pretrained.tokenizer_and_framing()
    family = select_family(model, device_half.task, tokenizer, set(map(top_module, weights.shapes)))
    pretrained.check_standard()
    warning = _PREFIX_WARNING if pretrained.is_prefix_decoder else None
    if warning is not None and not as_causal:
        raise UserError(f"{pretrained.name} was not exported. {warning} Pass --as-causal to export it anyway.")

    kept = _select_class_weights(pretrained, family, weights)
    extra_heads = _select_extra_heads(weights, device_half, set(device_half.exported_beside) | pretrained.extra_modules)
    extras_config = _select_extras_config(pretrained, objective, family, has_heads=bool(extra_heads))
    dropped = (*(name for name in weights.shapes if name not in {*kept.shapes, *extra_heads}), *weights.unused)
    skip_reason = find_skip_reason(verify, family, weights.size, pretrained.vocab_size)
    labels = get_labels(device_half)

    with staged_export(out, pretrained.name, overwrite=overwrite) as staging:
        files = write_model(
            staging,
            family,
            model,
            kept,
            tokenizer,
            dtype=dtype,
            shard_bytes=shard_bytes,
            labels=labels,
            is_trained=bool(pretrained.step),
        )
        if extras_config is not None:
            extras.write_extras(staging, extras_config, extra_heads, dtype, pretrained.store_fim)
        write_tokenizer(staging, tokenizer, framing, model, has_labels=bool(labels))
        card = render_model_card(
            out.resolve().name,
            run_config,
            family,
            pretrained.base_model,
            pretrained.history,
            kept.size,
            warning,
            averaged=[_name_in_public(member, pretrained) for member in pretrained.members],
            is_ema=pretrained.is_ema,
        )
        (staging / "README.md").write_text(card, "utf-8", "replace")
        if skip_reason is not None:
            verification = Verification(not_verified=(f"the export, as {skip_reason}",))
        else:
            try:
                verification = verify_export(staging, pretrained, family, dtype, kept.shapes, extra_heads)
            except RunError as error:
                raise RunError(f"{error} Nothing was written. To inspect the export, pass --no-verify.") from None
    return ExportResult(
        out,
        pretrained.step,
        family.architecture,
        dropped,
        weight_files=tuple(files),
        extra_heads_file=extras.HEADS_FILE if extra_heads else None,
        averaged=list_averaged(pretrained),
        ema=pretrained.is_ema,
        **vars(verification),
    )


def _name_in_public(member: PretrainedModel, average: PretrainedModel) -> str:
    """Describe a member of an average without its local path."""
    if member.checkpoint is None:
        return member.base_model or "a local Hugging Face model"
    own_run = average.checkpoint and resolve_path(average.checkpoint.parent)
    is_own = resolve_path(member.checkpoint.parent) == own_run
    return f"step {member.step:,} of {'this' if is_own else 'another'} run"


def _select_class_weights(pretrained: PretrainedModel, family: Family, weights: Weights) -> Weights:
    """Return the weights that the class has a place for, which must be all that it needs."""
    left_out = set(pretrained.model.training_only) | pretrained.extra_modules
    if family.second_head:
        left_out.discard(family.second_head.param_name)
    kept = weights.without([name for name in weights.shapes if top_module(name) in left_out])
    needed = {name for one in family.map_weights(pretrained.config.sized_model()) for name in one.param_names}
    if unmatched := sorted(needed ^ kept.shapes.keys()):
        raise UserError(
            f"{pretrained.name} was not exported: its parameters are not those of {family.architecture}, which its "
            f"task {family.task!r} selects. Only one of them has {unmatched[0]}. Use it through blankverse."
        )
    return kept


def _select_extras_config(
    pretrained: PretrainedModel, objective: Objective, family: Family, *, has_heads: bool
) -> Config | None:
    """Return the config whose objective the export names, or None if it is a plain model of its class."""
    name = objective.config.objective.name
    model = pretrained.model
    # Even a class that holds the whole model does not record its masking rate, or which sentence task it learned.
    is_whole = family.second_head is not None or (name in OBJECTIVE_OF_TASK.values() and not model.training_only)
    if not (
        has_heads
        or model.exports_settings
        or pretrained.store_fim
        or (is_whole and not pretrained.objective_is_guessed)
    ):
        return None
    # Reading a model never imports a module that its files name, so an import path cannot be written.
    known = (other for other, found in (objectives() | TASKS).items() if found in (name, get_host_class(name)))
    if ":" not in name or (name := next(known, "")):
        named = objective.config.objective.model_copy(update={"name": name})
        return objective.config.model_copy(update={"objective": named})
    if has_heads:
        path = objective.config.objective.name
        raise UserError(
            f"{pretrained.name} was not exported: its extra heads could not be read back, as {path} has no entry "
            f'point. Add `NAME = "{path}"` to its package\'s entry points in the group blankverse.objectives. '
            "Or, to leave the heads out, list them in its training_only and not in exported_beside."
        )
    return None


def _select_extra_heads(weights: Weights, device_half: DeviceHalf, modules: set[str]) -> dict[str, LazyTensor]:
    """Return the parameters of the `modules` that go into a file beside the model."""
    param_specs = AbstractModel(device_half).param_specs

    def read(name: str) -> np.ndarray:
        layers = range(param_specs[name].shape[0]) if param_specs[name].stacked else [None]
        return np.stack([weights.read(name, layer) for layer in layers]).reshape(weights.shapes[name])

    names = [name for name in weights.shapes if top_module(name) in modules]
    return {name: LazyTensor(weights.shapes[name], functools.partial(read, name)) for name in names}
