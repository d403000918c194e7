"""The network predicts the clean token, and the exact posterior turns that into a step back."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.models.auxiliary import Ratio
from blankverse.models.context import Context
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, Losses, Scalar, row_losses
from blankverse.objectives.diffusion.d3pm.host import D3pmSettings
from blankverse.objectives.diffusion.mdlm.device import MdlmDevice

# In place of no noise before the first step, and of no survivor of the last, whose logarithms are not finite.
_ALMOST_NONE = 1e-7


class D3pmDevice(MdlmDevice):
    term = "d3pm"
    settings: D3pmSettings

    def __init__(self, settings: D3pmSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        if settings.transition == "uniform":
            self.noise = "uniform"
            self.export_obstacle = "objective.transition=uniform has no masks, so it makes no masked LM. Use absorbing."

    def losses(self, batch: Batch, context: Context) -> Losses:
        logits, scored = self.predict(batch, context), batch["scored"]
        clean_weights = scored * batch["clean_weight"][:, None]
        if self.settings.transition == "absorbing":
            weights = batch["weights"] + clean_weights
            sums = logits.cross_entropy(batch["targets"], weights, context.z_loss)
            bounds = sums.by_position * batch["weights"] / jnp.where(weights > 0, weights, 1)
            return Losses(
                {self.term: sums.loss}, {"d3pm_bound": Ratio(bounds.sum(), scored.sum())}, {self.term: sums.by_row}
            )
        step = (
            jnp.broadcast_to(batch[name][:, None], scored.shape) for name in ("previous_level", "step_rate", "classes")
        )
        divergences, clean_losses, log_z = logits.map(_uniform_losses, batch["targets"], batch["inputs"], *step)
        bounds = self.settings.timesteps * divergences * scored
        by_row = (bounds + clean_weights * clean_losses + scored * context.z_loss * jnp.square(log_z)).sum(axis=1)
        return row_losses(self.term, by_row, d3pm_bound=Ratio(bounds.sum(), scored.sum()))

    def possible(self, logits: Logits, batch: Batch) -> Logits:
        if self.settings.transition == "absorbing":
            return super().possible(logits, batch)
        return logits.only(lambda ids: ids < batch["classes"].max())


def blurred(log_chances: Array, level: Array, classes: Array | int) -> Array:
    """The log-chances of tokens after uniform noise of that level."""
    level = jnp.clip(level, _ALMOST_NONE, 1 - _ALMOST_NONE)
    return jnp.logaddexp(jnp.log1p(-level) + log_chances, jnp.log(level / classes))


def _uniform_losses(
    logits: Float[Array, " vocab"],
    clean: Int[Array, ""],
    noisy: Int[Array, ""],
    level: Scalar,
    rate: Scalar,
    classes: Array,
) -> tuple[Scalar, Scalar, Scalar]:
    """One step's KL, the clean token's cross-entropy, and the log-normaliser.

    Let g be the law of the token before this step given the clean one, h the model's, and w the true posterior's chance
    that this step drew afresh. The KL is w * (KL(g, h) - ln(g / h)) + ln(1 - w + w * g / h), with g and h at the noisy
    token. Summing over the two posteriors would lose to rounding what is then multiplied by the number of steps.
    """
    ids, log_z = jnp.arange(len(logits)), jax.nn.logsumexp(logits)

    def at(token: Array, values: Array) -> Scalar:
        return jnp.sum(values, where=ids == token)

    log_g, log_h = (blurred(one, level, classes) for one in (jnp.where(ids == clean, 0.0, -jnp.inf), logits - log_z))
    apart = jnp.sum(jnp.exp(log_g) * (log_g - log_h), where=ids < classes)
    odds = jnp.log(rate / classes) - jnp.log(jnp.maximum(1 - rate, _ALMOST_NONE))
    true, modelled = odds - at(noisy, log_g), odds - at(noisy, log_h)
    divergence = jax.nn.sigmoid(true) * (apart + true - modelled) + jax.nn.softplus(modelled) - jax.nn.softplus(true)
    return divergence, log_z - at(clean, logits), log_z
