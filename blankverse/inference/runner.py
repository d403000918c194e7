"""Batched forward passes of a trained model on this host's devices, or on the mesh that is training it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blankverse import plugins
from blankverse.checkpoint.placement import place_weights
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.data import DataConfig
from blankverse.configs.effects import refuse_ineffective, refuse_unread
from blankverse.configs.loader import override_keys, with_overrides
from blankverse.configs.schema import Config, MeshConfig, TrainConfig
from blankverse.data_pipeline.batches import ROW_KEYS, ROW_SOURCES, Field
from blankverse.data_pipeline.example_packing import (
    Arrays,
    ExamplePiece,
    PieceOutput,
    pack_pieces,
    rows_to_arrays,
    split_outputs,
)
from blankverse.display import track
from blankverse.errors import UserError
from blankverse.kernels.attention.autotune import CheckedAttention
from blankverse.kernels.attention.dispatch import Attention, Backends
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.alignment import AlignmentSettings
from blankverse.objectives.device_half import Batch, DeviceHalf
from blankverse.objectives.protocols import get_block_size, get_shift
from blankverse.objectives.registry import get_host_class
from blankverse.parallel.mesh import build_mesh, mesh_shape, place_batch
from blankverse.trainer.compilation_cache import use_compilation_cache
from blankverse.trainer.compiled_steps import StepFunctions, get_steps
from blankverse.trainer.expert_tuning import tune_grouped_matmul

Forward = Callable[[Any, Batch, Context], Mapping[str, jax.Array]]

# Attention's cost is quadratic in the row's length, so a long context is used only on request.
_MAX_DEFAULT_LENGTH = 2048
_TOKENS_PER_DEVICE = 2048
_MIN_ROW_LENGTH = 128
_MIN_LIVE_ROWS = 8
_BY_DEVICE = ("attention", "grouped_matmul", "dtype")


def inference_config(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], seq_len: int | None = None
) -> Config:
    """Return the config for running a model on `files`. Training settings, such as the mesh, are not inherited."""
    trained = source.config
    model = trained.model.model_copy(update={"scan": True, **dict.fromkeys(_BY_DEVICE, "auto")})
    # A model trained from scratch has seen no position beyond its rows, whatever `max_positions` says.
    context = min(model.max_positions or 0, _MAX_DEFAULT_LENGTH) if model.init_from else 0
    if context and (block_size := get_block_size(source.model)):
        context -= context % block_size
    seq_len = seq_len or max(trained.data.seq_len, context)
    if source.live is not None:
        seq_len = min(seq_len, _MAX_DEFAULT_LENGTH)
    data = data_like(source, files).model_copy(update={"seq_len": seq_len})
    base = Config(run=trained.run, model=model, objective=trained.objective, data=data, mesh=MeshConfig())
    rows = jax.device_count() * max(1, _TOKENS_PER_DEVICE // with_overrides(base, overrides).data.seq_len)
    if source.live is not None:  # Every host gets every result, so a pod's batch must be no larger than it has to be.
        rows = math.lcm(mesh_shape(source.live.mesh).shards("batch"), _MIN_LIVE_ROWS)
    config = with_overrides(base.model_copy(update={"train": TrainConfig(batch_size=rows)}), overrides)
    refuse_unread(config, override_keys(overrides), "a trained model's scores", "scoring")
    source.check_architecture(config.model)
    refuse_ineffective(config, [key for key in override_keys(overrides) if key.startswith("model.")])
    return _keep_shift(config, source)


def _keep_shift(config: Config, source: PretrainedModel) -> Config:
    """Read a shifted model's predictions where it makes them, under whichever objective it is scored."""
    name = config.objective.name
    if name == source.config.objective.name or name in plugins.TASKS or not get_shift(source.model):
        return config
    if not issubclass(get_host_class(name).settings_schema, AlignmentSettings):
        raise UserError(f"{source.name} has objective.shift=true, which objective.name={name} lacks. Use mlm or mdlm.")
    return config if "objective.shift" in config.given else with_overrides(config, ["objective.shift=true"])


def data_like(source: PretrainedModel, files: Sequence[str]) -> DataConfig:
    """Return the settings with which to read `files` for a model.

    A plug-in model is often trained on single sentences and would score a whole file as one document very badly, so it
    splits the files as it did in training.
    """
    trained = source.config
    is_plugin = not trained.model.is_transformer or trained.objective.name in plugins.STANDALONE
    layout = trained.data.model_dump(include={"split", "sentences"}) if is_plugin else {}
    return DataConfig(files=tuple(files) or None, **layout)


