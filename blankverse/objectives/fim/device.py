"""The batch says all that differs from causal LM."""

from blankverse.objectives.causal.device import CausalDevice


class FimDevice(CausalDevice):
    term = "fim"
    exports_settings = True
