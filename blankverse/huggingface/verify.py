"""Holding an exported folder against the model that was trained, with transformers as the judge."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Template, Tokenizer
from blankverse.errors import RunError, UserError
from blankverse.huggingface.families.family import Family
from blankverse.models.backbones import Tokens

TOLERANCE = 1e-4
"""On logits up to 10 in size, and beyond that also on each unit of the largest.

Rounding grows with them: GPT-2's reach 300, where transformers itself is 1.5e-3 off its result in float64.
"""

_MAX_LENGTH = 256
_TEXTS = (
    "It was late in the year, and the ships that had left in spring were coming home one by one. " * 20,
    "def area(radius):\n\treturn 3.14159 * radius ** 2  # roughly\r\n",
    "  two leading spaces,   three inside and one after ",
    "naïve café, Straße, Ελληνικά, русский, 日本語, हिन्दी, 🙂👍🏽",
    "Text that spells [MASK], <s>, </s>, <extra_id_0> and <0x41> is only text.",
    "a",
    "\n\n",
)


def require_transformers() -> None:
    missing = [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]
    if missing:
        raise UserError(
            "--verify compares the export with transformers, which is not fully installed. "
            f"Run `pip install {' '.join(missing)}`, or export without --verify."
        )


def verify_tokenizer(folder: Path, tokenizer: Tokenizer, framing: Framing) -> None:
    """Compare ids, special tokens included."""
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9)
    before, after = ([tokenizer[name] for name in names] for names in framing)
    for text in _TEXTS:
        if theirs(text, split_special_tokens=True)["input_ids"] != [*before, *tokenizer.encode(text), *after]:
            raise RunError(f"the exported tokenizer gives other ids for {text[:60]!r}.")
    for spelling, index in tokenizer.special.items():
        if theirs(spelling, add_special_tokens=False)["input_ids"] != [index]:
            raise RunError(f"the exported tokenizer does not read {spelling} as token {index}.")


def verify_logits(
    folder: Path, family: Family, model: ModelConfig, tokenizer: Tokenizer, ours: Callable[..., Any]
) -> float:
    """Compare logits on a padded batch, and return the largest difference."""
    import torch

    theirs, length = _loaded(folder, family), min(model.max_positions or _MAX_LENGTH, _MAX_LENGTH)
    inputs = {"": _padded(tokenizer, _TEXTS[:4], length)}
    if model.stack == "encoder-decoder":
        inputs["decoder_"] = _padded(tokenizer, _TEXTS[3::-1], length - 1)
    arguments = {}
    for prefix, tokens in inputs.items():
        arguments[f"{prefix}input_ids"] = torch.tensor(np.asarray(tokens.ids)).long()
        arguments[f"{prefix}attention_mask"] = torch.tensor(np.asarray(tokens.segments)).long()
    real = np.asarray(tokens.segments) > 0
    if model.segment_types > 1 or model.positions == "transformer-xl":
        inputs[""] = tokens = tokens._replace(types=(tokens.positions > length // 3).astype(jnp.int32))
        arguments["token_type_ids"] = torch.tensor(np.asarray(tokens.types)).long()
    if model.positions == "transformer-xl":
        # Every token is predicted, in an order in which the first is context for all and so has itself to see.
        ranks = np.append(0, 1 + np.random.default_rng(0).permutation(length - 1)) * real
        inputs[""], real = tokens._replace(ranks=jnp.asarray(ranks)), ranks > 0
        arguments["perm_mask"] = torch.tensor(ranks[:, :, None] <= ranks[:, None]).float()
        arguments["target_mapping"] = torch.eye(length).expand(len(ranks), -1, -1)
    with torch.no_grad():
        expected = theirs(**arguments)[0].numpy()[real]  # With two heads, it has no `logits`.
    return _difference(np.asarray(ours(*inputs.values()))[real], expected)


def verify_scores(
    folder: Path, family: Family, model: ModelConfig, tokenizer: Tokenizer, ours: Callable[..., Any], framing: Framing
) -> float:
    """The same for a task's class, on pairs of texts that each side frames and pads in its own way."""
    import torch
    import transformers

    template, words = tokenizer.template(framing, is_pair=True), _TEXTS[0].split()
    pairs = [(" ".join(words[:size]), " ".join(words[size : 2 * size + 1])) for size in range(1, 9)]
    rows = [_framed(tokenizer, template, pair) for pair in pairs]
    fitting = [at for at, row in enumerate(rows) if row.shape[1] <= (model.max_positions or _MAX_LENGTH)] or [0]
    length = rows[fitting[-1]].shape[1]
    ids, types, segments = np.stack([np.pad(rows[at], ((0, 0), (0, length - rows[at].shape[1]))) for at in fitting], 1)
    arguments = transformers.AutoTokenizer.from_pretrained(folder)(
        *zip(*(pairs[at] for at in fitting), strict=True), padding=True, return_tensors="pt"
    )
    is_real = arguments["attention_mask"].numpy() > 0
    if not np.array_equal(arguments["input_ids"].numpy()[is_real], ids[segments > 0]):
        raise RunError("the exported tokenizer puts a pair of texts together in another way.")
    with torch.no_grad():
        answer = _loaded(folder, family)(**arguments)
    expected = (
        answer.logits if "logits" in answer else torch.stack([answer.start_logits, answer.end_logits], -1)
    ).numpy()

    tokens = Tokens(*map(jnp.asarray, (ids, segments, np.arange(length) * segments, types)))
    shifted = tokens._replace(ids=jnp.roll(tokens.ids, 1, axis=1).at[:, 0].set(tokenizer["pad"]))
    scores = np.asarray(ours(tokens, shifted))
    if expected.ndim == 3:
        return _difference(scores[segments > 0], expected[is_real])
    is_first = model.stack == "encoder" and model.positions != "transformer-xl"
    return _difference(scores[np.arange(len(ids)), 0 if is_first else segments.sum(axis=1) - 1], expected)


def _framed(tokenizer: Tokenizer, template: Template, pair: Sequence[str]) -> np.ndarray:
    """Its ids, their types, and ones."""
    texts = iter(tokenizer.encode_all(pair))
    return np.transpose(
        [(index, kind, 1) for part, kind in template for index in (next(texts) if part is None else [tokenizer[part]])]
    )


def _loaded(folder: Path, family: Family) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    theirs, report = getattr(transformers, family.auto_class).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if problems := {kind: sorted(names) for kind, names in report.items() if names}:
        raise RunError(f"transformers does not load the export cleanly: {problems}")
    return theirs.eval()


def _difference(ours: np.ndarray, expected: np.ndarray) -> float:
    difference = float(np.abs(ours - expected).max())
    if not difference <= TOLERANCE * (1 + max(0.0, float(np.abs(expected).max()) - 10)):
        raise RunError(f"the export's logits differ from the trained model's by {difference:.1e}.")
    return difference


def _padded(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> Tokens:
    ids, segments = np.zeros((2, len(texts), length), np.int32)
    for row, encoded in enumerate(tokenizer.encode_all(texts)):
        ids[row, : len(encoded)], segments[row, : len(encoded)] = encoded[:length], 1
    return Tokens(jnp.asarray(ids), jnp.asarray(segments), jnp.arange(length) * segments)
