"""The hidden states of a frozen model, and ways to combine them across layers and tokens."""

import functools
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blankverse import plugins
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import ExamplePiece, sequence_fields
from blankverse.errors import UserError
from blankverse.inference.runner import Runner, row_length
from blankverse.models.backbones import Decoder, Encoder
from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, tokens_of
from blankverse.storage.files import check_version, read_json

Pooling = Literal["mean", "first", "last"]
States = Float[np.ndarray, "vectors layers width"]

PROBE_FILE = "probe.json"
PROBE_VERSION = 1


@dataclass(frozen=True)
class LayerSelection:
    """Some of a model's layers. Layer 0 is the embeddings, and the last layer includes the stack's final norm."""

    indices: tuple[int, ...]
    mix: tuple[float, ...] | None = None
    """A weight for each layer. If None, the layers are concatenated."""

    @classmethod
    def parse(cls, spec: str, depth: int) -> "LayerSelection":
        """Parse the value of `--layers`."""
        layers = tuple(range(depth + 1))
        if spec == "all":
            return cls(layers)
        if spec.startswith("mix:"):
            return cls(layers, _read_mix(Path(spec.removeprefix("mix:")).expanduser() / PROBE_FILE, len(layers)))
        if match := re.fullmatch(r"last([1-9]\d*)?", spec):
            return cls(layers[-int(match[1] or 1) :])
        numbers = list(map(int, spec.split(","))) if re.fullmatch(r"-?\d+(,-?\d+)*", spec) else []
        if not numbers or not all(-len(layers) <= number <= depth for number in numbers):
            raise UserError(
                f"--layers {spec} is not valid. Pass numbers from 0 to {depth}, as in 0,{depth}; "
                "or last, last4, all, or mix:DIR with the folder of a probe."
            )
        return cls(tuple(layers[number] for number in numbers))

    def combine(self, states: States) -> Float[np.ndarray, "vectors features"]:
        """Concatenate or mix the states of the selected layers."""
        if self.mix is None:
            return states.reshape(len(states), states.shape[1] * states.shape[2])
        return np.einsum("vlw,l->vw", normalize(states), np.array(self.mix, np.float32))


def normalize(states: States) -> States:
    """Normalize each state before mixing, since layers differ in scale by orders of magnitude."""
    centered = states - states.mean(-1, keepdims=True)
    return centered / np.sqrt(np.square(centered).mean(-1, keepdims=True) + 1e-12)


def pool(states: States, pooling: Pooling) -> States:
    return states.mean(0, keepdims=True) if pooling == "mean" else states[:1] if pooling == "first" else states[-1:]


class StateReader:
    """Computes the hidden states of some of a model's layers. An encoder-decoder uses only its encoder."""

    def __init__(self, pretrained: PretrainedModel, config: Config, layers: Sequence[int]) -> None:
        model = _Backbone(None, config.sized_model(), config.model.vocab_size(pretrained.vocab_size))
        self._runner, self._forward = Runner(pretrained, config, model), functools.partial(_stack_states, layers)

    def __call__(self, pieces: Sequence[ExamplePiece]) -> Iterator[tuple[ExamplePiece, States]]:
        """Yield each piece with its states, in roughly the given order."""
        length = row_length(max(len(piece.arrays["inputs"]) for piece in pieces), self._runner.config.data.seq_len)
        fields = sequence_fields(length) | ({"types": Field((length,))} if "types" in pieces[0].arrays else {})
        results = self._runner.run_pieces(self._forward, pieces, fields)
        return ((piece, outputs["states"]) for piece, outputs in results)


class _Backbone(DeviceHalf):
    """A backbone with no head and no loss."""

    def __init__(self, settings: Any, model: ModelConfig, vocab_size: int) -> None:
        if model.is_transformer:
            self.backbone = (Decoder if model.stack == "decoder" else Encoder)(model, vocab_size)
        elif path := plugins.STACKS[model.stack].backbone:
            self.backbone = pkgutil.resolve_name(path)(model, vocab_size)
        else:
            raise UserError(f"model.stack={model.stack} has no hidden states to read. `export` gives its word vectors.")

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {}

    def losses(self, batch: Batch, context: Context) -> Losses:
        return Losses({})

    def flops(self, fields: Mapping[str, Field]) -> float:
        return 0.0


def _stack_states(layers: Iterable[int], model: Any, batch: Batch, context: Context) -> dict[str, Array]:
    states = model.backbone.hidden_states(tokens_of(batch), context)
    return {"states": jnp.stack([states[layer] for layer in layers], axis=2).astype(jnp.float32)}


def _read_mix(path: Path, layers: int) -> tuple[float, ...]:
    stored = read_json(path)
    try:
        check_version(stored, PROBE_VERSION, path)
        mix = tuple(map(float, stored["mix"]))
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} has no layer mix. Run `blankverse probe` to learn one.") from None
    if len(mix) != layers:
        raise UserError(f"{path} mixes {len(mix)} layers, but this model has {layers}. Probe this model.")
    return mix
