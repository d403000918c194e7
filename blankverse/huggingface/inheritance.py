"""The generation and pipeline defaults of a Hugging Face model, which exports of it and of its descendants keep.

They are carried in the tokenizer's settings, because a run stores those and the next run inherits them.
"""

from typing import Any

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.storage.files import read_json
from blankverse.storage.hub import Repository

BASE_MODEL = "base_model"
"""The key of the defaults in `Tokenizer.settings`."""

_PIPELINE_KEYS = ("task_specific_params", "prefix")
# Without a generation_config.json, transformers takes these from config.json.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "num_return_sequences", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "remove_invalid_values"),
    *("num_beams", "num_beam_groups", "early_stopping", "diversity_penalty", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    "exponential_decay_length_penalty",
)


def read_defaults(repository: Repository, model: ModelConfig) -> dict[str, Any]:
    """Return the tokenizer settings that record a model's defaults."""
    files = repository.fetch(["config.json", "generation_config.json"])
    config = read_json(files["config.json"])
    if "generation_config.json" in files:
        generation = read_json(files["generation_config.json"])
        generation.pop("_from_model_config", None)
    else:
        generation = {key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None}
    pipelines = {key: config[key] for key in _PIPELINE_KEYS if config.get(key) is not None}
    return {BASE_MODEL: {"generation": generation, "pipelines": pipelines, "max_positions": model.max_positions}}


def get_pipeline_defaults(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the keys of config.json that transformers' pipelines read, such as T5's task prefixes."""
    return tokenizer.settings.get(BASE_MODEL, {}).get("pipelines", {})


def build_generation_config(tokenizer: Tokenizer, *, is_trained: bool) -> dict[str, Any]:
    """Return the base model's generation settings, or the tokenizer's special ids if there is no base model."""
    base = tokenizer.settings.get(BASE_MODEL)
    config = dict(base["generation"]) if base else {f"{role}_token_id": tokenizer.find(role) for role in ("pad", "bos")}
    if is_trained or not base:
        # Training ends each document with the tokenizer's EOS, which a chat model may not list.
        listed = tokenizer.settings.get("stop_token_ids", ())
        stops = [index for index in dict.fromkeys([*listed, tokenizer.find("eos")]) if index is not None]
        config["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return {key: value for key, value in config.items() if value is not None or base}


def get_max_length(tokenizer: Tokenizer, model: ModelConfig) -> int | None:
    """Return the length at which the tokenizer truncates: the base model's, unless the context has changed."""
    base = tokenizer.settings.get(BASE_MODEL)
    if base and base["max_positions"] == model.max_positions:
        return tokenizer.settings.get("model_max_length", model.max_positions)
    return model.max_positions
