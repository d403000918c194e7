"""The device halves of the tasks: any backbone, and a head that gives logits at every position.

A class is read at one position and tags at several, so any number of examples can be packed into one row.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float

from blankverse import plugins
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.batches import Field
from blankverse.finetuning.classify import RegressSettings
from blankverse.finetuning.qa import QaSettings
from blankverse.finetuning.tag import TagSettings
from blankverse.kernels.elementwise import activate
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Decoder, Encoder, EncoderDecoder
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.heads import VocabularyHead
from blankverse.models.layers import Hidden, Linear, Norm
from blankverse.objectives.causal.device import CausalDevice
from blankverse.objectives.device_half import Batch, DeviceHalf, Losses, row_losses, softmax_losses, tokens_of
from blankverse.objectives.seq2seq.device import SpanDevice

TaskLogits = Float[Array, "batch length outputs"]

_BACKBONES = {"encoder": Encoder, "decoder": Decoder, "encoder-decoder": EncoderDecoder}


class TaskHead(nnx.Module):
    """The layers that the family's Hugging Face class has for the task, applied at every position."""

    def __init__(self, config: ModelConfig, outputs: int, *, is_summary: bool) -> None:
        """With `is_summary`, the logits are read at one position and describe the whole input."""
        self.config, self.outputs = config, outputs
        is_normed = config.task_head == "normed"
        is_plain = config.stack == "decoder" and is_summary
        has_dense = is_normed or (is_summary and not is_plain)
        shape = (config.width, config.width)
        self.dense = Linear(config, shape, ("embed", None), bias=config.bias or not is_normed) if has_dense else None
        self.norm = Norm(config, config.width) if is_normed else None
        self.output = Linear(config, (config.width, outputs), (None, None), role="head", bias=not is_plain)

    def __call__(self, x: Hidden, context: Context) -> TaskLogits:
        config = self.config
        if self.dense is not None and self.norm is not None:
            x = self.norm(activate(config.head_activation or config.activation, self.dense(x)))
        elif self.dense is not None:
            x = jnp.tanh(self.dense(x)) if config.task_head == "tanh" else activate(config.task_head, self.dense(x))
        return self.output(context.dropout(x, config.dropout, "task head").astype(jnp.float32))

    def flops(self, positions: int) -> float:
        dense_outputs = 0 if self.dense is None else self.config.width
        return 2 * positions * self.config.width * (dense_outputs + self.outputs)


class TaskDevice(DeviceHalf):
    term: ClassVar[str]
    exports_settings = True

    def build(self, model: ModelConfig, vocab_size: int, outputs: int, stack: str | None = None) -> None:
        self.stack = stack or model.stack
        plugin = plugins.STACKS.get(self.stack)
        backbone_class: Any = (
            pkgutil.resolve_name(plugin.backbone) if plugin and plugin.backbone else _BACKBONES[self.stack]
        )
        self.backbone: Any = backbone_class(model, vocab_size)
        self.mix = self.backbone.make_layer_mix() if plugin else None
        self.task_head = TaskHead(model, outputs, is_summary=self.task == "sequence-classification")

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["scored"].sum()}

    def losses(self, batch: Batch, context: Context) -> Losses:
        inputs = [tokens_of(batch)]
        if self.stack == "encoder-decoder":
            inputs.append(inputs[0]._replace(ids=batch["decoder_inputs"]))
        return self.head_losses(self._encode(inputs, context), batch, context)

    def _encode(self, inputs: Sequence[Tokens], context: Context) -> Hidden:
        if self.mix is None:
            return self.backbone(*inputs, context)
        return self.mix(self.backbone.hidden_states(inputs[0], context), inputs[0])

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        logits = self.task_head(hidden, context)
        return self.task_losses(logits, batch) | Losses({}, outputs={"scores": logits})

    def task_losses(self, logits: TaskLogits, batch: Batch) -> Losses:
        """Return the task's own loss, which by default is the cross-entropy at each scored position."""
        targets, scored = batch["targets"], batch["scored"]
        by_row = jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, targets), axis=1, where=scored)
        accuracy = Ratio(jnp.sum(logits.argmax(-1) == targets, where=scored), scored.sum())
        return row_losses(self.term, by_row, **{f"{self.term}_accuracy": accuracy})

    def logits(self, *inputs: Tokens, context: Context) -> TaskLogits:
        used = inputs[:2] if self.stack == "encoder-decoder" else inputs[:1]
        return self.task_head(self._encode(used, context), context)

    def flops(self, fields: Mapping[str, Field]) -> float:
        (length,) = fields["inputs"].shape
        if self.mix is not None:
            return self.backbone.flops(length) + self.task_head.flops(length)
        encoder_length = length if self.stack == "encoder-decoder" else 0
        encoder = self.backbone.encoder.flops(length) if self.stack != "decoder" else 0
        decoder = self.backbone.decoder.flops(length, encoder_length) if self.stack != "encoder" else 0
        return encoder + decoder + self.task_head.flops(length)


