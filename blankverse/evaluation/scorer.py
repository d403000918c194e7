"""The log-likelihood of a continuation given a context. For a masked LM, it is the pseudo-log-likelihood."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import Arrays, ExamplePiece, sequence_arrays, sequence_fields
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.inference.runner import Runner, row_length
from blankverse.inference.text import PromptFormat
from blankverse.models.context import Context
from blankverse.models.logits import Logits
from blankverse.objectives.device_half import Batch, gather_columns, tokens_of
from blankverse.objectives.protocols import get_scoring_obstacle, get_shift
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective

_MIN_TARGETS = 16


class ContinuationScore(NamedTuple):
    log_prob: float
    is_greedy: bool
    """Whether each of its tokens was the most probable one."""


def make_plain_runner(pretrained: PretrainedModel, config: Config) -> Runner:
    """Return a runner with only the model's main head, whatever other heads it was trained with."""
    if obstacle := get_scoring_obstacle(pretrained.model):
        raise UserError(f"{pretrained.name} cannot be used as a plain language model: {obstacle}")
    pretrained.check_standard()
    shift = {"shift": True} if get_shift(pretrained.model) else {}
    objective = ObjectiveConfig(name=OBJECTIVE_OF_TASK[str(pretrained.model.task)], **shift)
    plain = config.model_copy(update={"objective": objective})
    return Runner(pretrained, plain, Objective.of(plain).device_half(pretrained.vocab_size))


