"""One loss over all targets, which the log also has for each denoiser."""

import jax
import jax.numpy as jnp

from blankverse.configs.model import ModelConfig
from blankverse.models.auxiliary import Ratio
from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses
from blankverse.objectives.seq2seq.prefix.device import PrefixDecoderDevice
from blankverse.objectives.seq2seq.span.device import SpanDevice
from blankverse.objectives.seq2seq.ul2.host import Ul2Settings


class _ByDenoiser(DeviceHalf):
    term = "ul2"

    def __init__(self, settings: Ul2Settings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)  # type: ignore[safe-super]
        self.names = tuple(one.name for one in settings.denoisers)

    def losses(self, batch: Batch, context: Context) -> Losses:
        losses = super().losses(batch, context)  # type: ignore[safe-super]
        by_row = losses.by_row["ul2"], jax.vmap(self.counts)(batch)["ul2"]
        parts = {
            f"ul2_loss/{name}": Ratio(*(jnp.sum(values, where=batch["denoisers"] == at) for values in by_row))
            for at, name in enumerate(self.names)
        }
        return losses | Losses({}, parts)


class Ul2Device(_ByDenoiser, SpanDevice):
    exports_settings = True


class Ul2DecoderDevice(_ByDenoiser, PrefixDecoderDevice):
    pass
