"""What each layer of a stack is and how it attends. Training and the KV cache both follow this plan."""

from collections.abc import Sequence
from typing import NamedTuple

from blankverse.configs.model import ModelConfig


class LayerGroup(NamedTuple):
    """Consecutive layers whose parameters have the same shapes, and so are stacked and can be scanned."""

    name: str
    """The stack's attribute that holds them. It is part of their parameters' names in checkpoints."""
    size: int
    config: ModelConfig


class AttentionPattern(NamedTuple):
    """The settings of self-attention that may differ between the layers of a group."""

    window: int | None
    rope_theta: float | None
    """None for a layer without RoPE."""
    is_rope_scaled: bool = True
    """Whether `model.rope_scaling` applies."""


class LayerPlan(NamedTuple):
    """One layer of a stack."""

    number: int
    """Its position in the stack, from 0."""
    group: str
    slot: int
    """Its index in the group's stacked parameters. Layers that share their parameters all have 0."""
    attention: AttentionPattern


def layer_groups(config: ModelConfig, depth: int) -> tuple[LayerGroup, ...]:
    """Divide a stack into groups: any dense layers before those with experts, and the rest."""
    dense = config.count_dense_layers(depth)
    first = [LayerGroup("dense_layers", dense, config.model_copy(update={"experts": None}))] if dense else []
    return (*first, LayerGroup("layers", depth - dense, config))


def plan_layers(config: ModelConfig, groups: Sequence[LayerGroup], *, causal: bool = True) -> tuple[LayerPlan, ...]:
    slots = [(group.name, 0 if config.shared_layers else slot) for group in groups for slot in range(group.size)]
    is_source = config.stack == "encoder-decoder" and not causal
    window = (is_source and config.encoder_window) or config.window
    layers = zip(config.windowed_layers(len(slots)), config.rotary_layers(len(slots)), strict=True)
    return tuple(
        LayerPlan(number, *slots[number], _attention_pattern(config, window if is_windowed else None, is_rotary))
        for number, (is_windowed, is_rotary) in enumerate(layers)
    )


def _attention_pattern(config: ModelConfig, window: int | None, is_rotary: bool) -> AttentionPattern:
    if not is_rotary:
        return AttentionPattern(window, None)
    if window is None:
        return AttentionPattern(None, config.rope_theta)
    return AttentionPattern(window, config.window_rope_theta or config.rope_theta, config.window_rope_scaling)
