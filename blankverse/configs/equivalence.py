"""The settings that determine what a model computes, and the differences between two models."""

import json
from collections.abc import Mapping
from typing import Any

from blankverse.configs.effects import find_disabling_key
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config

_NOT_IN_FORWARD_PASS = ("preset", "init", "init_std", "init_positions", "min_vocab_size")


def describe_computation(model: ModelConfig) -> dict[str, Any]:
    """Return the settings that determine the logits, in a canonical form in which equivalent models are equal."""
    pattern = model.window_pattern
    if model.is_transformer:
        model = model.model_copy(update=(infer_global_layers(pattern) or {}) if any(pattern) else {"window": None})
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
    }
    # Without a table of positions, `max_positions` only declares a context length.
    excluded = {*_NOT_IN_FORWARD_PASS, *(() if model.positions == "learned" else ("max_positions",))}
    config = Config.model_construct(model=model)
    return {
        key: value
        for key, value in settings.items()
        if key not in excluded and not find_disabling_key(config, f"model.{key}")
    }


def infer_global_layers(windowed: tuple[bool, ...]) -> dict[str, Any] | None:
    """Return the simplest settings under which exactly the marked layers use the sliding window, if any exist."""
    for every in (None, *range(2, len(windowed))):
        for first in range(windowed.index(True) + 1):
            settings: dict[str, Any] = {"global_first": first, "global_every": every}
            if ModelConfig.model_construct(window=1, **settings).windowed_layers(len(windowed)) == windowed:
                return settings
    return None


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
