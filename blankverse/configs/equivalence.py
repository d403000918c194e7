"""The settings that determine what a model computes, and the differences between two models."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from blankverse.configs.effects import find_disabling_key
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config

Item = TypeVar("Item")

_NOT_IN_FORWARD_PASS = ("preset", "init", "init_std", "init_positions", "min_vocab_size")


def describe_computation(model: ModelConfig) -> dict[str, Any]:
    """Return the settings that determine the logits, in a canonical form in which equivalent models are equal."""
    if model.is_transformer:
        windowed = model.is_windowed
        patterns = infer_global_layers(windowed) if any(windowed) else {"window": None}
        patterns |= infer_rope_pattern(model.rotary_layers(len(windowed)))
        model = model.model_copy(update=patterns | {"expert_width": model.expert_size})
    settings = model.architecture() | {
        "decoder_layers": model.num_decoder_layers,
        "kv_heads": model.num_kv_heads,
        "head_width": model.head_size,
        "ffn_width": model.ffn_size,
        "embedding_width": model.embedding_size,
        "attention_bias": model.attention_biases,
        "head_activation": model.head_activation or model.activation,
        "rope_turns": model.rope_blend,
        "window_rope_theta": model.window_rope_theta or model.rope_theta,
        "encoder_window": model.encoder_window or model.window,
        "attention_scale_width": model.attention_scale_width or model.head_size,
    }
    # Without a table of positions, `max_positions` only declares a context length.
    excluded = {*_NOT_IN_FORWARD_PASS, *(() if model.positions == "learned" else ("max_positions",))}
    config = Config.model_construct(model=model)
    return {
        key: value
        for key, value in settings.items()
        if key not in excluded and not find_disabling_key(config, f"model.{key}")
    }


def infer_global_layers(windowed: tuple[bool, ...]) -> dict[str, Any]:
    """Return the simplest settings under which exactly the marked layers use the sliding window."""
    for every in (None, *range(2, len(windowed))):
        for first in range(windowed.index(True) + 1):
            settings: dict[str, Any] = {"global_first": first, "global_every": every, "window_pattern": None}
            if ModelConfig.model_construct(window=1, **settings).windowed_layers(len(windowed)) == windowed:
                return settings
    pattern = "".join("L" if is_local else "G" for is_local in shortest_cycle(windowed))
    return {"global_first": 0, "global_every": None, "window_pattern": pattern}


def infer_rope_pattern(rotary: Sequence[bool]) -> dict[str, Any]:
    """Return the simplest setting under which exactly the marked layers use RoPE."""
    pattern = "".join("R" if is_rotary else "N" for is_rotary in shortest_cycle(rotary))
    return {"rope_pattern": None if pattern == "R" else pattern}


def shortest_cycle(items: Sequence[Item]) -> Sequence[Item]:
    """Return the shortest prefix that gives the items when it is repeated."""
    return next(items[:size] for size in range(1, len(items) + 1) if items[size:] == items[:-size])


def diff_models(model: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """Return the settings in which two models compute differently, with the values of `other`."""
    before, after = describe_computation(model), describe_computation(other)
    changed = {key: after[key] for key in after if key in before and before[key] != after[key]}
    # A setting that only one of them reads is reported only if nothing else differs.
    changed = changed or {key: getattr(other, key) for key in sorted(before.keys() ^ after.keys())}
    # Omit a setting that differs only because it defaults to another one that is reported.
    named = {key: value for key, value in changed.items() if getattr(model, key) != getattr(other, key)}
    return named or changed


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format model settings as command-line overrides."""
    return ", ".join(
        f"model.{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    )
