"""Checkpoints: plain arrays under our own names, and the run's record. Any mesh can read any of them."""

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
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from blankverse.checkpoint.checksums import Checksums, checksums, verify
from blankverse.checkpoint.corruption import CorruptCheckpointError, diagnosing
from blankverse.checkpoint.metadata import RunMetadata, read_checkpoint_metadata, serialize_metadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.schema import CheckpointConfig
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError, first_cause
from blankverse.storage.files import is_remote, resolve_path

logger = logging.getLogger(__name__)


class Retention:
    def __init__(self, folder: RunFolder, config: CheckpointConfig) -> None:
        self._folder, self._config = folder, config
        self._permanent: set[int] = set()

    def prune(self, best_step: int | None) -> None:
        """Delete the checkpoints that are not among the latest, the best, or permanent."""
        if self._config.keep is None:
            return
        try:
            for step in self._folder.saved_steps()[: -self._config.keep]:
                if step != best_step and not self._is_permanent(step):
                    self._folder.delete_checkpoint(step)
        except Exception as error:  # A bucket's client has many types of error, and none should end the run.
            logger.warning("could not delete an old checkpoint: %s. The next save tries again", first_cause(error))

    def _is_permanent(self, step: int) -> bool:
        """By `keep_every` as it is now, or as it was when the step was saved."""
        if step not in self._permanent and (_keeps(self._config, step) or self._was_saved_for_good(step)):
            self._permanent.add(step)
        return step in self._permanent

    def _was_saved_for_good(self, step: int) -> bool:
        try:
            return _keeps(self._folder.checkpoint_metadata(step).config.checkpoint, step)
        except CorruptCheckpointError:
            return True  # There is no telling, and its weights may be sound.


def _keeps(config: CheckpointConfig, step: int) -> bool:
    return config.keep_every is not None and step % config.keep_every == 0


Loaded = TypeVar("Loaded")
Trees = dict[str, dict[str, Any]]
"""The arrays of a checkpoint, by dotted name, under "params" and "optimizer"."""

_ABANDONED_READ_SECONDS = 0.5


class CheckpointManager:
    """Writes checkpoints in the background, and deletes an old one only after a newer one has been read back."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig) -> None:
        self._config, self._folder, self._retention = config, folder, Retention(folder, config)
        logging.getLogger("absl").addFilter(_is_not_a_failed_write)
        self._checkpointer = ocp.training.Checkpointer(
            _orbax_path(folder.checkpoints),
            context=_context(),
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=ocp.training.preservation_policies.PreserveAll(),
        )
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self._config.every, self._config.keep_every))

    def is_overdue(self) -> bool:
        """By this host's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._last_time >= 60 * minutes

    def save(self, step: int, trees: Trees, record: RunMetadata) -> None:
        """Returns once the state has left the devices, after which it may be donated."""
        self._wait()
        trees = {name: tree for name, tree in trees.items() if tree}  # Orbax refuses an empty one.
        sums = {name: checksums(tree) for name, tree in trees.items()}
        with self._explained():
            write = self._checkpointer.save_checkpointables_async(
                step, trees | {"record": serialize_metadata(record, sums)}, force=True
            )
        self._pending = self._background.submit(self._finish, write, step, record.best and record.best.step)
        self._last_time = time.monotonic()

    def check(self) -> None:
        """Raise the error of a write that has failed in the background, instead of at the next save."""
        if self._pending is not None and self._pending.done():
            self._wait()

    def close(self) -> None:
        with self._background:
            self._wait()
        with self._explained():
            self._checkpointer.close()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._explained():
                pending.result()

    def _finish(self, write: Any, step: int, best_step: int | None) -> None:
        write.result()
        if jax.process_index() == 0:  # The host on which Orbax commits a checkpoint.
            CheckpointReader(self._folder.checkpoints / str(step)).check_index()
            self._retention.prune(best_step)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, CorruptCheckpointError) as error:
            if jax.process_count() == 1:  # Other hosts may still be writing.
                with contextlib.suppress(OSError, RunError):
                    self._folder.clear_unfinished()
            number = re.search(r"os_error_code='(\d+)'", str(error))
            raise RunError(
                f"could not write a checkpoint to {self._folder.checkpoints}: "
                f"{os.strerror(int(number[1])) if number else first_cause(error)}. "
                "Those before it are whole; fix the cause and run the same command again."
            ) from error


