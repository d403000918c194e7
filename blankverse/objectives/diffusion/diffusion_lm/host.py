"""The host draws each row's step. The noise is added on the device, to vectors that only it has."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Float

from blankverse.configs.settings import Count
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import RawRows
from blankverse.objectives.diffusion.host import DiffusionHost, DiffusionSettings, Flags, PerRow
from blankverse.objectives.packing import Rows


class DiffusionLmSettings(DiffusionSettings):
    ignores = ("model.head_activation", "model.head_dense", "model.scale_output", "train.z_loss")

    vector_width: Count = 16
    """Of the word vectors that are diffused."""
    timesteps: Annotated[Count, pydantic.Field(ge=2, le=5000)] = 2000
    """Steps from those to pure noise."""

    @property
    def levels(self) -> Float[np.ndarray, " timesteps"]:
        """The noise's share of the variance after each step, by the square-root schedule."""
        signal = 1 - np.sqrt(np.arange(self.timesteps + 1) / self.timesteps + 1e-4)
        return 1 - np.cumprod(np.maximum(signal[1:] / signal[:-1], 1e-3))  # The formula's last value is negative.


class DiffusionLmHost(DiffusionHost):
    settings_schema = DiffusionLmSettings
    device_half = "blankverse.objectives.diffusion.diffusion_lm.device:DiffusionLmDevice"
    settings: DiffusionLmSettings

    @property
    def noise_fields(self) -> Mapping[str, Field]:
        return {"is_first_step": Field((), "bool")}

    def noised(self, rows: RawRows, ids: Rows, scored: Flags, draws: PerRow) -> Mapping[str, Any]:
        steps, inputs = (draws * self.settings.timesteps).astype(np.intp), np.where(scored, self.tokenizer["mask"], ids)
        return {"inputs": inputs, "noise_level": self.settings.levels[steps], "is_first_step": steps == 0}
