"""With absorbing noise, SEDD's batch and its weights are MDLM's."""

from blankverse.objectives.diffusion.mdlm.host import MdlmHost, MdlmSettings


class SeddSettings(MdlmSettings):
    time_input: bool = True
    """The network is told the noise level. Without that, it exports as a masked LM."""


class SeddHost(MdlmHost):
    settings_schema = SeddSettings
    device_half = "blankverse.objectives.diffusion.sedd.device:SeddDevice"