def restore(checkpoint: Path, abstract: Trees, hosts: Hosts) -> tuple[Trees, RunMetadata]:
    """Load and verify a checkpoint, with the shardings of `abstract`. Damage that one host finds raises on all."""

    def agreed(read: Callable[[], Loaded]) -> Loaded:
        loaded, damage = _quietly(read)
        if damage := hosts.gather_and_broadcast(damage, lambda reports: next(filter(None, reports), None)):
            raise CorruptCheckpointError(damage)
        return cast(Loaded, loaded)

    def read() -> tuple[RunMetadata, dict[str, Checksums] | None, Trees]:
        with diagnosing(resolve_path(checkpoint)):
            record, stored = read_checkpoint_metadata(checkpoint)
        return record, stored, load_state(checkpoint, abstract, hosts)

    record, stored, state = agreed(read)
    if stored is not None:
        for name, tree in state.items():
            agreed(functools.partial(verify, checksums(tree), stored.get(name, {})))
    return state, record


def restore_latest(
    folder: RunFolder, steps: list[int], abstract: Trees, hosts: Hosts
) -> tuple[int, Trees, RunMetadata]:
    """The newest readable checkpoint. Damaged ones after it are moved aside."""
    step, (state, record) = folder.read_newest(
        steps, lambda step: restore(folder.checkpoints / str(step), abstract, hosts)
    )
    hosts.run_on_primary(lambda: folder.quarantine_after(step, steps))
    return step, state, record


def load_state(checkpoint: Path, abstract: Trees, hosts: Hosts) -> Trees:
    """Load this host's shards, without verifying them or waiting for any other host."""
    check_run_path(checkpoint, "the run")
    context = _context()
    # Format 1 has optimizer state for the model's untrained variables too.
    context.pytree.loading.partial_load = True
    # Each host loads as if alone, since Orbax would leave the others at its barrier if this host's read failed.
    # Its barriers go by the process id of `jax.distributed`, which `hosts.index` is and `jax.process_index()` is not.
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = hosts.index, {hosts.index}
    with diagnosing(resolve_path(checkpoint), abstract), context:
        trees = dict(ocp.load_checkpointables(_orbax_path(checkpoint), abstract))
        # A partial load returns an array that the checkpoint lacks as it was asked for.
        if missing := [name for tree in trees.values() for name in tree if not isinstance(tree[name], jax.Array)]:
            raise ValueError(f"it has no array {missing[0]}")
    return trees


def _orbax_path(path: Path) -> str:
    """Name a path for Orbax, and switch off the listing cache of the gcsfs instance through which Orbax reaches it.

    That cache never expires, so it would hide what other hosts write and show checkpoints that have been moved aside.
    """
    if is_remote(path):
        backend = epath.Path(str(path))._backend
        if hasattr(backend, "fs"):  # With TensorFlow installed, gcsfs is not used.
            listings = backend.fs(str(path)).dircache
            listings.use_listings_cache = False
            listings.clear()
    return str(resolve_path(path))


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


def _quietly(read: Callable[[], Loaded]) -> tuple[Loaded | None, str | None]:
    """Return the result or the damage. When one array fails, Orbax abandons the rest, and each prints a traceback."""
    # A handler of the log keeps the real standard error, and a read from a bucket may end long after the others.
    logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_read)
    damage = None
    with contextlib.redirect_stderr(io.StringIO()) as held:
        try:
            loaded = read()
        except CorruptCheckpointError as error:
            damage = str(error)
        if damage is not None:
            time.sleep(_ABANDONED_READ_SECONDS)
            gc.collect()
            return None, damage
    sys.stderr.write(held.getvalue())
    return loaded, None


def _is_not_an_abandoned_read(record: logging.LogRecord) -> bool:
    frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
    is_from_orbax = any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)
    return not (is_from_orbax and "never retrieved" in record.getMessage())


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """Filter out the traceback that each of Orbax's threads logs before it passes the same error on to `CheckpointManager`."""
    return not (record.exc_info and "orbax" in Path(record.pathname).parts)
