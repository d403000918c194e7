"""The device halves of causal LM, fill-in-the-middle (FIM) and multi-token prediction (MTP)."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Decoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Embeddings, Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden, Linear, Norm
from blankverse.models.logits import CrossEntropy, Logits
from blankverse.models.stack import Stack
from blankverse.objectives.causal.host import MtpSettings
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, softmax_losses, tokens_of


def scored_positions(batch: Batch) -> Bool[Array, "batch length"]:
    return (batch["segments"] > 0) & (batch["targets"] != NO_TOKEN)


class NextTokenDevice(DeviceHalf):
    """A model that is scored at every real position that has a target. It implements `NextTokenModel`."""

    term: ClassVar[str]
    reads_left_to_right = True

    @abstractmethod
    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits: ...

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: scored_positions(batch).sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        return self.next_token_losses(self.next_token_logits(tokens_of(batch), context), batch, context)

    def next_token_losses(self, logits: Logits, batch: Batch, context: Context) -> Losses:
        scored = scored_positions(batch)
        sums = logits.cross_entropy(batch["targets"], scored, context.z_loss)
        return softmax_losses(self.term, sums, scored.sum(), context) | Losses({}, self.extra_metrics(sums, batch))

    def extra_metrics(self, sums: CrossEntropy, batch: Batch) -> dict[str, Ratio]:
        return {}

    def logits(self, *inputs: Tokens, context: Context) -> Float[Array, "batch length vocab"]:
        return self.next_token_logits(inputs[0], context).dense()


class CausalDevice(NextTokenDevice):
    task = "causal-lm"
    term = "causal"

    def __init__(self, settings: Settings, model: ModelConfig, vocab_size: int) -> None:
        self.backbone = Decoder(model, vocab_size)
        self.head = VocabularyHead(model, vocab_size)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        return self.backbone.decoder.flops(length) + self.head.flops(length)

    def next_token_logits(self, tokens: Tokens, context: Context) -> Logits:
        return self.head(self.backbone(tokens, context), self.backbone.embeddings)


class FimDevice(CausalDevice):
    """Causal LM that also logs the loss of the middles. Everything else about FIM is in the batch."""

    term = "fim"
    exports_settings = True

    def extra_metrics(self, sums: CrossEntropy, batch: Batch) -> dict[str, Ratio]:
        if (in_middle := batch.get("in_middle")) is None:
            return {}
        return {f"{self.term}_loss/middle": Ratio(jnp.sum(sums.by_position, where=in_middle), in_middle.sum())}


class StateTokenJoin(nnx.Module):
    """The input of a DeepSeek-V3 module: a state and a later token, normalized, concatenated and projected."""

    def __init__(self, model: ModelConfig) -> None:
        rms = model.model_copy(update={"norm": "rms"})
        self.state_norm, self.token_norm = Norm(rms, model.width), Norm(rms, model.embedding_size)
        self.projection = Linear(model, (model.width + model.embedding_size, model.width), (None, "embed"), bias=False)

    def __call__(self, state: Hidden, ids: Int[Array, "batch length"], embeddings: Embeddings) -> Hidden:
        token = self.token_norm(embeddings.lookup(ids, state.dtype)).astype(state.dtype)
        return self.projection(jnp.concatenate([self.state_norm(state), token], axis=-1))


class ExtraHead(nnx.Module):
    def __init__(self, settings: MtpSettings, model: ModelConfig) -> None:
        last_window = {"window": model.window if model.windowed_layers(model.layers)[-1] else None}
        plain = {"embedding_width": None, "embedding_projection": False, "first_norm": True}
        uniform = {"global_every": None, "global_first": 0, "window_pattern": None, "rope_pattern": None}
        block = model.model_copy(update=last_window | plain | uniform | {"scan": False})
        self.join = StateTokenJoin(model) if settings.heads == "sequential" else None
        self.block = Stack(block, 1, causal=True)


class MtpDevice(FimDevice):
    """A causal model with one more block for each further token, sharing its embeddings and its head.

    Meta's first head is the model's own last block, so the other parallel heads read that block's input. This class
    implements `Drafter`.
    """

    term = "causal"
    training_only = exported_beside = ("extra_heads",)

    def __init__(self, settings: MtpSettings, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(settings, model, vocab_size)
        self.settings = settings
        self.extra_heads = nnx.List([ExtraHead(settings, model) for _ in range(settings.depth)])

    @property
    def draft_stacks(self) -> Sequence[Stack]:
        return [extra.block for extra in self.extra_heads]

    @property
    def drafts_in_parallel(self) -> bool:
        return self.settings.heads == "parallel"

    def draft_input(self, depth: int, trunk: Hidden, previous: Hidden, ids: Int[Array, "batch length"]) -> Hidden:
        join = self.extra_heads[depth - 1].join
        return trunk if join is None else join(previous, ids, self.backbone.embeddings)

    def weight(self, term: str) -> float:
        if term == self.term:
            return 1.0
        weight = self.settings.weight
        if self.drafts_in_parallel:
            return 1.0 if weight is None else weight
        return (0.3 if weight is None else weight) / self.settings.depth

    def counts(self, batch: Batch) -> dict[str, Array]:
        depths = range(1, self.settings.depth + 1)
        return super().counts(batch) | {f"depth{depth}": _scored_at_depth(batch, depth).sum() for depth in depths}

    def losses(self, batch: Batch, context: Context) -> Losses:
        tokens, embeddings, stack = tokens_of(batch), self.backbone.embeddings, self.backbone.decoder
        x = stack.project(embeddings(tokens, context))
        if self.drafts_in_parallel:
            trunk = stack.run(x, tokens, context, slice(-1))
            state = stack.finalize(stack.run(trunk, tokens, context, slice(-1, None)), context)
        else:
            trunk = state = stack.finalize(stack.run(x, tokens, context, slice(None)), context)
        losses = self.next_token_losses(self.head(state, embeddings), batch, context)
        for depth, extra in enumerate(self.extra_heads, 1):
            term, scored = f"depth{depth}", _scored_at_depth(batch, depth)
            # The shift brings in the next document's tokens, but only at or after positions that are not scored.
            x = self.draft_input(depth, trunk, state, _shift_left(tokens.ids, depth))
            state = extra.block(x, tokens, context.within(term))
            targets = _shift_left(batch["targets"], depth)
            sums = self.head(state, embeddings).cross_entropy(targets, scored, context.z_loss)
            losses |= softmax_losses(term, sums, scored.sum(), context)
        return losses

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,), extra = fields["inputs"].shape, self.extra_heads[0]
        join = 0 if extra.join is None else 2 * length * extra.join.projection.kernel.size
        per_head = join + extra.block.flops(length) + self.head.flops(length)
        return super().flops(fields) + self.settings.depth * per_head


def _shift_left(values: Array, depth: int) -> Array:
    return jnp.pad(values[:, depth:], ((0, 0), (0, depth)))


def _scored_at_depth(batch: Batch, depth: int) -> Bool[Array, "batch length"]:
    return _shift_left(scored_positions(batch), depth) & (_shift_left(batch["segments"], depth) == batch["segments"])
