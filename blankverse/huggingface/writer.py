"""Writing a model and its tokenizer as a folder that transformers loads."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Tokenizer
from blankverse.huggingface import inheritance
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.tensor_files import LazyTensor, write_shards
from blankverse.huggingface.tokenizer import build_tokenizer_config, convert_tokenizer
from blankverse.huggingface.weight_mapping import DECODER_TOKENS, HEAD_TABLE, POSITIONS, TOKENS, expand_maps
from blankverse.models.weights import Weights
from blankverse.storage.files import json_bytes

SHARD_BYTES = 2 * 10**9

_GENERATING_TASKS = ("causal-lm", "seq2seq-lm", "permutation-lm")


def build_model_config(
    family: Family, model: ModelConfig, tokenizer: Tokenizer, dtype: str = "float32"
) -> dict[str, Any]:
    """Return the content of config.json."""
    # Every id is written, if only as null, since a class's default is that of the published vocabulary.
    roles = ["pad", "bos", "eos"]
    if model.stack == "encoder":
        roles += ["cls", "sep"]
    ids = {f"{role}_token_id": tokenizer.find(role) for role in (*roles, *family.extra_token_roles)}
    if model.stack == "encoder-decoder":
        ids |= {"bos_token_id": None, "decoder_start_token_id": tokenizer.find(tokenizer.decoder_start)}
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "dtype": dtype,
        "vocab_size": model.vocab_size(len(tokenizer)),
        **ids,
        **family.write_config(family.convert(model, tokenizer)),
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
    """Write the configs and the weights, and return the names of the weight files."""
    config = build_model_config(family, model, tokenizer, dtype) | {"vocab_size": weights.shapes[TOKENS][0]}
    if labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
    else:
        config |= inheritance.get_pipeline_defaults(tokenizer)
    (folder / "config.json").write_bytes(json_bytes(family.wrap_config(config)))

    if family.task in _GENERATING_TASKS:
        generation = inheritance.build_generation_config(tokenizer, is_trained=is_trained)
        if model.stack == "encoder-decoder":
            generation["decoder_start_token_id"] = config["decoder_start_token_id"]
        (folder / "generation_config.json").write_bytes(json_bytes(generation))

    converted = family.convert(model, tokenizer)
    weights = convert_weights(weights, model, converted)
    # A layer's experts are read together, and written one after another.
    by_layer = Weights(weights.shapes, functools.lru_cache(1)(weights.read))
    tensors = {}
    for tensor in expand_maps(family.map_weights(converted), weights.shapes):
        aliases = tensor.weight_map.aliases if tensor.weight_map.writes_aliases else ()
        for name in (tensor.name, *aliases):
            tensors[name] = LazyTensor(
                tensor.shape, functools.partial(tensor.to_hf, weights if tensor.expert is None else by_layer)
            )
    return write_shards(folder, tensors, dtype, shard_bytes)


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, framing: Framing, model: ModelConfig, *, has_labels: bool = False
) -> None:
    (folder / "tokenizer.json").write_text(convert_tokenizer(tokenizer, framing).to_str(pretty=True), "utf-8")
    is_xlnet = model.positions == "transformer-xl"
    max_length = inheritance.get_max_length(tokenizer, model)
    config = build_tokenizer_config(tokenizer, max_length, token_types=model.segment_types > 1 or is_xlnet)
    if is_xlnet or has_labels:
        # XLNet's classifiers read the last position. Other classes count positions from the start of the row.
        config["padding_side"] = "left" if is_xlnet else "right"
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))


def convert_weights(weights: Weights, model: ModelConfig, converted: ModelConfig) -> Weights:
    """Return the weights of the equivalent model that `Family.convert` made of `model`."""
    shapes = dict(weights.shapes)
    copies = []
    if model.tied_head and not converted.tied_head:
        copies.append(HEAD_TABLE)
    if converted.separate_embeddings and not model.separate_embeddings:
        copies.append(DECODER_TOKENS)
    shapes |= dict.fromkeys(copies, shapes[TOKENS])
    position_shift = converted.position_offset - model.position_offset
    if position_shift:
        shapes[POSITIONS] = (shapes[POSITIONS][0] + position_shift, model.embedding_size)
    newly_biased: tuple[str, ...] = ()
    if converted.attention_biases != model.attention_biases:
        newly_biased += ("attention.output.kernel",)
    if converted.bias != model.bias:
        newly_biased += ("ffn.gate.kernel", "ffn.up.kernel", "ffn.down.kernel")
    zero_biases = {
        name.replace(".kernel", ".bias"): (shape[0], shape[-1])
        for name, shape in shapes.items()
        if name.endswith(newly_biased)
    }

    def read(name: str, layer: int | None) -> np.ndarray:
        if name in zero_biases:
            return np.zeros(zero_biases[name][1], np.float32)
        value = weights.read(TOKENS if name in copies else name, layer)
        if position_shift and name == POSITIONS:
            return np.pad(value[model.position_offset :], [(converted.position_offset, 0), (0, 0)])
        return value

    return Weights(shapes | zero_biases, read)
