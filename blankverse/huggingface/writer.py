"""Writing a model as a folder that transformers loads."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.huggingface import inheritance
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.tensor_files import Pending, write_tensors
from blankverse.huggingface.tokenizer import convert_tokenizer, tokenizer_config
from blankverse.huggingface.weight_mapping import HEAD_TABLE, POSITIONS, TOKENS, entries
from blankverse.models.weights import Weights
from blankverse.storage.files import json_bytes


def recast_weights(weights: Weights, model: ModelConfig, recast: ModelConfig) -> Weights:
    shapes = dict(weights.shapes)
    untied, shift = model.tied_head and not recast.tied_head, recast.position_offset - model.position_offset
    if untied:
        shapes[HEAD_TABLE] = shapes[TOKENS]
    if shift:
        shapes[POSITIONS] = (shapes[POSITIONS][0] + shift, model.embedding_size)
    gain_biases: tuple[str, ...] = ()
    if recast.attention_biases != model.attention_biases:
        gain_biases += ("attention.output.kernel",)
    if recast.bias != model.bias:
        gain_biases += ("ffn.gate.kernel", "ffn.up.kernel", "ffn.down.kernel")
    zeros = {
        name.replace(".kernel", ".bias"): (shape[0], shape[-1])
        for name, shape in shapes.items()
        if name.endswith(gain_biases)
    }
    shapes |= zeros

    def read(name: str, layer: int | None) -> np.ndarray:
        if name in zeros:
            return np.zeros(zeros[name][1], np.float32)
        value = weights.read(TOKENS if untied and name == HEAD_TABLE else name, layer)
        if shift and name == POSITIONS:
            return np.pad(value[model.position_offset :], [(recast.position_offset, 0), (0, 0)])
        return value

    return Weights(shapes, read)


SHARD_BYTES = 2 * 10**9

_GENERATING_TASKS = ("causal-lm", "seq2seq-lm", "permutation-lm")


def model_config(family: Family, model: ModelConfig, tokenizer: Tokenizer, dtype: str = "float32") -> dict[str, Any]:
    # Every id is written, if only as null: a class's default would be that of the published vocabulary.
    roles = ("pad", "bos", "eos", *("cls", "sep") * (model.stack == "encoder"), *family.more_token_roles)
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "dtype": dtype,
        "vocab_size": model.vocab_size(len(tokenizer)),
        **{f"{role}_token_id": tokenizer.find(role) for role in roles},
        **_generation_ids(model, tokenizer),
        **family.write(family.recast(model, tokenizer)),
    }


def write_model(
    folder: Path,
    family: Family,
    model: ModelConfig,
    weights: Weights,
    tokenizer: Tokenizer,
    *,
    dtype: str = "float32",
    shard_bytes: int = SHARD_BYTES,
    labels: Sequence[str] = (),
    is_trained: bool = True,
) -> list[str]:
    """Returns the names of the weight files."""
    config = model_config(family, model, tokenizer, dtype) | {"vocab_size": weights.shapes[TOKENS][0]}
    if labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
    else:
        config |= inheritance.pipeline_defaults(tokenizer)
    (folder / "config.json").write_bytes(json_bytes(config))
    if family.task in _GENERATING_TASKS:
        generation = inheritance.generation_config(tokenizer, is_trained=is_trained)
        if model.stack == "encoder-decoder":
            generation["decoder_start_token_id"] = config["decoder_start_token_id"]
        (folder / "generation_config.json").write_bytes(json_bytes(generation))
    recast = family.recast(model, tokenizer)
    weights = recast_weights(weights, model, recast)
    tensors = {
        name: Pending(entry.shape, functools.partial(entry.forward, weights))
        for entry in entries(family.table(recast), weights.shapes)
        for name in (entry.name, *entry.rule.aliases * entry.rule.repeated)
    }
    return write_tensors(folder, tensors, dtype, shard_bytes)


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, framing: Framing, model: ModelConfig, *, is_task: bool = False
) -> None:
    (folder / "tokenizer.json").write_text(convert_tokenizer(tokenizer, framing).to_str(pretty=True), "utf-8")
    is_xlnet, max_length = model.positions == "transformer-xl", inheritance.max_length(tokenizer, model)
    config = tokenizer_config(tokenizer, max_length, token_types=model.segment_types > 1 or is_xlnet)
    if is_xlnet or is_task:
        # XLNet's classifiers read the last position. Other classes count positions from the start of the row.
        config["padding_side"] = "left" if is_xlnet else "right"
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))


def _generation_ids(model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    if model.stack != "encoder-decoder":
        return {}
    return {"bos_token_id": None, "decoder_start_token_id": tokenizer.find("pad")}
