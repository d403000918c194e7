"""Saving and restoring checkpoints, which hold the run's metadata and plain arrays that any mesh can load."""

import contextlib
import functools
import gc
import io
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from orbax.checkpoint import v1 as ocp

from blankverse.checkpoint.checksums import Checksums, compute_checksums, verify_checksums
from blankverse.checkpoint.corruption import CorruptCheckpointError, diagnose_read_errors
from blankverse.checkpoint.metadata import RunMetadata, read_checkpoint_metadata, serialize_metadata
from blankverse.checkpoint.orbax_paths import to_orbax_path
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.schema import CheckpointConfig
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError, first_cause
from blankverse.storage.files import is_remote, resolve_path

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
Trees = dict[str, dict[str, Any]]
"""The arrays of a checkpoint, by dotted name, under "params", "optimizer" and perhaps "ema"."""

_ABANDONED_READ_SECONDS = 0.5


class CheckpointManager:
    """Writes checkpoints in the background, and deletes an old one only after a newer one has been read back."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig, boundaries: Collection[int] = ()) -> None:
        """The checkpoints at `boundaries`, where a phase ends, are always saved and kept."""
        self._config = config
        self._folder = folder
        self._boundaries, self._permanent_steps = boundaries, set(boundaries)
        logging.getLogger("absl").addFilter(_is_not_a_failed_write)
        self._checkpointer = ocp.training.Checkpointer(
            to_orbax_path(folder.checkpoints),
            context=_build_context(folder.path),
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=ocp.training.preservation_policies.PreserveAll(),
        )
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        intervals = (self._config.every, self._config.keep_every)
        return step in self._boundaries or any(every and step % every == 0 for every in intervals)

    def is_overdue(self) -> bool:
        """Return whether `checkpoint.every_minutes` have passed since the last save, by this host's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._last_time >= 60 * minutes

    def save(self, step: int, trees: Trees, metadata: RunMetadata, healthy_steps: Collection[int] = ()) -> None:
        """Start a save. This returns once the arrays have left the devices, after which they may be donated.

        The newest checkpoint up to each of `healthy_steps` is not deleted, nor the oldest if none is that old.
        """
        self._wait()
        trees = {name: tree for name, tree in trees.items() if tree}  # Orbax refuses an empty one.
        sums = {name: compute_checksums(tree) for name, tree in trees.items()}
        with self._wrap_write_errors():
            write = self._checkpointer.save_checkpointables_async(
                step, trees | {"record": serialize_metadata(metadata, sums)}, force=True
            )
        best_step = metadata.best and metadata.best.step
        self._pending = self._background.submit(self._finish, write, step, best_step, healthy_steps)
        self._last_time = time.monotonic()

    def check(self) -> None:
        """Raise the error of a write that has failed in the background, instead of at the next save."""
        if self._pending is not None and self._pending.done():
            self._wait()

    def close(self) -> None:
        with self._background:
            self._wait()
        with self._wrap_write_errors():
            self._checkpointer.close()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._wrap_write_errors():
                pending.result()

    def _finish(self, write: Any, step: int, best_step: int | None, healthy_steps: Collection[int]) -> None:
        write.result()
        if jax.process_index() == 0:  # The host on which Orbax commits a checkpoint.
            CheckpointReader(self._folder.checkpoints / str(step)).check_index()
            self._prune(best_step, healthy_steps)

    def _prune(self, best_step: int | None, healthy_steps: Collection[int]) -> None:
        """Delete the checkpoints that are not among the latest, the best, the last healthy one, or permanent."""
        if self._config.keep is None:
            return
        try:
            steps = self._folder.saved_steps()
            healthy = [max((step for step in steps if step <= last), default=steps[0]) for last in healthy_steps]
            for step in steps[: -self._config.keep]:
                if step in (best_step, *healthy) or step in self._permanent_steps:
                    continue
                if self._is_permanent(step):
                    self._permanent_steps.add(step)
                else:
                    self._folder.delete_checkpoint(step)
        except Exception as error:  # A bucket's client has many types of error, and none should end the run.
            logger.warning("could not delete an old checkpoint: %s. The next save will retry", first_cause(error))

    def _is_permanent(self, step: int) -> bool:
        """Return whether `keep_every` covers a step, either now or as it was set when the step was saved."""
        if _is_kept(self._config, step):
            return True
        try:
            return _is_kept(self._folder.checkpoint_metadata(step).config.checkpoint, step)
        except CorruptCheckpointError:
            return True  # Its setting is unknown, and its weights may be intact.

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A bucket's clients have error types of their own.
            if not (is_remote(self._folder.path) or isinstance(error, OSError | ValueError | CorruptCheckpointError)):
                raise
            if jax.process_count() == 1:  # Other hosts may still be writing.
                with contextlib.suppress(OSError, RunError):
                    self._folder.clear_unfinished()
            number = re.search(r"os_error_code='(\d+)'", str(error))
            raise RunError(
                f"could not write a checkpoint to {self._folder.checkpoints}: "
                f"{os.strerror(int(number[1])) if number else first_cause(error)}. "
                "Earlier checkpoints are intact. Fix the cause and run the same command again."
            ) from error


