"""Checks that each stack trains reproducibly on all the devices, and that its state survives a checkpoint."""

import contextlib
import dataclasses
import functools
import math
import string
from collections.abc import Collection

import jax
import numpy as np

from blankverse.checkpoint.manager import CheckpointManager, load_state
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED
from blankverse.configs.loader import read_config
from blankverse.data_pipeline.batches import batch_fields
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError
from blankverse.kernels.attention.dispatch import Attention, Backends
from blankverse.launch.doctor.checks import CheckError
from blankverse.objectives.host_half import HostHalf
from blankverse.objectives.registry import Objective
from blankverse.parallel.mesh import HostRows, build_mesh
from blankverse.trainer.compiled_steps import get_steps
from blankverse.trainer.metrics import compute_metrics
from blankverse.trainer.state import TrainState

RECIPES = {"decoder": "llama-tiny", "encoder": "bert-tiny", "encoder-decoder": "t5-tiny"}

_STEPS = 3


class TinyRun:
    """One layer of a tiny recipe, with dropout and FSDP, on random text in memory."""

    def __init__(self, stack: str, failed_kernels: Collection[str]) -> None:
        settings = [
            *("model.layers=1", "model.heads=2", "model.dropout=0.1", "model.scan=false", "data.holdout=0"),
            # An accelerator needs many repeats of each token before the order of atomic additions would show.
            f"data.seq_len={64 if jax.default_backend() == 'cpu' else 512}",
            f"train.batch_size={4 * jax.device_count()}",
            f"mesh.fsdp={math.gcd(jax.local_device_count(), 8)}",
        ]
        objective = Objective.of(read_config(RECIPES[stack], settings, lambda *_: {}))
        self._config, texts = objective.config, _make_texts()
        self._tokenizer = train_tokenizer(texts, 512, objective.special_tokens)
        host = objective.host_half(self._tokenizer)
        assert isinstance(host, HostHalf)
        stores = {UNNAMED: store_in_memory(self._tokenizer.encode_all(texts), len(self._tokenizer))}
        self._loader = Loader(self._config.data, stores, host, batch_size=self._config.train.batch_size, seed=0)
        model = objective.device_half(len(self._tokenizer))
        backends = Backends.for_device("auto", jax.devices()[0])
        backends = dataclasses.replace(backends, excluded=frozenset(failed_kernels))
        self._steps = get_steps(self._config, model, batch_fields(host), build_mesh(self._config), Attention(backends))

    def check_reproducible(self) -> str:
        (state, losses), (again, losses_again) = self._first_result, self._train()
        if not all(map(math.isfinite, losses)):
            raise RunError(f"the losses are {losses}")
        if losses != losses_again or not _are_identical(state, again):
            raise CheckError(
                f"{_STEPS} steps gave different bits the second time, so a resumed run would too",
                "Remove any flag about determinism or autotuning from XLA_FLAGS. On several GPUs, try NCCL_ALGO=Ring.",
            )
        return f"{_STEPS} steps gave the same bits twice, with a loss from {losses[0]:.3f} to {losses[-1]:.3f}"

    def check_save(self, folder: RunFolder) -> str:
        metadata = RunMetadata(self._config, self._tokenizer, self._loader.source_keys)
        with contextlib.closing(CheckpointManager(folder, self._config.checkpoint)) as manager:
            manager.save(_STEPS, self._first_result[0].to_trees(), metadata)
        return "every host wrote its shards of a checkpoint"

    def check_restore(self, folder: RunFolder, hosts: Hosts) -> str:
        abstract = self._steps.abstract_state
        restored = abstract.with_trees(load_state(folder.checkpoints / str(_STEPS), abstract.to_trees(), hosts))
        if not _are_identical(self._first_result[0], restored):
            raise RunError("the restored state differs from the one that was saved")
        return "the restored state is bit-identical to the saved one"

    @functools.cached_property
    def _first_result(self) -> tuple[TrainState, list[float]]:
        return self._train()

    def _train(self) -> tuple[TrainState, list[float]]:
        steps, rows = self._steps, HostRows(self._steps.mesh, self._loader.batch_size)
        state, losses = steps.initialize(0), []
        for step in range(1, _STEPS + 1):
            batch, weights = self._loader.batch(step, rows.indices), steps.loss_weights(step, _STEPS)
            state, output = steps.update(state, rows.place(batch.arrays), 3e-3, weights)
            losses.append(compute_metrics([output.sums], weights)["loss"])
        return state, losses


def _make_texts() -> list[str]:
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list(string.ascii_lowercase), 4)) for _ in range(200)]
    return [" ".join(words[rank % 200] for rank in rng.zipf(1.5, rng.integers(10, 400))) for _ in range(100)]


def _are_identical(state: TrainState, other: TrainState) -> bool:
    """Compare the shards that this host holds."""
    return all(
        np.array_equal(left.data, right.data)
        for array, other_array in zip(jax.tree.leaves(state), jax.tree.leaves(other), strict=True)
        for left, right in zip(array.addressable_shards, other_array.addressable_shards, strict=True)
    )
