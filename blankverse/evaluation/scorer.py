"""How likely a model finds a continuation, given a context. A masked LM gives its pseudo-likelihood."""

from collections.abc import Iterator, Mapping, Sequence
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
from blankverse.objectives.protocols import get_export_obstacle
from blankverse.objectives.registry import OBJECTIVE_OF_TASK, Objective

_FEWEST_TARGETS = 16


class Score(NamedTuple):
    log_prob: float
    is_greedy: bool
    """Each of its tokens was the likeliest."""


def make_plain_runner(source: PretrainedModel, config: Config) -> Runner:
    """With the one head that the source's task has, whatever others it trained beside that."""
    if obstacle := get_export_obstacle(source.model):
        raise UserError(f"{source.name} cannot be read as a plain model: {obstacle}")
    source.check_standard()
    plain = config.model_copy(update={"objective": ObjectiveConfig(name=OBJECTIVE_OF_TASK[str(source.model.task)])})
    return Runner(source, plain, Objective.of(plain).device_half(source.vocab_size))


class Scorer:
    def __init__(self, source: PretrainedModel, config: Config) -> None:
        if source.model.task not in ("causal-lm", "masked-lm", "seq2seq-lm"):
            raise UserError(f"{source.name} gives no token a chance. Use a causal, a masked or a text-to-text model.")
        self._runner, self._format = make_plain_runner(source, config), PromptFormat(source)
        self.tokenizer, self._gap = self._format.tokenizer, self._format.gap
        self._stack, self._length = config.model.stack, config.data.seq_len
        self._is_prefix_decoder = source.is_prefix_decoder

    @property
    def is_masked(self) -> bool:
        return self._stack == "encoder"

    @property
    def room(self) -> int:
        """The most tokens in a continuation. A context that does not fit with it loses its start."""
        room = self._length - len(self._format.frame(np.zeros(0, np.int32)))
        return room - len(self._gap) if self._stack == "decoder" else room

    def split(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Ids, Ids]]:
        """Where one model reads both, they are encoded as one text. A token that spans the join is the second's."""
        if self._stack == "encoder-decoder":
            ids = self.tokenizer.encode_all([text.strip() for pair in pairs for text in pair])
            return list(zip(ids[::2], ids[1::2], strict=True))
        encoded = self.tokenizer.encode_with_offsets(["".join(pair) for pair in pairs])
        cuts = [
            np.count_nonzero(own[:, 1] <= len(pair[0].rstrip())) * bool(pair[0])
            for pair, (_, own) in zip(pairs, encoded, strict=True)
        ]
        return [(ids[:cut], ids[cut:]) for (ids, _), cut in zip(encoded, cuts, strict=True)]

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[Score]:
        if (longest := max((len(ids) for _, ids in pairs), default=0)) > self.room:
            raise UserError(
                f"a continuation has {longest:,} tokens, and a row holds {self.room:,}. Raise data.seq_len."
            )
        totals, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        if longest:
            for piece, outputs in self._runner.run_pieces(
                _chances, self._pieces(pairs), self._fields(pairs), "targets"
            ):
                totals[piece.example] += outputs["log_chances"].sum(dtype=float)
                is_greedy[piece.example] &= outputs["is_likeliest"].all()
        return list(map(Score, totals.tolist(), is_greedy.tolist()))

    def _fields(self, pairs: Sequence[tuple[Ids, Ids]]) -> Mapping[str, Field]:
        """The head runs on the scored positions alone, so a row has room for about its share of those."""
        sizes = np.array([[len(piece.arrays[name]) for name in ("inputs", "targets")] for piece in self._pieces(pairs)])
        length = row_length(int(sizes[:, 0].max()), self._length)
        wanted = max(sizes[:, 1].max() + len(self._gap), min(length, length * sizes[:, 1].sum() // sizes[:, 0].sum()))
        targets = min(self._length, max(_FEWEST_TARGETS, 1 << int(wanted).bit_length()))
        scored = targets if self._stack == "encoder-decoder" else length
        fields = sequence_fields(length) | {
            "targets": Field((min(targets, scored),)),
            "scored": Field((scored,), "bool"),
        }
        if self._is_prefix_decoder:
            fields["in_prefix"] = Field((length,), "bool")
        return fields | (sequence_fields(targets, "decoder_") if self._stack == "encoder-decoder" else {})

    def _pieces(self, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[ExamplePiece]:
        make = {"decoder": self._following, "encoder": self._masked, "encoder-decoder": self._answering}[self._stack]
        return (ExamplePiece(arrays, at) for at, pair in enumerate(pairs) if len(pair[1]) for arrays in make(*pair))

    def _following(self, context: Ids, targets: Ids) -> Iterator[Arrays]:
        prompt = self._format.frame(_last(context, self.room - len(targets) + 1))
        if not len(prompt):
            prompt = np.array([self.tokenizer.find("bos") or 0], np.int32)
        ids = np.concatenate([prompt, self._gap, targets[:-1]])
        columns = np.arange(len(ids))
        yield sequence_arrays(ids) | {
            "targets": targets,
            "scored": columns >= len(ids) - len(targets),
            "in_prefix": columns < len(prompt),
        }

    def _masked(self, context: Ids, targets: Ids) -> Iterator[Arrays]:
        ids = self._format.frame(np.concatenate([_last(context, self.room - len(targets)), targets]))
        first = len(ids) - len(self._format.closing) - len(self._gap) - len(targets)
        for at in range(len(targets)):
            scored = np.arange(len(ids)) == first + at
            yield sequence_arrays(np.where(scored, self.tokenizer["mask"], ids)) | {
                "targets": targets[at, None],
                "scored": scored,
            }

    def _answering(self, context: Ids, targets: Ids) -> Iterator[Arrays]:
        source = self._format.frame(_last(context, self.room))
        ids = np.concatenate([[self.tokenizer["pad"]], self._gap, targets[:-1]])
        scored = np.arange(len(ids)) >= len(self._gap)
        yield sequence_arrays(source) | sequence_arrays(ids, "decoder_") | {"targets": targets, "scored": scored}


def _last(ids: Ids, count: int) -> Ids:
    return ids[max(0, len(ids) - count) :]


def compute_target_logits(model: Any, batch: Batch, context: Context) -> Logits:
    """At the `scored` positions, one for each of the `targets`."""
    sides = [tokens_of(batch, prefix) for prefix in ("", "decoder_") if f"{prefix}inputs" in batch]
    columns = jnp.argsort(~batch["scored"], axis=1, stable=True)[:, : batch["targets"].shape[1]]
    return model.head(gather_columns(model.backbone(*sides, context), columns), model.backbone.embeddings)


def _chances(model: Any, batch: Batch, context: Context) -> dict[str, Array]:
    def of_target(logits: Array, target: Array) -> dict[str, Array]:
        return {"log_chances": jax.nn.log_softmax(logits)[target], "is_likeliest": logits.argmax() == target}

    return compute_target_logits(model, batch, context).map(of_target, batch["targets"])
