"""The average of several models' weights, as a stored model that is computed one tensor at a time.

Every member is opened lazily. Reading a tensor of the average reads that tensor of each member in turn, so memory
holds the sum and one term however many members there are.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from blankverse import plugins
from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.run_folder import RunFolder, parse_checkpoint_path
from blankverse.configs.equivalence import diff_models, format_settings
from blankverse.configs.model import CONTEXT_KEYS
from blankverse.errors import UserError, refuse_flags
from blankverse.models.weights import Shapes, Weights, top_module
from blankverse.objectives.protocols import get_addends, get_labels
from blankverse.storage.files import resolve_path, to_path

logger = logging.getLogger(__name__)


def open_average(
    name: str, step: int | None, average: int | Sequence[int | str], *, ema: bool, part: str | None
) -> PretrainedModel:
    """Open the uniform average of a run's last checkpoints, or of the steps and other models that are listed.

    It has the settings and the tokenizer of the latest member from `name`.
    """
    if isinstance(average, int):
        own, others = _open_last(name, step, average), []
    else:
        steps = sorted(one for one in average if isinstance(one, int))
        if steps:
            refuse_flags("--average names the steps", step=step is not None)
        own = _open_steps(name, steps) if steps else [_open(name, step)]
        others = [_open(one, None) for one in average if isinstance(one, str)]
    _check_distinct([*own, *others])
    members = [_refuse_corruption(one.select_ema() if ema else one) for one in (*own, *others)]
    reference = members[len(own) - 1]
    if len(members) == 1:
        return reference
    for member in members:
        if member is not reference:
            _check_architecture(member, reference)
            _check_tokenizer(member, reference)
            _check_heads(member, reference, needs_all=part is not None)
    for member in others:
        _check_origin(member, reference)
    _log_context(members, reference)

    def open_weights(wanted: Shapes) -> Weights:
        return _average([member.open_weights(wanted) for member in members])

    return dataclasses.replace(reference, open_weights=open_weights, open_ema=None, members=tuple(members))


def _average(terms: Sequence[Weights]) -> Weights:
    """Return the mean of the parameters that all the terms have."""
    shapes = {name: shape for name, shape in terms[0].shapes.items() if all(name in term.shapes for term in terms)}

    def read(name: str, layer: int | None) -> np.ndarray:
        total = np.zeros(shapes[name][0 if layer is None else 1 :], np.float32)
        for term in terms:
            total += term.read(name, layer).astype(np.float32, copy=False)
        total /= len(terms)
        return total

    unused = (name for term in terms for name in (*term.shapes, *term.unused) if name not in shapes)
    return Weights(shapes, read, tuple(dict.fromkeys(unused)))


def _open_last(name: str, step: int | None, count: int) -> list[PretrainedModel]:
    if step is None and (checkpoint := parse_checkpoint_path(to_path(name))):
        name, step = str(checkpoint[0].path), checkpoint[1]
    saved = _list_steps(name)
    last = _open(name, saved[-1] if step is None else step)
    steps = [one for one in saved if step is None or one <= step]
    if count > len(steps):
        raise UserError(
            f"--average {count} needs {count} checkpoints, but {name} has {len(steps)} up to step {last.step}: "
            f"{', '.join(map(str, steps))}. Average fewer, or train with a higher checkpoint.keep."
        )
    return [*_open_steps(name, steps[-count:-1]), last]


def _open_steps(name: str, steps: Sequence[int]) -> list[PretrainedModel]:
    saved = _list_steps(name)
    if missing := [step for step in steps if step not in saved]:
        raise UserError(
            f"--average: {name} has no checkpoint of step {missing[0]}. It has: {', '.join(map(str, saved))}. "
            "Choose among those, or train with a higher checkpoint.keep."
        )
    return [_open(name, step) for step in steps]


def _list_steps(name: str) -> list[int]:
    if steps := RunFolder(name).saved_steps():
        return steps
    raise UserError(
        f"--average with numbers selects checkpoints of a run, but {name} is not a run with checkpoints. "
        "Name the run folder, or give --average the other models' paths."
    )


def _open(name: str, step: int | None) -> PretrainedModel:
    """Open a model as other commands do, except that a corrupt checkpoint is never replaced by another."""
    saved = RunFolder(name).saved_steps() if step is None else []
    model = with_model(name, saved[-1] if saved else step, lambda model: model)
    if (objective := model.config.objective.name) in plugins.STANDALONE:
        raise UserError(f"--average applies to networks, but {name} is a {objective} run. Export it alone.")
    best = model.metadata.best if model.metadata else None
    return _open(name, best.step) if best and best.step in saved else model


def _refuse_corruption(model: PretrainedModel) -> PretrainedModel:
    """Return the model with corruption as a `UserError` that names it. Checksums are verified only as it is read."""

    @contextlib.contextmanager
    def naming_the_model() -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            raise UserError(
                f"--average: {_describe(model)} is corrupt ({error}). Restore it from a copy, or name other steps."
            ) from None

    @naming_the_model()
    def open_weights(wanted: Shapes) -> Weights:
        weights = model.open_weights(wanted)
        return dataclasses.replace(weights, read=naming_the_model()(weights.read))

    return dataclasses.replace(model, open_weights=open_weights)


def _check_distinct(models: Sequence[PretrainedModel]) -> None:
    paths = [resolve_path(model.checkpoint or model.folder or Path(model.name)) for model in models]
    for model, path in zip(models, paths, strict=True):
        if paths.count(path) > 1:
            raise UserError(f"--average would count {_describe(model)} twice. Name each model once, MODEL included.")


def _check_architecture(model: PretrainedModel, reference: PretrainedModel) -> None:
    expected = reference.config.model
    in_same_context = model.config.model.model_copy(update=expected.model_dump(include=set(CONTEXT_KEYS)))
    if different := diff_models(expected, in_same_context):
        raise _mismatch_error(model, reference, f"it has {format_settings(different)}")


def _check_tokenizer(model: PretrainedModel, reference: PretrainedModel) -> None:
    own, expected = model.require_tokenizer(), reference.require_tokenizer()
    if own.pieces() != expected.pieces() or not own.encodes_like(expected):
        raise _mismatch_error(model, reference, "it has another tokenizer")
    if model.vocab_size != reference.vocab_size:
        sizes = f"{model.vocab_size:,} embeddings, not {reference.vocab_size:,}"
        raise _mismatch_error(model, reference, f"model.min_vocab_size gives it {sizes}")


def _check_heads(model: PretrainedModel, reference: PretrainedModel, *, needs_all: bool) -> None:
    """Refuse other heads. Unless `needs_all`, a Hugging Face folder may lack the modules that only training uses."""
    pair = model, reference
    if model.model.task != reference.model.task:
        raise _mismatch_error(model, reference, f"its head is for {model.model.task}, not {reference.model.task}")
    labels, expected_labels = (list(get_labels(one.model)) for one in pair)
    if labels != expected_labels:
        raise _mismatch_error(model, reference, f"its labels are {labels}, not {expected_labels}")
    shapes, expected = (one.select_weights(one.model).shapes for one in pair)
    different = {top_module(name) for name, _ in shapes.items() ^ expected.items()}
    if not needs_all and any(one.checkpoint is None for one in pair):
        different -= _list_unexported(pair)
    # Heads of one shape may still mean different things, as NSP's and SOP's do.
    kinds = {(one.config.objective.name, one.config.model.task_head if labels else None) for one in pair}
    if len(kinds) > 1:
        different |= set(map(top_module, shapes.keys() & expected.keys())) - {"backbone", "head"}
    if different:
        raise _mismatch_error(model, reference, f"their heads differ, in {', '.join(sorted(different))}")


def _list_unexported(models: Sequence[PretrainedModel]) -> set[str]:
    """Return the modules that no exported tensor depends on."""
    halves = [model.model for model in models]
    needed = {top_module(name) for half in halves for name in (*half.exported_beside, *get_addends(half).values())}
    return {name for half in halves for name in half.training_only} - needed


def _check_origin(model: PretrainedModel, reference: PretrainedModel) -> None:
    """Refuse models that began from different random weights, whose hidden units do not correspond."""
    origins = _find_origin(model), _find_origin(reference)
    if origins[0] == origins[1]:
        return
    are_runs = model.checkpoint is not None and reference.checkpoint is not None
    seeds_differ = are_runs and model.config.run.seed != reference.config.run.seed
    if seeds_differ or all(isinstance(origin, int) for origin in origins):
        own, expected = (f"run.seed={one}" if isinstance(one, int) else f"model.init_from={one}" for one in origins)
        raise UserError(
            f"--average: {_describe(model)} began from other weights ({own}) than {_describe(reference)} ({expected}), "
            "so their average would be noise. Average runs that share a run.seed or a model.init_from."
        )
    logger.warning(
        f"nothing records that {model.name} and {reference.name} began from the same weights. "
        "If they did not, their average is noise"
    )


def _find_origin(model: PretrainedModel) -> int | str:
    """Follow `model.init_from` back to the seed of a run's random weights, or else to the last model that it names."""
    if model.base_model is not None:
        return model.base_model
    config, seen = model.config, set()
    while config.model.init_from is not None:
        path = resolve_path(to_path(config.model.init_from))
        folder = checkpoint[0] if (checkpoint := parse_checkpoint_path(path)) else RunFolder(path)
        if path in seen or not folder.saved_steps():
            return str(path)
        seen.add(path)
        config = folder.read_metadata().config
    return config.run.seed


def _log_context(members: Sequence[PretrainedModel], reference: PretrainedModel) -> None:
    taken = reference.config.model
    keys = {key for member in members for key in diff_models(member.config.model, taken)}
    if any(member.config.model.max_positions != taken.max_positions for member in members):
        keys.add("max_positions")
    if keys:
        settings = format_settings({key: getattr(taken, key) for key in sorted(keys)})
        logger.warning(
            f"the averaged models differ in context. The export takes {settings} from {_describe(reference)}"
        )


def _mismatch_error(model: PretrainedModel, reference: PretrainedModel, cause: str) -> UserError:
    return UserError(
        f"--average: {_describe(model)} cannot be averaged with {_describe(reference)}: {cause}. Leave it out."
    )


def _describe(model: PretrainedModel) -> str:
    return model.name if model.step is None else f"step {model.step} of {model.name}"
