"""Taylor's cloze procedure (1953), with a masked LM as the reader.

Taylor's blanks all have the same size. One mask per token would reveal a word's length, so each passage is read with
one mask in every blank, then with two, and so on, and each blank gets the most probable of its answers.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.baselines.readability.formulas import TextStatistics
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import override_keys
from blankverse.configs.schema import Config
from blankverse.configs.settings import Count, CountOrZero, Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.discovery import locate_text
from blankverse.data_pipeline.example_packing import ExamplePiece, sequence_arrays, sequence_fields
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.data_pipeline.tokenizers.words import Words
from blankverse.errors import UserError
from blankverse.evaluation.scorer import compute_target_logits, make_plain_runner
from blankverse.inference.runner import inference_config, row_length
from blankverse.models.context import Context
from blankverse.objectives.device_half import Batch

_UNSPACED = re.compile("[\u3041-\u30ff\u3400-\u9fff]")


def find_word_spans(text: str) -> list[tuple[int, int]]:
    """Return the words' character spans, without contractions, which WordPiece splits into three words."""

    def kind(character: str) -> str:
        if unicodedata.category(character)[0] in "LMN":
            return "c" if _UNSPACED.match(character) else "w"
        return "'" if character in "'\u2019" else " "

    found = re.finditer(r"c|w+(?:'w+)*", "".join(map(kind, text)))
    return [word.span() for word in found if "'" not in word[0]]


class ClozeSettings(Settings):
    every: Count = 5
    offset: CountOrZero | None = None
    """Which word of every `every` to delete. Unset: each in turn, so that every word is deleted once."""
    seed: CountOrZero | None = None
    """If set, assign the words to the offsets at random."""
    pieces: Count = 3
    """Maximum number of tokens in an answer."""
    max_words: Count = 500

    def deletions(self, words: int) -> list[np.ndarray]:
        """Return the words that are hidden together in each reading. Offset 0 starts with word number `every`."""
        order = np.arange(words) if self.seed is None else np.random.default_rng(self.seed).permutation(words)
        offsets = range(self.every) if self.offset is None else [self.offset]
        return [np.sort(order[(offset - 1) % self.every :: self.every]) for offset in offsets]


class Passage(NamedTuple):
    name: str
    words: int
    blanks: int
    cloze: float
    """The percentage of blanks that were restored exactly. Higher is easier."""
    flesch: float
    dale_chall: float


class _Blank(NamedTuple):
    passage: int
    word: int
    ids: tuple[int, ...]


def score_cloze(
    source: PretrainedModel, files: Sequence[str], overrides: Sequence[str], settings: ClozeSettings
) -> list[Passage]:
    if settings.every < 2 or (settings.offset or 0) >= settings.every:
        raise UserError("--every must be at least 2, and --offset must be less than --every.")
    config = inference_config(source, files, ["data.split=file", *overrides])
    corpus = locate_text(config.data, DATA_FLAG, override_keys(overrides))
    texts = {}
    for file in corpus.formats:
        documents = list(filter(find_word_spans, corpus.subset([file])))
        for number, text in enumerate(documents, 1):
            beyond = find_word_spans(text)[settings.max_words :]
            name = f"{file.name} #{number}" if len(documents) > 1 else file.name
            texts[name] = text[: beyond[0][0]] if beyond else text
    if not texts:
        raise UserError("the files have no words. Check --data.")
    restored = _BlankFiller(source, config, settings).fill(list(texts.values()))
    passages = []
    for (name, text), hits in zip(texts.items(), restored, strict=True):
        if not hits:
            raise UserError(f"{name} is too short to have a blank. Use a longer text, or leave --offset out.")
        counts, words = TextStatistics.of(text), len(find_word_spans(text))
        passages.append(Passage(name, words, len(hits), 100 * sum(hits) / len(hits), counts.flesch, counts.dale_chall))
    return passages


