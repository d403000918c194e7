"""The keys of config.json for RoPE and sliding windows, which several families share."""

import math
from collections.abc import Sequence
from typing import Any

from blankverse.configs.equivalence import infer_global_layers
from blankverse.configs.model import ModelConfig, expand_pattern
from blankverse.errors import UserError
from blankverse.huggingface.families.family import Json, check_fixed_options, unsupported_error

_LAYER_TYPES = ("full_attention", "sliding_attention")
_FREQUENCY_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


def write_rope(model: ModelConfig) -> dict[str, Any]:
    """Return the RoPE keys of transformers 4. Version 5 reads them too, but 4 silently ignores `rope_parameters`."""
    if model.rope_scaling == "none":
        return {"rope_theta": model.rope_theta}
    scaling: dict[str, Any] = {"rope_type": model.rope_scaling, "factor": model.rope_factor}
    if model.rope_scaling in _FREQUENCY_KEYS:
        scaling["original_max_position_embeddings"] = model.rope_original_positions
        scaling |= dict(zip(_FREQUENCY_KEYS[model.rope_scaling], model.rope_blend, strict=True))
    return {"rope_theta": model.rope_theta, "rope_scaling": scaling}


def read_rope(config: Json, default_theta: float = 10_000.0) -> dict[str, Any]:
    """Read the RoPE settings in the form of either transformers 4 or 5."""
    parameters = config.get("rope_parameters") or {}
    rope = {**config, **(config.get("rope_scaling") or parameters)}
    kind = read_rope_type(rope)
    if kind not in ("default", "linear", *_FREQUENCY_KEYS):
        raise unsupported_error("rope_type", kind)
    check_fixed_options(rope, {"partial_rotary_factor": 1})
    settings = {"rope_theta": rope.get("rope_theta", default_theta)}
    if kind != "default":
        settings |= {"rope_scaling": kind, "rope_factor": rope.get("factor")}
    if kind in _FREQUENCY_KEYS:
        name = "original_max_position_embeddings"
        original = config.get(name) or rope.get(name) or rope.get("max_position_embeddings")
        bounds = (rope.get(name) or default for name, default in zip(_FREQUENCY_KEYS[kind], (1.0, 32.0), strict=True))
        settings |= {"rope_original_positions": original, "rope_turns": tuple(bounds)}
    if kind == "yarn":
        settings["rope_factor"] = rope.get("factor") or rope.get("max_position_embeddings", 0) / original
        _check_yarn(rope, settings["rope_factor"])
    if parameters.get("rope_theta", settings["rope_theta"]) != settings["rope_theta"]:
        raise UserError("rope_scaling hides the rope_theta in rope_parameters from transformers. Merge the two.")
    return settings


def read_rope_by_layer_type(config: Json, default_theta: float, default_window_theta: float) -> dict[str, Any]:
    """Read the RoPE settings of a class that scales only its global layers, and has a base for each kind of layer."""
    by_type = config.get("rope_parameters") or {}
    full, sliding = (by_type.get(kind) or {} for kind in _LAYER_TYPES)
    if read_rope_type(sliding) != "default":
        raise unsupported_error("rope_parameters.sliding_attention.rope_type", read_rope_type(sliding))
    scaling = {**full, **(config.get("rope_scaling") or {})}
    settings = read_rope({**config, "rope_parameters": None, "rope_scaling": scaling}, default_theta)
    return settings | {"window_rope_theta": sliding.get("rope_theta", default_window_theta)}


def read_rope_type(rope: Json) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _check_yarn(rope: Json, factor: float) -> None:
    """Refuse options that depart from the YaRN paper. Only their effect matters, not how they are written."""
    if not rope.get("truncate", True):
        raise unsupported_error("truncate", rope["truncate"])

    def scale(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        key, given = "attention_factor", rope["attention_factor"]
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        key, given = "mscale_all_dim", scale(rope["mscale"]) / scale(rope["mscale_all_dim"])
    else:
        return
    if not math.isclose(given, scale(), rel_tol=1e-6):
        raise unsupported_error(key, rope[key])


def read_layer_types(config: Json, default: Sequence[bool], window: int | None) -> dict[str, Any]:
    """Read the sliding window settings. `default` marks the windowed layers if the config has no `layer_types`."""
    types = config.get("layer_types")
    if not set(types or ()) <= set(_LAYER_TYPES):
        raise unsupported_error("layer_types", types)
    windowed = tuple(default if types is None else (one == "sliding_attention" for one in types))
    if window is None or not any(windowed):
        return {"window": None, "global_every": None, "global_first": 0, "window_pattern": None}
    return {"window": window} | infer_global_layers(windowed)


def write_layer_types(model: ModelConfig) -> list[str]:
    return [_LAYER_TYPES[is_windowed] for is_windowed in model.windowed_layers(model.layers)]


def read_causal_windows(config: Json, default_pattern: str, layers: int) -> dict[str, Any]:
    """Read `layer_types` and `sliding_window`, whose size includes the query itself."""
    size = config.get("sliding_window", 4096)
    return read_layer_types(config, expand_pattern(default_pattern, "L", layers), size and size - 1)


def write_causal_windows(model: ModelConfig) -> dict[str, Any]:
    # These classes build the window's mask even if no layer uses it, so they need some size.
    return {"sliding_window": (model.window or 4095) + 1, "layer_types": write_layer_types(model)}
