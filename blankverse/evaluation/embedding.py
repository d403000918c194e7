"""Embedding texts, or their tokens, with a frozen model."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import override_keys
from blankverse.data_pipeline.discovery import locate_text
from blankverse.data_pipeline.example_packing import ExamplePiece, sequence_arrays
from blankverse.data_pipeline.readers.options import DATA_FLAG
from blankverse.evaluation.features import LayerSelection, Pooling, StateReader, States, pool
from blankverse.inference.runner import inference_config
from blankverse.storage.files import check_unused, json_bytes, staged_folder

FORMAT_VERSION = 1


def embed(
    pretrained: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    out: Path,
    layers: str,
    pooling: Pooling | None,
) -> dict[str, Any]:
    """Write a vector for each text, or with no `pooling` for each token. A long text is read one row at a time."""
    check_unused(out, "--out")
    config = inference_config(pretrained, files, ["data.split=line", *overrides])
    selection = LayerSelection.parse(layers, config.model.layers)
    tokenizer, framing = pretrained.tokenizer_and_framing()
    texts = list(locate_text(config.data, DATA_FLAG, override_keys(overrides)))
    encoded = tokenizer.encode_with_offsets(texts)
    template = tokenizer.template(framing, is_pair=False)
    max_tokens = config.data.seq_len - len(template) + 1

    pieces = []
    for index, (ids, _) in enumerate(encoded):
        for start in range(0, len(ids) or 1, max_tokens):
            parts = [ids[start : start + max_tokens] if token is None else [tokenizer[token]] for token, _ in template]
            types = np.repeat([kind for _, kind in template], list(map(len, parts)))
            arrays = sequence_arrays(np.concatenate(parts).astype(np.int32)) | {"types": types}
            pieces.append(ExamplePiece(arrays, index, start))
    piece_counts = Counter(piece.example for piece in pieces)
    first_rows = np.cumsum([0, *(1 if pooling else len(ids) for ids, _ in encoded)]).tolist()
    shape = first_rows[-1], config.model.width * (1 if selection.mix else len(selection.indices))
    info = {"texts": len(texts), "shape": shape, "layers": selection.indices, "mix": selection.mix, "pooling": pooling}

    with staged_folder(out, "--out") as staging:
        vectors = np.lib.format.open_memmap(staging / "vectors.npy", "w+", np.float32, shape)
        pending = defaultdict[int, dict[int, States]](dict)  # Pieces arrive out of order.
        for piece, states in StateReader(pretrained, config, selection.indices)(pieces):
            index = piece.example
            pending[index][piece.notes] = states if pooling else states[len(framing[0]) : len(states) - len(framing[1])]
            if len(pending[index]) == piece_counts[index]:
                whole = np.concatenate([part for _, part in sorted(pending.pop(index).items())])
                if len(whole):  # A text may have no tokens, and the tokenizer may add no special ones.
                    rows = slice(first_rows[index], first_rows[index + 1])
                    vectors[rows] = selection.combine(pool(whole, pooling) if pooling else whole)
        vectors.flush()
        with (staging / "texts.jsonl").open("w", encoding="utf-8") as file:
            for text, row, (ids, offsets) in zip(texts, first_rows, encoded, strict=False):
                tokens = {} if pooling else {"token_ids": ids.tolist(), "offsets": offsets.tolist()}
                print(json.dumps({"row": row, "text": text, **tokens}, ensure_ascii=False), file=file)
        stored = {"format_version": FORMAT_VERSION, "model": pretrained.name, **info}
        (staging / "vectors.json").write_bytes(json_bytes(stored))
    return info
