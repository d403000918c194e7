"""Which settings decide what a model computes, and in which of them two models differ."""

import json
from collections.abc import Mapping
from typing import Any

from blankverse.configs.effects import find_disabling_key
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config

_NOT_IN_THE_FORWARD_PASS = ("preset", "init", "init_std", "init_positions", "min_vocab_size")


def describe_computation(model: ModelConfig) -> dict[str, Any]:
    """The settings that decide the logits, spelled out. Two models with the same compute the same."""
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
    # Without a table of positions, `max_positions` only states a context length.
    left_out = {*_NOT_IN_THE_FORWARD_PASS, *(() if model.positions == "learned" else ("max_positions",))}
    config = Config.model_construct(model=model)
    return {
        key: value
        for key, value in settings.items()
        if key not in left_out and not find_disabling_key(config, f"model.{key}")
    }


def infer_global_layers(windowed: tuple[bool, ...]) -> dict[str, Any] | None:
    """The plainest settings under which just these layers keep to the window, if there are any."""
    for every in (None, *range(2, len(windowed))):
        for first in range(windowed.index(True) + 1):
            settings: dict[str, Any] = {"global_first": first, "global_every": every}
            if ModelConfig.model_construct(window=1, **settings).windowed_layers(len(windowed)) == windowed:
                return settings
    return None


def diff_models(model: ModelConfig, other: ModelConfig) -> dict[str, Any]:
    """The settings, with the values of `other`, in which two models compute differently."""
    ours, theirs = describe_computation(model), describe_computation(other)
    changed = {key: theirs[key] for key in theirs if key in ours and ours[key] != theirs[key]}
    # A setting that only one of them reads says nothing more, unless it is all that differs.
    changed = changed or {key: getattr(other, key) for key in sorted(ours.keys() ^ theirs.keys())}
    # A setting that was left to follow another is no news once that other is named.
    named = {key: value for key, value in changed.items() if getattr(model, key) != getattr(other, key)}
    return named or changed


def format_settings(settings: Mapping[str, Any]) -> str:
    """As overrides."""
    return ", ".join(
        f"model.{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    )
