"""The device half of block diffusion. One pass over a noisy and a clean copy of a row trains all of its blocks."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Int

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.kernels.attention.masks import Mask
from blankverse.models.block import AttentionInputs
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layer_plan import AttentionPattern
from blankverse.models.layers import Hidden
from blankverse.models.logits import Logits
from blankverse.models.stack import Stack
from blankverse.objectives.device_half import Batch, shift_states, tokens_of
from blankverse.objectives.diffusion.block.host import BlockDiffusionSettings
from blankverse.objectives.diffusion.device import Levels, MdlmDevice


class BlockDiffusionDevice(MdlmDevice):
    """Blocks are counted from the start of a row, so each text must begin at a multiple of `block_size`."""

    term = "block_diffusion"
    export_obstacle = (
        "no Hugging Face class attends block by block, as objective.name=block-diffusion does. Use it through "
        "blankverse, or train it further with another objective."
    )

    def __init__(self, settings: BlockDiffusionSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        self.block_size = settings.block_size

    def predict(self, batch: Batch, context: Context) -> Logits:
        hidden = self.denoise(tokens_of(batch), batch["targets"], context)
        return self.restrict_classes(self.head(hidden, self.backbone.embeddings), batch)

    def hidden(self, tokens: Tokens, levels: Levels, context: Context) -> Hidden:
        return self.denoise(tokens, tokens.ids, context)

    def denoise(self, noisy: Tokens, clean_ids: Int[Array, "batch length"], context: Context) -> Hidden:
        """Return the state that predicts each token, from its own noisy block and the clean blocks before it."""
        embeddings, stack = self.backbone.embeddings, self.backbone.encoder
        copies = embeddings(noisy, context), embeddings(noisy._replace(ids=clean_ids), context.within("clean"))
        both = Tokens(*(jnp.tile(array, 2) for array in (noisy.ids, noisy.segments, noisy.positions)))
        unblocked = stack.attention_inputs(both, context)

        def inputs_for(pattern: AttentionPattern) -> AttentionInputs:
            mask = Mask("block", both.segments, both.segments, pattern.window, block_size=self.block_size)
            return dataclasses.replace(unblocked(pattern), mask=mask)

        x = stack.run_layers(stack.project(jnp.concatenate(copies, axis=1)), stack.plan, inputs_for, None, context)
        states, clean_states = jnp.split(stack.finalize(x, context), 2, axis=1)
        if not self.shift:
            return states
        # A block's first token is predicted from the end of the block before it, which by then is clean.
        ends_block = jnp.arange(1, states.shape[1] + 1) % self.block_size == 0
        return shift_states(jnp.where(ends_block[:, None], clean_states, states), noisy.positions)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), model = fields["inputs"].shape, self.backbone.encoder.config
        # Each of the two copies attends to half of the pairs, as a decoder does.
        return 2 * Stack(model, model.layers, causal=True).flops(length) + self.head.flops(length)