class Scorer:
    """Scores pairs of a context and a continuation, with a decoder, an encoder or an encoder-decoder."""

    def __init__(self, pretrained: PretrainedModel, config: Config) -> None:
        if pretrained.model.task not in ("causal-lm", "masked-lm", "seq2seq-lm"):
            raise UserError(f"{pretrained.name} gives no token probabilities. Use a causal, masked or seq2seq LM.")
        self._runner = make_plain_runner(pretrained, config)
        self._format = PromptFormat(pretrained)
        self.tokenizer, self._gap = self._format.tokenizer, self._format.gap
        self._stack, self._seq_len = config.model.stack, config.data.seq_len
        self._is_prefix_decoder = pretrained.is_prefix_decoder

    @property
    def is_masked(self) -> bool:
        return self._stack == "encoder"

    @property
    def max_tokens(self) -> int:
        """The longest continuation. A context that does not fit beside its continuation is truncated from the left."""
        available = self._seq_len - len(self._format.frame(np.zeros(0, np.int32)))
        return available - len(self._gap) if self._stack == "decoder" else available

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Ids, Ids]]:
        """Tokenize each pair. A single stack reads it as one text, and a token across the boundary is scored."""
        if self._stack == "encoder-decoder":
            encoded = self.tokenizer.encode_all([text.strip() for pair in pairs for text in pair])
            return list(zip(encoded[::2], encoded[1::2], strict=True))
        joined = self.tokenizer.encode_with_offsets(["".join(pair) for pair in pairs])
        result = []
        for (context, _), (ids, offsets) in zip(pairs, joined, strict=True):
            cut = np.count_nonzero(offsets[:, 1] <= len(context.rstrip())) if context else 0
            result.append((ids[:cut], ids[cut:]))
        return result

    def score(self, pairs: Sequence[tuple[Ids, Ids]], suffixes: Sequence[Ids] | None = None) -> list[ContinuationScore]:
        """Score each continuation. A masked LM also reads its entry in `suffixes`, the text that follows it."""
        if (longest := max((len(ids) for _, ids in pairs), default=0)) > self.max_tokens:
            raise UserError(
                f"a continuation has {longest:,} tokens, but a row holds {self.max_tokens:,}. Raise data.seq_len."
            )
        totals, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        if longest:
            pieces, fields = self._make_pieces(pairs, suffixes), self._choose_fields(self._make_pieces(pairs, suffixes))
            for piece, outputs in self._runner.run_pieces(_score_targets, pieces, fields, "targets"):
                totals[piece.example] += outputs["log_probs"].sum(dtype=float)
                is_greedy[piece.example] &= outputs["is_greedy"].all()
        return list(map(ContinuationScore, totals.tolist(), is_greedy.tolist()))

    def _choose_fields(self, pieces: Iterable[ExamplePiece]) -> Mapping[str, Field]:
        """Size the rows. The head runs only at scored positions, so `targets` holds about the average row's count."""
        sizes = [(len(piece.arrays["inputs"]), len(piece.arrays["targets"])) for piece in pieces]
        inputs, targets = np.array(sizes).T
        length = row_length(int(inputs.max()), self._seq_len)
        needed = max(targets.max() + len(self._gap), min(length, length * targets.sum() // inputs.sum()))
        num_targets = min(self._seq_len, max(_MIN_TARGETS, 1 << int(needed).bit_length()))
        scored_length = num_targets if self._stack == "encoder-decoder" else length
        fields = sequence_fields(length)
        fields |= {"targets": Field((min(num_targets, scored_length),)), "scored": Field((scored_length,), "bool")}
        if self._is_prefix_decoder:
            fields["in_prefix"] = Field((length,), "bool")
        if self._stack == "encoder-decoder":
            fields |= sequence_fields(num_targets, "decoder_")
        return fields

    def _make_pieces(self, pairs: Sequence[tuple[Ids, Ids]], suffixes: Sequence[Ids] | None) -> Iterator[ExamplePiece]:
        for index, (context, targets) in enumerate(pairs):
            if self.is_masked:
                made = self._make_masked(context, targets, suffixes[index] if suffixes else targets[:0])
            else:
                made = (self._make_causal if self._stack == "decoder" else self._make_seq2seq)(context, targets)
            if len(targets):
                yield from (ExamplePiece(arrays, index) for arrays in made)

    def _make_causal(self, context: Ids, targets: Ids) -> Iterator[Arrays]:
        prompt = self._format.frame(_keep_last(context, self.max_tokens - len(targets) + 1))
        if not len(prompt):
            prompt = np.array([self.tokenizer.find("bos") or 0], np.int32)
        ids = np.concatenate([prompt, self._gap, targets[:-1]])
        positions = np.arange(len(ids))
        scored = positions >= len(ids) - len(targets)
        yield sequence_arrays(ids) | {"targets": targets, "scored": scored, "in_prefix": positions < len(prompt)}

    def _make_masked(self, context: Ids, targets: Ids, suffix: Ids) -> Iterator[Arrays]:
        room = self.max_tokens - len(targets)
        suffix = suffix[: max(room // 2, room - len(context))]
        ids = self._format.frame(np.concatenate([_keep_last(context, room - len(suffix)), targets, suffix]))
        first = len(ids) - len(self._format.closing) - len(self._gap) - len(targets) - len(suffix)
        for index in range(len(targets)):
            scored = np.arange(len(ids)) == first + index
            masked = np.where(scored, self.tokenizer["mask"], ids)
            yield sequence_arrays(masked) | {"targets": targets[index, None], "scored": scored}

    def _make_seq2seq(self, context: Ids, targets: Ids) -> Iterator[Arrays]:
        source = self._format.frame(_keep_last(context, self.max_tokens))
        ids = np.concatenate([[self.tokenizer[self.tokenizer.decoder_start]], self._gap, targets[:-1]])
        scored = np.arange(len(ids)) >= len(self._gap)
        yield sequence_arrays(source) | sequence_arrays(ids, "decoder_") | {"targets": targets, "scored": scored}


def _keep_last(ids: Ids, count: int) -> Ids:
    return ids[max(0, len(ids) - count) :]


def compute_target_logits(model: Any, batch: Batch, context: Context) -> Logits:
    """Return the logits at the `scored` positions, aligned with `targets`."""
    inputs = [tokens_of(batch, prefix) for prefix in ("", "decoder_") if f"{prefix}inputs" in batch]
    columns = jnp.argsort(~batch["scored"], axis=1, stable=True)[:, : batch["targets"].shape[1]]
    hidden = gather_columns(model.backbone(*inputs, context), jnp.maximum(columns - get_shift(model), 0))
    return model.head(hidden, model.backbone.target_embeddings if len(inputs) > 1 else model.backbone.embeddings)


def _score_targets(model: Any, batch: Batch, context: Context) -> dict[str, Array]:
    def score(logits: Array, target: Array) -> dict[str, Array]:
        return {"log_probs": jax.nn.log_softmax(logits)[target], "is_greedy": logits.argmax() == target}

    return compute_target_logits(model, batch, context).map(score, batch["targets"])