class _BlankFiller:
    def __init__(self, source: PretrainedModel, config: Config, settings: ClozeSettings) -> None:
        if source.model.task != "masked-lm":
            raise UserError(f"{source.name} cannot fill masks. Use a masked LM, such as google-bert/bert-base-uncased.")
        self._runner, self._settings = make_plain_runner(source, config), settings
        self._tokenizer, framing = source.tokenizer_and_framing()
        self._opening, self._closing = ([self._tokenizer[name] for name in names] for names in framing)
        self._capacity = config.data.seq_len - len(self._opening) - len(self._closing)
        if settings.pieces > self._capacity:
            raise UserError(f"--pieces {settings.pieces} is more than a row holds. Lower it.")
        words, ordinary = Words(self._tokenizer), self._tokenizer.ordinary_ids
        self._starts_word = words.starts(np.arange(len(self._tokenizer))[:, None])[:, 0]
        has_word = np.array([bool(find_word_spans(text)) for text in self._tokenizer.token_texts])
        # Tokens that continue a word, and tokens that start one.
        self._allowed = np.zeros((2, len(self._tokenizer)), bool)
        self._allowed[self._starts_word[ordinary].astype(int), ordinary] = has_word[ordinary]

    def fill(self, texts: Sequence[str]) -> list[list[bool]]:
        """Return whether each blank of each text was restored."""
        pieces = [piece for number, text in enumerate(texts) for piece in self._make_pieces(number, text)]
        best: dict[_Blank, tuple[float, bool]] = {}
        longest = max((len(piece.arrays["inputs"]) for piece in pieces), default=1)
        max_targets = max((len(piece.arrays["targets"]) for piece in pieces), default=1)
        length = row_length(longest, self._runner.config.data.seq_len)
        fields = sequence_fields(length) | {"scored": Field((length,), "bool"), "targets": Field((max_targets,))}
        for piece, outputs in self._runner.run_pieces(self._predict, pieces, fields, "targets"):
            ids, log_probs = (outputs[name].reshape(len(piece.notes), -1) for name in ("ids", "log_probs"))
            for blank, answer, total in zip(piece.notes, ids.tolist(), log_probs.sum(1).tolist(), strict=True):
                best[blank] = max(best.get(blank, (-np.inf, False)), (total, tuple(answer) == blank.ids))
        restored: list[list[bool]] = [[] for _ in texts]
        for blank, (_, is_correct) in best.items():
            restored[blank.passage].append(is_correct)
        return restored

    def _make_pieces(self, number: int, text: str) -> Iterator[ExamplePiece]:
        ((ids, offsets),) = self._tokenizer.encode_with_offsets([text])
        spans = np.array(find_word_spans(text))
        firsts = np.searchsorted(offsets[:, 1], spans[:, 0], "right")
        stops = np.searchsorted(offsets[:, 0], spans[:, 1])
        for hidden in self._settings.deletions(len(spans)):
            parts: list[int | _Blank] = []
            shown_to = 0
            for word in hidden.tolist():
                if shown_to <= firsts[word] < stops[word]:  # One token may span two words.
                    blank = _Blank(number, word, tuple(ids[firsts[word] : stops[word]].tolist()))
                    parts, shown_to = [*parts, *ids[shown_to : firsts[word]].tolist(), blank], stops[word]
            for row in self._split_rows([*parts, *ids[shown_to:].tolist()]):
                if any(isinstance(part, _Blank) for part in row):
                    yield from (self._mask_row(row, size) for size in range(1, self._settings.pieces + 1))

    def _split_rows(self, parts: Sequence[int | _Blank]) -> Iterator[list[int | _Blank]]:
        """Split a passage evenly into the fewest rows that can hold the blanks at their largest size."""
        largest = self._settings.pieces
        ends = np.cumsum([largest if isinstance(part, _Blank) else 1 for part in parts])
        rows = -(-ends[-1] // (self._capacity - largest + 1)) if len(parts) else 0
        for _, indices in itertools.groupby(range(len(parts)), lambda index: (ends[index] - 1) * rows // ends[-1]):
            yield [parts[index] for index in indices]

    def _mask_row(self, row: Sequence[int | _Blank], size: int) -> ExamplePiece:
        mask, blanks = self._tokenizer["mask"], [part for part in row if isinstance(part, _Blank)]
        middle = (index for part in row for index in ([mask] * size if isinstance(part, _Blank) else [part]))
        ids: Ids = np.array([*self._opening, *middle, *self._closing], np.int32)
        starts_word = np.zeros(len(blanks) * size, np.int32)
        starts_word[::size] = [self._starts_word[blank.ids[0]] for blank in blanks]
        return ExamplePiece(sequence_arrays(ids) | {"scored": ids == mask, "targets": starts_word}, 0, blanks)

    def _predict(self, model: Any, batch: Batch, context: Context) -> dict[str, Array]:
        def best_token(logits: Array, starts_word: Array) -> dict[str, Array]:
            log_probs = jax.nn.log_softmax(logits)[: self._allowed.shape[1]]
            log_probs = jnp.where(jnp.asarray(self._allowed)[starts_word], log_probs, -jnp.inf)
            return {"ids": log_probs.argmax(), "log_probs": log_probs.max()}

        return compute_target_logits(model, batch, context).map(best_token, batch["targets"])
