"""Comparing an exported folder, as transformers loads it, with the trained model and with the model it came from."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.errors import RunError, first_line
from blankverse.huggingface.families import TASK_FAMILIES
from blankverse.huggingface.families.family import Family
from blankverse.models.embeddings import Tokens

TOLERANCE = 1e-4
"""On logits up to 10 in size, and beyond that also on each unit of the largest.

Rounding grows with them: GPT-2's reach 300, where transformers itself is 1.5e-3 off its result in float64.
"""

_MAX_LENGTH = 256
_ORDINARY_TEXTS = (
    "It was late in the year, and the ships that had left in spring were coming home one by one. " * 19 + "The End.",
    "def area(radius):\n\treturn 3.14159 * radius ** 2  # roughly",
    "naïve café, Straße, Ελληνικά, русский, 日本語, हिन्दी, 🙂👍🏽",
    "Who's there?",
)
_AWKWARD_TEXTS = (
    "  two leading spaces,   three inside and one after ",
    "Text that spells [MASK], <s>, </s>, <extra_id_0> and <0x41> is only text.\r\n",
    "a",
    "\n\n",
)
MOST_POSITIONS = len(_ORDINARY_TEXTS) * _MAX_LENGTH
"""The most positions at which logits are compared."""


class Verifier:
    """The exported tokenizer turns real text into one padded batch, on which every model is run."""

    def __init__(
        self, folder: Path, family: Family, model: ModelConfig, tokenizer: Tokenizer, framing: Framing
    ) -> None:
        self._folder, self._family, self._model = folder, family, model
        self._ours, self._framing, self._theirs = tokenizer, framing, _load_tokenizer(folder)
        self._is_task, self._is_xlnet = family in TASK_FAMILIES, model.positions == "transformer-xl"
        self._check_tokenizer()
        self._arguments: dict[str, np.ndarray] = {}
        self._inputs = self._make_batch()
        self._logits: list[np.ndarray] = []
        self._generation: dict[str, Any] = {}

    def compare_with_trained(self, heads: Callable[..., Sequence[Any]]) -> float:
        """Return the largest difference from the logits that `heads` gives, one array for each head."""
        first, *others = map(np.asarray, heads(*self._inputs))
        last = self._inputs[-1]
        if self._family.task == "sequence-classification":
            is_first = self._model.stack == "encoder" and not self._is_xlnet
            first = first[np.arange(len(first)), 0 if is_first else last.segments.sum(axis=1) - 1]
        else:
            first = first[(last.segments if last.ranks is None else last.ranks) > 0]
        exported, report = _load_model(self._folder, self._family)
        if problems := {kind: sorted(names) for kind, names in report.items() if names}:
            raise RunError(f"transformers does not load the export cleanly: {problems}.")
        self._logits, self._generation = self._run(exported), _generation_settings(exported)
        return _difference([first, *others], self._logits, "the trained model's")

    def compare_with_source(self, folder: Path, dtype: str) -> float:
        """Return the largest difference from a source model's logits. Call it after `compare_with_trained`."""
        import torch

        source = _load_model(folder, self._family)[0]
        for parameter in source.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()  # Rounded as the export's are.
        for key, value in _generation_settings(source).items():
            if self._generation.get(key) != value:
                raise RunError(f"the export generates with {key}={self._generation.get(key)}, its source with {value}.")
        expected = self._run(source)
        # The objective may have added special tokens, and so logits.
        exported = [own[..., : other.shape[-1]] for own, other in zip(self._logits, expected, strict=True)]
        return _difference(exported, expected, "the source model's")

    def compare_tokenizer_with_source(self, folder: Path, *, with_framing: bool) -> None:
        source = _load_tokenizer(folder)
        for text in _ORDINARY_TEXTS:
            own, other = (one(text, add_special_tokens=with_framing)["input_ids"] for one in (self._theirs, source))
            if own != other:
                raise RunError(f"the exported tokenizer and the source model's give other ids for {text[:60]!r}.")
        for name in ("chat_template", "padding_side", "truncation_side"):
            if getattr(self._theirs, name) != getattr(source, name) and not (self._is_task and name == "padding_side"):
                raise RunError(f"the exported tokenizer and the source model's differ in their {name}.")

    @property
    def largest_id(self) -> int:
        return max(int(tokens.ids.max()) for tokens in self._inputs)

    def _check_tokenizer(self) -> None:
        for text in (*_ORDINARY_TEXTS, *_AWKWARD_TEXTS):
            if self._theirs(text, split_special_tokens=True)["input_ids"] != self._framed([text])[0].tolist():
                raise RunError(f"the exported tokenizer gives other ids for {text[:60]!r}.")
        for spelling, index in self._ours.special.items():
            if self._theirs(spelling, add_special_tokens=False, split_special_tokens=False)["input_ids"] != [index]:
                raise RunError(f"the exported tokenizer does not read {spelling} as token {index}.")

    def _make_batch(self) -> list[Tokens]:
        """Return our inputs, and keep the same batch as transformers' arguments."""
        limit = min(self._model.max_positions or _MAX_LENGTH, _MAX_LENGTH)
        is_pair = self._is_task or self._is_xlnet or self._model.segment_types > 1
        examples = zip(_ORDINARY_TEXTS, _ORDINARY_TEXTS[::-1], strict=True)
        fitted = [self._shortened(texts if is_pair else texts[:1], limit) for texts in examples]
        ours, theirs = [self._framed(texts) for texts in fitted], [self._theirs(*texts) for texts in fitted]
        if [row[0].tolist() for row in ours] != [row["input_ids"] for row in theirs]:
            raise RunError("the exported tokenizer puts a pair of texts together in another way.")

        pad, length = self._theirs.pad_token_id or 0, min(limit, max(row.shape[1] for row in ours))
        is_left = self._is_task and self._theirs.padding_side == "left"
        for name in theirs[0]:
            filler = pad if name == "input_ids" else 0
            self._arguments[name] = _padded([row[name] for row in theirs], length, filler, is_left=is_left)
        ids, types, segments = (_padded([row[part] for row in ours], length, 0) for part in range(3))
        tokens = Tokens(ids, segments, np.arange(length) * segments, types)  # type: ignore[arg-type]
        if self._model.stack == "encoder-decoder":
            shifted = np.pad(ids[:, :-1], [(0, 0), (1, 0)], constant_values=pad)
            if self._is_task:  # These classes shift the input themselves.
                return [tokens, tokens._replace(ids=shifted)]  # type: ignore[arg-type]
            self._arguments |= {"decoder_input_ids": shifted[::-1], "decoder_attention_mask": segments[::-1]}
            return [tokens, Tokens(shifted[::-1], segments[::-1], tokens.positions[::-1])]  # type: ignore[arg-type]
        if self._is_xlnet and not self._is_task:
            # Every token is predicted, in an order in which the first is context for all and so has itself to see.
            ranks = np.append(0, 1 + np.random.default_rng(0).permutation(length - 1)) * segments
            self._arguments["perm_mask"] = (ranks[:, :, None] <= ranks[:, None]).astype(np.float32)
            self._arguments["target_mapping"] = np.tile(np.eye(length, dtype=np.float32), (len(ranks), 1, 1))
            return [tokens._replace(ranks=ranks)]
        return [tokens]

    def _framed(self, texts: Sequence[str]) -> np.ndarray:
        """Return three rows: the ids that training gives one text or a pair, their types, and ones."""
        tokenizer, encoded = self._ours, iter(self._ours.encode_all(texts))
        template = tokenizer.template(self._framing, is_pair=len(texts) > 1)
        columns = [
            (index, kind, 1)
            for part, kind in template
            for index in (next(encoded) if part is None else [tokenizer[part]])
        ]
        return np.array(columns, np.int32).reshape(-1, 3).T

    def _shortened(self, texts: Sequence[str], limit: int) -> Sequence[str]:
        while self._framed(texts).shape[1] > limit and (longest := max(map(len, texts))) > 1:
            texts = [text[: longest * 3 // 4] for text in texts]
        return texts

    def _run(self, model: Any) -> list[np.ndarray]:
        """Return each head's logits, at the positions that are not padding."""
        import torch

        arguments = {name: torch.tensor(value.copy()) for name, value in self._arguments.items()}
        with torch.no_grad():
            outputs = [value.numpy() for name, value in model(**arguments).items() if name.endswith("logits")]
        first, *others = [np.stack(outputs, -1)] if self._family.task == "question-answering" else outputs
        if self._family.task == "sequence-classification":
            return [first]
        ranks = self._inputs[0].ranks
        real = self._arguments.get("decoder_attention_mask", self._arguments["attention_mask"])
        return [first[np.asarray(real if ranks is None else ranks) > 0], *others]


def _padded(rows: Sequence[Any], length: int, filler: int, *, is_left: bool = False) -> np.ndarray:
    batch = np.full((len(rows), length), filler, np.int64)
    for padded, row in zip(batch, rows, strict=True):
        size = min(len(row), length)
        padded[slice(length - size, None) if is_left else slice(size)] = row[:size]
    return batch


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[Any]:
    """Yield transformers with its reports and progress bars off, and turn its errors into one message."""
    import transformers

    log = transformers.utils.logging
    verbosity, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # Its errors share no type.
        raise RunError(f"transformers cannot load {folder} ({first_line(error)}).") from None
    finally:
        log.set_verbosity(verbosity)
        if has_bars:
            log.enable_progress_bar()


def _load_tokenizer(folder: Path) -> Any:
    with _loading(folder) as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9, trust_remote_code=False)


def _load_model(folder: Path, family: Family) -> tuple[Any, dict[str, Any]]:
    import torch

    with _loading(folder) as transformers:
        model, report = getattr(transformers, family.auto_class).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, use_safetensors=True, trust_remote_code=False
        )
    return model.eval(), report


def _generation_settings(model: Any) -> dict[str, Any]:
    settings = model.generation_config.to_diff_dict() if model.can_generate() else {}
    # The last two come from the model's own config where there is no generation_config.json.
    metadata = ("_from_model_config", "transformers_version", "output_attentions", "output_hidden_states")
    return {
        key: value for key, value in settings.items() if key not in metadata and (key, value) != ("use_cache", True)
    }


def _difference(heads: Sequence[np.ndarray], expected_heads: Sequence[np.ndarray], whose: str) -> float:
    largest = 0.0
    for logits, expected in zip(heads, expected_heads, strict=True):
        if logits.shape != expected.shape:
            raise RunError(f"the export's logits and {whose} have the shapes {expected.shape} and {logits.shape}.")
        difference = float(np.abs(logits - expected).max())
        if not difference <= TOLERANCE * (1 + max(0.0, float(np.abs(expected).max()) - 10)):
            raise RunError(f"the export's logits differ from {whose} by {difference:.1e}.")
        largest = max(largest, difference)
    return largest
