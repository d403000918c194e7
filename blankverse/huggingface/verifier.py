"""Comparison of an export, as transformers loads it, with the trained model and with its base model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.errors import RunError, first_line
from blankverse.huggingface.families.family import Family
from blankverse.models.embeddings import Tokens

TOLERANCE = 1e-4
"""The tolerance for logits up to 10 in magnitude. It grows by as much again for each further unit of the largest.

Rounding error grows with the logits: GPT-2's reach 300, where transformers is 1.5e-3 from its own result in float64.
"""

_MAX_LENGTH = 256
_ORDINARY_TEXTS = (
    "It was late in the year, and the ships that had left in spring were coming home one by one. " * 19 + "The End.",
    "def area(radius):\n\treturn 3.14159 * radius ** 2  # roughly",
    "naïve café, Straße, Ελληνικά, русский, 日本語, हिन्दी, 🙂👍🏽",
    "Who's there?",
)
_EDGE_CASE_TEXTS = (
    "  two leading spaces,   three inside and one after ",
    "Text that spells [MASK], <s>, </s>, <extra_id_0> and <0x41> is only text.\r\n",
    "a",
    "\n\n",
)
MAX_POSITIONS = len(_ORDINARY_TEXTS) * _MAX_LENGTH
"""The maximum number of positions at which logits are compared."""


class Verifier:
    """Checks an exported tokenizer, and runs every model on one padded batch of the text that it encodes."""

    def __init__(
        self, folder: Path, family: Family, model: ModelConfig, tokenizer: Tokenizer, framing: Framing
    ) -> None:
        self._folder, self._family, self._model = folder, family, model
        self._tokenizer, self._framing = tokenizer, framing
        self._hf_tokenizer = _load_tokenizer(folder)
        self._is_xlnet = model.positions == "transformer-xl"
        self._check_tokenizer()
        self._arguments: dict[str, np.ndarray] = {}
        self._inputs = self._make_batch()
        self._logits: list[np.ndarray] = []
        self._generation: dict[str, Any] = {}

    def compare_with_trained(self, compute_logits: Callable[..., Sequence[Any]]) -> float:
        """Return the largest difference from the logits that `compute_logits` returns, one array for each head."""
        first, *others = map(np.asarray, compute_logits(*self._inputs))
        last = self._inputs[-1]
        if self._family.pools_sequence:
            is_first = self._model.stack == "encoder" and not self._is_xlnet
            first = first[np.arange(len(first)), 0 if is_first else last.segments.sum(axis=1) - 1]
        else:
            first = first[(last.segments if last.ranks is None else last.ranks) > 0]
        exported, report = _load_model(self._folder, self._family, self._model)
        if problems := {kind: sorted(names) for kind, names in report.items() if names}:
            raise RunError(f"transformers does not load the export cleanly: {problems}.")
        self._logits = self._run(exported)
        self._generation = _read_generation_settings(exported)
        return _compare_logits([first, *others], self._logits, "the trained model's")

    def compare_with_base(self, folder: Path, dtype: str) -> float:
        """Return the largest difference from a base model's logits. Call it after `compare_with_trained`."""
        import torch

        base = _load_model(folder, self._family, self._model)[0]
        for parameter in base.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()  # Round as the export did.
        for key, value in _read_generation_settings(base).items():
            if self._generation.get(key) != value:
                raise RunError(f"the export generates with {key}={self._generation.get(key)}, its base with {value}.")
        expected = self._run(base)
        # The objective may have added special tokens, and so logits.
        exported = [own[..., : other.shape[-1]] for own, other in zip(self._logits, expected, strict=True)]
        return _compare_logits(exported, expected, "the base model's")

    def compare_tokenizer_with_base(self, folder: Path, *, with_framing: bool) -> None:
        exported, base = self._hf_tokenizer, _load_tokenizer(folder)
        for text in _ORDINARY_TEXTS:
            ids, expected = (one(text, add_special_tokens=with_framing)["input_ids"] for one in (exported, base))
            if ids != expected:
                raise RunError(f"the exported tokenizer and the base model's give different ids for {text[:60]!r}.")
        for name in ("chat_template", "padding_side", "truncation_side"):
            may_differ = self._family.is_finetuned and name == "padding_side"
            if getattr(exported, name) != getattr(base, name) and not may_differ:
                raise RunError(f"the exported tokenizer and the base model's differ in their {name}.")

    @property
    def max_token_id(self) -> int:
        return max(int(tokens.ids.max()) for tokens in self._inputs)

    def _check_tokenizer(self) -> None:
        for text in (*_ORDINARY_TEXTS, *_EDGE_CASE_TEXTS):
            if self._hf_tokenizer(text, split_special_tokens=True)["input_ids"] != self._encode([text])[0].tolist():
                raise RunError(f"the exported tokenizer gives different ids for {text[:60]!r}.")
        for text, index in self._tokenizer.special.items():
            if self._hf_tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"] != [index]:
                raise RunError(f"the exported tokenizer does not read {text} as token {index}.")

    def _make_batch(self) -> list[Tokens]:
        """Return blankverse's inputs, and store the same batch as keyword arguments for transformers."""
        limit = min(self._model.max_positions or _MAX_LENGTH, _MAX_LENGTH)
        is_pair = self._family.is_finetuned or self._is_xlnet or self._model.segment_types > 1
        examples = zip(_ORDINARY_TEXTS, _ORDINARY_TEXTS[::-1], strict=True)
        fitted = [self._truncate(texts if is_pair else texts[:1], limit) for texts in examples]
        rows = [self._encode(texts) for texts in fitted]
        hf_rows = [self._hf_tokenizer(*texts) for texts in fitted]
        if [row[0].tolist() for row in rows] != [row["input_ids"] for row in hf_rows]:
            raise RunError("the exported tokenizer joins a pair of texts differently.")

        pad = self._hf_tokenizer.pad_token_id or 0
        length = min(limit, max(row.shape[1] for row in rows))
        is_left = self._family.is_finetuned and self._hf_tokenizer.padding_side == "left"
        for name in hf_rows[0]:
            pad_value = pad if name == "input_ids" else 0
            self._arguments[name] = _pad([row[name] for row in hf_rows], length, pad_value, is_left=is_left)
        ids, types, segments = (_pad([row[part] for row in rows], length, 0) for part in range(3))
        tokens = Tokens(ids, segments, np.arange(length) * segments, types)  # type: ignore[arg-type]
        if self._model.stack == "encoder-decoder":
            start = self._tokenizer.find(self._tokenizer.decoder_start) or 0
            shifted = np.pad(ids[:, :-1], [(0, 0), (1, 0)], constant_values=start)
            if self._family.is_finetuned:  # These classes shift the input themselves.
                return [tokens, tokens._replace(ids=shifted)]  # type: ignore[arg-type]
            self._arguments |= {"decoder_input_ids": shifted[::-1], "decoder_attention_mask": segments[::-1]}
            return [tokens, Tokens(shifted[::-1], segments[::-1], tokens.positions[::-1])]  # type: ignore[arg-type]
        if self._is_xlnet and not self._family.is_finetuned:
            # Predict every token, in a random order. The first is context for all, so it may attend to itself.
            ranks = np.append(0, 1 + np.random.default_rng(0).permutation(length - 1)) * segments
            self._arguments["perm_mask"] = (ranks[:, :, None] <= ranks[:, None]).astype(np.float32)
            self._arguments["target_mapping"] = np.tile(np.eye(length, dtype=np.float32), (len(ranks), 1, 1))
            return [tokens._replace(ranks=ranks)]
        return [tokens]

    def _encode(self, texts: Sequence[str]) -> np.ndarray:
        """Return three rows: the ids that training gives a text or a pair, their token types, and ones."""
        tokenizer = self._tokenizer
        encoded = iter(tokenizer.encode_all(texts))
        template = tokenizer.template(self._framing, is_pair=len(texts) > 1)
        columns = [
            (index, kind, 1)
            for part, kind in template
            for index in (next(encoded) if part is None else [tokenizer[part]])
        ]
        return np.array(columns, np.int32).reshape(-1, 3).T

    def _truncate(self, texts: Sequence[str], limit: int) -> Sequence[str]:
        while self._encode(texts).shape[1] > limit and (longest := max(map(len, texts))) > 1:
            texts = [text[: longest * 3 // 4] for text in texts]
        return texts

    def _run(self, model: Any) -> list[np.ndarray]:
        """Return each head's logits, at the positions that are not padding."""
        import torch

        arguments = {name: torch.tensor(value.copy()) for name, value in self._arguments.items()}
        with torch.no_grad():
            outputs = [value.numpy() for name, value in model(**arguments).items() if name.endswith("logits")]
        first, *others = [np.stack(outputs, -1)] if self._family.splits_logits else outputs
        if self._family.pools_sequence:
            return [first]
        ranks = self._inputs[0].ranks
        real = self._arguments.get("decoder_attention_mask", self._arguments["attention_mask"])
        return [first[np.asarray(real if ranks is None else ranks) > 0], *others]


def _pad(rows: Sequence[Any], length: int, pad_value: int, *, is_left: bool = False) -> np.ndarray:
    batch = np.full((len(rows), length), pad_value, np.int64)
    for padded, row in zip(batch, rows, strict=True):
        size = min(len(row), length)
        padded[slice(length - size, None) if is_left else slice(size)] = row[:size]
    return batch


@contextlib.contextmanager
def _quiet_transformers(folder: Path) -> Iterator[Any]:
    """Yield transformers with its reports and progress bars off, and turn its errors into one message."""
    import transformers

    log = transformers.utils.logging
    verbosity, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # Its errors have no common base class.
        raise RunError(f"transformers cannot load {folder} ({first_line(error)}).") from None
    finally:
        log.set_verbosity(verbosity)
        if has_bars:
            log.enable_progress_bar()


def _load_tokenizer(folder: Path) -> Any:
    with _quiet_transformers(folder) as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9, trust_remote_code=False)


def _load_model(folder: Path, family: Family, config: ModelConfig) -> tuple[Any, dict[str, Any]]:
    import torch

    # PyTorch's fused attention has no soft cap, and some releases of transformers then leave it out silently.
    options = {"attn_implementation": "eager"} if config.attention_soft_cap else {}
    with _quiet_transformers(folder) as transformers:
        model, report = getattr(transformers, family.auto_class).from_pretrained(
            folder,
            dtype=torch.float32,
            output_loading_info=True,
            use_safetensors=True,
            trust_remote_code=False,
            **options,
        )
    return model.eval(), report


def _read_generation_settings(model: Any) -> dict[str, Any]:
    settings = model.generation_config.to_diff_dict() if model.can_generate() else {}
    # The last two come from the model's own config where there is no generation_config.json.
    metadata = ("_from_model_config", "transformers_version", "output_attentions", "output_hidden_states")
    return {
        key: value for key, value in settings.items() if key not in metadata and (key, value) != ("use_cache", True)
    }


def _compare_logits(heads: Sequence[np.ndarray], expected_heads: Sequence[np.ndarray], reference: str) -> float:
    """Return the largest difference, or raise `RunError` if it exceeds the tolerance."""
    largest = 0.0
    for logits, expected in zip(heads, expected_heads, strict=True):
        if logits.shape != expected.shape:
            raise RunError(f"the export's logits and {reference} have the shapes {expected.shape} and {logits.shape}.")
        difference = float(np.abs(logits - expected).max())
        if not difference <= TOLERANCE * (1 + max(0.0, float(np.abs(expected).max()) - 10)):
            raise RunError(f"the export's logits differ from {reference} by {difference:.1e}.")
        largest = max(largest, difference)
    return largest
