"""Score entropy, through the chunked cross-entropy.

At a mask, the true ratios add up to r = (1 - level) / level. The network's are r * exp(logit) / classes, with the sum
r * Z. Then the score entropy is r * (cross-entropy + Z - 1 - ln Z), and the rate of noise times r is MDLM's weight.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array

from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch, Losses, softmax_losses
from blankverse.objectives.diffusion.mdlm.device import MdlmDevice


class SeddDevice(MdlmDevice):
    term = "sedd"

    def losses(self, batch: Batch, context: Context) -> Losses:
        logits = self.predict(batch, context).shifted(-math.log(self.head.vocab_size - 1))
        sums = logits.cross_entropy(batch["targets"], batch["weights"], context.z_loss, _off_normal)
        return softmax_losses(self.term, sums, batch["weights"].sum(), context)


def _off_normal(log_z: Array) -> Array:
    return jnp.expm1(log_z) - log_z
