"""Vectors for texts, or for their tokens, from a frozen model."""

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
from blankverse.evaluation.features import Layers, Pooling, States, hidden_states, pooled
from blankverse.inference.runner import inference_config
from blankverse.storage.files import check_unused, json_bytes, staged_folder

FORMAT_VERSION = 1


def embed(
    source: PretrainedModel,
    files: Sequence[str],
    overrides: Sequence[str],
    out: Path,
    layers: str,
    pooling: Pooling | None,
) -> dict[str, Any]:
    """A text that is longer than a row is read a row at a time. With no `pooling`, each of its tokens has a vector."""
    check_unused(out, "--out")
    config = inference_config(source, files, ["data.split=line", *overrides])
    chosen, (tokenizer, framing) = Layers.named(layers, config.model.layers), source.tokenizer_and_framing()
    texts = list(locate_text(config.data, DATA_FLAG, override_keys(overrides)))
    encoded, template = tokenizer.encode_with_offsets(texts), tokenizer.template(framing, is_pair=False)
    room, opening = config.data.seq_len - len(template) + 1, len(framing[0])

    def piece(number: int, ids: np.ndarray, start: int) -> ExamplePiece:
        parts = [ids[start : start + room] if text is None else [tokenizer[text]] for text, _ in template]
        types = np.repeat([kind for _, kind in template], list(map(len, parts)))
        return ExamplePiece(sequence_arrays(np.concatenate(parts).astype(np.int32)) | {"types": types}, number, start)

    pieces = [piece(at, ids, start) for at, (ids, _) in enumerate(encoded) for start in range(0, len(ids) or 1, room)]
    firsts = np.cumsum([0, *(1 if pooling else len(ids) for ids, _ in encoded)]).tolist()
    shape = firsts[-1], config.model.width * (1 if chosen.mix else len(chosen.chosen))
    awaited, arrived = Counter(one.example for one in pieces), defaultdict[int, dict[int, States]](dict)
    with staged_folder(out, "--out") as draft:
        vectors = np.lib.format.open_memmap(draft / "vectors.npy", "w+", np.float32, shape)
        for own, states in hidden_states(source, config, pieces, chosen):
            arrived[own.example][own.notes] = states if pooling else states[opening : len(states) - len(framing[1])]
            if len(arrived[own.example]) == awaited[own.example]:
                whole = np.concatenate([part for _, part in sorted(arrived.pop(own.example).items())])
                if len(whole):  # A tokenizer may find nothing in a text, and put nothing round it.
                    rows = slice(*firsts[own.example : own.example + 2])
                    vectors[rows] = chosen.gather_and_broadcast(pooled(whole, pooling) if pooling else whole)
        vectors.flush()
        with (draft / "texts.jsonl").open("w", encoding="utf-8") as listing:
            for text, first, (ids, offsets) in zip(texts, firsts, encoded, strict=False):
                tokens = {} if pooling else {"token_ids": ids.tolist(), "offsets": offsets.tolist()}
                print(json.dumps({"row": first, "text": text, **tokens}, ensure_ascii=False), file=listing)
        made = {"texts": len(texts), "shape": shape, "layers": chosen.chosen, "mix": chosen.mix, "pooling": pooling}
        (draft / "vectors.json").write_bytes(
            json_bytes({"format_version": FORMAT_VERSION, "model": source.name, **made})
        )
    return made