def file_settings(data: DataConfig, overrides: Sequence[str]) -> DataConfig:
    """Apply overrides for a command that takes only the settings for reading files."""
    if other := next((override for override in overrides if not override.startswith("data.")), None):
        raise UserError(f"{other} has no use here: only the `data` settings apply. Leave it out.")
    config = with_overrides(Config(data=data), overrides)
    refuse_unread(config, override_keys(overrides), "the reading of files", "scoring")
    return config.data


def row_length(longest: int, limit: int) -> int:
    """Round a row's length up to a power of two, so that few shapes are compiled."""
    return min(limit, max(_MIN_ROW_LENGTH, 1 << (longest - 1).bit_length()))


class Runner:
    """Holds a model's weights on the mesh, and runs batches. Missing `optional` modules are filled with zeros."""

    def __init__(
        self, source: PretrainedModel, config: Config, model: DeviceHalf, optional: tuple[str, ...] = ()
    ) -> None:
        self.config, self.model = config, model
        weights = source.select_weights(model)
        dataclasses.replace(source, config=config).require_weights(model, weights, optional=optional)
        self._forward = functools.cache(self._compile_forward)
        self._attention: Attention
        self._grouped_matmul: GroupedBackend | None
        if (live := source.live) is not None:
            self._mesh, self._attention, self._grouped_matmul = live.mesh, live.attention, live.grouped_matmul
            self._get_params = lambda: live.select(weights.shapes, source.model)
            return
        self._mesh = build_mesh(config)
        use_compilation_cache(config.run.cache_dir)
        self._attention = CheckedAttention(Backends.for_device(config.model.attention, self._mesh.devices.flat[0]))
        self._grouped_matmul = tune_grouped_matmul(config, model, self._mesh)
        # Read the weights now, while the caller can still fall back from a corrupt checkpoint.
        abstract = AbstractModel(model)
        given = place_weights(weights, abstract, self._mesh, source.vocab_size)
        absent = {name: array for name, array in abstract.abstract(self._mesh).items() if name not in given}
        params = given | {name: jnp.zeros(array.shape, device=array.sharding) for name, array in absent.items()}
        self._get_params = lambda: params

    def steps(self, fields: Mapping[str, Field], rows: int | None = None) -> StepFunctions:
        """Return the step functions for batches with these fields."""
        train = self.config.train.model_copy(update={"batch_size": rows or self.config.train.batch_size})
        fields = {**fields, ROW_KEYS: Field((2,), "uint32"), ROW_SOURCES: Field(())}
        config = self.config.model_copy(update={"train": train})
        return get_steps(config, self.model, fields, self._mesh, self._attention, self._grouped_matmul)

    def run_batches(
        self, steps: StepFunctions, compiled: jax.stages.Compiled, batches: Iterable[Arrays]
    ) -> Iterator[Any]:
        """Yield each batch's result on the host, while the devices work on the next batch."""
        rows = steps.config.batch_size
        blank = {ROW_KEYS: np.zeros((rows, 2), np.uint32), ROW_SOURCES: np.zeros(rows, np.int32)}
        params, pending = self._get_params(), list[Any]()
        for batch in track(batches):
            pending.append(compiled(params, place_batch(blank | batch, self._mesh)))
            if len(pending) > 1:
                yield jax.device_get(pending.pop(0))
        yield from jax.device_get(pending)

    def run_pieces(
        self, forward: Forward, pieces: Iterable[ExamplePiece], fields: Mapping[str, Field], along: str = "inputs"
    ) -> Iterator[PieceOutput]:
        """Pack pieces into rows, and yield the output of `forward` for each piece, in any order."""
        steps, compiled = self._forward(forward, tuple(fields.items()))
        rows, size = pack_pieces(pieces, fields), steps.config.batch_size
        waiting: list[list[list[ExamplePiece]]] = []

        def batches() -> Iterator[Arrays]:
            while batch_rows := list(islice(rows, size)):
                waiting.append(batch_rows)
                yield rows_to_arrays(batch_rows + [[]] * (size - len(batch_rows)), fields)

        for outputs in self.run_batches(steps, compiled, batches()):
            yield from split_outputs(waiting.pop(0), outputs, along)

    def _compile_forward(self, forward: Forward, fields: tuple[tuple[str, Field], ...]) -> tuple[StepFunctions, Any]:
        scale = self.config.data.seq_len // dict(fields)["inputs"].shape[0]
        steps = self.steps(dict(fields), self.config.train.batch_size * max(scale, 1))
        return steps, steps.compile_forward(forward)
