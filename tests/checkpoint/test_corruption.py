"""A checkpoint is corrupt if, and only if, there is evidence that its data is missing or corrupt."""

import contextlib
import gc
import json
import os
import random
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import tensorstore
from orbax.checkpoint import v1 as ocp

from blankverse import RunError, UserError
from blankverse.checkpoint import manager, metadata
from blankverse.checkpoint.corruption import CorruptCheckpointError
from blankverse.checkpoint.manager import CheckpointManager, restore
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import CheckpointConfig
from blankverse.distributed.hosts import Hosts
from tests.support import assert_trees_close, tiny_config, word_tokenizer

# Outside pytest these go to standard error, where the trainer holds them back.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

WEIGHTS = np.arange(1024, dtype=np.float32)  # Too large to be stored inside the index.
CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "garbled": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
}
VERSION_1 = {"format_version": 1, "sha256": None}
ARRAY_FILES = ["manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"]


def abstract_state(name="kernel", shape=WEIGHTS.shape):
    array = jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    return {"params": {name: array}, "optimizer": {"mu": array}}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder, array = RunFolder(tmp_path_factory.mktemp("intact")), jax.device_put(WEIGHTS)
    checkpoints = CheckpointManager(folder, CheckpointConfig())
    checkpoints.save(
        1,
        {"params": {"kernel": array}, "optimizer": {"mu": array}},
        RunMetadata(tiny_config("causal"), word_tokenizer(), {}),
    )
    checkpoints.close()
    return folder.checkpoints / "1"


@pytest.fixture
def checkpoint(intact, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "_ABANDONED_READ_SECONDS", 0)
    yield shutil.copytree(intact, tmp_path / "checkpoints/1")
    gc.collect()  # Abandoned reads warn when they are collected, which would be in another test.


def corrupt(checkpoint, pattern, how):
    paths = list(checkpoint.glob(pattern))
    assert paths
    for path in paths:
        CORRUPTIONS[how](path)


@pytest.mark.parametrize("how", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["record/data.json", *(f"params/{name}" for name in ARRAY_FILES)])
def test_corruption_of_the_metadata_or_the_parameters_is_detected_by_both_readers(pattern, how, checkpoint):
    corrupt(checkpoint, pattern, how)
    with pytest.raises(CorruptCheckpointError):
        restore(checkpoint, abstract_state(), Hosts())
    with pytest.raises(CorruptCheckpointError):
        CheckpointReader(checkpoint).arrays()


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        *((name, how) for name in ("params/_METADATA", "optimizer/_METADATA") for how in CORRUPTIONS),
        *((f"optimizer/{name}", how) for name, how in zip(ARRAY_FILES, CORRUPTIONS, strict=True)),
        ("params/array_metadatas/process_0", "truncated"),
        ("optimizer/array_metadatas/process_0", "garbled"),
    ],
)
def test_corruption_of_a_file_that_only_a_resume_reads_still_allows_an_export(pattern, how, checkpoint):
    corrupt(checkpoint, pattern, how)
    with pytest.raises(CorruptCheckpointError):
        restore(checkpoint, abstract_state(), Hosts())
    assert_trees_close(CheckpointReader(checkpoint).arrays(), {"kernel": WEIGHTS}, 0)


@pytest.mark.parametrize("how", CORRUPTIONS)
def test_corruption_of_the_files_that_nothing_needs_costs_nothing(how, checkpoint):
    for pattern in ("_CHECKPOINT_METADATA", "**/commit_success.txt", "*/_sharding", "*/ocdbt.process_0/manifest.ocdbt"):
        corrupt(checkpoint, pattern, how)
    state, _ = restore(checkpoint, abstract_state(), Hosts())
    assert_trees_close(state["params"] | state["optimizer"], {"kernel": WEIGHTS, "mu": WEIGHTS}, 0)


