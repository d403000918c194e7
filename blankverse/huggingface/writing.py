"""Writing a model as a folder that transformers loads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from blankverse.configs.schema import ModelConfig
from blankverse.data_pipeline.tokenizer import Tokenizer
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.table import to_huggingface
from blankverse.huggingface.tokenizer import convert_tokenizer, tokenizer_config


def model_config(family: Family, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    config = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "dtype": "float32",
        "vocab_size": len(tokenizer),
        "tie_word_embeddings": model.tied_head,
        **{f"{role}_token_id": tokenizer.find(role) for role in ("pad", "bos", "eos")},
        **family.settings(model),
    }
    if model.stack == "encoder-decoder":
        config["decoder_start_token_id"] = tokenizer["pad"]
    return config


def write_model(
    folder: Path, family: Family, model: ModelConfig, params: Mapping[str, np.ndarray], tokenizer: Tokenizer
) -> None:
    tensors = to_huggingface(family.table(model), params, len(tokenizer))
    weights, config = folder / "model.safetensors", folder / "config.json"
    safetensors.numpy.save_file(tensors, weights, metadata={"format": "pt"})
    _write_json(config, model_config(family, model, tokenizer))
    weights.chmod(config.stat().st_mode)  # safetensors makes its file private, whatever the umask.


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, framing: tuple[Sequence[str], Sequence[str]], model: ModelConfig
) -> None:
    convert_tokenizer(tokenizer, *framing).save(str(folder / "tokenizer.json"))
    config = tokenizer_config(tokenizer, model.max_positions, token_types=model.segment_types > 1)
    _write_json(folder / "tokenizer_config.json", config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
