"""Checkpoints: plain arrays under our own names, and the run's record. Any mesh can read any of them."""

import contextlib
import gc
import io
import logging
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from blankverse.configs.schema import CheckpointConfig
from blankverse.errors import RunError, UserError
from blankverse.trainer.record import Record
from blankverse.trainer.run_folder import RunFolder
from blankverse.trainer.step import State

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


class Saver:
    """Writes in the background, and deletes an old checkpoint only once a newer one is whole."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig) -> None:
        self._config, self._folder = config, folder
        # Not Orbax's own clean-up, which takes a copied checkpoint that lacks its marker for an unfinished one.
        for unfinished in folder.checkpoints.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)
        policies = ocp.training.preservation_policies
        kept = [policies.PreserveAll() if config.keep is None else policies.LatestN(config.keep)]
        if config.keep_every is not None:
            kept.append(policies.EveryNSteps(config.keep_every))
        self._checkpointer = ocp.training.Checkpointer(
            folder.checkpoints.resolve(),
            context=_context(),
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=policies.AnyPreservationPolicy(kept),
        )
        self._last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        config = self._config
        overdue = config.every_minutes and time.monotonic() - self._last_time >= 60 * config.every_minutes
        return bool(overdue) or any(every and step % every == 0 for every in (config.every, config.keep_every))

    def save(self, step: int, state: State, record: Record) -> None:
        """Returns once the state has left the devices, after which it may be donated."""
        parts = {"params": state.params, "optimizer": _by_name(state.optimizer), "record": record.to_json()}
        self._guarded(lambda: self._checkpointer.save_checkpointables_async(step, parts, force=True))
        self._last_time = time.monotonic()

    def close(self) -> None:
        self._guarded(self._checkpointer.close)

    def _guarded(self, write: Callable[[], Any]) -> None:
        try:
            write()
        except (OSError, ValueError) as error:
            raise RunError(
                f"could not write a checkpoint to {self._folder.checkpoints}: {_cause(error)}. "
                "Those before it are whole; mend the cause and run the same command again."
            ) from error


def restore_latest(folder: RunFolder, abstract: State) -> tuple[int, State, Record]:
    """The newest readable checkpoint, laid out like `abstract`. Damaged ones after it are moved aside."""

    def read(step: int) -> tuple[State, Record]:
        optimizer = _by_name(abstract.optimizer)
        parts, record = _read(folder, step, {"params": abstract.params, "optimizer": optimizer})
        leaves = [parts["optimizer"][name] for name in optimizer]
        return State(parts["params"], jax.tree.unflatten(jax.tree.structure(abstract.optimizer), leaves)), record

    step, (state, record) = _newest_readable(folder, folder.saved_steps(), read)
    for damaged in (later for later in folder.saved_steps() if later > step):
        aside = folder.path / "damaged" / f"{damaged}-{uuid.uuid4().hex[:8]}"
        aside.parent.mkdir(exist_ok=True)
        (folder.checkpoints / str(damaged)).rename(aside)
    return step, state, record


def read_weights(folder: RunFolder, step: int | None) -> tuple[int, dict[str, np.ndarray], Record]:
    """One step's parameters in host memory, whatever mesh wrote them. Changes nothing on disk."""
    steps = folder.saved_steps()
    if not steps:
        problem = "has no checkpoint" if folder.path.is_dir() else "is not a folder"
        raise UserError(f"{folder.path} {problem}. Name the run.dir of a run that has saved one.")
    if step is not None and step not in steps:
        raise UserError(f"{folder.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")

    def read(step: int) -> tuple[dict[str, np.ndarray], Record]:
        with _context():
            stored = ocp.metadata((folder.checkpoints / str(step)).resolve(), checkpointable_name="params").metadata
        like = {name: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for name, leaf in stored.items()}
        parts, record = _read(folder, step, {"params": like})
        return parts["params"], record

    step, (params, record) = _newest_readable(folder, steps if step is None else [step], read)
    return step, params, record


def _context() -> ocp.Context:
    context = ocp.Context()
    # Trained floats are close to noise, so compressing them costs the input pipeline's cores for little.
    context.array.saving.use_compression = False
    context.checkpointables.registry = ocp.handlers.local_registry().add(
        ocp.handlers.JsonHandler, checkpointable_name="record"
    )
    return context


def _read(folder: RunFolder, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], Record]:
    with _context():
        parts = ocp.load_checkpointables((folder.checkpoints / str(step)).resolve(), like | {"record": None})
    return parts, Record.from_json(parts["record"])


def _newest_readable(folder: RunFolder, steps: list[int], read: Callable[[int], Loaded]) -> tuple[int, Loaded]:
    failures: list[str] = []
    for step in reversed(steps):
        loaded = _try_quietly(read, step)
        if not isinstance(loaded, str):
            for failure in failures:
                logger.warning("The checkpoint of %s; using step %d", failure, step)
            return step, loaded
        failures.append(f"step {step} is damaged ({loaded})")
    raise UserError(
        f"cannot read a checkpoint in {folder.checkpoints}: {'; '.join(failures)}. "
        "Restore one from a copy, or choose another run.dir to start again."
    )


def _try_quietly(read: Callable[[int], Loaded], step: int) -> Loaded | str:
    """What was read, or why it could not be.

    When one array fails, Orbax abandons its other reads, and each of them prints a traceback as it ends.
    """
    cause = None
    with contextlib.redirect_stderr(io.StringIO()) as held:
        try:
            loaded = read(step)
        except UserError:
            raise
        except Exception as error:  # Orbax and tensorstore report damage in many types.
            cause = _cause(error)
        if cause is not None:
            time.sleep(0.5)
            gc.collect()
            return cause
    sys.stderr.write(held.getvalue())
    return loaded


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _cause(error: BaseException) -> str:
    """The first line of the innermost error. The outer ones are pages of tensorstore settings."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).splitlines() or [type(error).__name__])[0].partition(" [")[0][:300]
