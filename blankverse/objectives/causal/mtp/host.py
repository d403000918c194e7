"""The batch is that of causal LM, or of FIM. The device finds the further targets in it."""

from typing import Literal, Self

import pydantic

from blankverse.configs.settings import Count, Fraction, NonNegative
from blankverse.errors import UserError
from blankverse.objectives.causal.fim.host import FimHost, RowFimSettings


class MtpSettings(RowFimSettings):
    fim_rate: Fraction | None = None
    """Set it to train on rearranged texts too."""
    heads: Literal["parallel", "sequential"] = "parallel"
    """Meta's, which stand beside the last block, or DeepSeek-V3's, each of which reads the one before and its token."""
    depth: Count = 3
    """Tokens that are predicted beyond the next one, each by a block of its own."""
    weight: NonNegative | None = None
    """The factor of each parallel head's loss, or of the sequential modules' mean loss. Unset: 1, or 0.3."""
    final_weight: NonNegative | None = None
    """That factor after `weight_until`. Unset: `weight`."""
    weight_until: NonNegative | None = None
    """The last step with the first weight: a share of `train.steps` if under 1, else a number of steps."""

    @pydantic.model_validator(mode="after")
    def _schedule_is_whole(self) -> Self:
        if (self.final_weight is None) != (self.weight_until is None):
            raise ValueError("objective.final_weight and objective.weight_until go together. Set both")
        return self


class MtpHost(FimHost):
    settings_schema = MtpSettings
    device_half = "blankverse.objectives.causal.mtp.device:MtpDevice"

    @classmethod
    def check(cls, settings: MtpSettings, seq_len: int) -> None:
        if settings.depth >= seq_len:
            raise UserError(f"objective.depth={settings.depth} leaves no target in data.seq_len={seq_len}. Lower it.")
