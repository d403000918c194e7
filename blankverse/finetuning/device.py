"""What the device halves of tasks share: any backbone, and a head that scores every position.

A text's class is read at one position and a tag at several, so pieces of any kind and number pack into one row.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from blankverse.baselines.elmo.lstm import BiLstm, LayerMix
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.finetuning.head import TaskHead
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Decoder, Encoder, EncoderDecoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layers import Hidden
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, row_losses, tokens_of

Scores = Float[Array, "batch length outputs"]

_BACKBONES = {"encoder": Encoder, "decoder": Decoder, "encoder-decoder": EncoderDecoder, "lstm": BiLstm}


class TaskDevice(DeviceHalf):
    term: ClassVar[str]
    exports_settings = True

    def build(self, model: ModelConfig, vocab_size: int, outputs: int, stack: str | None = None) -> None:
        self.stack = stack or model.stack
        self.backbone: Any = _BACKBONES[self.stack](model, vocab_size)
        self.mix = LayerMix(model) if self.stack == "lstm" else None
        self.task_head = TaskHead(model, outputs, is_summary=self.task == "sequence-classification")

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        tokens = tokens_of(batch)
        again = [tokens._replace(ids=batch["decoder_inputs"])] if self.stack == "encoder-decoder" else []
        return self.head_losses(self._hidden([tokens, *again], context), batch, context)

    def _hidden(self, inputs: Sequence[Tokens], context: Context) -> Hidden:
        if self.mix is None:
            return self.backbone(*inputs, context)
        return self.mix(self.backbone.hidden_states(inputs[0], context), inputs[0])

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        scores = self.task_head(hidden, context)
        return self.score_losses(scores, batch) | Losses({}, outputs={"scores": scores})

    def score_losses(self, scores: Scores, batch: Batch) -> Losses:
        """By default, of a class at each scored position."""
        targets, scored = batch["targets"], batch["scored"]
        by_row = jnp.sum(optax.softmax_cross_entropy_with_integer_labels(scores, targets), axis=1, where=scored)
        accuracy = Ratio(jnp.sum(scores.argmax(-1) == targets, where=scored), scored.sum())
        return row_losses(self.term, by_row, **{f"{self.term}_accuracy": accuracy})

    def logits(self, *inputs: Tokens, context: Context) -> Scores:
        return self.task_head(self._hidden(inputs[: 1 + (self.stack == "encoder-decoder")], context), context)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), is_paired = fields["inputs"].shape, self.stack == "encoder-decoder"
        if self.mix is not None:
            return self.backbone.flops(length) + self.task_head.flops(length)
        encoder = self.backbone.encoder.flops(length) if self.stack != "decoder" else 0
        decoder = self.backbone.decoder.flops(length, length * is_paired) if self.stack != "encoder" else 0
        return encoder + decoder + self.task_head.flops(length)
