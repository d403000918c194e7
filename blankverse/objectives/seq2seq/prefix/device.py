"""The batch says all that differs from span corruption and from causal LM."""

from blankverse.objectives.causal.clm.device import CausalDevice
from blankverse.objectives.seq2seq.span.device import SpanDevice


class PrefixDevice(SpanDevice):
    term = "prefix"
    exports_settings = True


class PrefixDecoderDevice(CausalDevice):
    term = "prefix"
