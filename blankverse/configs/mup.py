"""The settings under `mup`, which let hyperparameters that were tuned on a small model hold for a large one."""

from typing import Annotated

from blankverse.configs.effects import unless
from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count, Positive, Settings

RELATIVE_OPTIMIZERS = ("adafactor", "lamb")
"""The optimizers whose updates are in proportion to each tensor's size."""

_MUP = unless("mup.base_width", None)
_NO_MULTIPLIERS = ("zero_centered_norm", "scale_embeddings", "attention_scale_width")


class MupConfig(Settings):
    base_width: Count | None = None
    """The `model.width` at which the hyperparameters were tuned. It turns on [muP](runs.md#hyperparameter-transfer)."""
    base_layers: Annotated[Count | None, _MUP] = None
    """The `model.layers` at which they were tuned. It adds CompleteP's scaling with depth."""
    attention_multiplier: Annotated[Positive, _MUP] = 1.0
    """A factor on the attention scores, which muP divides by the head width and not by its square root."""

    def check(self, model: ModelConfig, optimizer: str) -> None:
        """Raise `ValueError` for a model or an optimizer to which muP's rules do not apply."""
        if self.base_width is None:
            return
        if not model.is_transformer:
            raise ValueError(f"mup.base_width is for Transformers, not model.stack={model.stack}. Leave it out")
        # These would undo a multiplier that is folded into a weight, or add a factor that grows with the width.
        obstacles = {"norm_position": model.norm_position in ("sandwich", "output")}
        obstacles |= {key: bool(getattr(model, key)) for key in _NO_MULTIPLIERS}
        if key := next((key for key, is_set in obstacles.items() if is_set), None):
            raise ValueError(f"mup.base_width has no rule for this model.{key}. Leave out one of the two")
        if optimizer in RELATIVE_OPTIMIZERS:
            raise ValueError(
                f"mup.base_width cannot scale optimizer.name={optimizer}, whose updates follow each tensor's size. "
                "Use adamw, stable-adamw or muon"
            )