class ClassifyDevice(TaskDevice):
    """A decoder keeps its causal LM loss as an auxiliary term, as GPT-1 does."""

    task = "sequence-classification"
    head_task = "causal-lm"
    training_only = ("head",)
    term = "classify"

    def __init__(self, settings: RegressSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels = getattr(settings, "labels", None) or ("score",)
        self.lm_weight = settings.lm_weight
        self.build(model, vocab_size, len(self.labels))
        self.head = VocabularyHead(model, vocab_size) if model.stack == "decoder" and self.lm_weight else None

    def weight(self, term: str) -> float:
        return self.lm_weight if term == "causal" else 1.0

    def counts(self, batch: Batch) -> dict[str, Array]:
        return super().counts(batch) | ({} if self.head is None else {"causal": _has_next(batch).sum()})

    def head_losses(self, hidden: Hidden, batch: Batch, context: Context) -> Losses:
        losses = super().head_losses(hidden, batch, context)
        if self.head is None:
            return losses
        logits, scored = self.head(hidden, self.backbone.embeddings), _has_next(batch)
        sums = logits.cross_entropy(jnp.roll(batch["inputs"], -1, axis=1), scored, context.z_loss)
        return losses | softmax_losses("causal", sums, scored.sum(), context)

    def flops(self, fields: Mapping[str, Field]) -> float:
        return super().flops(fields) + (0 if self.head is None else self.head.flops(*fields["inputs"].shape))


class RegressDevice(ClassifyDevice):
    term = "regress"

    def task_losses(self, logits: TaskLogits, batch: Batch) -> Losses:
        return row_losses(self.term, jnp.sum((logits[..., 0] - batch["targets"]) ** 2, axis=1, where=batch["scored"]))


def _has_next(batch: Batch) -> Bool[Array, "batch length"]:
    return jnp.roll(batch["positions"], -1, axis=1) > 0


class TagDevice(TaskDevice):
    """An encoder-decoder tags with its encoder alone, as T5 does in transformers."""

    task = "token-classification"
    term = "tag"

    def __init__(self, settings: TagSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels = settings.labels or ()
        self.build(model, vocab_size, len(self.labels), model.stack.removesuffix("-decoder"))


class QaDevice(TaskDevice):
    """One softmax over a piece's own positions gives the answer's start, and another gives its end."""

    task = "question-answering"
    term = "qa"

    def __init__(self, settings: QaSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels = ("start", "end")
        self.build(model, vocab_size, len(self.labels))

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {self.term: batch["is_start"].sum()}

    def task_losses(self, logits: TaskLogits, batch: Batch) -> Losses:
        is_same = batch["segments"][:, :, None] == batch["segments"][:, None]
        log_totals = jax.nn.logsumexp(jnp.where(is_same[..., None], logits[:, None], -jnp.inf), axis=2)
        is_target = jnp.stack([batch["is_start"], batch["is_end"]], axis=-1)
        return row_losses(self.term, jnp.sum(log_totals - logits, axis=(1, 2), where=is_target) / 2)


class Text2TextDevice(SpanDevice):
    """Only the batch differs from span corruption, and for a decoder from causal LM."""

    term = "text2text"
    exports_settings = True


class Text2TextDecoderDevice(CausalDevice):
    term = "text2text"
    exports_settings = True
