"""The settings that change when a model is converted to another stack, by `model.init_from` or by a phase."""

from typing import Any

STACK_SETTINGS: dict[str, dict[str, Any]] = {
    "encoder": {"stack": "encoder", "preset": "eurobert", "head_dense": False},
    "decoder": {"stack": "decoder", "preset": "llama"},
    "encoder-decoder": {"stack": "encoder-decoder", "preset": "t5gemma"},
}
"""A converted model has a value for every other key, so its preset only selects the heads and the class to export to.

An encoder gets no dense layer in its head, so that the decoder's output projection still applies.
"""
