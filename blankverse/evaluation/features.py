"""A frozen model's hidden states, and the ways to make one vector of several."""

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

PROBE_FILE, PROBE_VERSION = "probe.json", 1


@dataclass(frozen=True)
class Layers:
    """Layer 0 is the embeddings, and the last has the stack's final norm."""

    chosen: tuple[int, ...]
    mix: tuple[float, ...] | None = None
    """A weight for each. Without it they are joined end to end."""

    @classmethod
    def named(cls, name: str, depth: int) -> "Layers":
        every = tuple(range(depth + 1))
        if name.startswith("mix:"):
            return cls(every, _learned_mix(Path(name.removeprefix("mix:")).expanduser() / PROBE_FILE, len(every)))
        if name == "all" or re.fullmatch(r"last([1-9]\d*)?", name):
            return cls(every if name == "all" else every[-int(name.removeprefix("last") or 1) :])
        if not re.fullmatch(r"-?\d+(,-?\d+)*", name) or not all(
            -depth - 1 <= int(one) <= depth for one in name.split(",")
        ):
            raise UserError(
                f"--layers {name} is not understood. Give numbers from 0 to {depth}, as in 0,{depth}; "
                "or last, last4, all, or mix:DIR with the folder of a probe."
            )
        return cls(tuple(every[int(one)] for one in name.split(",")))

    def gather_and_broadcast(self, states: States) -> Float[np.ndarray, "vectors features"]:
        """From the chosen layers' states."""
        if self.mix is None:
            return states.reshape(len(states), states.shape[1] * states.shape[2])
        return np.einsum("vlw,l->vw", normalised(states), np.array(self.mix, np.float32))


def normalised(states: States) -> States:
    """Normalize each state before mixing, since layers differ in scale by orders of magnitude."""
    centred = states - states.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-12)


def pooled(states: States, pooling: Pooling) -> States:
    return states.mean(0, keepdims=True) if pooling == "mean" else states[:1] if pooling == "first" else states[-1:]


def hidden_states(
    source: PretrainedModel, config: Config, pieces: Sequence[ExamplePiece], layers: Layers
) -> Iterator[tuple[ExamplePiece, States]]:
    """For each position of each piece, in nearly their order. An encoder-decoder gives its encoder's."""
    runner = Runner(source, config, _Backbone(None, config.sized_model(), config.model.vocab_size(source.vocab_size)))
    length = row_length(max(len(piece.arrays["inputs"]) for piece in pieces), config.data.seq_len)
    fields = sequence_fields(length) | ({"types": Field((length,))} if "types" in pieces[0].arrays else {})
    answers = runner.run_pieces(functools.partial(_states, layers.chosen), pieces, fields)
    return ((piece, outputs["states"]) for piece, outputs in answers)


class _Backbone(DeviceHalf):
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


def _states(layers: Iterable[int], model: Any, batch: Batch, context: Context) -> dict[str, Array]:
    states = model.backbone.hidden_states(tokens_of(batch), context)
    return {"states": jnp.stack([states[layer] for layer in layers], axis=2).astype(jnp.float32)}


def _learned_mix(path: Path, layers: int) -> tuple[float, ...]:
    stored = read_json(path)
    try:
        check_version(stored, PROBE_VERSION, path)
        mix = tuple(map(float, stored["mix"]))
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} has no mix. `blankverse probe` learns one.") from None
    if len(mix) != layers:
        raise UserError(f"{path} mixes {len(mix)} layers, and this model has {layers}. Probe this model.")
    return mix
