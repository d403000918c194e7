"""The host's part is masking, with ELECTRA's shares. The replacements are sampled on the device."""

from typing import ClassVar, Literal

from blankverse.configs.effects import only
from blankverse.configs.settings import Fraction, Positive
from blankverse.objectives.masked.mlm.host import MlmHost
from blankverse.objectives.masked.mlm.settings import MlmSettings


class RtdSettings(MlmSettings):
    # A generator that is narrower than the embeddings needs the head's dense layer anyway.
    conditions: ClassVar = {"model.head_dense": (only("objective.generator_size", 1),)}

    mask_share: Fraction = 0.85
    """The chance that a selected token becomes MASK in the generator's input."""
    random_share: Fraction = 0.0
    """The chance that it becomes a random ordinary token there. Otherwise it stays."""
    generator_size: Positive = 0.25
    """The generator's width, as a share of the discriminator's."""
    discriminator_weight: Positive = 50.0
    """The factor of the discriminator's mean loss."""
    sharing: Literal["tied", "disentangled"] = "tied"
    """`disentangled` is DeBERTa-v3's: the discriminator trains only offsets to the generator's embeddings."""


class RtdHost(MlmHost):
    settings_schema = RtdSettings
    device_half = "blankverse.objectives.masked.rtd.device:RtdDevice"
