"""The batch says all that differs from span corruption and from causal LM."""

from blankverse.objectives.causal.clm.device import CausalDevice
from blankverse.objectives.seq2seq.span.device import SpanDevice


class Text2TextDevice(SpanDevice):
    term = "text2text"
    exports_settings = True


class Text2TextDecoderDevice(CausalDevice):
    term = "text2text"
    exports_settings = True
