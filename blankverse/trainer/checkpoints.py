"""Checkpoints: plain arrays under our own names, and the run's record. Any mesh can read any of them."""

import contextlib
import gc
import io
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from orbax.checkpoint import v1 as ocp

from blankverse.configs.schema import CheckpointConfig
from blankverse.errors import RunError, UserError, first_cause
from blankverse.trainer.record import Record
from blankverse.trainer.run_folder import DamagedError, RunFolder
from blankverse.trainer.step import State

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
                f"could not write a checkpoint to {self._folder.checkpoints}: {first_cause(error)}. "
                "Those before it are whole; mend the cause and run the same command again."
            ) from error


def restore(checkpoint: Path, abstract: State) -> tuple[State, Record]:
    """Laid out like `abstract`."""

    def read() -> tuple[State, Record]:
        optimizer = _by_name(abstract.optimizer)
        with _context():
            like = {"params": abstract.params, "optimizer": optimizer, "record": None}
            parts = ocp.load_checkpointables(checkpoint.resolve(), like)
        leaves = [parts["optimizer"][name] for name in optimizer]
        state = State(parts["params"], jax.tree.unflatten(jax.tree.structure(abstract.optimizer), leaves))
        return state, Record.from_json(parts["record"])

    return _quietly(read)


def restore_latest(folder: RunFolder, abstract: State) -> tuple[int, State, Record]:
    """The newest readable checkpoint. Damaged ones after it are moved aside."""
    step, (state, record) = folder.newest_readable(
        folder.saved_steps(), lambda step: restore(folder.checkpoints / str(step), abstract)
    )
    for damaged in (later for later in folder.saved_steps() if later > step):
        aside = folder.path / "damaged" / f"{damaged}-{uuid.uuid4().hex[:8]}"
        aside.parent.mkdir(exist_ok=True)
        (folder.checkpoints / str(damaged)).rename(aside)
    return step, state, record


def _context() -> ocp.Context:
    context = ocp.Context()
    # Trained floats are close to noise, so compressing them costs the input pipeline's cores for little.
    context.array.saving.use_compression = False
    context.array.saving.scoped_storage_options_creator = _chunking
    context.checkpointables.registry = ocp.handlers.local_registry().add(
        ocp.handlers.JsonHandler, checkpointable_name="record"
    )
    return context


def _chunking(path: Any, value: Any) -> Any:
    """Small chunks, each within one layer of a stack, so that an export reads little more than it asks for."""
    by_layer = (0,) if getattr(value, "ndim", 0) > 2 else ()
    return ocp.options.ArrayOptions.Saving.StorageOptions(chunk_byte_size=2**26, shard_axes=by_layer)


def _quietly(read: Callable[[], Loaded]) -> Loaded:
    """When one array fails, Orbax abandons its other reads, and each of them prints a traceback as it ends."""
    damage = None
    with contextlib.redirect_stderr(io.StringIO()) as held:
        try:
            loaded = read()
        except UserError:
            raise
        except Exception as error:  # Orbax and tensorstore report damage in many types.
            damage = DamagedError(first_cause(error))
        if damage is not None:
            time.sleep(0.5)
            gc.collect()
            raise damage
    sys.stderr.write(held.getvalue())
    return loaded


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
