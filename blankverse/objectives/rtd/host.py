"""The host's part is masking, with ELECTRA's shares. The replacements are sampled on the device."""

from blankverse.configs.settings import Positive, Share
from blankverse.objectives.mlm.host import MlmHost, MlmSettings


class RtdSettings(MlmSettings):
    mask_share: Share = 0.85
    """The chance that a selected token becomes MASK in the generator's input."""
    random_share: Share = 0.0
    """The chance that it becomes a random ordinary token there. Otherwise it stays."""
    generator_size: Positive = 0.25
    """The generator's width, as a share of the discriminator's."""
    discriminator_weight: Positive = 50.0
    """The factor of the discriminator's mean loss."""


class RtdHost(MlmHost):
    settings_schema = RtdSettings
    device_half = "blankverse.objectives.rtd.device:RtdDevice"
