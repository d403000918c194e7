"""Losses and metrics that arise inside a model, such as a router's balance loss, and how they reach the step.

A block returns them, its stack passes them to the context's collector, and the train step adds them to the objective's
loss. So no objective knows of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jaxtyping import Array, Float


class Ratio(NamedTuple):
    """A mean that has not been divided yet, so that those of several batches can be added.

    Attributes:
        total: The sum of the values.
        divisor: Their count.
    """

    total: Float[Array, ""]
    divisor: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Auxiliary:
    """What a block returns beside its hidden states.

    Attributes:
        losses: Weighted sums over the rows' real tokens. The step divides them by the real tokens of the global batch,
            so gradient accumulation and sharding change only the rounding.
        metrics: Ratios that are only logged.
        expert_load: In a layer of experts, the number of real tokens that chose each.
    """

    losses: dict[str, Float[Array, ""]] = field(default_factory=dict)
    metrics: dict[str, Ratio] = field(default_factory=dict)
    expert_load: Float[Array, " experts"] | None = None


class AuxiliaryCollector:
    """Accumulates the auxiliary outputs of one traced forward pass."""

    def __init__(self) -> None:
        self.losses: dict[str, Array] = {}
        self.metrics: dict[str, Ratio] = {}
        self.expert_loads: dict[str, Array] = {}

    def add(self, layers: Mapping[int, Auxiliary], scopes: Sequence[str]) -> None:
        """Sum each loss over the layers, and keep each layer's metrics under `NAME/SCOPE.LAYER`."""
        for index, auxiliary in layers.items():
            for name, total in auxiliary.losses.items():
                self.losses[name] = self.losses.get(name, 0.0) + total
            layer = ".".join([*scopes, str(index)])
            self.metrics |= {f"{name}/{layer}": ratio for name, ratio in auxiliary.metrics.items()}
            if auxiliary.expert_load is not None:
                self.expert_loads[layer] = self.expert_loads.get(layer, 0.0) + auxiliary.expert_load
