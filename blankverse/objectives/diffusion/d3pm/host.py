"""Each row draws one of the steps, whose term stands for all of them. After the last, the prior's term is nil."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from blankverse.configs.settings import Count, NonNegative
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import RawRows
from blankverse.objectives.diffusion.host import DiscreteHost, DiscreteSettings, Flags, PerRow
from blankverse.objectives.diffusion.schedules import SCHEDULES
from blankverse.objectives.packing import Rows


class D3pmSettings(DiscreteSettings):
    transition: Literal["absorbing", "uniform"] = "absorbing"
    """Noise is MASK, or any token of the tokenizer."""
    timesteps: Count = 1000
    """Steps from clean text to pure noise."""
    clean_weight: NonNegative | None = None
    """The factor of the clean tokens' cross-entropy, which is added to the bound. Unset: 0.01, or 0 for `uniform`."""
    time_input: bool = True
    """The network is told the noise level. Without that, an absorbing model exports as a masked LM."""


class D3pmHost(DiscreteHost):
    settings_schema = D3pmSettings
    device_half = "blankverse.objectives.diffusion.d3pm.device:D3pmDevice"
    settings: D3pmSettings
    for_the_bound: ClassVar[Mapping[str, Any]] = {"clean_weight": 0.0}

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        share = Field((), "float32")
        if self.settings.transition == "absorbing":
            return {"weights": Field((self.seq_len,), "float32"), "mask_id": Field(()), "clean_weight": share}
        return {"previous_level": share, "step_rate": share, "classes": Field(()), "clean_weight": share}

    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        settings, is_absorbing = self.settings, self.settings.transition == "absorbing"
        done = np.floor(draws * settings.timesteps)
        before, after = SCHEDULES[settings.schedule].level(np.array([done, done + 1]) / settings.timesteps)
        is_noise = scored & (rows.uniform("masks", self.seq_len) < after[:, None])
        clean_weight = 0.01 * is_absorbing if settings.clean_weight is None else settings.clean_weight
        shared = {"noise_level": after, "clean_weight": clean_weight}
        if is_absorbing:
            # A step's KL is the cross-entropy at each mask, times the chance that this step made it.
            weights, mask = is_noise * (settings.timesteps * (1 - before / after))[:, None], self.tokenizer["mask"]
            return shared | {"inputs": np.where(is_noise, mask, ids), "weights": weights, "mask_id": mask}
        noise = (rows.uniform("replacement", self.seq_len) * len(self.tokenizer)).astype(np.int32)
        step = {"previous_level": before, "step_rate": (after - before) / (1 - before), "classes": len(self.tokenizer)}
        return shared | step | {"inputs": np.where(is_noise, noise, ids)}