@pytest.mark.parametrize("name", ["params", "optimizer", "record"])
def test_a_missing_folder_is_corruption(name, checkpoint):
    shutil.rmtree(checkpoint / name)
    with pytest.raises(CorruptCheckpointError, match=f"{name}/.*missing"):
        restore(checkpoint, abstract_state(), Hosts())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda stored: [], CorruptCheckpointError, "no format_version"),
        (lambda stored: {"format_version": 1}, CorruptCheckpointError, "no config"),
        (lambda stored: stored | {"counters": {"tokens": 1}}, CorruptCheckpointError, "checksum"),
        (lambda stored: stored | {"format_version": 1}, CorruptCheckpointError, "checksum"),
        (lambda stored: stored | {"sha256": None}, CorruptCheckpointError, "checksum"),
        (
            lambda stored: stored | VERSION_1 | {"tokenizer": {"sentencepiece": "A"}},
            CorruptCheckpointError,
            "tokenizer .* corrupt",
        ),
        (
            lambda stored: stored | VERSION_1 | {"tokenizer": {"sentencepiece": "////"}},
            CorruptCheckpointError,
            "corrupt",
        ),
        (lambda stored: {"format_version": 99}, UserError, "newer blankverse"),
    ],
)
def test_metadata_that_is_valid_json_is_checked_by_its_content(change, error, message, checkpoint):
    path = checkpoint / "record/data.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(error, match=message):
        CheckpointReader(checkpoint)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("the current process: 0 was not present in the provided list of processes: {1}"),
        TypeError("unexpected keyword argument"),
        KeyError("params"),
        FileNotFoundError(2, "No such file or directory", "credentials.json"),
        json.JSONDecodeError("Expecting value", "a proxy's error page", 0),
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes"),
        jax.errors.JaxRuntimeError("DATA_LOSS: a TPU has failed"),
        ValueError("OUT_OF_RANGE: Propagated bounds are incompatible with existing bounds"),
        ValueError("NOT_FOUND: Error reading local file \"d\": No such device [os_error_code='19']"),
    ],
    ids=lambda error: f"{type(error).__name__} {str(error)[:12]}",
)
def test_an_unrelated_error_is_never_corruption(error, checkpoint, monkeypatch):
    for owner, name in ((ocp, "load_checkpointables"), (tensorstore, "open"), (RunMetadata, "from_json")):
        monkeypatch.setattr(owner, name, mock.Mock(side_effect=error))
        with pytest.raises(RunError, match="kept"):
            if owner is tensorstore:
                CheckpointReader(checkpoint).arrays()
            else:
                restore(checkpoint, abstract_state(), Hosts())


@pytest.mark.parametrize("wrong", [{"name": "renamed"}, {"shape": (2048,)}], ids=["name", "shape"])
def test_asking_for_other_arrays_than_were_saved_is_not_corruption(wrong, checkpoint):
    with pytest.raises(RunError, match="kept"):
        restore(checkpoint, abstract_state(**wrong), Hosts())


def test_a_disk_that_has_gone_is_not_corruption(checkpoint):
    shutil.rmtree(checkpoint.parent)
    with pytest.raises(RunError, match="no longer"):
        restore(checkpoint, abstract_state(), Hosts())


def test_only_a_corrupt_run_metadata_file_is_a_mistake_that_ends_the_job(tmp_path, monkeypatch):
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(UserError, match=r"run\.json.*JSON"):
        RunFolder(tmp_path).read_metadata()
    for error, raised in ((OSError(116, "Stale file handle"), OSError), (KeyError("a bug"), RunError)):
        monkeypatch.setattr(metadata, "read_stored_json", mock.Mock(side_effect=error))
        with pytest.raises(raised):
            RunFolder(tmp_path).read_metadata()


def test_optimizer_state_that_the_run_no_longer_has_is_left_out(tmp_path):
    """Format 1 has moments for ELMo's table of bytes, which is model state."""
    folder, array = RunFolder(tmp_path), jax.device_put(WEIGHTS)
    trees = {"params": {"kernel": array}, "optimizer": {"mu": array, "mu.table": array}}
    with contextlib.closing(CheckpointManager(folder, CheckpointConfig())) as manager:
        manager.save(1, trees, RunMetadata(tiny_config("causal"), word_tokenizer(), {}))
    restored, _ = restore(folder.checkpoints / "1", abstract_state(), Hosts())
    assert_trees_close(restored["optimizer"], {"mu": WEIGHTS}, 0)