def _is_kept(config: CheckpointConfig, step: int) -> bool:
    return config.keep_every is not None and step % config.keep_every == 0


def restore(checkpoint: Path, abstract: Trees, hosts: Hosts) -> tuple[Trees, RunMetadata]:
    """Load and verify a checkpoint, with the shardings of `abstract`. If one host finds corruption, all raise."""

    def read_on_all_hosts(read: Callable[[], Loaded]) -> Loaded:
        loaded, corruption = _read_quietly(read)
        if corruption := hosts.gather_and_broadcast(corruption, lambda reports: next(filter(None, reports), None)):
            raise CorruptCheckpointError(corruption)
        return cast(Loaded, loaded)

    def read() -> tuple[RunMetadata, dict[str, Checksums] | None, Trees]:
        with diagnose_read_errors(resolve_path(checkpoint)):
            metadata, stored = read_checkpoint_metadata(checkpoint)
        # A branch may begin an EMA that its parent did not keep.
        wanted = {name: tree for name, tree in abstract.items() if name != "ema" or name in (stored or ())}
        return metadata, stored, load_state(checkpoint, wanted, hosts)

    metadata, stored, state = read_on_all_hosts(read)
    if stored is not None:
        for name, tree in state.items():
            read_on_all_hosts(functools.partial(verify_checksums, compute_checksums(tree), stored.get(name, {})))
    return state, metadata


def restore_latest(
    folder: RunFolder, steps: list[int], abstract_at: Callable[[int], Trees], hosts: Hosts
) -> tuple[int, Trees, RunMetadata]:
    """Restore the newest readable checkpoint, and move aside any corrupt ones after it."""
    step, (state, metadata) = folder.read_newest(
        steps, lambda step: restore(folder.checkpoints / str(step), abstract_at(step), hosts)
    )
    hosts.run_on_primary(lambda: folder.quarantine_after(step, steps))
    return step, state, metadata


def load_state(checkpoint: Path, abstract: Trees, hosts: Hosts) -> Trees:
    """Load this host's shards, without verifying them or waiting for any other host."""
    check_run_path(checkpoint, "the run")
    context = _build_context(checkpoint)
    # Format 1 has optimizer state for the model's untrained variables too.
    context.pytree.loading.partial_load = True
    # Each host loads as if alone, since Orbax would leave the others at its barrier if this host's read failed.
    # Its barriers go by the process id of `jax.distributed`, which `hosts.index` is and `jax.process_index()` is not.
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = hosts.index, {hosts.index}
    with diagnose_read_errors(resolve_path(checkpoint), abstract), context:
        trees = dict(ocp.load_checkpointables(to_orbax_path(checkpoint), abstract))
        # A partial load returns an array that the checkpoint lacks as it was asked for.
        if missing := [name for tree in trees.values() for name in tree if not isinstance(tree[name], jax.Array)]:
            raise ValueError(f"it has no array {missing[0]}")
    return trees


def _build_context(path: Path) -> ocp.Context:
    context = ocp.Context()
    if is_remote(path):  # A bucket cannot rename a folder.
        context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    # Trained floats are close to noise, so compressing them costs the input pipeline's cores for little.
    context.array.saving.use_compression = False
    context.array.saving.scoped_storage_options_creator = _choose_chunks
    context.checkpointables.registry = ocp.handlers.local_registry().add(
        ocp.handlers.JsonHandler, checkpointable_name="record"
    )
    return context


def _choose_chunks(path: Any, value: Any) -> Any:
    """Choose small chunks, each within one layer, so that an export reads little more than it asks for."""
    by_layer = (0,) if getattr(value, "ndim", 0) > 2 else ()
    return ocp.options.ArrayOptions.Saving.StorageOptions(chunk_byte_size=2**26, shard_axes=by_layer)


def _read_quietly(read: Callable[[], Loaded]) -> tuple[Loaded | None, str | None]:
    """Return the result of `read` or the corruption that it found, and hide Orbax's tracebacks in the second case.

    When one array fails to load, Orbax abandons the rest, and each of them prints a traceback.
    """
    # Redirecting is not enough: log handlers keep the real standard error, and a read from a bucket may end late.
    logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_read)
    corruption = None
    with contextlib.redirect_stderr(io.StringIO()) as captured:
        try:
            loaded = read()
        except CorruptCheckpointError as error:
            corruption = str(error)
        if corruption is not None:
            time.sleep(_ABANDONED_READ_SECONDS)
            gc.collect()
            return None, corruption
    sys.stderr.write(captured.getvalue())
    return loaded, None


def _is_not_an_abandoned_read(record: logging.LogRecord) -> bool:
    frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
    is_from_orbax = any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)
    return not (is_from_orbax and "never retrieved" in record.getMessage())


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """Filter out the traceback that each of Orbax's threads logs before it raises the same error to the manager."""
    return not (record.exc_info and "orbax" in Path(record.pathname).parts)
