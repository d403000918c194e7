"""Causal LM, with the middles' loss in the log. The batch says all else that differs."""

import jax.numpy as jnp

from blankverse.models.auxiliary import Ratio
from blankverse.models.logits import CrossEntropy
from blankverse.objectives.causal.clm.device import CausalDevice
from blankverse.objectives.device_half import Batch


class FimDevice(CausalDevice):
    term = "fim"
    exports_settings = True

    def more_metrics(self, sums: CrossEntropy, batch: Batch) -> dict[str, Ratio]:
        if (in_middle := batch.get("in_middle")) is None:
            return {}
        return {f"{self.term}_loss/middle": Ratio(jnp.sum(sums.by_position, where=in_middle), in_middle.sum())}
